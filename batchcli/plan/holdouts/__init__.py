"""Holdouts: which rows belong to which split. That depends on the seed, and never on the epoch or the sampler.

A rule is a module of this package, and a line in `HOLDOUTS`. Its function takes the keys, the splits' sizes and the
options, and gives each row's split, or -1 for a row that is in none.
"""

from typing import Any

from batchcli.core.options import load_reference
from batchcli.core.record import record


@record
class HoldoutRule:
    assign: str  # module:name
    how: str  # it cuts, for messages
    heeds: tuple[str, ...]  # of --stratify and --group
    is_random: bool = False

    def load(self) -> Any:
        return load_reference(__name__, self.assign)


HOLDOUTS = {
    "random": HoldoutRule("random:assign_by_seed", "at random", ("stratify", "group"), is_random=True),
    "source": HoldoutRule("source:assign_in_order", "in file order", ("group",)),
    "hash": HoldoutRule("hashed:assign_by_hash", "by each row alone", ("group",)),
    "time": HoldoutRule("time:assign_by_time", "in time order", ()),
}
# That one is chosen by naming its column.
SPLIT_ORDERS = [it for it in HOLDOUTS if it != "time"]
