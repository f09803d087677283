"""What the cells of a text file look like, and the values that they stand for."""
