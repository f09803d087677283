"""Datasets, samplers and the DataLoader, under the names that `torch.utils.data` gives them."""
