"""What the text formats share: encodings, records, and rows as text."""
