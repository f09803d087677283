"""Holdouts: which rows belong to which split. That depends on the seed, and never on the epoch or the sampler.

A rule is a module of this package, and a line in `HOLDOUTS`. Its function takes the keys, the splits' sizes and an
`Rng`, and gives each row's split.
"""

from typing import Any

from batchcli.core.options import loaded
from batchcli.core.record import record


@record
class HoldoutRule:
    assign: str  # module:name
    is_random: bool = False
    stratifies: bool = False

    def load(self) -> Any:
        return loaded(__name__, self.assign)


HOLDOUTS = {
    "random": HoldoutRule("random:assign_at_random", is_random=True, stratifies=True),
    "source": HoldoutRule("source:assign_in_order"),
}
