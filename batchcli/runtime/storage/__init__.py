"""Files wherever they are: on a local disk, or behind a URL."""
