"""--mix: the drawers that take rows from each input in its share of the rows, or of the tokens."""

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


class _InputsDrawer(Drawer):
    """Draws from each input of --mix on its own.

    Without replacement, each input is an endless stream of passes over its rows, which goes on from epoch to epoch.
    With replacement, each draw is from the whole input. --weights sets the chances within an input.
    """

    def __init__(self, keys: Keys, options: OrderOptions, say: Say, usable: Mask | None = None) -> None:
        super().__init__(keys, options, say)
        assert keys.sources
        self._sources = keys.sources
        shares = options.mix_shares
        rows = sort_by_code(self._sources.codes, None if usable is None else np.flatnonzero(usable))
        self._usable_count = len(rows)
        if keys.weights is not None:
            rows = rows[keys.weights[rows] > 0]
        source_sizes = np.bincount(self._sources.codes[rows], minlength=len(shares))
        self._members = np.split(rows, bounds_of(source_sizes)[1:-1])
        for name, share, members in zip(self._sources.names, shares, self._members, strict=True):
            if share and not len(members):
                which = "rows" if keys.weights is None else f"rows with {flag('--weights')} above 0"
                raise InputError(f"{flag('--mix')}: {name} has no {which} to train on; give it a weight of 0")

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
        sources = self._sources.codes[rows]
        input_count = len(self._members)
        draws = np.bincount(sources, minlength=input_count).tolist()
        parts = [
            self._describe(source, draws[source], len(rows))
            for source in range(min(input_count, _MOST_NAMED))
        ]
        options = self.options
        if self.keys.lengths is not None and (
            options.max_tokens or options.tokenizer or options.counts_tokens
        ):
            tokens = np.bincount(sources, self.keys.lengths[rows], input_count)
            total = max(tokens.sum(), 1)
            parts = [
                f"{part} and {token_count / total:.1%} of its tokens"
                for part, token_count in zip(parts, tokens, strict=False)
            ]
        if input_count > _MOST_NAMED:
            parts.append(f"and {input_count - _MOST_NAMED:,} more")
        self.say("mix", f"{flag('--mix')} takes from {'; '.join(parts)}")

    def _describe(self, source: int, draws: int, all_draws: int) -> str:
        size = len(self._members[source])
        may_repeat = draws > size or (draws > 0 and self.options.with_replacement)
        amount = f"{counted(draws, 'draw')} from" if may_repeat else f"{draws:,} of"
        share = draws / max(all_draws, 1)
        return f"{self._sources.names[source]}: {amount} its {counted(size, 'row')}, {share:.1%} of the epoch"


class MixedDrawer(_InputsDrawer):
    """Gives each input its share of an epoch's rows. The inputs take turns, in the same pattern in every epoch."""

    def __init__(self, keys: Keys, options: OrderOptions, say: Say, usable: Mask | None = None) -> None:
        super().__init__(keys, options, say, usable)
        self._turns = assign_turns(options.mix_shares, options.sample_count or self._usable_count)
        self._turn_counts: list[int] = np.bincount(self._turns, minlength=len(self._members)).tolist()

    def draw(self, rng: Rng) -> Ints:
        """Draw each input's share of the rows, and put those rows at that input's turns."""
        stream = rng.stream(Purpose.DRAW)
        rows_by_input = [np.empty(0, np.int64)]
        for source, count in enumerate(self._turn_counts):
            if not count:
                continue
            if self.options.with_replacement:
                places = self._pick_places(source, stream.random_raw(count))
            else:
                places = self._continue_passes(source, rng.epoch * count, count)
            rows_by_input.append(self._members[source][places])
        rows = np.empty(len(self._turns), np.int64)
        rows[sort_by_code(self._turns)] = np.concatenate(rows_by_input)
        return rows


class TokenMixDrawer(_InputsDrawer):
    """Gives each input its share of an epoch's tokens, to within one row, at every point of the epoch.

    An epoch has as many tokens as all inputs together. A row belongs to the epoch in which its first token falls.
    """

    def __init__(self, keys: Keys, options: OrderOptions, say: Say, usable: Mask | None = None) -> None:
        super().__init__(keys, options, say, usable)
        assert keys.lengths is not None
        self._lengths = [keys.lengths[members] for members in self._members]
        total = sum(int(lengths.sum()) for lengths in self._lengths)
        self._quotas = [math.ceil(share * total) for share in options.mix_shares]
        for name, share, lengths in zip(self._sources.names, options.mix_shares, self._lengths, strict=True):
            if share and not lengths.any():
                raise InputError(f"{flag('--mix')}: {name} has no tokens to train on; give it a weight of 0")

    @staticmethod
    def most_draws(keys: Keys, options: OrderOptions) -> int | None:
        """An input of short rows needs many draws for its share. Its stream is made in whole passes."""
        assert keys.sources and keys.lengths is not None
        count = len(keys.sources.names)
        rows = np.bincount(keys.sources.codes, minlength=count)
        tokens = np.bincount(keys.sources.codes, keys.lengths, count)
        passes = np.array(options.mix_shares, np.float64) * tokens.sum() / np.maximum(tokens, 1)
        return int(((passes + 1) * rows)[tokens > 0].sum())

    def draw(self, rng: Rng) -> Ints:
        """Draw rows for each input's quota of tokens, and spread every input evenly over the epoch."""
        stream = rng.stream(Purpose.DRAW)
        rows_by_input = []
        turn_times = []
        for source, quota in enumerate(self._quotas):
            if not quota:
                continue
            if self.options.with_replacement:
                places = self._pick_tokens(source, quota, stream)
            else:
                places = self._continue_tokens(source, rng.epoch * quota, quota)
            lengths = self._lengths[source][places]
            rows_by_input.append(self._members[source][places])
            # A row's turn comes when the epoch is as far along as the middle of the row is in its input's share.
            turn_times.append((np.cumsum(lengths) - lengths / 2) / quota)
        return np.concatenate(rows_by_input)[np.argsort(np.concatenate(turn_times), kind="stable")]

    def _continue_tokens(self, source: int, start: int, count: int) -> Ints:
        """Return the rows of one input's endless stream whose first token is among `count` tokens from `start` on."""
        lengths = self._lengths[source]
        pass_tokens = int(lengths.sum())
        passes_done, offset = divmod(start, pass_tokens)
        passes = -(-(offset + count) // pass_tokens)
        places = self._continue_passes(source, passes_done * len(lengths), passes * len(lengths))
        first, stop = bounds_of(lengths[places])[:-1].searchsorted([offset, offset + count])
        return places[first:stop]

    def _pick_tokens(self, source: int, count: int, stream: np.random.BitGenerator) -> Ints:
        """Return draws with replacement from one input, up to the first that brings their tokens to `count`."""
        lengths = self._lengths[source]
        rounds = []
        missing = count
        while missing > 0:
            likely_draws = missing * len(lengths) // int(lengths.sum()) + 1
            rounds.append(self._pick_places(source, stream.random_raw(likely_draws)))
            missing -= int(lengths[rounds[-1]].sum())
        places = np.concatenate(rounds)
        return places[: bounds_of(lengths[places]).searchsorted(count)]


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
    turns_taken = [0] * len(shares)
    waiting_by_due_row = sorted(
        (-(-period // (weight * steps)), source) for source, weight in enumerate(weights) if weight
    )
    due_by_deadline: list[tuple[int, int]] = []
    for row in range(1, len(pattern) + 1):
        while waiting_by_due_row and waiting_by_due_row[0][0] <= row:
            _, source = heapq.heappop(waiting_by_due_row)
            deadline = (turns_taken[source] * steps + steps - 1) * period // (weights[source] * steps)
            heapq.heappush(due_by_deadline, (deadline, source))
        _, source = heapq.heappop(due_by_deadline)
        slots[row - 1] = source
        turns_taken[source] += 1
        next_due = -(-(turns_taken[source] * steps + 1) * period // (weights[source] * steps))
        heapq.heappush(waiting_by_due_row, (next_due, source))
    return np.tile(pattern, -(-count // max(len(pattern), 1)))[:count]
