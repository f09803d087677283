"""`cat` against `split`, whose lines it must give again."""

import hashlib
import json
import os
import re
import shutil
import subprocess
from decimal import Decimal
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.arrow_samples import SAMPLES as TYPES
from tests.support import (
    CODECS,
    COMMAND,
    SAMPLES,
    batchcli,
    ids,
    manifest,
    process,
    save,
    snapshot,
    strict_json,
    tuned,
)

FORMATS = list(CODECS)
TEXT_FORMATS = ["csv", "tsv", "jsonl"]
TABLE_FORMATS = [format for format in FORMATS if format != "npz"]
CHURN = [SAMPLES / "churn.csv", "-l", "churned", "--seed", 3]
EVERY_LEVEL = ["-b", 7, "--shuffle", "--seed", 1, "--splits", "dev=.2,train=.6,test=.2", "--epochs", 3]
EVERY_LEVEL += ["--world-size", 3, "--uneven", "keep"]


def write(call, *storage):
    shutil.rmtree("out", ignore_errors=True)
    result = batchcli("split", *call, *storage, "-o", "out")
    assert result.code == 0, result.stderr


def lines(*arguments):
    result = batchcli(*arguments)
    assert result.code == 0, result.stderr
    return result.stdout.splitlines(keepends=True)


def assert_replays(call, *storage, reading=()):
    write(call, "--index-column", "row", *storage)
    wanted = lines("split", *call, *reading)
    assert wanted
    assert lines("cat", "out", *reading) == wanted


def numbers(count=90):
    return save(
        {"a": [row / 8 for row in range(count)], "n": range(count), "y": [row % 3 for row in range(count)]}
    )


@pytest.mark.parametrize(
    ("format", "codec"), [(name, codec) for name, codecs in CODECS.items() for codec in codecs]
)
def test_every_format_and_compression(format, codec):
    assert_replays(
        [numbers(), "-l", "y", "-b", 20, "--shuffle", "--seed", 0], "-f", format, "--compression", codec
    )


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("orient", ["values", "records", "columns"])
@pytest.mark.parametrize(
    "labels", [[], ["-l", "y,n"], ["-l", "a,n,y"], ["--features", "y,a", "-l", "n"]], ids=str
)
def test_every_shape(format, orient, labels):
    assert_replays([numbers(9), *labels, "-b", 5], "-f", format, reading=["--orient", orient])


@pytest.mark.slow
@pytest.mark.parametrize(
    "order",
    [
        "--sampler balanced",
        "--sampler stratified --drop-last",
        "--weights spend --num-samples 300",
        "--group user --shuffle --world-size 3",
        "--length plan --shuffle",
        "--length plan --max-tokens 200 --world-size 3 --epochs 2",
        "--folds 4 --fold 1 --stratify churned",
        "--splits a=.5,b=.5 --only b --start-epoch 2 --start-batch 3 --epochs 4",
        "--shuffle --world-size 4 --rank 2 --max-batches 3",
        "--shuffle --world-size 3 --rng torch --start-batch 1",
        "--world-size 40 --uneven keep",
        "--world-size 7 --uneven pad",
        "--encode-labels --dtype spend=float32",
    ],
)
@pytest.mark.parametrize("storage", ["-f csv --batches-per-shard 4", "-f arrow"])
def test_every_order(order, storage):
    assert_replays([*CHURN, "-b", 64, *order.split()], *storage.split())


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("together", "chunk_bytes"), [(1, 500), (2, 1), (100, 30), (100, None)])
def test_sizes_and_workers_never_show(format, together, chunk_bytes):
    call = [numbers(), *EVERY_LEVEL[:6], "a=.8,b=.2", "--world-size", 3, "--uneven", "keep"]
    write(call, "--index-column", "row", "-f", format, "--batches-per-shard", together)
    wanted = lines("split", *call, "--start-batch", 1)
    with tuned(chunk_bytes=chunk_bytes):
        assert [lines("cat", "out", "--start-batch", 1, "-j", jobs) for jobs in (1, 3)] == [wanted] * 2


@pytest.mark.parametrize("format", TABLE_FORMATS)
def test_no_indices_unless_the_shards_hold_them(format):
    call = [numbers(), "--shuffle", "--seed", 0]
    write(call, "-f", format)
    assert lines("cat", "out") == [
        re.sub(rb'"indices":\[.*?\],', b"", line) for line in lines("split", *call)
    ]


AS_TYPED = (
    "price,n,ok,code,note,none\n"
    + "1.10,1,true,007,plain,\n" * 30
    + '2, +2 ,FALSE,8,"a,""b""\r\nc",\n.5,NA,NA,NA,=1+1,\n12E3,-0,,,\'-x\\,\n-inf,,True,9,\x1b[2J\u2028,\n'
)
PLAIN = "a,b,c,d\n" + "1.10,-2,3e5,7\n" * 40 + "NA,1,2,+3\n5.,,1e-300,4\n"


@pytest.mark.slow
@pytest.mark.parametrize("format", TEXT_FORMATS)
@pytest.mark.parametrize(
    "table", [AS_TYPED, PLAIN, "a;b\n1,10;x\n2,5;y\n", 'v\n1.0\n\n2.50\n""\n'], ids=range(4)
)
@pytest.mark.parametrize(
    "extra", [[], ["--escape-formulas"], ["--non-finite", "string"], ["-l", "0"]], ids=str
)
def test_text_shards_keep_the_digits_that_were_typed(format, table, extra):
    assert_replays([save(table), "-b", 9, *extra], "-f", format)
    with tuned(fast_paths=False):
        assert lines("cat", "out") == lines("split", "data.csv", "-b", 9, *extra)


@pytest.mark.parametrize("format", ["parquet", "arrow", "npz"])
def test_typed_shards_of_a_text_file_are_equal_in_value(format):
    write([save(PLAIN)], "--index-column", "row", "-f", format)
    assert repr(batchcli("cat", "out").batches) == repr(batchcli("split", "data.csv").batches)


def every_type(format):
    # CSV can't tell empty text from null.
    lost = {"csv": ["large_string", "binary_view"], "tsv": ["large_string", "binary_view"]}.get(format, [])
    table = pa.table({name: array for name, (array, _) in TYPES.items() if name not in lost})
    with pa.ipc.new_file("data.arrow", table.schema) as file:
        file.write(table)
    return "data.arrow"


@pytest.mark.parametrize("format", TABLE_FORMATS)
@pytest.mark.parametrize("extra", [[], ["--escape-formulas"]], ids=str)
def test_every_type(format, extra):
    assert_replays([every_type(format), "-b", 1, "--world-size", 2, "--uneven", "keep"], "-f", format, *extra)


def test_cutting_jsonl_records_equals_parsing_them():
    write([every_type("jsonl")], "-f", "jsonl")
    with mock.patch("batchcli.formats.json.shards.parse_json", side_effect=AssertionError):
        replayed = lines("cat", "out")
    as_a_table = lines("split", "out")
    # With a space in front, a record is no longer as we write it.
    replace_shard(
        b"".join(b" " + line for line in Path("out/batch-000000.jsonl").read_bytes().splitlines(True))
    )
    assert (lines("cat", "out"), lines("split", "out")) == (replayed, as_a_table)


TRICKY = st.text('"\\,:{}[]a\n é', max_size=6)


@pytest.mark.slow
@given(st.lists(st.tuples(TRICKY, st.lists(TRICKY, max_size=2), TRICKY), min_size=1, max_size=4), TRICKY)
def test_json_punctuation_in_text_does_not_mislead(rows, name):
    first, lists, last = zip(*rows, strict=True)
    lists = pa.array(lists, pa.list_(pa.string()))
    call = [save({f"k{name}": first, "lists": lists, "struct": [{f"k{name}": value} for value in last]})]
    assert_replays(call, "-f", "jsonl")
    assert lines("split", "out", "--exclude", "row") == lines("split", *call)


def replace_shard(content):
    Path("out/batch-000000.jsonl").write_bytes(content)
    document = manifest()
    document["shards"][0] |= {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    Path("out/.manifest.json").write_text(json.dumps(document))


@pytest.mark.parametrize(
    "second", [b'{"b":4,"a":3}', b'{"a":3, "b":4}', b'{"a":3,"b":4,"c":5}', b'{"a":3,"b":4}\r']
)
def test_jsonl_records_of_another_form_are_parsed(second):
    write([save("a,b\n1,2\n3,4\n")], "-f", "jsonl")
    replace_shard(b'{"a":1,"b":2}\n' + second + b"\n")
    assert batchcli("cat", "out").rows == [[1, 2], [3, 4]]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("pad", [["0"], ["null"], ["a=-1"]], ids=str)
def test_padding_is_each_batchs_own(format, pad):
    lengths = [3, 1, 0, 0, 2, 5, 1]
    other = [[0.5] * (2 if "=" in pad[0] else row % 3) for row in range(7)]
    table = save({"a": [list(range(length)) for length in lengths], "b": other, "y": list("abcdefg")})
    assert_replays([table, "-l", "y", "-b", 2, "--pad", *pad], "-f", format, "--batches-per-shard", 3)


def non_finite():
    values = [1.5, float("nan"), float("inf"), None]
    return save({"x": values, "list": [[value] for value in values]})


@pytest.mark.parametrize("format", TABLE_FORMATS)
@pytest.mark.parametrize("rule", ["null", "string"])
def test_non_finite_values(format, rule):
    write([non_finite()], "--index-column", "row", "-f", format, "--non-finite", "string")
    wanted, found = (
        batchcli(*command, "--non-finite", rule) for command in (["split", "data.parquet"], ["cat", "out"])
    )
    assert found == wanted
    batchcli("cat", "out", "--non-finite", "error").fails(1, "column 'x', row 1")


@pytest.mark.parametrize(("format", "shown"), [("csv", "NaN"), ("jsonl", "NaN"), ("parquet", None)])
def test_the_rule_for_non_finite_values_is_the_folders(format, shown):
    write([non_finite()], "-f", format, "--non-finite", "string")
    assert batchcli("cat", "out").rows[1] == [shown, [shown]]


@pytest.mark.parametrize("format", ["csv", "npz", "parquet"])
def test_a_refused_value_is_placed(format):
    write([save({"x": [0.5] * 15 + [float("inf")] * 5}), "-b", 2, "--world-size", 2], "-f", format)
    batchcli("cat", "out", "--non-finite", "error").fails(1, "error: column 'x', row 15: ")


CHOICES = [
    "--only test",
    "--rank 2",
    "--start-epoch 2",
    "--start-batch 0",
    "--start-batch 1",
    "--start-batch 3",
    "--start-batch 3 --rank 2",
    "--only dev --start-batch 1",
    "--only train --rank 1 --start-epoch 1 --start-batch 1",
]


@pytest.mark.parametrize("together", [1, 2])
def test_choices_mean_what_they_do_in_split(together):
    call = [numbers(), *EVERY_LEVEL]
    write(call, "-f", "csv", "--index-column", "row", "--batches-per-shard", together)
    for choice in CHOICES:
        assert lines("cat", "out", *choice.split()) == lines("split", *call, *choice.split()), choice
    past = [batchcli(*command, "--start-batch", 4) for command in (["cat", "out"], ["split", *call])]
    past[0].fails(2, "past the end")
    assert past[0].stderr in past[1].stderr


def test_a_start_in_rows_is_that_of_split():
    call = [numbers(), *EVERY_LEVEL]
    write(call, "-f", "csv", "--index-column", "row")
    first_round = [
        batch for batch in batchcli("cat", "out", "--only", "train").batches if batch["batch"] == 0
    ]
    done = sum(batch["size"] for batch in first_round if batch["epoch"] == 0)
    assert lines("cat", "out", "--start-sample", done) == lines("split", *call, "--start-sample", done)
    batchcli("cat", "out", "--start-sample", done - 1).fails(2, "inside a stored batch", f"0 and {done}")
    batchcli("cat", "out", "--start-sample", 10**6).fails(2, "past the end")
    batchcli("cat", "out/train/epoch-000/rank-001", "--start-sample", done).fails(2, "--start-batch")


@pytest.mark.parametrize("name", ["{split}-{rank}.jsonl", "{split}/{epoch}-{rank}-{batch}.npz"])
@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_files_are_those_that_split_writes(format, name):
    call = [save(ids(50)), *EVERY_LEVEL, "--index-column", "row"]
    write(call, "-f", format)
    assert batchcli("split", *call, "-O", f"wanted/{name}").code == 0
    result = batchcli("cat", "out", "-O", f"found/{name}")
    assert result.code == 0, result.stderr
    wanted, found = (
        {path: data for path, data in snapshot(folder).items() if not path.startswith(".")}
        for folder in ("wanted", "found")
    )
    assert found == wanted


def test_files_never_mix_splits():
    write([numbers(), *EVERY_LEVEL])
    batchcli("cat", "out", "--rank", 0, "-O", "all.csv").fails(2, "{split}")
    assert batchcli("cat", "out", "--rank", 0, "--only", "test", "-O", "test.csv").code == 0


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "options", [["-b", 500], ["-b", 7, "--world-size", 3, "--batches-per-shard", 40]], ids=str
)
def test_shards_that_are_read_in_pieces_give_the_same_lines(format, options):
    table = save(
        {
            "x": range(600),
            "v": [[row] * (row % 4) for row in range(600)],
            "y": [row % 3 for row in range(600)],
        }
    )
    pad = ["--pad", 0] if format == "npz" else []
    write([table, "-l", "y", *options, *pad], "-f", format, "--index-column", "row")
    wanted = lines("split", table, "-l", "y", *options, *pad)
    with tuned(chunk_bytes=300, block_bytes=300, whole_bytes=1000, in_order_bytes=1000):
        assert lines("cat", "out") == wanted
        assert batchcli("verify", "out", "--source").code == 0
        assert len(batchcli("split", "out").rows) == 600


def test_a_level_of_the_folder():
    call = [numbers(), *EVERY_LEVEL]
    write(call, "-f", "csv", "--index-column", "row")
    assert lines("cat", "out/test", "--start-batch", 1) == lines(
        "split", *call, "--only", "test", "--start-batch", 1
    )
    wanted = lines("split", *call, "--only", "train", "--start-epoch", 1, "--epochs", 2, "--rank", 1)
    assert lines("cat", "out/train/epoch-001/rank-001") == wanted
    batchcli("cat", "out/train/epoch-001", "--start-epoch", 2).fails(2, "holds only epoch 1")


def test_shards_that_are_passed_over_are_not_read():
    write([numbers(), *EVERY_LEVEL], "-f", "csv")
    choice = ["--only", "train", "--rank", 1, "--start-epoch", 2, "--start-batch", 2]
    wanted = lines("cat", "out", *choice)
    for path in Path("out").rglob("batch-*"):
        if path != Path("out/train/epoch-002/rank-001/batch-000002.csv"):
            path.unlink()
    assert lines("cat", "out", *choice) == wanted != []


@pytest.mark.parametrize(
    ("written", "choice", "message"),
    [
        ("", "--only train", "out holds no splits"),
        ("--splits a=.5,b=.5 --only a", "--only b", "out holds only 'a'"),
        ("", "--rank 0", "out holds no ranks"),
        ("--world-size 2", "--rank 2", "only ranks 0 to 1"),
        ("--world-size 2 --rank 1", "--rank 0", "only rank 1"),
        ("--start-epoch 2 --epochs 4", "--start-epoch 1", "only epochs 2 to 3"),
        ("--start-batch 2", "--start-batch 1", "only from batch 2 on"),
        ("", "--start-batch -1", "at least 0"),
    ],
)
def test_asking_for_what_the_folder_lacks(written, choice, message):
    write([save(ids(20)), "-b", 2, "--seed", 0, *written.split()])
    batchcli("cat", "out", *choice.split()).fails(2, message)


def test_a_folder_with_no_rows():
    write([save("a,b\n")])
    assert lines("cat", "out", "--start-batch", 0) == []


def test_what_is_no_shard_folder():
    batchcli("cat", "nothing").fails(1, "no such folder")
    batchcli("cat", save(ids(3))).fails(1, "data.csv", "batchcli split")
    batchcli("cat", Path(save(ids(3), "tables/a.csv")).parent).fails(1, "no .manifest.json")


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("harm", ["flip", "remove"])
def test_no_row_of_a_damaged_shard_is_printed(format, harm):
    write([numbers(), "-b", 10], "-f", format)
    whole, path = lines("cat", "out"), Path(f"out/batch-000005.{format}")
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data) if harm == "flip" else path.unlink()
    with tuned(chunk_bytes=1, in_order_bytes=1):
        result = batchcli("cat", "out")
    assert result.code == 1
    assert result.stdout.startswith(whole[0])
    assert b"".join(whole[:5]).startswith(result.stdout)
    assert result.stderr.startswith(f"batchcli: error: {path}: ")


def test_numbers_keep_every_digit():
    write([save({"d": [Decimal("12345678901234567890.10")], "n": [2**63 - 1]})], "-f", "csv")
    (line,) = lines("cat", "out")
    assert strict_json(line, parse_float=str)["features"] == [["12345678901234567890.10", 2**63 - 1]]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["jsonl", "npz"])
def test_as_a_process(format):
    write([numbers()], "-f", format, "--index-column", "row")
    assert process("cat", "out").stdout == batchcli("split", "data.parquet").stdout


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
def test_a_closed_pipe_ends_it_quietly():
    write([save(ids(200_000)), "-b", 1], "--batches-per-shard", 50_000)
    with subprocess.Popen([*COMMAND, "cat", "out"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        assert strict_json(run.stdout.readline())["features"] == [[0]]
        run.stdout.close()
        assert (run.wait(60), run.stderr.read()) == (0, b"")


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
@pytest.mark.parametrize("options", [[], ["--partition-by", "part"]])
def test_files_keep_the_spelling_of_csv_shards(suffix, options):
    content = "x,ok,n,none,word,part\n1.10,True,NA,NA,NA,a\n+2.50,FALSE,7,,b,a\n1e3,true,,NA,c,b\n"
    source = save(content, "spelled.csv")
    batchcli("split", source, "-b", 2, "-o", "spelled", *options)
    batchcli("split", source, "-O", f"split.{suffix}")
    batchcli("cat", "spelled", "-O", f"cat.{suffix}")
    assert Path(f"cat.{suffix}").read_text() == Path(f"split.{suffix}").read_text()
    assert "1.10" in Path(f"cat.{suffix}").read_text()
