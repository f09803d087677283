"""An array of every Arrow type, with the JSON that it should give."""

import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa

ID = uuid.UUID("12345678-9abc-def0-1234-56789abcdef0")
POINT = pa.struct([("x", pa.float64()), ('say "hi"', pa.string())])


def _sample(type, values, written=None):
    """The middle row is always null."""
    first, last = values
    written = written or values
    return pa.array([first, None, last], type), [written[0], None, written[1]]


def _stored(type, storage, values, written):
    array, json = _sample(storage, values, written)
    return pa.ExtensionArray.from_storage(type, array), json


SAMPLES = {
    "null": _sample(pa.null(), [None, None]),
    "bool": _sample(pa.bool_(), [True, False]),
    "int8": _sample(pa.int8(), [-128, 127]),
    "uint16": _sample(pa.uint16(), [0, 65535]),
    "int64": _sample(pa.int64(), [-(2**63), 2**53 + 1]),
    "uint64": _sample(pa.uint64(), [0, 2**64 - 1]),
    "float16": _sample(pa.float16(), [np.float16(1), np.float16(0.5)], [Decimal("1.0"), Decimal("0.5")]),
    "float32": _sample(pa.float32(), [0.1, 3.0], [Decimal("0.1"), Decimal("3.0")]),
    "float64": _sample(pa.float64(), [-0.0, 1e300], [Decimal("-0.0"), Decimal("1e+300")]),
    "decimal": _sample(
        pa.decimal128(38, 18), [Decimal("12345678901234567890.123456789012345678"), Decimal("0E-18")]
    ),
    "decimal256": _sample(pa.decimal256(50, 9), [Decimal("1E-9"), Decimal("-1.500000000")]),
    "string": _sample(pa.string(), ['a"\\\n\x00\x1b\x7f\x85\u2028', "汉字, 🙂"]),
    "large_string": _sample(pa.large_string(), ["", "b"]),
    "string_view": _sample(pa.string_view(), ["short", "longer than twelve bytes"]),
    "binary": _sample(pa.binary(), [b"\xff", b"\x00\x01"], ["/w==", "AAE="]),
    "binary_view": _sample(pa.binary_view(), [b"", b"abc"], ["", "YWJj"]),
    "fixed_binary": _sample(pa.binary(3), [b"abc", b"\xff\xfe\xfd"], ["YWJj", "//79"]),
    "date": _sample(pa.date32(), [dt.date(1, 1, 1), 3_000_000], ["0001-01-01", "+010183-09-21"]),
    "time": _sample(pa.time64("ns"), [1, 86_399 * 10**9], ["00:00:00.000000001", "23:59:59.000000000"]),
    "time_ms": _sample(pa.time32("ms"), [1, 1000], ["00:00:00.001", "00:00:01.000"]),
    "timestamp": _sample(
        pa.timestamp("ns"), [1, -1], ["1970-01-01T00:00:00.000000001", "1969-12-31T23:59:59.999999999"]
    ),
    "zoned": _sample(
        pa.timestamp("ms", "Asia/Tokyo"),
        [0, 10**15],
        ["1970-01-01T00:00:00.000Z", "+033658-09-27T01:46:40.000Z"],
    ),
    "duration": _sample(pa.duration("ms"), [-1500, 7], ["-PT1.500S", "PT0.007S"]),
    "list": _sample(pa.list_(pa.int32()), [[1, None], []]),
    "large_list": _sample(pa.large_list(pa.list_(pa.string())), [[["a"], None, []], [["b", "c"]]]),
    "list_view": _sample(pa.list_view(pa.int8()), [[1, 2], [3]]),
    "fixed_list": _sample(pa.list_(pa.string(), 2), [["a", None], ["c", "d"]]),
    "struct": _sample(
        POINT,
        [{"x": 1.0, 'say "hi"': "a"}, {}],
        [{"x": Decimal("1.0"), 'say "hi"': "a"}, {"x": None, 'say "hi"': None}],
    ),
    "map": _sample(
        pa.map_(pa.string(), pa.int8()), [[("k", 1), ("k", None)], []], [[["k", 1], ["k", None]], []]
    ),
    "dictionary": _sample(pa.dictionary(pa.int8(), pa.string()), ["b", "a"]),
    "nested_dictionary": _sample(pa.list_(pa.dictionary(pa.int32(), pa.string())), [["b", "a"], ["a"]]),
    "uuid": _stored(pa.uuid(), pa.binary(16), [ID.bytes, bytes(16)], [str(ID), str(uuid.UUID(int=0))]),
    "json": _stored(pa.json_(), pa.string(), ['{"a":1}', "2"], [{"a": 1}, 2]),
    "bool8": _stored(pa.bool8(), pa.int8(), [1, 0], [True, False]),
    "tensor": _stored(
        pa.fixed_shape_tensor(pa.int8(), [2, 2]),
        pa.list_(pa.int8(), 4),
        [[1, 2, 3, 4], [5, 6, 7, 8]],
        [[[1, 2], [3, 4]], [[5, 6], [7, 8]]],
    ),
}
