"""What the pipeline needs from a place that keeps rows, and the blocks in which it asks for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from batchcli.plan.plan import Plan


@dataclass(frozen=True)
class Block:
    """One task's share of a plan. `fetch` returns its rows in plan order, and runs on a worker."""

    plan: Plan
    fetch: Callable[[], list[pa.Array]]


class Store(Protocol):
    def put(self, start: int, carried: list[pa.Array]) -> None:
        """Keeps the rows from `start` on. Runs on a worker. A fixed-size binary column holds no nulls."""

    def seal(self) -> None:
        """All rows have been put."""

    def blocks(self, plan: Plan, together: int) -> Iterator[Block]:
        """Cuts a plan into blocks, each of a multiple of `together` batches except the last."""
