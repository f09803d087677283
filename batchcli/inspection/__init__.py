"""`inspect`: the facts about a table or a shard folder, and their three forms: text, JSON and a picture."""
