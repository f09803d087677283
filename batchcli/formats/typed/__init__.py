"""What the formats that declare their types share, such as Parquet, Arrow and NumPy's."""
