"""--fill, --scale, --categories and --fit-from."""

import datetime
import json
import statistics
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchcli as library
from batchcli.core.categories import CodeBook
from tests.support import Trickle, batchcli, manifest, same, save, shards, snapshot, split, tuned

ALL = ["--fill", "median", "--scale", "standard", "--categories", "onehot"]
HOLDOUT = ["--splits", "test=.3,train=.7", "--seed", 0]


def people(count=200):
    chance = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": pd.array(chance.integers(18, 70, count), "Int64"),
            "pay": chance.lognormal(10, 1, count).round(2),
            "flat": 0.1,
            "city": chance.choice(["Oslo", "bern", "Évora", "Lima"], count),
            "y": chance.choice(["no", "yes"], count),
        }
    )
    for name in ("age", "pay", "city"):
        frame.loc[chance.random(count) < 0.15, name] = None
    return frame


def columns_of(result):
    return dict(zip(result.columns, map(list, zip(*result.rows, strict=True)), strict=True))


@pytest.mark.parametrize("fill", ["mean", "median", "mode", None])
@pytest.mark.parametrize("scale", ["standard", "minmax"])
def test_the_figures_are_scikit_learns_on_the_training_rows(fill, scale):
    impute, prepare = pytest.importorskip("sklearn.impute"), pytest.importorskip("sklearn.preprocessing")
    frame = people()
    options = ["--scale", scale, "--categories", "onehot", *(["--fill", fill] if fill else [])]
    result = split(
        frame.to_csv(index=False),
        "-l",
        "y",
        *HOLDOUT,
        *options,
        "--num-samples",
        500,
        "--replacement",
        "--epochs",
        2,
    )
    train = sorted({row for batch in result.batches if batch["split"] == "train" for row in batch["indices"]})
    numbers, words = frame[["age", "pay", "flat"]].astype(float).to_numpy(), frame[["city"]].to_numpy(object)
    if fill:
        numbers = (
            impute.SimpleImputer(strategy=fill.replace("mode", "most_frequent"))
            .fit(numbers[train])
            .transform(numbers)
        )
        words = impute.SimpleImputer(strategy="most_frequent").fit(words[train]).transform(words)
    scaler = (prepare.StandardScaler if scale == "standard" else prepare.MinMaxScaler)().fit(numbers[train])
    encoder = prepare.OneHotEncoder(sparse_output=False).fit(words[train])
    wanted = np.hstack([scaler.transform(numbers), encoder.transform(words)])[result.flat("indices")]
    np.testing.assert_allclose(np.array(result.rows, float), wanted, atol=1e-12)
    assert result.columns[3:] == [
        "city=Lima",
        "city=Oslo",
        "city=bern",
        "city=Évora",
        *["city="] * (not fill),
    ]
    assert result.flat("labels") == frame["y"][result.flat("indices")].tolist()


@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=40), st.integers(30, 400))
def test_the_figures_are_exact_however_the_rows_are_cut(values, chunk_bytes):
    with tuned(chunk_bytes):
        options = [
            "--fill",
            "a=median,b=mean",
            "--scale",
            "b=standard",
            "--manifest",
            "m.json",
            "--overwrite",
        ]
        assert split({"a": values, "b": values}, *options).code == 0
    a, b = json.loads(Path("m.json").read_bytes())["fitted"]
    assert a["fill"] == statistics.mean([statistics.median_low(values), statistics.median_high(values)])
    assert b["fill"] == b["offset"] == statistics.mean(values)
    assert b["divisor"] in (1, pytest.approx(statistics.pstdev(values), 1e-15, 1e-320))


def test_held_out_rows_change_no_figure():
    options = ["--splits", "train=3,test=rest", "--split-order", "source", *ALL]
    results = [
        split(f"x,t\n1,a\n,b\n4,a\n{last_rows}\n", *options) for last_rows in ("2,b", "9000,z\n,\n7,z")
    ]
    assert results[0].batches[0] == results[1].batches[0]
    assert [row[1:] for row in results[1].batches[1]["features"]] == [[0, 0], [1, 0], [0, 0]]
    assert "2 unseen values in 't'" in results[1].stderr
    assert split("x,t\n1,a\n,b\n4,a\n2,b\n", *options, "--only", "test").batches == results[0].batches[1:]


def test_constant_empty_and_infinite_columns():
    columns = {
        "flat": [3, 3, 3],
        "empty": pa.nulls(3, pa.float64()),
        "none": pa.nulls(3),
        "far": [0, np.inf, 2],
    }
    columns["words"] = pa.nulls(3, pa.string())
    result = split(columns, "--fill", "mean", "--scale", "standard", "--non-finite", "string")
    assert same(result.rows, [[0.0, 0.0, 0.0, value, None] for value in (-1.0, "Infinity", 1.0)])
    assert "no value in 'empty', 'none', 'words'" in result.stderr
    assert "1 infinite value in 'far'" in result.stderr


def test_a_fill_retypes_only_where_it_must_and_says_so():
    result = split("id,even,odd\n9007199254740993,1,1\n2,,\n3,3,2\n", "--fill", "mean")
    assert same(columns_of(result), {"id": [2**53 + 1, 2, 3], "even": [1, 2, 3], "odd": [1.0, 1.5, 2.0]})
    assert "'odd' become floats" in result.stderr
    split("id\n9007199254740993\n\n2\n", "--fill", "0.5", "--header").fails(1, "row 0", "would be rounded")


def test_a_value_fills_what_it_suits():
    day = datetime.date(2024, 1, 2)
    columns = {"n": [1, None], "f": [np.nan, 2.5], "t": ["", "a"], "b": [None, True], "d": [day, None]}
    columns |= {"m": [Decimal("1.50"), None], "y": [None, 1]}

    def filled(*rules):
        result = split(columns, "-l", "y", *(word for rule in rules for word in ("--fill", rule)))
        return [column[name in "ndm"] for name, column in columns_of(result).items()] + result.flat("labels")[
            :1
        ]

    assert same(filled("-1"), [-1, -1.0, "", None, None, -1.0, None])
    assert same(filled("a, b"), [None, None, "a, b", None, None, None, None])
    assert same(filled("mode,t=0,y=7", "b=false"), [1, 2.5, "0", False, "2024-01-02", 1.5, 7])


def test_codes_follow_the_sorted_values_of_any_type():
    columns = {
        "n": [10, 9, None, 2],
        "b": [True, False, True, None],
        "c": pa.array(list("zaza")).dictionary_encode(),
    }
    result = split(
        columns, "--categories", "codes,n=codes", "--splits", "train=3,test=1", "--split-order", "source"
    )
    assert columns_of(result) == {"n": [1, 0, None, -1], "b": [1, 0, 1, None], "c": [1, 0, 1, 0]}


def test_a_named_number_is_coded_and_not_scaled():
    result = split(
        "k,x\n1,0\n,5\n3,10\n3,10\n", "--categories", "k=onehot", "--scale", "minmax", "--fill", "mean"
    )
    assert columns_of(result) == {"k=1": [1, 0, 0, 0], "k=3": [0, 1, 1, 1], "x": [0, 0.5, 1, 1]}


@pytest.mark.parametrize("format", ["npz", "parquet", "csv"])
def test_workers_memory_and_the_inputs_format_change_no_byte(format):
    def folder(source, *options):
        arguments = ["-l", "y", *HOLDOUT, *ALL, "--encode-labels", "--shuffle", "-f", format, "--overwrite"]
        assert split(source, *arguments, "-o", "out", *options).code == 0
        assert batchcli("verify", "out", "--source").code == 0
        return [entry for entry in snapshot("out").items() if entry[0] != ".manifest.json"], manifest()[
            "fitted"
        ]

    wanted = folder(people().to_csv(index=False), "-j", 1)
    with tuned(chunk_bytes=300, spill_bytes=4000):
        assert folder(people(), "-j", 3) == wanted


def fitted_folder():
    arguments = [
        "-l",
        "y",
        *ALL,
        "--scale",
        "age=minmax",
        "--encode-labels",
        "--index-column",
        "i",
        "-o",
        "out",
    ]
    assert split(people().to_csv(index=False), *arguments, "-b", 500).code == 0
    return batchcli("cat", "out")


@pytest.mark.parametrize("earlier", ["out", "out/.manifest.json"])
def test_an_earlier_fit_gives_the_same_rows(earlier):
    wanted = fitted_folder()
    assert batchcli("split", "data.csv", "--fit-from", earlier, "-b", 500).stdout == wanted.stdout
    # One row alone looks like other types, and may have its columns in any order.
    for row in range(12):
        content = people()[row : row + 1].iloc[:, ::-1].assign(note="x").to_csv(index=False, na_rep="")
        result = split(content, "--fit-from", earlier, "--header", name="new.csv")
        assert same(
            (result.rows, result.flat("labels")), (wanted.rows[row : row + 1], [wanted.flat("labels")[row]])
        )
        assert "leaving out 'note'" in result.stderr


def test_new_rows_need_no_label_and_may_hold_the_unseen():
    wanted = fitted_folder()
    result = split("age,pay,flat,city\nNA,3,0.1,Rome\n", "--fit-from", "out", "-O", "new.npz", name="new.csv")
    with np.load("new.npz") as arrays:
        assert (arrays["columns"].tolist(), "labels" in arrays) == (wanted.columns, False)
        assert arrays["features"][0, 3:].tolist() == [0] * 4
    assert "1 unseen value in 'city'" in result.stderr


def test_a_stream_and_a_dataset_take_an_earlier_fit():
    wanted = fitted_folder()
    lines = people().iloc[:, ::-1].to_csv(index=False).encode().splitlines(keepends=True)
    assert (
        batchcli("split", "-", "--stream", "--fit-from", "out", "-b", 7, stdin=Trickle(lines)).rows
        == wanted.rows
    )
    assert library.TableDataset("data.csv", fit_from="out")[:][0].tolist() == wanted.rows


def test_inspect_shows_the_figures():
    fitted_folder()
    assert json.loads(batchcli("inspect", "out", "--json").stdout)["fitted"][3]["categories"][0] == "Lima"
    assert f"median {people()['age'].median():g}" in batchcli("inspect", "out").stdout.decode()


@pytest.mark.parametrize(
    ("column", "change", "phrase"),
    [
        (0, {"divisor": 0}, "not above 0"),
        (0, {"offset": float("nan")}, "not a finite number"),
        (0, {"fill": 10**400}, "not a finite number"),
        (0, {"fill": "x"}, "does not suit"),
        (0, {"offset": None}, "half a scaling"),
        (0, {"offset": "1"}, "offset"),
        (0, {"scale_rule": "log"}, "log"),
        (0, {"column": "pay"}, "twice"),
        (3, {"categories": ["Lima", "Lima"]}, "twice"),
        (3, {"categories": ["Rome"]}, "not in the schema"),
        (3, {"categories": None}, "half a coding"),
    ],
)
def test_a_manifest_is_checked(column, change, phrase):
    fitted_folder()
    document = manifest()
    document["fitted"][column] |= change
    batchcli("split", "data.csv", "--fit-from", save(json.dumps(document), "m.json")).fails(
        1, "damaged", phrase
    )


def test_an_input_unlike_the_earlier_one_is_refused():
    fitted_folder()
    split("age,pay,city\n1,2,a\n", "--fit-from", "out", name="new.csv").fails(
        1, "'flat', which this input lacks"
    )
    split("age,pay,flat,city\nold,2,3,a\n", "--fit-from", "out", name="new.csv").fails(1, "'age' is string")
    assert batchcli("split", "data.csv", "-o", "plain").code == 0
    batchcli("split", "data.csv", "--fit-from", "plain").fails(2, "fitted nothing")


def test_a_folder_is_not_resumed_with_other_figures():
    fitted_folder()
    arguments = ["split", "data.csv", "--fit-from", "out", "-o", "later", "--resume"]
    assert batchcli(*arguments).code == batchcli(*arguments).code == 0
    document = manifest()
    document["fitted"][0]["offset"] += 1
    save(json.dumps(document), "out/.manifest.json")
    batchcli(*arguments).fails(1, "figures of --fit-from have changed")
    assert batchcli("verify", "later", "--source").code == 1


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--categories id=onehot", "COL=codes"),
        ("--scale t=standard", "'t' is string"),
        ("--fill t=mean", "'t' is string"),
        ("--fill id=none", "can't take 'none'"),
        ("--scale robust", "standard, minmax"),
        ("--scale standard --scale minmax", "one rule for all"),
        ("--scale id=minmax --categories id=codes", "in both"),
        ("--categories t=onehot", "two columns would be named 't=a'"),
        ("--fill 0 --fit-from out", "leave out --fill"),
        ("--fill median --stream", "needs the whole input"),
        ("--scale minmax --verbatim", "--scale can't apply"),
    ],
)
def test_refusals(options, phrase):
    split("id,t,t=a\n" + "".join(f"{n},a,1\n" for n in range(1001)), *options.split()).fails(2, phrase)


@pytest.mark.parametrize(
    ("fitted", "new", "wanted"),
    [
        ("1.1 1.10 beta", "1.10", [[0, 1, 0]]),
        ("True False unknown", "True", [[0, 1, 0]]),
        ("1 2 3", "1.0 3 unknown", [[1, 0, 0], [0, 0, 1], [0, 0, 0]]),
        ("true false", "TRUE unknown", [[0, 1], [0, 0]]),
    ],
)
def test_a_new_cell_has_its_category_whatever_its_neighbours(fitted, new, wanted):
    def table(cells):
        return "v,y\n" + "".join(f"{cell},{cell}\n" for cell in cells.split())

    shards(table(fitted), "-l", "y", "--categories", "v=onehot", "--encode-labels")
    result = split(table(new), "--fit-from", "out", "--unmatched", "null", name="new.csv")
    assert result.rows == wanted
    assert result.flat("labels") == [row.index(1) if 1 in row else None for row in wanted]


def test_a_rule_is_never_written_into_the_data():
    table = "c,x\nred,1\n,2\nblue,\n"
    assert split(table, "--fill", "c=unknown,Median").rows == [["red", 1], ["unknown", 2], ["blue", 1.5]]
    for word in ("meadian", "most_frequent"):
        split(table, "--fill", word).fails(2, "has no rule", word)
    assert "takes 'other' as a value for 'c'; it does not suit 'x'" in split(table, "--fill", "other").stderr


def test_what_was_fitted_on_is_plain():
    table = "t,x\n1,1\n2,-999\n3,3\n4,4\n"
    options = ["--scale", "x=minmax", "--time", "t"]
    split(table, *options, "--split-at", 0).fails(1, "nothing to fit on", "'train'")
    split(table, "--fit-from", "data.csv").fails(1, "not a manifest")
    unused = save("t,x\n9,100\n", "unused.csv")
    mixed = split("t,x\n1,1\n2,3\n", unused, "--mix", "1,0", "--num-samples", 2, "--scale", "x=minmax")
    assert mixed.rows == [[1, 0], [2, 1]]


UNLABELLED = "x,kind,y\n1,red,a\n2,Red,\n3,red,b\n4,blue,a\n"


def test_a_missing_label_is_nan_in_an_array_and_the_note_says_how_to_drop_it():
    coded = ["split", save(UNLABELLED), "--features", "x", "-l", "y", "--encode-labels"]
    assert "--unmatched drop" in batchcli(*coded, "-O", "all.npz").stderr
    np.testing.assert_equal(np.load("all.npz")["labels"], [0, np.nan, 1, 0])
    assert (
        "leaves out 1 row with no label" in batchcli(*coded, "--unmatched", "drop", "-O", "some.npz").stderr
    )
    some = np.load("some.npz")
    assert (some["labels"].dtype, some["labels"].tolist(), some["indices"].tolist()) == (
        "int64",
        [0, 1, 0],
        [0, 2, 3],
    )


def test_a_stream_drops_rows_without_a_label_too():
    result = batchcli(
        "split", save(UNLABELLED), "--features", "x", "-l", "y", "--unmatched", "drop", "--stream"
    )
    assert result.rows == [[1], [3], [4]]


def test_unseen_categories_are_named():
    source = save("x,kind\n1,red\n2,red\n3,teal\n4,blue\n")
    result = batchcli(
        "split", source, "--categories", "onehot", "--splits", ".5,.5", "--split-order", "source"
    )
    assert "2 unseen values in 'kind', such as 'blue', 'teal'" in result.stderr


def test_lookalikes_are_noted_once():
    result = batchcli("split", save(UNLABELLED), "-l", "kind", "--encode-labels", "--stratify", "kind")
    assert result.stderr.count("differ only by case") == 1


@pytest.mark.parametrize("spell", [str, "user{}".format], ids=["integers", "text"])
def test_far_more_categories_than_a_chunk_has_rows(spell):
    numbers = [number * 7 % 300 for number in range(300)]
    table = "u,y\n" + "".join(f"{spell(number)},{spell(number)}\n" for number in numbers[:299])
    table += f",{spell(numbers[299])}\n"
    options = "--splits", "train=250,test=rest", "--split-order", "source", "--categories", "u=codes"
    with tuned(chunk_bytes=200):
        result = split(table, *options, "-l", "y", "--encode-labels")
    key = int if spell is str else spell
    categories = sorted(numbers[:250], key=key)
    classes = sorted(numbers, key=key)
    batches = [json.loads(line) for line in result.stdout.splitlines()]
    assert [row for batch in batches for row in batch["features"]] == [
        *([categories.index(number)] for number in numbers[:250]),
        *[[-1]] * 49,
        [None],
    ]
    assert [label for batch in batches for label in batch["labels"]] == list(map(classes.index, numbers))


def test_categories_whose_hashes_collide_keep_their_own_codes(monkeypatch):
    monkeypatch.setattr("batchcli.core.categories.xxh3_64_intdigest", len)
    names = [f"user{number * 7 % 300}" for number in range(300)]
    with tuned(chunk_bytes=200):
        result = split("u,k\n" + "".join(f"{name},1\n" for name in names), "--categories", "u=codes")
    assert result.rows == [[sorted(names).index(name), 1] for name in names]


def test_the_summary_counts_the_training_categories_of_the_first_few_columns():
    columns = {f"c{count}": [f"v{row % count}" for row in range(20)] for count in range(1, 7)}
    table = {"user": [f"u{row}" for row in range(20)], **columns}
    named = split(table, "--categories", "user=codes,c2=onehot", *HOLDOUT)
    assert "categories for 2 columns (14 in 'user', 2 in 'c2')\n" in named.stderr
    bare = split(table, "--categories", "codes")
    assert "(20 in 'user', 1 in 'c1', 2 in 'c2', 3 in 'c3', 4 in 'c4', and 2 more columns)\n" in bare.stderr


def test_a_large_code_is_never_rounded_beside_float32(monkeypatch):
    # So many real categories would take gigabytes, so the codes of a few are moved up.
    look_up = CodeBook.look_up
    monkeypatch.setattr(CodeBook, "look_up", lambda book, names: pc.add(look_up(book, names), 2**24))
    path = save({"user": ["a", "b"], "x": pa.array([0.5, 1.5], pa.float32())})
    exact = [[2**24, 0.5], [2**24 + 1, 1.5]]
    batchcli("split", path, "--categories", "codes", "-O", "exact.npz")
    assert np.load("exact.npz")["features"].tolist() == exact
    assert [row.tolist() for row in library.TableDataset(path, categories="codes")] == exact
    refused = batchcli("split", path, "--categories", "codes", "--dtype", "float32", "-O", "rounded.npz")
    refused.fails(1, "'user'", "16777217")
    with pytest.raises(library.BatchcliError, match="16777217"):
        library.TableDataset(path, categories="codes", dtype="float32")
