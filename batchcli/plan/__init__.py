"""The plan stage: which rows go into which batch. Only `key_columns` sees the table; the rest is pure NumPy."""
