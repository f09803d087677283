"""What planning may have to say of an epoch."""

from collections.abc import Callable
from enum import Enum, auto


class Notice(Enum):
    """Each kind is given once, in the first epoch that calls for it."""

    DRAWS = auto()
    WEIGHTS = auto()
    OVERSIZE = auto()
    DROP_LAST = auto()
    NO_BATCHES = auto()
    UNEVEN = auto()
    MAX_BATCHES = auto()
    RESUMED = auto()
    REPLAY = auto()
    MIX = auto()
    PACKS = auto()


Say = Callable[[Notice, str], None]

NO_ROWS = "the input has no rows, so there are no batches"
