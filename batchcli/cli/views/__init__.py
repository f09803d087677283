"""What `inspect` shows: text for a terminal, and a picture."""
