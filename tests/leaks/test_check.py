"""`batchcli check`, and --not-in by equal values."""

import datetime
import json
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

import batchcli as library
from tests.support import SAMPLES, batchcli, manifest, save, tuned

TRAIN = "user,day,x,y\nann,2024-01-01,1.0,a\nbob,2024-01-05,2.5,b\ncy,2024-01-03,3,a\n"


def check(first, second, *options):
    names = [
        save(table, f"{name}.{'csv' if isinstance(table, str) else 'parquet'}")
        for name, table in (("train", first), ("test", second))
    ]
    return batchcli("check", *names, *options)


def leaks(*arguments):
    """Return the row and its match for each example, by the kind of check."""
    result = check(*arguments, "--json")
    report = json.loads(result.stdout)
    assert result.code == report["leak"], result.stderr
    return {
        own["kind"]: [(one["row"], one["match_row"]) for one in own["examples"]] for own in report["checks"]
    }


def test_tables_that_are_apart():
    result = check(TRAIN, "user,day,x\ndan,2024-02-01,1.0\n", "--group", "user", "--time", "day")
    assert (result.code, result.stdout.splitlines()[0]) == (0, b"no leak between train.csv and test.csv")


def test_each_kind_of_leak_with_its_rows():
    test = "X,Day,User\n9,2024-02-01,cy\n2.50,2024-01-05,bob\n7,2024-01-06,eve\n"
    found = leaks(TRAIN, test, "--group", "user:User", "--time", "day:Day", "--match", "x:X,user:User")
    assert found == {"rows": [(1, 1)], "group": [(0, 2), (1, 1)], "time": [(1, 1)]}
    result = check(TRAIN, test)
    assert (result.code, result.stdout.decode().splitlines()) == (
        1,
        [
            "LEAK between train.csv and test.csv",
            "test.csv: 1 of 3 rows (33.3%) with the same 'X', 'Day', 'User' in train.csv",
            '  row 1 matches row 1: "X":2.50,"Day":"2024-01-05","User":"bob"',
        ],
    )


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.0", "2.5"], [1, 2]),
        (["1", "word"], [1.0, 0.5]),
        (["0.1", "0.2"], pa.array([0.1, 0.3], pa.float32())),
        (["1.50", "3"], [Decimal("1.5"), Decimal("3.1")]),
        (["9007199254740993", "9007199254740995"], [2**53 + 1, 2**53 + 4]),
        (["TRUE", ""], [True, False]),
        (["2024-01-31", "2024-02-01"], [datetime.date(2024, 1, 31), datetime.date(2024, 1, 2)]),
        (["31/01/2024", "01/02/2024"], [datetime.date(2024, 1, 31), datetime.date(2024, 1, 2)]),
        (["31/01/2024", "01/02/2024"], ["2024-01-31", "2024-01-02"]),
        (
            ["2024-01-31 12:00", "2024-01-31"],
            [datetime.datetime(2024, 1, 31, 12), datetime.datetime(2024, 1, 31, 1)],
        ),
        (["cafe\u0301", "Tea"], ["café", "tea"]),
        (["a", "b"], pa.array(["a", "c"]).dictionary_encode()),
        (['"[1.0, 2]"', "[3]"], [[1, 2], [4]]),
    ],
)
def test_a_value_equals_itself_in_any_format(cells, values):
    csv = "v,k\n" + "".join(f"{cell},k\n" for cell in cells)
    assert leaks(csv, {"v": values}) == leaks({"v": values}, csv) == {"rows": [(0, 0)]}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("v,k\n1.0,k\n2.5,k\nunknown,k\n", "v,k\n1,k\n3,k\nlost,k\n"),
        ("v;k\n1,5;k\n2,25;k\nunknown;k\n", "v;k\n1,50;k\n3,5;k\n"),
        ('v,k\n"1,500.5",k\n"2,500.5",k\n', {"v": [1500.5, 2.5]}),
        ("v,k\n2024-01-02,k\n2024-01-03,k\n", "v,k\n2024-01-02 00:00,k\n2024-01-04 00:00,k\nunknown,k\n"),
        (
            {"v": [[0.123456789012], None, [1.0]]},
            {"v": pa.array([[0.123456789012], [2]], pa.list_(pa.float32()))},
        ),
        ({"v": pa.array([2**62, 2**62 + 1], pa.uint64())}, {"v": [2**62, 2**62 + 2]}),
        ("v,k\n007,k\n1.10,k\nV1,k\n", "v,k\n007,k\n7,k\n1.1,k\nV2,k\n"),
        ("v,label\n1,0\n2,1\n", "v,label\n1,\n3,\n"),
    ],
)
def test_only_the_first_rows_are_equal_however_the_columns_were_typed(first, second):
    assert leaks(first, second) == leaks(second, first) == {"rows": [(0, 0)]}


def test_a_string_among_mixed_json_values_equals_its_text():
    save('{"v": [1]}\n{"v": "b"}\n', "mixed.jsonl")
    assert batchcli("check", "mixed.jsonl", save({"v": ["b"]}, "text.parquet")).code == 1


def test_nested_values_of_other_types():
    first = {"v": [{"a": [1, 2], "b": "x"}, {"a": [3], "b": "x"}]}
    assert leaks(first, {"v": [{"b": "x", "a": [1.5]}, {"b": "x", "a": [1.0, 2.0]}]}) == {"rows": [(1, 0)]}


def test_a_missing_group_is_shared_by_nobody():
    assert leaks("user,x\n,1\na,2\n", "user,x\n,3\nb,4\n", "--group", "user") == {"rows": [], "group": []}


def test_an_id_hides_equal_rows_until_it_is_excluded():
    tables = "id,x\n1,5\n", "id,x\n2,5\n"
    assert (leaks(*tables), leaks(*tables, "--exclude", "id")) == ({"rows": []}, {"rows": [(0, 0)]})


def test_times_in_other_units_and_spellings():
    noon = pa.array([datetime.datetime(2024, 1, 13, 12)], pa.timestamp("ns"))
    later = "t\n13 Jan 2024 12:00\n13 Jan 2024 12:01\n13 Jan 2024\n"
    assert leaks({"t": noon}, later, "--time", "t")["time"] == [(0, 0), (2, 0)]


@pytest.mark.parametrize(
    ("second", "options", "phrase"),
    [
        ("p,q\n1,2\n", [], "share no column"),
        (TRAIN, ["--group", "usr"], "test.csv: --group"),
        (TRAIN, ["--exclude", "usr"], "--exclude"),
        (TRAIN, ["--near", "x"], "compares texts"),
        (TRAIN, ["--near", "y=2"], "from 0.3 to 1"),
        ("day,x\n5,1\n", ["--time", "day"], "only one has plain numbers"),
        ("user,x\na,1\nb\n", [], "test.csv, line 3"),
        (TRAIN, ["-O", "train.csv", "--overwrite"], "train.csv"),
    ],
)
def test_every_error_exits_with_2(second, options, phrase):
    check(TRAIN, second, *options).fails(2, phrase)
    assert Path("train.csv").read_text() == TRAIN


def test_one_table_is_not_enough():
    batchcli("check", save(TRAIN)).fails(2, "two or more tables")
    batchcli("check", "data.csv", "gone.csv").fails(2, "gone.csv")


def test_a_cell_is_never_obeyed_by_the_terminal():
    assert b"\x1b" not in check("a\x1b,b\nx\x1b[2J,1\n", "a\x1b,b\nx\x1b[2J,1\n").stdout


@pytest.mark.parametrize("tuning", [{}, {"chunk_bytes": 40, "spill_bytes": 100}])
def test_the_offending_rows_are_written_with_their_matches(tuning):
    with tuned(**tuning):
        assert check(TRAIN, "user,x\ncy,3\nzed,0\nann,8\n", "--group", "user", "-O", "leaks.csv").code == 1
    rows = pyarrow.csv.read_csv("leaks.csv").select(
        ["leak", "row", "match_row", "row.x", "match.user", "match.y"]
    )
    assert [list(row.values()) for row in rows.to_pylist()] == [
        ["rows", 0, 2, 3, "cy", "a"],
        ["group", 0, 2, 3, "cy", "a"],
        ["group", 2, 0, 8, "ann", "a"],
    ]
    assert check(TRAIN, "user\nzed\n", "-O", "leaks.csv", "--overwrite").code == 0
    assert pyarrow.csv.read_csv("leaks.csv").num_rows == 0


@pytest.mark.parametrize("more", [[], ["--epochs", 2, "--world-size", 2], ["-f", "jsonl"]])
def test_the_splits_of_a_shard_folder(more):
    holdout = [
        "split",
        SAMPLES / "churn.csv",
        "--splits",
        "train=.6,val=.2,test=.2",
        "--seed",
        0,
        "-b",
        200,
        *more,
    ]
    assert batchcli(*holdout, "--group", "user", "-o", "apart").code == 0
    assert batchcli(*holdout, "-o", "mixed").code == 0
    assert batchcli("check", "apart", "--group", "user").code == 0
    result = batchcli("check", "mixed", "--group", "user", "--json")
    pairs = [
        (own["match_table"], own["table"])
        for own in json.loads(result.stdout)["checks"]
        if own["leaked_rows"]
    ]
    assert pairs == [("mixed/train", "mixed/val"), ("mixed/train", "mixed/test"), ("mixed/val", "mixed/test")]


def test_a_folders_index_column_hides_no_equal_rows():
    options = ["--splits", "a=2,b=2", "--split-order", "source", "--index-column", "row", "-o", "out"]
    assert batchcli("split", save("x\n1\n2\n3\n1\n"), *options).code == 0
    assert batchcli("check", "out").code == batchcli("check", "out/a", "out/b").code == 1
    assert batchcli("split", "out/b", "--not-in", "out/a", "--features", "x").rows == [[3]]


def test_a_folders_source_column_hides_no_equal_rows():
    inputs = save("x\n1\n2\n", "web.csv"), save("x\n3\n1\n", "books.csv")
    options = ["--splits", "a=2,b=2", "--split-order", "source", "--source-column", "origin", "-o", "out"]
    assert batchcli("split", *inputs, *options).code == 0
    assert batchcli("check", "out").code == 1


def test_padded_splits_are_refused_however_they_are_named():
    table = save({"ids": [[1], [2, 3], [1], [4, 5, 6]]}, "data.parquet")
    options = ["--splits", "a=2,b=2", "--split-order", "source", "--pad", 0, "-o", "out"]
    assert batchcli("split", table, *options).code == 0
    batchcli("check", "out").fails(2, "pads 'ids'")
    batchcli("check", "out/a", "out/b").fails(2, "pads 'ids'")


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("-999", ["--na-values=-999"]),
        ("a|b", ["--list-sep", "v=|"]),
        ("$5", ["--types", "v=amount"]),
        ("7 ", ["--trim", "--types", "v=text,only_here=text"]),
        ("02/01/2024", ["--types", "v=date", "--date-format", "%d/%m/%Y"]),
    ],
)
def test_the_table_of_not_in_may_be_raw_or_an_earlier_output(cell, options):
    save(f"k,v\na,{cell}\n", "old.csv")
    table = save(f"k,v,only_here\na,{cell},1\nb,{cell},2\n")
    earlier = save(f"k,v,only_here\na,{cell},1\n", "earlier.csv")
    assert batchcli("split", earlier, *options, "-O", "output.jsonl").code == 0
    for other in ("old.csv", "output.jsonl"):
        assert batchcli("split", table, "--not-in", other, *options).flat("indices") == [1]


def test_the_python_function():
    report = library.check({"a": [1, 2], "b": ["x", "y"]}, save("a,b\n2,y\n"), quiet=True)
    assert (report["leak"], report["checks"][0]["leaked_rows"]) == (True, 1)


def test_not_in_leaves_out_matches_and_keeps_repeats():
    save({"id": [2.0, 9.0], "answer": ["b", "z"]}, "done.parquet")
    save("request\n4\n", "failed.csv")
    table = save("id,prompt\n1,a\n2,b\n1,a\n2,c\n4,d\n")
    result = batchcli("split", table, "--not-in", "done.parquet")
    assert result.flat("indices") == [0, 2, 4]
    assert "--not-in leaves out 2 rows with the same 'id' in done.parquet" in result.stderr
    assert batchcli("split", table, "--not-in", "failed.csv", "--match", "id:request").flat("indices") == [
        0,
        1,
        2,
        3,
    ]
    batchcli("split", table, "--not-in", "failed.csv").fails(2, "share no column", "--match COL:OTHER")
    batchcli("split", table, "--not-in", "done.parquet", "-O", "done.parquet", "--overwrite").fails(
        1, "done.parquet"
    )


def test_the_other_table_is_an_input_of_the_manifest():
    save("id\n2\n", "old.csv")
    assert (
        batchcli(
            "split", save("id\n1\n2\n3\n"), "--not-in", "old.csv", "--index-column", "n", "-o", "out"
        ).code
        == 0
    )
    assert ([own["path"] for own in manifest()["inputs"]], manifest()["source_rows"]) == (
        ["data.csv", "old.csv"],
        3,
    )
    assert batchcli("verify", "out", "--source").code == batchcli("inspect", "out").code == 0
    save("id\n2\n7\n", "old.csv")
    batchcli("verify", "out", "--source").fails(1, "old.csv", "changed")


@pytest.mark.parametrize("first", ["train/", "train.tar", "train.parquet"])
@pytest.mark.parametrize("second", ["test/", "test.parquet"])
def test_files_match_by_their_contents_under_any_name_and_class(first, second):
    files = {
        "a/cat/1.png": b"one",
        "a/dog/2.png": b"three",
        "b/cat/1.png": b"two",
        "b/cat/copy.png": b"three",
    }
    for path, content in files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content)
    assert batchcli("split", "a", "-O", first).code == batchcli("split", "b", "-O", second).code == 0
    (found,) = library.check(first, second)["checks"]
    assert [(example["row"], example["match_row"]) for example in found["examples"]] == [(1, 1)]
    kept = library.batches(second, not_in=first, features="path", quiet=True)
    assert [row for batch in kept for row in batch["features"]] == [["cat/1.png"]]


@pytest.mark.parametrize("first", ["train/", "train.tar", "train.parquet"])
def test_a_caption_hides_no_copy_of_its_image(first):
    for path, content in {
        "a/1.png": "same",
        "a/1.txt": "a cat",
        "b/2.png": "same",
        "b/2.txt": "a pet",
    }.items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(content)
    assert batchcli("split", "a", "-O", first).code == batchcli("split", "b", "-O", "test.tar").code == 0
    assert batchcli("check", first, "test.tar").code == 1


def test_a_stored_image_is_one_group_under_any_name():
    images = [{"bytes": b"%d" % (number % 10), "path": f"{number}.png"} for number in range(30)]
    table = save({"image": [*images, {"bytes": None, "path": "elsewhere.png"}]}, "data.parquet")
    options = ["--group", "image", "--splits", "a=.5,b=.5", "--seed", 0, "-O", "{split}.parquet"]
    assert batchcli("split", table, *options).code == 0
    assert pd.read_parquet("a.parquet").columns.tolist() == ["image"]
    assert batchcli("check", "a.parquet", "b.parquet").code == 0
    assert batchcli("split", table, "--dedupe-by", "image").flat("indices") == [*range(10), 30]
    assert batchcli("split", table, "--dedupe-by", "image", "--not-in", table).flat("indices") == []


def test_a_folder_of_not_in_is_an_input_of_the_manifest():
    for path in ("new/1.png", "old/2.png"):
        Path(path).parent.mkdir()
        Path(path).write_text(path)
    assert batchcli("split", "new", "--not-in", "old", "-o", "out").code == 0
    assert batchcli("verify", "out", "--source").code == 0
    Path("old/3.png").write_text("more")
    batchcli("verify", "out", "--source").fails(1, "old", "changed")


def save_with_index(frame, name):
    if name.endswith(".parquet"):
        frame.to_parquet(name, index=True)
    else:
        frame.to_csv(name)
    if name.startswith("twice"):
        pd.read_csv(name).to_csv(name)
    return name


@pytest.mark.parametrize("name", ["once-{}.csv", "twice-{}.csv", "once-{}.parquet"])
def test_a_saved_index_hides_no_copy(name):
    frame = pd.DataFrame({"x": [1, 2, 3, 4, 2], "y": list("abcdb")}, index=[9, 4, 7, 0, 3])
    train = save_with_index(frame[:3], name.format("train"))
    test = save_with_index(frame[3:], name.format("test"))
    report = library.check(train, test)
    assert (report["checks"][0]["columns"], report["checks"][0]["leaked_rows"]) == (["x", "y"], 1)
    batchcli("split", test, "--not-in", train, "-O", "new.csv")
    assert pd.read_csv("new.csv").x.tolist() == [4]
    batchcli("split", train, test, "--dedupe", "-O", "distinct.csv")
    assert pd.read_csv("distinct.csv").x.tolist() == frame.drop_duplicates().x.tolist()


@pytest.mark.parametrize(
    ("train", "test"), [("1,5\n2,6\n", "3,5\n4,6\n"), (",x\nann,5\nbob,6\n", ",x\ncy,5\ndan,6\n")]
)
def test_other_unnamed_first_columns_are_compared(train, test):
    assert leaks(train, test) == {"rows": []}


def test_rows_that_differ_only_in_an_id_get_a_warning():
    train = "PassengerId,x\n1,a\n2,b\n"
    result = check(train, "PassengerId,x\n3,b\n4,c\n", "-q")
    assert result.code == 0
    assert "warning: apart from 'PassengerId', train.csv has 1 row of test.csv" in result.stderr
    assert check(train, "PassengerId,x\n3,d\n4,c\n").stderr == ""
    # A value that comes twice names a group, and not a row.
    assert check(train, "PassengerId,x\n3,b\n3,c\n").stderr == ""


def test_every_repeated_group_is_checked():
    result = check(TRAIN, "user,day\nann,2025-01-01\n", "--group", "user", "--group", "day")
    assert (result.code, result.stderr) == (1, "")
