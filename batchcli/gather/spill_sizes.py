"""Sizes the files, frames and windows of a shuffle beyond memory.

Every window reads from every file, so the frames grow as the square of the data, and larger pieces are the cure.
"""

import math

from batchcli.core.budget import SHARD_COPIES, Budget
from batchcli.core.encoded import Unit
from batchcli.core.messages import in_bytes
from batchcli.core.record import record
from batchcli.gather.blocks import check_unit
from batchcli.gather.spill_files import Scatter

_GOOD_FRAME_BYTES = 256 << 10
# A window reads about one frame too many of each file.
_MOST_FRAMES_PER_WINDOW = 3
_FRAME_INDEX_BYTES = 80


@record
class SpillSizes:
    piece: int
    ahead: int  # how many files are written, or windows read, beside the one at hand
    frames_per_window: float

    @classmethod
    def of(cls, data_bytes: int, budget: Budget) -> "SpillSizes":
        good = max(
            budget.tuning.spill_bytes,
            math.isqrt(data_bytes * _GOOD_FRAME_BYTES * _MOST_FRAMES_PER_WINDOW) * (data_bytes > 1 << 30),
        )
        ahead = max(1, min(budget.threads // 2, budget.room // good - 3))
        piece = min(good, budget.room * 7 // 8 // (ahead + 2))
        index_bytes = _FRAME_INDEX_BYTES * (data_bytes / piece) ** 2
        if index_bytes > budget.room // 8:
            # The room at which an eighth of it holds the index.
            enough = int((8 * _FRAME_INDEX_BYTES * (4 * data_bytes) ** 2) ** (1 / 3))
            budget.require(max(enough, budget.room), f"the index of {in_bytes(data_bytes)} of spill files")
        return cls(piece, ahead, min(_MOST_FRAMES_PER_WINDOW, budget.room / 8 / max(index_bytes, 1)))

    def scatter(self, folder: str, rows: int, budget: Budget) -> Scatter:
        return Scatter(
            folder,
            self.piece,
            self.piece / self.frames_per_window / rows,
            budget.tuning.least_frame_bytes,
            self.ahead,
        )

    def windows(self, largest: int, unit: Unit, budget: Budget) -> tuple[int, int]:
        """Their size, and how many to read ahead, beside the assembly of the largest unit."""
        check_unit(unit, largest, 3 * largest, budget)
        room = budget.room * 7 // 8 - max(SHARD_COPIES * largest - budget.work, 0)
        ahead = max(1, min(self.ahead, room // max(largest, self.piece) - 2))
        return min(self.piece, room // (ahead + 2)), ahead
