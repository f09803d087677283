"""What the formats that declare their types share."""
