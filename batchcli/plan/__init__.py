"""The select and plan stages: which rows take part, which split each belongs to, and which batch.

An epoch is planned in three steps. A drawer (`drawing.py`) chooses its rows and their order, a cutter (`cutting.py`)
divides those rows into batches, and `ranks.py` evens the batches out. Any drawer works with any cutter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from batchcli.core.options import load_reference

# Takes a topic and a note. Each topic is noted once for a split, in the first epoch that calls for it.
Say = Callable[[str, str], None]

NO_ROWS = "the input has no rows, so there are no batches"


class PlanStep(NamedTuple):
    """A drawer or a cutter. Its class is imported only by the runs that use it."""

    reference: str  # module:name, within this package
    row_bytes: int  # the most memory that the step takes for each drawn row

    def load(self) -> Any:
        return load_reference("batchcli.plan", self.reference)


DRAWERS = {
    "sequential": PlanStep("drawing:Drawer", 12),
    "random": PlanStep("drawing:RandomDrawer", 16),
    "weighted": PlanStep("resampling:WeightedDrawer", 48),
    "balanced": PlanStep("resampling:BalancedDrawer", 0),
    "stratified": PlanStep("resampling:StratifiedDrawer", 48),
    "mixed": PlanStep("mixing:MixedDrawer", 16),
    "mixed_by_tokens": PlanStep("mixing:TokenMixDrawer", 48),
    "drawn": PlanStep("drawing:DrawnBefore", 12),
}
CUTTERS = {
    "in_order": PlanStep("cutting:Cutter", 0),
    "stratified": PlanStep("regrouping:StratifiedCutter", 32),
    "grouped": PlanStep("regrouping:GroupedCutter", 16),
    "bucketed": PlanStep("regrouping:BucketedCutter", 48),
    "packed": PlanStep("packing:PackedCutter", 64),
}


class HoldoutRule(NamedTuple):
    """A way to assign rows to splits.

    Its function takes the keys, the splits' sizes and the options. It returns each row's split, or -1 for none.
    """

    reference: str  # module:name, within this package
    how: str  # completes "it cuts ..." in a message
    heeds: tuple[str, ...]  # which of --stratify and --group it can honour
    is_random: bool = False

    def load(self) -> Any:
        return load_reference("batchcli.plan", self.reference)


HOLDOUTS = {
    "random": HoldoutRule("holdouts:assign_by_seed", "at random", ("stratify", "group"), is_random=True),
    "source": HoldoutRule("holdouts:assign_in_order", "in file order", ("group",)),
    "hash": HoldoutRule("hashing:assign_by_hash", "by each row alone", ("group",)),
    "time": HoldoutRule("times:assign_by_time", "in time order", ()),
    "series": HoldoutRule("series:assign_within_series", "in time order", ()),
}
# The rules in time are chosen by --time instead.
SPLIT_ORDERS = [name for name in HOLDOUTS if name not in ("time", "series")]
