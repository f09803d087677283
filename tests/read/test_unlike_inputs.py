"""--union, --rename, --source-column, and labels that do not quite match."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchcli import batches
from tests.support import CODECS, Trickle, batchcli, same, save, split, tuned


def test_union_fills_with_nulls():
    files = save("a,b\n1,x\n", "1.csv"), save({"c": [[1]], "a": [2]}), save('{"d":true}\n', "3.jsonl")
    batchcli("split", *files).fails(1, "--union", "--rename")
    result = batchcli("split", *files, "--union", "--source-column", "from")
    assert result.columns == ["a", "b", "c", "d", "from"]
    assert same(
        result.rows,
        [
            [1, "x", None, None, "1.csv"],
            [2, None, [1], None, "data.parquet"],
            [None, None, None, True, "3.jsonl"],
        ],
    )
    assert "1.csv: there is no 'c', 'd'; that is read as null" in result.stderr
    assert batchcli("split", *files, "--union", "--features", "d").rows == [[None], [None], [True]]


@pytest.mark.parametrize("format", [format for format in CODECS if format != "npz"])
def test_nulls_that_no_file_held_reach_the_shards(format):
    files = save("a,b\n1,2\n3,4\n", "1.csv"), save("a\n5\n", "2.csv")
    save("a,y\n1,7\n5,8\n", "y.csv")
    arguments = "--union", "--labels-file", "y.csv", "--on", "a", "--keep-key", "--unmatched", "null"
    assert batchcli("split", *files, *arguments, "-o", "out", "-f", format).code == 0
    result = batchcli("cat", "out")
    assert same((result.rows, result.flat("labels")), ([[1, 2], [3, 4], [5, None]], [7, None, 8]))
    assert batchcli("verify", "out", "--source").code == 0


def test_rename_comes_before_every_other_option():
    files = (
        save("ID,y\n007,1\n", "a.csv"),
        save({"key": ["8"], "y": [0]}),
        save('{"y":1,"id":"9"}\n', "c.jsonl"),
    )
    result = batchcli(
        "split", *files, "--rename", "ID=id,key=id", "--rename", "y=label", "--types", "id=int", "-l", "label"
    )
    assert (result.columns, result.rows, result.flat("labels")) == (["id"], [[7], [8], [9]], [1, 0, 1])
    assert split("a,b\n1,2\n", "--rename", "a=b,b=a", "--features", "a").rows == [[2]]
    assert next(batches("data.csv", rename={"a": "x"}))["columns"] == ["x", "b"]
    save("v\n1\n", "t/day=3/p.csv")
    assert batchcli("split", "t", "--rename", "day=d").columns == ["v", "d"]


def test_rename_refuses_what_it_cannot_do():
    split("name,b\n1,2\n", "--rename", "nme=x").fails(2, "--rename", "did you mean 'name'")
    split("a,b\n1,2\n", "--rename", "a=b").fails(2, "two columns named 'b'")
    split("a,b\n1,2\n", "--rename", "a").fails(2, "OLD=NEW")
    split("a,b\n1,2\n", "--rename", "a=").fails(2, "needs a new name")


@pytest.mark.parametrize("lines", [[b"a,b\n1,\n", b"2,x\n"], [b'{"a":1,"b":null}\n', b'{"a":2,"b":"x"}\n']])
def test_both_work_on_a_stream(lines):
    arguments = "--stream", "-b", 1, "--rename", "b=c", "--source-column", "s"
    result = batchcli("split", "-", *arguments, stdin=Trickle(lines))
    assert (result.columns, result.rows) == (["a", "c", "s"], [[1, None, "-"], [2, "x", "-"]])


def test_the_source_is_the_input_as_it_was_typed():
    for name in ("web/1.csv", "web/2.csv", "web/3.csv", "007"):
        save("a\n1\n", name)
    result = batchcli("split", "./web/", "007", "--source-column", "s", "-l", "s")
    assert result.flat("labels") == ["./web/", "./web/", "./web/", "007"]
    batchcli("split", "007", "--source-column", "a").fails(2, "has a column 'a' already")


@pytest.mark.parametrize("is_small", [False, True])
def test_unmatched(is_small):
    save("id,x\n" + "".join(f"{n},{n * 2}\n" for n in range(500)) + ",1\n")
    has_label = [n for n in range(500) if n % 3 and not 100 < n < 300]
    save("id,y\n" + "".join(f"{n},y{n}\n" for n in reversed(has_label)), "y.csv")
    arguments = "split", "data.csv", "--labels-file", "y.csv", "--on", "id"
    with tuned(**({"chunk_bytes": 100, "block_bytes": 100, "spill_bytes": 2000} if is_small else {})):
        kept, dropped = (
            batchcli(*arguments, "--unmatched", "null"),
            batchcli(*arguments, "--unmatched", "drop"),
        )
    assert kept.flat("labels") == [f"y{n}" if n in has_label else None for n in range(501)]
    assert f"no label for {501 - len(has_label)} keys" in kept.stderr
    assert (dropped.flat("indices"), dropped.rows) == (has_label, [[n * 2] for n in has_label])
    assert dropped.flat("labels") == [f"y{n}" for n in has_label]
    assert "left out" in dropped.stderr


def test_unmatched_is_an_error_by_default_and_may_be_every_row():
    arguments = "--labels-file", save({"id": [9], "y": [1]}), "--on", "id"
    split("id,x\n1,2\n", *arguments).fails(1, "--unmatched null")
    assert split("id,x\n1,2\n", *arguments, "--unmatched", "null", "-o", "out", "-f", "parquet").code == 0
    assert pq.read_table("out/batch-000000.parquet").to_pylist() == [{"x": 2, "y": None}]
    assert split("id,x\n1,2\n", *arguments, "--unmatched", "drop").rows == []
    split("id,x\n1,2\n", "--keep-key").fails(2, "--keep-key needs --on")


@pytest.mark.parametrize(
    ("labels", "arguments", "wanted"),
    [
        ("1\n0\n1\n", [], [1, 0, 1]),
        ("1\n0\n1\n", ["--header"], [1, 0, 1]),
        ("cat\ndog\ncat\n", [], ["cat", "dog", "cat"]),
        ("cat\ndog\nowl\n", ["--no-labels-header"], ["cat", "dog", "owl"]),
        ("c,owl\na,cat\nb,dog\n", ["--on", "id"], ["cat", "dog", "owl"]),
        ("c,3\na,1\nb,2\n", ["--on", "id"], [1, 2, 3]),
    ],
)
def test_labels_without_a_header(labels, arguments, wanted):
    result = split("id,x\na,1\nb,2\nc,3\n", "--labels-file", save(labels, "y.txt"), *arguments)
    assert result.flat("labels") == wanted


def test_a_real_header_never_makes_up_for_a_lost_label():
    split("x\n1\n2\n3\n", "--labels-file", save("kind\ndog\nowl\n", "y.csv")).fails(1, "--no-labels-header")


def test_inspect_counts_the_missing_words_of_text():
    save("job,n\nclerk,1\n ?,NA\nNA,2\n,3\n")
    columns = json.loads(batchcli("inspect", "data.csv", "--json").stdout)["columns"]
    assert [(column["missing"], column["missing_words"]) for column in columns] == [(1, 2), (1, 0)]
    assert "?, NA" in batchcli("inspect", "data.csv").stdout.decode()


@pytest.mark.parametrize("choice", [["--features", "id,x"], ["--exclude", "only_a,only_b,mixed"]])
def test_files_may_differ_in_columns_that_are_not_used(choice):
    first = save({"id": [1], "x": [0.5], "only_a": [1], "mixed": [True]}, "a.parquet")
    second = save("only_b,x,id,mixed\nb,1.5,2,word\n", "b.csv")
    result = batchcli("split", first, second, *choice)
    assert (result.rows, result.stderr) == ([[1, 0.5], [2, 1.5]], "")


@pytest.mark.parametrize(
    "use",
    [
        ["--features", "id,a"],
        ["--features", "id", "-l", "a"],
        ["--features", "id", "--group", "a"],
        ["--exclude", "b"],
        ["--features", "id", "--labels-file", "labels.csv", "--on", "a", "--unmatched", "drop"],
    ],
)
def test_a_column_that_is_used_must_be_in_every_file(use):
    save("a,y\n1,0\n", "labels.csv")
    files = save("id,a\n1,1\n", "a.csv"), save("id,b\n2,2\n", "b.csv")
    batchcli("split", *files, *use).fails(1, "b.csv", "lacks 'a'", "--union")


@pytest.mark.parametrize("format", ["jsonl", "csv"])
@pytest.mark.parametrize(
    "values",
    [
        ([{"role": "user", "content": "hi"}], [{"role": "user", "content": "hi", "name": "x"}]),
        ({"a": 1}, {"a": 1.5}),
        ({"a": 1}, {"a": "x"}),
        (1, "NA"),
    ],
)
def test_json_files_are_typed_as_one_file_would_be(values, format):
    lines = [json.dumps({"messages": value}) + "\n" for value in values]
    files = [save(line, f"{nth}.jsonl") for nth, line in enumerate([*lines, *lines])]
    together = split("".join(lines * 2), "-f", format, name="all.jsonl")
    apart = batchcli("split", *files, "-f", format)
    assert (apart.code, apart.stdout) == (0, together.stdout)


def test_json_in_cells_is_typed_over_all_files():
    files = save('m\n"{""a"":1}"\n', "a.csv"), save('m\n"{""b"":2}"\n', "b.csv")
    assert batchcli("split", *files, "--types", "m=json").rows == [[{"a": 1}], [{"b": 2}]]


def as_maps(item_type, item, names=("key", "value")):
    type = pa.map_(pa.field(names[0], pa.string(), nullable=False), pa.field(names[1], item_type))
    return pa.array([[("k", item)], None], type)


EVOLVED = {
    "gains": ([{"a": 1}, None], [{"a": 2, "b": "x"}, None]),
    "loses and reorders": ([{"a": 1, "b": "x", "c": 0.5}], [{"c": 1.5, "a": 2}]),
    "shares none": ([{"a": 1}], [{"b": "x"}]),
    "widens too": ([{"a": 1}], [{"b": [1], "a": 2.5}]),
    "in a list": ([[{"a": 1}, None], [], None], [[{"b": "x", "a": 2}]]),
    "in a struct": ([{"s": {"a": 1}}, {"s": None}], [{"t": 1, "s": {"b": True, "a": 2}}]),
    "in a map": (
        as_maps(pa.struct({"a": pa.int64()}), {"a": 1}),
        as_maps(pa.struct({"b": pa.string(), "a": pa.int64()}), {"b": "x", "a": 2}),
    ),
}


@pytest.mark.parametrize("case", EVOLVED)
def test_union_merges_structs_by_field_name_as_duckdb_does(case):
    duckdb = pytest.importorskip("duckdb")
    old, new = EVOLVED[case]
    # Neighbours that are alike share a reader.
    files = [save({"st": values}, f"{nth}.parquet") for nth, values in enumerate([old, old, new, new, old])]
    refused = batchcli("split", *files)
    refused.fails(1, "2.parquet", "column 'st'", "--union")
    assert "--types" not in refused.stderr
    result = batchcli("split", *files, "--union", "-O", "all.parquet")
    assert "the fields that it lacks are null" in result.stderr
    with duckdb.connect() as database:
        theirs = pa.table(database.read_parquet(list(map(str, files)), union_by_name=True))
    assert json.dumps(pq.read_table("all.parquet").to_pylist()) == json.dumps(theirs.to_pylist())


def test_maps_are_merged_whatever_their_keys_and_values_are_called():
    first = save({"m": as_maps(pa.int32(), 1, ("keys", "values"))}, "a.arrow")
    second = save({"m": as_maps(pa.int64(), 2)}, "b.arrow")
    batchcli("split", first, second, "-O", "all.parquet")
    assert pq.read_table("all.parquet")["m"].to_pylist() == [[("k", 1)], None, [("k", 2)], None]


def test_union_matches_the_classes_in_a_struct_that_gained_a_field():
    def save_with_classes(name, row, classes):
        features = {key: {"dtype": "int64", "_type": "Value"} for key in row}
        features["y"] = {"names": classes, "_type": "ClassLabel"}
        metadata = {"huggingface": json.dumps({"info": {"features": {"st": features}}})}
        return save(pa.table({"st": [row]}, metadata=metadata), name)

    first = save_with_classes("a.parquet", {"y": 0}, ["cat", "dog"])
    second = save_with_classes("b.parquet", {"y": 0, "n": 7}, ["dog", "cat"])
    assert batchcli("split", first, second, "--union").rows == [[{"y": 0, "n": None}], [{"y": 1, "n": 7}]]


@pytest.mark.parametrize(
    ("first", "second", "advice", "typed"),
    [
        (1, "x", "--types", "--types v=text"),
        ({"a": 1}, '{"a": 2}', "--types v=json", "--types v=json"),
        ({"a": 1}, {"a": "x", "b": 2}, "--exclude", "--exclude v"),
        ([1], 1, "--exclude", "--exclude v"),
    ],
)
def test_a_conflict_of_types_names_an_option_that_works(first, second, advice, typed):
    files = save({"id": [1], "v": [first]}, "a.parquet"), save({"id": [2], "v": [second]}, "b.parquet")
    refused = batchcli("split", *files, "--union")
    refused.fails(1, "no type holds both", advice)
    assert refused.stderr.count(" --") == 1
    assert len(batchcli("split", *files, *typed.split()).rows) == 2
