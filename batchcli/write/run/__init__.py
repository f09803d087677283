"""The sink of `run`: a command for each batch."""
