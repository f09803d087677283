"""A shuffle, or rows drawn with equal chances."""

from collections.abc import Iterator

import numpy as np

from batchcli.core.arrays import Ints
from batchcli.plan.rng import Purpose, Rng, narrowed
from batchcli.plan.samplers.base import Sampling


class RandomSampling(Sampling):
    def draw(self, rng: Rng) -> Ints:
        """Without replacement: the start of the epoch's shuffle, and of further ones if that is not enough."""
        count, draws = self.keys.rows, self.draws
        if self.options.with_replacement:
            return (rng.words(Purpose.DRAW, draws) % np.uint64(count)).astype(np.int64)
        passes = -(-draws // count)
        if passes == 1:
            return narrowed(rng.permutation(Purpose.SHUFFLE, count))[:draws]
        words = rng.words(Purpose.SHUFFLE, passes * count)
        return np.argsort(words.reshape(passes, count), axis=1, kind="stable").ravel()[:draws]

    def foreign_draws(self, seed: int) -> Iterator[Ints]:
        from batchcli.plan import foreign

        options, count, first = self.options, self.keys.rows, self.options.epoch_range.start
        if options.deals_rows:
            return foreign.distributed_shuffles(seed, count, first)
        if not options.resamples:
            return foreign.shuffles(options.rng, seed, count, first)
        return foreign.torch_passes(
            seed, first, lambda it: foreign.torch_random_rows(it, count, self.draws, options.with_replacement)
        )
