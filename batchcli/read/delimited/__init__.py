"""CSV and its dialects: detecting the layout, cutting records, and scanning them."""
