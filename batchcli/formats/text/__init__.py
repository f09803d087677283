"""What the text formats share: encodings, cutting text into records, scanning them, and writing rows as text."""
