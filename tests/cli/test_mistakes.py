"""The short help, and the way out of common slips."""

import re

import pytest

import batchcli as package
from tests.support import batchcli, save, split

TABLE = "id,amount,user,device\n1,2,a,x\n3,4,b,y\n"


def test_the_short_help_fits_one_screen_and_names_real_flags():
    brief, whole = (batchcli("split", flag).stdout.decode() for flag in ("-h", "--help"))
    assert len(brief.splitlines()) <= 24
    assert max(map(len, brief.splitlines())) <= 80
    assert set(re.findall(r"--[a-z-]+", brief)) <= set(re.findall(r"--[a-z-]+", whole))
    _, examples, explanations = brief.split("\n\n")
    assert set(re.findall(r" -[a-zA-Z-]{2,}", examples)) <= set(re.findall(r" -[a-zA-Z-]+", explanations))
    for short, long in re.findall(r"(-\w), (--[a-z-]+)", brief):
        assert f"{short}, {long} " in whole
    headings = re.findall(r"^([A-Z][a-z ]+?)(?: \(.*\))?:$", whole, re.MULTILINE)
    assert headings == [
        *("Examples", "Reading", "Columns", "Cutting into batches", "Shuffling and sampling"),
        *("Holdouts", "Leaks", "Time series", "Epochs and ranks", "Features for a model"),
        *("Tokens for a language model", "Output", "Running"),
    ]


@pytest.mark.parametrize(
    ("line", "code", "way_out"),
    [
        ("data.csv", 2, "batchcli split data.csv"),
        ("split data.csv out", 1, "use -o out"),
        ("split data.csv --shuffle out.csv", 1, "use -O out.csv"),
        ("split data.csv --features id amount", 1, "--features id,amount"),
        ("split data.csv --shuffle true", 1, "--shuffle takes no value"),
        ("split data.csv --test-size .2", 2, "--splits"),
        ("split data.csv --batch_size 2", 2, "--batch-size"),
        ("verify data.csv", 1, "is a file, not a shard folder"),
    ],
)
def test_slips(line, code, way_out):
    save(TABLE)
    batchcli(*line.split()).fails(code, way_out)


def test_one_flag_is_suggested():
    assert re.findall(r"--[a-z-]+", split(TABLE, "--max-batch", 1).stderr) == [
        "--max-batch",
        "--max-batches",
        "--help",
    ]


def test_a_flag_given_twice_gets_a_warning():
    result = split(TABLE, "--time", "id", "--time=amount", "--features", "id", "--features", "amount")
    assert result.stderr == "batchcli: warning: --time is given twice, and only the last counts: 'amount'\n"


@pytest.mark.parametrize("key", ["--group", "--stratify"])
def test_repeated_key_columns_all_count(key):
    table = "a,b\n" + "".join(f"{row // 20},{(row + 10) // 40 * 2 + row // 100}\n" for row in range(200))
    holdout = "--splits", ".5,.5", "--seed", 0
    repeated = split(table, *holdout, key, "a", key, "b")
    assert repeated.stdout == split(table, *holdout, key, "a,b").stdout
    assert repeated.stdout != split(table, *holdout, key, "b").stdout
    assert "twice" not in repeated.stderr


@pytest.mark.parametrize("window", [(), ("--time", "t", "--window", 2)])
def test_text_in_npz_points_to_categories(window):
    table = "t,kind,y\n1,a,1\n2,b,2\n3,a,3\n"
    split(table, "-l", "y", *window, "-O", "x.npz").fails(1, "'kind' has text", "--categories")
    assert split(table, "-l", "y", *window, "--categories", "kind=onehot", "-O", "x.npz").code == 0


def test_notes_are_for_surprises():
    assert split(TABLE, "--shuffle", "--seed", 0, "-b", 5).stderr == ""
    call = "--labels-file", save("id,y\n1,0\n3,1\n", "y.csv"), "--on", "id"
    assert "leaving out the key 'id'; --keep-key keeps it" in split(TABLE, *call).stderr
    assert split(TABLE, *call, "--keep-key").stderr == ""


@pytest.mark.parametrize(
    ("line", "suggestion"),
    [
        ("split data.csv --shufle", "--shuffle"),
        ("split data.csv --stratfiy user", "--stratify"),
        ("split data.csv --random_state 1", "--seed"),
        ("split data.csv --label amuont", "'amount'"),
        ("split data.csv --label de_vice", "'device'"),
        ("--verison", "--version"),
        ("spilt data.csv", "split"),
        ("shuffle data.csv", "split"),
        ("split data.csv --min-tokens 5", None),
        ("split data.csv --no-shuffle", None),
        ("split data.csv --file x", None),
        ("split data.csv --label mount2", None),
        ("split data.csv --label account", None),
        ("cat out --test-size .2", None),
        ("run data.csv --clustr local -- cat", None),
        ("plot data.csv", None),
    ],
)
def test_only_what_was_meant_is_suggested(line, suggestion):
    save(TABLE)
    result = batchcli(*line.split())
    result.fails(2, "there is no")
    assert re.findall(r"(?i)did you mean (.*)\?", result.stderr) == ([suggestion] if suggestion else [])


@pytest.mark.parametrize(
    ("keyword", "ending"),
    [("tile", "no option 'tile'"), ("lable", "did you mean label?"), ("sep", "did you mean delimiter?")],
)
def test_only_the_keyword_that_was_meant_is_suggested(keyword, ending):
    with pytest.raises(TypeError) as error:
        package.TableDataset({"x": [1]}, **{keyword: "x"})
    assert str(error.value).endswith(ending)
