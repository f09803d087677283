"""Passes that encode a whole table, on threads or on a cluster."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from batchcli.core.arrays import Mask
from batchcli.core.context import Context
from batchcli.core.notes import Changes
from batchcli.core.passes import cluster_sections
from batchcli.gather.encode import EncodedTable, RowFilter

Share = TypeVar("Share")
Result = TypeVar("Result")


class Passes:
    """After each, it makes sure that the inputs are unchanged, and says what it found that no earlier one did."""

    def __init__(self, table: EncodedTable, context: Context) -> None:
        self.table, self.context = table, context
        self._reported = Changes()

    def run(
        self,
        stage: str,
        share_of: Callable[[range], Share | None],
        task: Callable[[Share, Changes, Context], Result],
    ) -> list[Result]:
        """`task` gets the whole table's share, or on a cluster, that of each section that has one."""
        context, source, changes, results = self.context, self.table.source, Changes(), []
        context.begin(stage, source.rows, "rows")
        spans = cluster_sections(source, context) if context.cluster else [range(source.rows)]
        shares = [(span, share) for span in spans if (share := share_of(span)) is not None]
        if context.cluster:
            outcomes = context.spread(partial(_with_changes, task), (share for _, share in shares))
            for (span, _), (result, found) in zip(shares, outcomes, strict=True):
                results.append(result)
                changes.add(found)
                context.advance(len(span))
        else:
            results = [task(share, changes, context) for _, share in shares]
        self.end(changes)
        return results

    def check(self, wanted: Mask | None) -> None:
        """Encodes and keeps nothing, which raises and notes what a real run would."""
        self.run(
            "encoding",
            lambda span: (span, None if wanted is None else wanted[span.start : span.stop]),
            partial(_discard, self.table),
        )

    def end(self, changes: Changes) -> None:
        self.table.check_unchanged()
        changes.report(self.context, self._reported)
        self._reported.add(changes)


def by_mask(wanted: Mask | None, first_row: int = 0) -> RowFilter | None:
    return None if wanted is None else lambda start, stop: wanted[start - first_row : stop - first_row]


def _with_changes(
    task: Callable[[Share, Changes, Context], Result], share: Share, context: Context
) -> tuple[Result, Changes]:
    changes = Changes()
    return task(share, changes, context), changes


def _discard(
    table: EncodedTable, share: tuple[range, Mask | None], changes: Changes, context: Context
) -> None:
    span, wanted = share
    deque(table.rows(span, by_mask(wanted, span.start), changes, context), maxlen=0)
