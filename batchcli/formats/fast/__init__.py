"""Between the kernel and Arrow: what the kernel is given, and when. `Tuning.fast_paths` turns it all off."""
