"""--stream: one pass in constant memory, in which each batch leaves as soon as its rows have arrived."""
