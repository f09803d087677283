"""A shard folder and its manifest. It appears whole or not at all, and a later run can resume it."""
