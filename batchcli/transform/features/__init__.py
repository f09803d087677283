"""Features for a model: filled, scaled and coded by figures from the training rows."""
