"""Our own shard folders."""
