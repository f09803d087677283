"""JSON Lines, JSON arrays of records, and tables inside one JSON object."""
