"""Reads a shard folder back batch by batch, in the order in which `split` would have streamed it."""
