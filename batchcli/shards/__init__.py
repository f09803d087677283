"""The files that a run writes: their names, their manifest, and how they come to appear whole or not at all."""
