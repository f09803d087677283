"""The encode and gather stages: they put rows in plan order, in memory or through spill files, and know no format."""
