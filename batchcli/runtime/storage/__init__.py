"""Access to files, on a local disk or behind a URL."""
