"""The select and plan stages: which rows take part, and in which batch. Only `columns` reads the table."""
