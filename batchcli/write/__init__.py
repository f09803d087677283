"""The assemble and write stages: encoded rows become whole batches, and go to a sink."""
