"""--mix: the drawer that takes rows from each input in its share."""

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
from batchcli.plan import Say
from batchcli.plan.drawing import Drawer
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.resampling import pick_by_weight, race_by_weight
from batchcli.plan.rng import Purpose, Rng, Words, stable_argsort, to_indices

_MOST_NAMED = 20


class MixedDrawer(Drawer):
    """Lets the inputs take turns, in the same pattern in every epoch.

    Without replacement, each input is an endless stream of passes over its rows, which goes on from epoch to epoch.
    With replacement, each turn is a draw from the whole input. --weights sets the chances within an input.
    """

    def __init__(self, keys: Keys, options: OrderOptions, say: Say, usable: Mask | None = None) -> None:
        super().__init__(keys, options, say)
        assert keys.sources
        self._sources = keys.sources
        shares = options.mix_shares
        rows = sort_by_code(self._sources.codes, None if usable is None else np.flatnonzero(usable))
        self._turns = assign_turns(shares, options.num_samples or len(rows))
        self._turn_counts: list[int] = np.bincount(self._turns, minlength=len(shares)).tolist()
        if keys.weights is not None:
            rows = rows[keys.weights[rows] > 0]
        source_sizes = np.bincount(self._sources.codes[rows], minlength=len(shares))
        self._members = np.split(rows, bounds_of(source_sizes)[1:-1])
        for name, share, members in zip(self._sources.names, shares, self._members, strict=True):
            if share and not len(members):
                which = "rows" if keys.weights is None else f"rows with {flag('--weights')} above 0"
                raise InputError(f"{flag('--mix')}: {name} has no {which} to train on; give it a weight of 0")

    def draw(self, rng: Rng) -> Ints:
        stream = rng.stream(Purpose.DRAW)
        drawn = [np.empty(0, np.int64)]
        for source, count in enumerate(self._turn_counts):
            if not count:
                continue
            if self.options.with_replacement:
                places = self._pick_places(source, stream.random_raw(count))
            else:
                places = self._continue_passes(source, rng.epoch * count, count)
            drawn.append(self._members[source][places])
        rows = np.empty(len(self._turns), np.int64)
        rows[sort_by_code(self._turns)] = np.concatenate(drawn)
        return rows

    def _pick_places(self, source: int, words: Words) -> Ints:
        """Return a place among one input's rows for each random word."""
        members = self._members[source]
        if self.keys.weights is None:
            return to_indices(words, len(members))
        return pick_by_weight(self.keys.weights[members], words)

    def _continue_passes(self, source: int, start: int, count: int) -> Ints:
        """Return `count` items of one input's endless stream from `start` on, as places among its rows."""
        members = self._members[source]
        size = len(members)
        passes_done, offset = divmod(start, size)
        if not self.options.draws_at_random:
            return np.arange(offset, offset + count) % size
        passes = -(-(offset + count) // size)
        stream = Rng(self.options.seed or 0, source).stream(Purpose.MIX)
        stream.advance(passes_done * size)
        words = stream.random_raw(passes * size).reshape(passes, size)
        if self.keys.weights is not None:
            words = race_by_weight(self.keys.weights[members], words)
        orders = (
            list(map(stable_argsort, words)) if size > passes else np.argsort(words, axis=1, kind="stable")
        )
        return np.ravel(orders)[offset : offset + count]

    def report(self, rows: Ints) -> None:
        """Note what each input gives to an epoch."""
        parts = [self._describe(source) for source in range(min(len(self._members), _MOST_NAMED))]
        if self.options.max_tokens and self.keys.lengths is not None:
            tokens = np.bincount(self._turns, self.keys.lengths[rows], len(self._members))
            total = max(tokens.sum(), 1)
            parts = [
                f"{part} and {own / total:.1%} of its tokens"
                for part, own in zip(parts, tokens, strict=False)
            ]
        if len(self._members) > _MOST_NAMED:
            parts.append(f"and {len(self._members) - _MOST_NAMED:,} more")
        self.say("mix", f"{flag('--mix')} takes from {'; '.join(parts)}")

    def _describe(self, source: int) -> str:
        count = self._turn_counts[source]
        size = len(self._members[source])
        may_repeat = count > size or (count > 0 and self.options.with_replacement)
        amount = f"{counted(count, 'draw')} from" if may_repeat else f"{count:,} of"
        share = count / max(len(self._turns), 1)
        return f"{self._sources.names[source]}: {amount} its {counted(size, 'row')}, {share:.1%} of the epoch"


def assign_turns(shares: Sequence[Fraction], count: int) -> NDArray[Any]:
    """Return the input whose turn each of `count` rows is. At every point, each is less than a row from its share.

    This is Tijdeman's answer to the chairman assignment problem: of the inputs that are due, the most urgent goes.
    """
    period = math.lcm(*(share.denominator for share in shares))
    weights = [int(share * period) for share in shares]
    # In steps of 1/steps of a row, an input is due once it is a step behind, and late a step short of a whole row.
    steps = max(2 * len(shares) - 2, 2)
    pattern = np.empty(min(period, count), np.min_scalar_type(len(shares)))
    slots = pattern.data
    taken = [0] * len(shares)
    waiting = sorted(
        (-(-period // (weight * steps)), source) for source, weight in enumerate(weights) if weight
    )
    due: list[tuple[int, int]] = []
    for row in range(1, len(pattern) + 1):
        while waiting and waiting[0][0] <= row:
            _, source = heapq.heappop(waiting)
            deadline = (taken[source] * steps + steps - 1) * period // (weights[source] * steps)
            heapq.heappush(due, (deadline, source))
        _, source = heapq.heappop(due)
        slots[row - 1] = source
        taken[source] += 1
        next_due = -(-(taken[source] * steps + 1) * period // (weights[source] * steps))
        heapq.heappush(waiting, (next_due, source))
    return np.tile(pattern, -(-count // max(len(pattern), 1)))[:count]
