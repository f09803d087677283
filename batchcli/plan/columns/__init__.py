"""Reads the columns that planning goes by, checks them, and turns them into NumPy arrays."""
