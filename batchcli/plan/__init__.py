"""The select and plan stages: which rows take part, which split each belongs to, and which batch.

An epoch is planned in three steps. A drawer (`drawing.py`) chooses its rows and their order, a cutter (`cutting.py`)
divides those rows into batches, and `ranks.py` evens the batches out. Any drawer works with any cutter.
"""

from collections.abc import Callable

# Takes a topic and a note. Each topic is noted once for a split, in the first epoch that calls for it.
Say = Callable[[str, str], None]

NO_ROWS = "the input has no rows, so there are no batches"
