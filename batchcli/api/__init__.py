"""The library: the commands as functions, datasets, samplers and the DataLoader."""
