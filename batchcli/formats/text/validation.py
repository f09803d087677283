"""Finds the records that were not valid in their encoding."""

from functools import partial

import pyarrow as pa

from batchcli.core import text
from batchcli.core.messages import flag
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
