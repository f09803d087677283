"""--mix: rows from each input in its share."""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchcli.core.arrays import Ints, Mask, bounds_of, sort_by_code
from batchcli.core.errors import InputError
from batchcli.core.messages import counted, flag
from batchcli.plan.holdouts.splits import parse_weights
from batchcli.plan.keys import Keys
from batchcli.plan.notes import Notice, Say
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Purpose, Rng, stable_argsort

_MOST_NAMED = 20


class Mixture:
    """Every epoch has the same turns. Each input is an endless stream, of one pass over its rows after another."""

    def __init__(
        self, keys: Keys, fits: Mask | None, lengths: Ints | None, options: OrderOptions, say: Say
    ) -> None:
        assert keys.sources and options.mix
        codes, self._names, shares = keys.sources.codes, keys.sources.names, parse_weights(options.mix)
        rows = sort_by_code(codes, None if fits is None else np.flatnonzero(fits))
        self._members = np.split(rows, bounds_of(np.bincount(codes[rows], minlength=len(shares)))[1:-1])
        for name, share, members in zip(self._names, shares, self._members, strict=True):
            if share and not len(members):
                raise InputError(f"{flag('--mix')}: {name} has no rows to train on; give it a weight of 0")
        self._turns = turns(shares, options.num_samples or len(rows))
        self._counts = np.bincount(self._turns, minlength=len(shares)).tolist()
        self._seed = options.seed if options.shuffle else None
        self._lengths, self._say = lengths if options.max_tokens else None, say

    def draw(self, epoch: int) -> Ints:
        drawn = [
            members[self._places(nth, len(members), epoch * count, count)] if count else members[:0]
            for nth, (members, count) in enumerate(zip(self._members, self._counts, strict=True))
        ]
        self._report(drawn)
        rows = np.empty(len(self._turns), np.int64)
        rows[sort_by_code(self._turns)] = np.concatenate(drawn)
        return rows

    def _places(self, source: int, size: int, start: int, count: int) -> Ints:
        """So much of a source's stream, as places among its rows."""
        done, offset = divmod(start, size)
        if self._seed is None:
            return np.arange(offset, offset + count) % size
        passes, stream = -(-(offset + count) // size), Rng(self._seed, source).stream(Purpose.MIX)
        stream.advance(done * size)
        words = stream.random_raw(passes * size).reshape(passes, size)
        orders = (
            list(map(stable_argsort, words)) if size > passes else np.argsort(words, axis=1, kind="stable")
        )
        return np.ravel(orders)[offset : offset + count]

    def _report(self, drawn: Sequence[Ints]) -> None:
        tokens = [] if self._lengths is None else [int(self._lengths[it].sum()) for it in drawn]
        parts = []
        for nth, (name, count) in enumerate(zip(self._names[:_MOST_NAMED], self._counts, strict=False)):
            part = f"{counted(count, 'row')} ({count / len(self._turns):.1%})"
            if tokens:
                part += f" with {counted(tokens[nth], 'token')} ({tokens[nth] / max(sum(tokens), 1):.1%})"
            parts.append(f"{name} gives {part}, {count / max(len(self._members[nth]), 1):,.2f} times its own")
        others = f"; and {len(drawn) - _MOST_NAMED:,} more" if drawn[_MOST_NAMED:] else ""
        self._say(Notice.MIX, f"in an epoch of {flag('--mix')}, {'; '.join(parts)}{others}")


def turns(shares: Sequence[Fraction], count: int) -> NDArray[Any]:
    """Whose turn each row is. After any number of rows, each source is less than one from its share.

    This is Tijdeman's answer to the chairman assignment problem: of those that are due, the most urgent goes.
    """
    period = math.lcm(*(it.denominator for it in shares))
    weights, fine = [int(it * period) for it in shares], max(2 * len(shares) - 2, 2)
    order = np.empty(min(period, count), np.min_scalar_type(len(shares)))
    # In steps of 1/fine, a source is due once it is a step behind, and late once it is a step short of a row.
    had, slots = [0] * len(shares), order.data
    waiting = sorted((-(-period // (it * fine)), nth) for nth, it in enumerate(weights) if it)
    due: list[tuple[int, int]] = []
    for row in range(1, len(order) + 1):
        while waiting and waiting[0][0] <= row:
            nth = heapq.heappop(waiting)[1]
            heapq.heappush(due, ((had[nth] * fine + fine - 1) * period // (weights[nth] * fine), nth))
        slots[row - 1] = nth = heapq.heappop(due)[1]
        had[nth] += 1
        heapq.heappush(waiting, (-(-(had[nth] * fine + 1) * period // (weights[nth] * fine)), nth))
    return np.tile(order, -(-count // len(order)))[:count]
