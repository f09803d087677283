"""Puts rendered rows in plan order. Knows no format."""
