"""Formats that declare their types: Parquet, Arrow and NumPy."""
