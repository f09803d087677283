"""PyTorch's DataLoader as a Unix tool. Only the names listed in `__all__` are public."""

__version__ = "0.1.0"

__all__ = ["__version__"]
