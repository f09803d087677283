"""`inspect`: the facts about a table or a shard folder."""
