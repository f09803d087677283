"""The fast paths, which hand Arrow's buffers to the C kernel. `Tuning.fast_paths` turns them all off.

A fast path has no rules of its own. It declines whatever needs a decision or a message, and the general path takes it.
"""
