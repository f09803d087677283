"""Rows drawn in proportion to a column."""

from collections.abc import Iterator

import numpy as np

from batchcli.core.arrays import Floats, Ints
from batchcli.core.errors import InputError
from batchcli.core.messages import counted, flag, quoted
from batchcli.plan import foreign
from batchcli.plan.notes import Notice
from batchcli.plan.rng import Purpose, Rng, locate, ordered_bits, stable_argsort, units
from batchcli.plan.samplers.base import Sampling


class WeightedSampling(Sampling):
    @property
    def _weights(self) -> Floats:
        assert self.keys.weights is not None
        return self.keys.weights

    def count_draws(self) -> int:
        most, wanted = int(np.count_nonzero(self._weights)), self.options.num_samples
        if not most:
            column = quoted(self.options.weights)
            raise InputError(f"{flag('--weights')}: every weight in {column} is 0, so no row can be drawn")
        if self.options.with_replacement:
            return wanted or self.keys.rows
        if (wanted or 0) > most:
            why = ": the others have weight 0" if most < self.keys.rows else ""
            raise InputError(
                f"only {counted(most, 'row')} can be drawn without replacement, not {wanted:,}{why}"
            )
        if (wanted or most) == most:
            self.say(
                Notice.WEIGHTS,
                "every row with a weight is drawn once, so the weights change the order but not the "
                f"mix; {flag('--replacement')} changes that",
            )
        return wanted or most

    def draw(self, rng: Rng) -> Ints:
        weights, candidates = self._weights, np.flatnonzero(self._weights)
        if self.options.with_replacement:
            # Scaled, so that huge weights do not overflow their sum.
            running = np.cumsum(weights[candidates] / weights.max())
            found = locate(running, units(rng.words(Purpose.DRAW, self.draws)) * running[-1], "right")
            return candidates[np.minimum(found, len(candidates) - 1)]
        # Each row runs an exponential race at the speed of its weight.
        with np.errstate(divide="ignore"):
            times = np.log(-np.log1p(-units(rng.words(Purpose.DRAW, len(candidates)))))
            times -= np.log(weights[candidates])
        return candidates[stable_argsort(ordered_bits(times))[: self.draws]]

    def foreign_draws(self, seed: int) -> Iterator[Ints]:
        how = self._weights, self.draws, self.options.with_replacement
        return foreign.torch_passes(
            seed, self.options.epoch_range.start, lambda it: foreign.torch_weighted_rows(it, *how)
        )
