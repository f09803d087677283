"""The kernel spells floats as orjson does, and reads numerals as Python does."""

from decimal import Decimal

import numpy as np
import orjson
import pytest

from batchcli.kernel.abi import KernelDialect, Texts
from batchcli.kernel.library import is_available
from batchcli.kernel.parse import Field, Type, parse_delimited
from batchcli.kernel.render import Cut, Part, Step, Style, Values, ValueSource, render

pytestmark = pytest.mark.skipif(not is_available(), reason="there is no kernel")
COUNT = 50_000
JSON = Style("", b"null", b"null", b"null", b"null")


def written(value, count, records=None):
    # With no room to begin with, so that the output has to grow.
    output = render([Part([Step(b"", value), Step(b" ")], b"")], JSON, count, 0, records=records)
    return output.data[: output.offsets[-1]].tobytes().split()


def as_records(numerals):
    data = np.frombuffer("".join(f"{numeral}\n" for numeral in numerals).encode(), np.uint8)
    return Texts(data, np.cumsum([0, *(len(numeral) + 1 for numeral in numerals)]))


def read(numerals):
    parsed = parse_delimited(as_records(numerals), KernelDialect(","), [Field(Type.FLOATS)])
    return parsed and parsed[0].values.view(np.float64)


def floats(dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    bits = f"u{info.bits // 8}"
    twos = np.ldexp(dtype(1), np.arange(info.minexp - info.nmant, info.maxexp))
    kinds = [
        random.integers(0, 2**info.bits, COUNT, bits).view(dtype),
        np.arange(2000, dtype=bits).view(dtype),
        *(twos, np.nextafter(twos, dtype(0)), -np.nextafter(twos, info.max)),
        *(random.standard_normal(COUNT // 10).round(digits).astype(dtype) for digits in (0, 2, 8, 9, 17)),
        (random.integers(-999, 1000, COUNT) * 10.0 ** random.integers(-12, 25, COUNT)).astype(dtype),
        # Halfway between two shortest spellings.
        (random.integers(0, 2 ** (info.nmant + 3), COUNT) / 8).astype(dtype),
    ]
    values = np.concatenate(kinds)
    return values[np.isfinite(values)]


def by_orjson(values):
    return orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",")


@pytest.mark.parametrize(
    ("dtype", "source"), [(np.float64, ValueSource.DOUBLE), (np.float32, ValueSource.SINGLE)]
)
def test_floats_are_spelled_as_orjson_spells_them(dtype, source):
    values = floats(dtype)
    assert written(Values(source, values), len(values)) == by_orjson(values)


@pytest.mark.parametrize(
    ("dtype", "source"), [(np.int64, ValueSource.SIGNED), (np.uint64, ValueSource.UNSIGNED)]
)
def test_integers_of_every_length(dtype, source):
    info = np.iinfo(dtype)
    edges = [sign * (10**power + step) for power in range(20) for step in (-1, 0, 1) for sign in (1, -1)]
    values = [value for value in [*edges, info.min, info.max] if info.min <= value <= info.max]
    assert written(Values(source, np.array(values, dtype)), len(values)) == [
        b"%d" % value for value in values
    ]


@pytest.mark.parametrize("form", ["{!r}", "{:.18e}", "{:.25E}", "{:.3e}"])
def test_numerals_are_read_as_python_reads_them(form):
    numerals = [form.format(value) for value in floats(np.float64).tolist() if abs(value) < 1e308]
    assert read(numerals).tobytes() == np.array(list(map(float, numerals))).tobytes()


def test_a_numeral_halfway_between_two_floats_goes_to_the_even_one():
    starts = np.random.default_rng(0).integers(2**52, 2**53, 3000).tolist()
    numerals = [str((Decimal(start) + Decimal("0.5")) * Decimal(2) ** (start % 14 - 3)) for start in starts]
    assert read(numerals).tolist() == list(map(float, numerals))


@pytest.mark.parametrize("numeral", ["1e400", "1e-400", "01", "+1", ".5", "1e5e5", "--1", "1.e5", "1" * 200])
def test_what_is_no_json_number_in_range_is_declined(numeral):
    assert read(["1.5", numeral]) is None


def test_a_cell_that_is_read_as_a_float_is_spelled_as_its_value():
    numerals = [
        f"{value:.{nth % 12}f}" for nth, value in enumerate(floats(np.float64).tolist()) if abs(value) < 1e17
    ]
    wanted = by_orjson(np.array(list(map(float, numerals))))
    assert written(Cut(ValueSource.CELL_FLOAT, 0, 0), len(numerals), as_records(numerals)) == wanted
