"""Searches for texts that are nearly equal, or that share a passage."""
