"""Reads inputs: learns the columns, their types and the row count, then hands out chunks of rows."""
