"""The fast paths. None has rules of its own, and `Tuning.fast_paths` turns them all off."""
