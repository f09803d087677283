"""Formats that have one row on each line, and no delimiter."""
