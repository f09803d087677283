"""Malformed records: they stop the run, or with --rejects are set aside whole."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from batchcli.core.arrays import Ints, Mask
from batchcli.core.budget import Budget
from batchcli.core.errors import InputError
from batchcli.core.messages import flag
from batchcli.core.record import record
from batchcli.formats.text.encodings import EncodedText, readable
from batchcli.formats.text.records import Fault, Records
from batchcli.formats.text.validation import check_encoding

_BYTES_EACH = 800


@record
class Rejected:
    file: str
    fault: Fault
    record: str
    rows_before: int  # good rows, in whatever holds this record

    @property
    def summary(self) -> str:
        return f"{self.file}, line {self.fault.line}: {self.fault.cause}"

    def after(self, rows: int) -> "Rejected":
        return replace(self, rows_before=self.rows_before + rows)

    def error(self) -> InputError:
        ways = (self.fault.way_out, f"{flag('--rejects FILE')} sets bad records aside")
        return InputError(self.summary, ", and ".join(filter(None, ways)))


def check_rejected(source: EncodedText, rejected: Sequence[Rejected], is_strict: bool) -> None:
    """Raise the error for the first bad record that may not be set aside. If `is_strict`, none may."""
    for bad_record in rejected:
        fault = bad_record.fault
        if fault.is_bad_byte and source.is_assumed:
            check_encoding(source, fault, bad_record.record.encode(errors="surrogateescape"))
        if not is_strict:
            continue
        if fault.is_bad_byte and not source.is_marked:
            fault = replace(fault, way_out=f"{flag('--encoding')} names another encoding")
        raise replace(bad_record, fault=fault).error()


def set_aside(
    file: str, encoding: str, records: Records, faults: Mapping[int, Fault], is_row: Mask
) -> list[Rejected]:
    """`faults` and `is_row` are by position among `records`."""
    rows_before = np.cumsum(is_row)
    return [
        Rejected(file, fault, readable(records.raw(at), encoding), int(rows_before[at]))
        for at, fault in sorted(faults.items())
    ]


def held(rejected: list[Rejected], budget: Budget) -> list[Rejected]:
    """They stay in memory until the scan is over."""
    if rejected:
        size = sum(sys.getsizeof(it.record) + _BYTES_EACH for it in rejected)
        budget.hold(
            size,
            f"{rejected[0].file}: the bad records up to line {rejected[-1].fault.line}",
            "mend their cause",
        )
    return rejected


def kept_row_ids(rows: int, rejected: Sequence[Rejected]) -> Ints:
    """The good rows' source row numbers. A rejected record keeps its own."""
    positions = np.arange(rows, dtype=np.int64)
    return positions + np.searchsorted([it.rows_before for it in rejected], positions, side="right")
