"""The types that the stages hand each other, and what all layers share: options, errors and notes."""
