"""Random inputs for the fuzzer: valid, mangled or cut off. Each comes with its file's name and options."""

import io
import json
from decimal import Decimal
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq

LETTERS = [
    *"ab ,;|\t\"\\/=-'",
    "\n",
    "\r\n",
    *"\0\b\x1f\x7f\x80\x9f\xa0é\u2027\u2028\u2029€数\ufeff😀",
    "word " * 7,
]
RARE_CELLS = [
    *(
        "",
        "NA",
        "n/a",
        "NaN",
        "-nan",
        "None",
        "?",
        "#N/A",
        "\\N",
        " ",
        " NA ",
        "\xa0",
        "-999",
        "-999.00",
        "-9990",
    ),
    *(
        "0",
        "-0",
        "-0.0",
        "007",
        "-007",
        "00.5",
        "+1",
        ".5",
        "5.",
        "-",
        ".",
        "1-2",
        "--1",
        "1.2.3",
        "-.5",
        "1-",
        "e",
    ),
    *(
        "12E3",
        "1e5",
        "1E+05",
        "1e",
        "1e+",
        "1.5e-7",
        "1e100",
        "1e400",
        "1e-400",
        "0e0",
        "1.e5",
        "0.000001",
        "1.50",
    ),
    *(
        "inf",
        "-Infinity",
        "+INF",
        "infinit",
        "TRUE",
        "fAlse",
        " true",
        "t",
        "truee",
        " 2",
        "2.5\t",
        "\xa03\xa0",
    ),
    *(
        "1,5",
        "1,234",
        "1,234.5",
        "1.234,5",
        "+14155550123",
        "2020-01-02",
        "0x10",
        "\x1a",
        "1" * 40,
        "0." + "3" * 120,
    ),
    *(
        "9" * 15,
        "9" * 16,
        "9007199254740993",
        "9007199254740993.0",
        "1700000000.123456789",
        "1700000000.123456790",
        "0.00123456789012345678",
        "0.0012345678901234567",
        str(2**63),
        str(-(2**63)),
        str(2**64),
        "1" * 15 + ".5",
    ),
]
RARE_JSON = [
    *(
        "null",
        "true",
        "-0",
        "-0.0",
        "0",
        "1E2",
        "1e400",
        "1e-400",
        "1e0001",
        "01",
        "1.",
        "-",
        "NaN",
        "Infinity",
        "nul",
    ),
    *(
        "9" * 15,
        "9007199254740993",
        "9" * 18,
        str(2**63),
        str(-(2**63)),
        "0." + "0" * 30 + "7",
        "1." + "7" * 30,
        "2.50",
    ),
    *(
        '"NA"',
        '""',
        r'"\ud83d"',
        r'"\ude00"',
        r'"\uD83D\u0041"',
        r'"\u00E9\/"',
        r'"\x"',
        r'"\u12"',
        '"\t"',
        "[1,]",
    ),
    *("[]", "[null]", "[[]]", "[ 1 , 2.5 ]", "{}", '{"p":null}', '{"q":"","p":1}', '{"p":1,"p":1,"q":""}'),
]
STRAY_BYTES = [
    *(bytes([byte]) for byte in b'"",,\n\r \t\\{}[]:.-0e\0\x80\xc2\xe2\xff'),
    b"\n\n",
    b'""',
    b"\xed\xa0\x80",
    b"",
]


def _words(random: Random) -> str:
    return "".join(random.choices(LETTERS, k=random.choice([0, 1, 2, 5, 12])))


def _float(random: Random) -> float:
    value = random.gauss(0, 1) * 10 ** random.choice([0, 0, 0, 3, random.randint(-25, 25)])
    return round(value, random.choice([0, 2, 6, 8, 40]))


CELLS = [
    lambda random: str(random.randrange(10 ** random.randint(1, 9))),
    lambda random: f"{random.gauss(0, 9):.{random.randint(1, 17)}f}",
    lambda random: str(random.randint(-1000, 1000)),
    lambda random: repr(_float(random)),
    lambda random: f"{_float(random):.6e}",
    lambda random: f"{random.randrange(2000):04}",
    lambda random: random.choice(["true", "False", ""]),
    lambda random: random.choice(["1", "2.5", "NA", "", " 3"]),
    lambda random: random.choice(["cat", "a dog", "2020-01-02"]),
    lambda random: f"2020-01-{random.randint(1, 28):02}",
    _words,
]


def delimited(random: Random, rows: int, width: int) -> tuple[str, bytes, list[str]]:
    delimiter, end = random.choice(",,,,;\t| "), random.choice(["\n", "\n", "\n", "\r\n", "\r\n", "\r"])
    makers = random.choices(random.choice([CELLS[:2], CELLS[:5], CELLS, CELLS]), k=width)
    table = [[make(random) for make in makers] for _ in range(rows)]
    for _ in range(random.choice([0, 1, 2, 6])):
        random.choice(table)[random.randrange(width)] = random.choice(RARE_CELLS)
    has_commas = delimiter == ";" and random.random() < 0.6
    quoted_share, padding = random.choice([0, 0, 0, 0.05, 1]), random.choice([""] * 7 + [" "])

    def written(cell: str) -> str:
        cell = cell.replace(".", ",") if has_commas else cell
        if random.random() < quoted_share or any(sign in cell for sign in f'{delimiter}"\n'):
            cell = '"' + cell.replace('"', '""') + '"'
        return padding + cell

    lines = [delimiter.join(map(written, row)) + end for row in [[f"c{at}" for at in range(width)], *table]]
    types = [f"c{random.randrange(width)}={random.choice(['float', 'float', 'int', 'text', 'date', 'bool'])}"]
    choices = [
        (0.7, ["--header", "-d", delimiter]),
        (0.2, ["--trim"]),
        (0.2, ["--na-values", random.choice(["-999", "cat,0", "1,-0,a dog", '"', " "])]),
        (0.25, ["--types", *types]),
        (0.05, ["--quoting", "none"]),
        (0.4 * has_commas, ["--decimal", ","]),
    ]
    return "data.csv", "".join(lines).encode(), _some(random, choices)


VALUES = [
    (pa.int64(), lambda random: random.randint(-(10 ** random.randint(1, 18)), 10**9)),
    (pa.float64(), _float),
    (pa.float64(), lambda random: random.choice([1, 2.5, -3])),
    (pa.bool_(), lambda random: random.random() < 0.5),
    (pa.string(), _words),
    (pa.null(), lambda random: None),
    (
        pa.list_(pa.float32()),
        lambda random: [random.choice([_float(random), None]) for _ in range(random.randrange(4))],
    ),
    (
        pa.list_(pa.list_(pa.string())),
        lambda random: [[_words(random)] * random.randrange(3)] * random.randrange(3),
    ),
    (pa.list_(pa.int8(), 2), lambda random: [random.randint(-128, 127), 0]),
    (
        pa.struct({"p": pa.int64(), "q": pa.string()}),
        lambda random: {"p": random.randrange(9), "q": _words(random)},
    ),
    (
        pa.list_(pa.struct({"p": pa.list_(pa.bool_())})),
        lambda random: [{"p": [True]}, None][: random.randrange(3)],
    ),
]
TYPED_VALUES = [
    (pa.uint64(), lambda random: random.getrandbits(64)),
    (pa.uint16(), lambda random: random.getrandbits(16)),
    (
        pa.float32(),
        lambda random: random.choice([_float(random)] * 20 + [float("nan"), float("inf"), -float("inf")]),
    ),
    (pa.list_(pa.float64()), lambda random: random.choices([1.5, float("nan")], [50, 1], k=2)),
    (pa.date32(), lambda random: random.randrange(20_000)),
    (pa.decimal128(9, 2), lambda random: Decimal(random.randrange(10**6)) / 100),
    (pa.binary(), lambda random: random.randbytes(random.randrange(4))),
    (pa.binary(3), lambda random: random.randbytes(3)),
]


def _columns(random: Random, rows: int, width: int, choices: list) -> list[tuple[pa.DataType, list]]:
    nulls = random.choice([0, 0.2])
    return [
        (type, [None if random.random() < nulls else make(random) for _ in range(rows)])
        for type, make in random.choices(choices, k=width)
    ]


def json_lines(random: Random, rows: int, width: int) -> tuple[str, bytes, list[str]]:
    comma, colon = separators = random.choice([(",", ":"), (", ", ": ")])
    dump = json.JSONEncoder(ensure_ascii=random.random() < 0.5, separators=separators).encode
    keys = [
        dump(f"c{at}" + random.choice(["", "", "", "é", " and a rather long name"]) * (at > 0))
        for at in range(width)
    ]
    columns = [map(dump, values) for _, values in _columns(random, rows, width, VALUES)]
    records = [list(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]
    for members in random.choices(records, k=random.choice([0, 1, 3])):
        random.shuffle(members)
        key = members.pop()[0] if members else '"new"'
        members += [(key, random.choice(RARE_JSON))] * random.choice([0, 1, 1, 1, 1, 2])
    lines = ["{" + comma.join(map(colon.join, members)) + "}" for members in records]
    if random.random() < 0.1:
        return "data.json", ("[" + ",\n".join(lines) + "]").encode(), []
    return "data.jsonl", random.choice(["\n", "\n", "\r\n", " \n\n"]).join(lines).encode(), []


def parquet(random: Random, rows: int, width: int) -> tuple[str, bytes, list[str]]:
    columns = _columns(random, rows, width, VALUES + TYPED_VALUES)
    table = pa.table({f"c{at}": pa.array(values, type) for at, (type, values) in enumerate(columns)})
    pq.write_table(table, file := io.BytesIO(), row_group_size=random.choice([7, 1000]))
    return "data.parquet", file.getvalue(), _some(random, [(0.3, ["--pad", "null"])])


def mangled(random: Random, data: bytes) -> bytes:
    for _ in range(random.choice([0, 0, 0, 1, 1, 4])):
        at = random.randrange(len(data) + 1)
        data = data[:at] + random.choice(STRAY_BYTES) + data[at + random.choice([0, 1, 1, 9]) :]
    return data[: random.randrange(len(data) + 1)] if random.random() < 0.1 else data


def _some(random: Random, choices: list[tuple[float, list[str]]]) -> list[str]:
    return [word for chance, words in choices if random.random() < chance for word in words]


def case(random: Random) -> tuple[str, bytes, list[str]]:
    make = random.choices([delimited, json_lines, parquet], [6, 3, 1])[0]
    width = random.choice([1, 2, 3, 3, 5, 8, 30])
    # The longest go past the rows that a reader takes for the head.
    rows = random.choice([1, 5, 40, 250, 1100] if width < 8 else [1, 30])
    name, data, options = make(random, rows, width)
    to_shards, is_text = random.random() < 0.45, make is not parquet
    choices = [
        (to_shards, ["-o", "out", "-f", random.choice(["csv", "csv", "tsv", "jsonl", "parquet", "arrow"])]),
        (0.15 * to_shards, ["--escape-formulas"]),
        (0.15 * to_shards, ["--index-column", "row"]),
        (0.5 * (not to_shards), ["--orient", random.choice(["records", "columns"])]),
        (0.15 * (not to_shards and is_text), ["--stream"]),
        (0.5 * (width > 1), ["--label", str(random.randrange(width))]),
        (0.15 * (width > 2), ["--exclude", "1"]),
        (0.3, ["--non-finite", random.choice(["string", "error"])]),
        (0.1, ["--dtype", "float32"]),
        (0.1, ["--splits", "train=0.7,test=0.3"]),
        (0.1, ["--world-size", "2", "--rank", "1"]),
        (0.5 * is_text, ["--rejects", "rejected"]),
        (0.7, ["--shuffle"]),
    ]
    options += ["--seed", "1", "-b", str(random.choice([rows // 9 + 1, 300])), *_some(random, choices)]
    return name, mangled(random, data) if is_text else data, options
