"""Every row once, with the rows of a group in one batch."""

from collections.abc import Iterator

import numpy as np

from batchcli.core.arrays import Ints, sort_by_code
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, quoted
from batchcli.core.plan import Batches
from batchcli.plan.caps import by_group, packed
from batchcli.plan.keys import Keys
from batchcli.plan.notes import Say
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Rng
from batchcli.plan.samplers.base import Sampling


class GroupedSampling(Sampling):
    def __init__(self, keys: Keys, options: OrderOptions, say: Say) -> None:
        self.whole_groups = keys.groups
        super().__init__(keys, options, say)

    def batches(self, orders: Iterator[Ints], shuffle: Rng | None) -> tuple[Batches, int]:
        assert self.keys.groups
        units = by_group(self.keys.groups, shuffle)
        if self.fits is not None:
            units = units.take(np.flatnonzero(self.fits[units.rows[units.bounds[:-1]]]))
        if (partitions := self.keys.partitions) is not None:
            codes = partitions[units.rows]
            firsts = codes[units.bounds[:-1]]
            for row in units.rows[codes != np.repeat(firsts, units.sizes)][:1]:
                name = quoted(self.keys.groups.name_of(int(self.keys.groups.codes[row])))
                raise InputError(
                    f"group {name} has several values of {flag('--partition-by')}, so no batch can hold it"
                )
            units = units.take(sort_by_code(firsts))
        return packed(units, self.caps), len(units.rows)
