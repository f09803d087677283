"""Pure functions from a row count and the order options to row numbers and batch bounds."""
