"""Finds the records that were not valid in their encoding, or that a dialect cannot cut."""

from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.messages import flag
from batchcli.formats.text.dialect import FILLER, STAND_IN
from batchcli.formats.text.encodings import readable
from batchcli.formats.text.records import Fault, Records


def undecodable(records: Records, encoding: str) -> dict[int, Fault]:
    """The records that were not valid in their encoding, and so are not valid UTF-8 now."""
    data = text.bytes_of(records.text)
    if data.max(initial=0) < 0x80:
        return {}
    try:
        text.check_utf8(records.text)
    except pa.ArrowInvalid:
        raw = records.text.view(pa.large_binary()).to_pylist()
        faults = map(partial(_encoding_fault, encoding), raw, records.lines.tolist())
        return {at: fault for at, fault in enumerate(faults) if fault}
    return {}


def _encoding_fault(encoding: str, record: bytes, line: int) -> Fault | None:
    try:
        record.decode()
    except UnicodeDecodeError as error:
        line += len(record[: error.start + 1].splitlines()) - 1
        byte = ord(readable(record[error.start : error.start + 3], encoding)[0]) & 0xFF
        cause = f"byte 0x{byte:02x} is not valid {encoding.upper()}"
        return Fault(line, cause, f"{flag('--encoding')} names another encoding", is_bad_byte=True)
    return None


def holding_stand_ins(records: Records) -> dict[int, Fault]:
    """With a delimiter of several characters, those that hold a byte which is to stand for it."""
    data, starts, _ = records.layout()
    found = np.searchsorted(starts, text.where((data == STAND_IN) | (data == FILLER)), side="right") - 1
    cause = "the control characters 0x1e and 0x1f can't be read beside a delimiter of several characters"
    return {at: Fault(int(records.lines[at]), cause) for at in np.unique(found).tolist()}
