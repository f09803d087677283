"""The hot loops in C, and their Python face. It knows NumPy's arrays and nothing of Arrow's.

The kernel has no rules of its own. A function returns None for what it declines, and the general path then runs.
"""
