"""`inspect`: the facts about a table, a shard folder, or the files that a manifest lists."""
