"""The gather stage: encodes rows, and puts them in the order of the plan, in memory or through spill files."""
