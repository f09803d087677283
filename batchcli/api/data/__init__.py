"""Datasets and samplers, under the names that `torch.utils.data` gives them."""
