"""Malformed records, which stop the run, or with --rejects are set aside whole."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from batchcli.core import prices, text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.budget import Budget
from batchcli.core.errors import InputError
from batchcli.core.messages import flag
from batchcli.core.record import record
from batchcli.formats.text.encodings import EncodedText, check_encoding, decode_with_bad_bytes
from batchcli.formats.text.records import FILLER, STAND_IN, Fault, Records


@record
class Rejected:
    """A malformed record, with its place and its fault."""

    file: str
    fault: Fault
    record: str
    rows_before: int  # the good rows before it, in the block, file or table whose list it is in

    @property
    def summary(self) -> str:
        return f"{self.file}, line {self.fault.line}: {self.fault.cause}"

    def after(self, rows: int) -> "Rejected":
        """Return the same record, placed after so many more good rows."""
        return replace(self, rows_before=self.rows_before + rows)

    def error(self) -> InputError:
        """Return the error that stops a run at this record."""
        ways_out = (self.fault.way_out, f"{flag('--rejects FILE')} sets bad records aside")
        return InputError(self.summary, ", and ".join(filter(None, ways_out)))


def set_aside(
    file: str, encoding: str, records: Records, faults: Mapping[int, Fault], is_row: Mask
) -> list[Rejected]:
    """Return the faulty records of a block, in order. `faults` and `is_row` are by position among `records`."""
    rows_before = np.cumsum(is_row)
    rejected = []
    for position, fault in sorted(faults.items()):
        written = decode_with_bad_bytes(records.bytes_at(position), encoding)
        rejected.append(Rejected(file, fault, written, int(rows_before[position])))
    return rejected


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


def reserve_rejected(rejected: Sequence[Rejected], budget: Budget) -> None:
    """Reserve memory for bad records, which stay in memory until the scan is over."""
    if rejected:
        size = sum(sys.getsizeof(bad_record.record) for bad_record in rejected)
        budget.reserve(prices.bad_records(rejected[0].file, len(rejected), size, rejected[-1].fault.line))


def kept_row_ids(rows: int, rejected: Sequence[Rejected]) -> Ints:
    """Return the source row number of each good row. A rejected record uses up a number too."""
    positions = np.arange(rows, dtype=np.int64)
    rows_before = [bad_record.rows_before for bad_record in rejected]
    return positions + np.searchsorted(rows_before, positions, side="right")


def find_reserved_bytes(records: Records) -> dict[int, Fault]:
    """Return a fault, by position, for each record that holds a byte which has to stand for a long delimiter."""
    data, starts = records.locate_starts()
    reserved = text.true_positions((data == STAND_IN) | (data == FILLER))
    positions = np.unique(np.searchsorted(starts, reserved, side="right") - 1)
    cause = "the control characters 0x1e and 0x1f can't be read beside a delimiter of several characters"
    return {position: Fault(int(records.lines[position]), cause) for position in positions.tolist()}
