"""Puts encoded rows in another order: in memory, or through files when there are too many."""
