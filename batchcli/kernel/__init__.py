"""The inner loops in C, and their Python wrappers, which work on NumPy arrays and know nothing of Arrow.

The kernel has no rules of its own. A function returns None for input that it declines, and the general path then runs.
"""
