"""The four groups of options, with their defaults and rules. `--help` loads them, so no NumPy here."""
