"""The source stage: finds the inputs, learns their columns, types and row count, and hands out chunks of rows."""
