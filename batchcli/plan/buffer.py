"""The approximate shuffle of a stream. Its order does not depend on how many rows arrive at a time."""

import numpy as np

from batchcli.core.arrays import Ints, sort_by_code
from batchcli.plan.rng import Purpose, Rng


class ShuffleBuffer:
    """Once it is full, each row that arrives takes the place of one drawn at random, which leaves."""

    def __init__(self, size: int, rng: Rng) -> None:
        self._size, self._chance, self._draws = size, rng, rng.stream(Purpose.BUFFER)
        self._filling: list[Ints] = [np.empty(0, np.int64)]
        self._count = 0

    def _slots(self) -> Ints:
        if len(self._filling) > 1:
            self._filling = [np.concatenate(self._filling)]
        return self._filling[0]

    def exchange(self, rows: Ints) -> Ints:
        if room := min(self._size - self._count, len(rows)):
            self._filling.append(rows[:room])
            self._count += room
            rows = rows[room:]
        if not len(rows):
            return rows
        slots, drawn = (
            self._slots(),
            (self._draws.random_raw(len(rows)) % np.uint64(self._size)).astype(np.int64),
        )
        # A slot that is drawn again gives up the row that took it last.
        order = sort_by_code(drawn)
        is_again = drawn[order[1:]] == drawn[order[:-1]]
        leaving: Ints = slots[drawn]
        leaving[order[1:][is_again]] = rows[order[:-1][is_again]]
        last = order[np.append(~is_again, True)]
        slots[drawn[last]] = rows[last]
        return leaving

    def rest(self) -> Ints:
        """An input that fits in the buffer thus gets the very order of a plain --shuffle."""
        return self._slots()[self._chance.permutation(Purpose.SHUFFLE, self._count)]
