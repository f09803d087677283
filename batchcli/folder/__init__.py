"""Where shards go: a folder that appears whole or not at all, and that a later run can resume."""
