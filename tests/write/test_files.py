"""--output-file, rows on stdout, --manifest and --verbatim."""

import gzip
import io
import json
import os
import resource
import shutil
import signal
import stat
from functools import partial
from pathlib import Path
from subprocess import PIPE

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchcli as library
from tests.support import Trickle, batchcli, ids, process, save, snapshot, split, start, tuned, wait_for

TABLE = "id,kind\n" + "".join(f"{n},{'ab'[n % 3 == 0]}\n" for n in range(200))
SHUFFLE = "--shuffle", "--seed", 3
READERS = {
    "x.csv": pd.read_csv,
    "x.CSV.gz": pd.read_csv,
    "x.tsv.xz": lambda path: pd.read_csv(path, sep="\t"),
    "x.jsonl.bz2": lambda path: pd.read_json(path, lines=True),
    "x.parquet": pd.read_parquet,
    "deep/er/x.feather": pd.read_feather,
}
SMALL = {"chunk_bytes": 200, "block_bytes": 100, "spill_bytes": 1000}


def ids_in(path):
    return pd.read_csv(path).id.tolist()


@pytest.mark.parametrize("name", READERS)
def test_the_name_gives_the_format_and_the_rows_keep_their_order(name):
    wanted = split(TABLE, *SHUFFLE).rows
    assert split(TABLE, *SHUFFLE, "-O", name).stderr == f"batchcli: wrote 200 rows to {name}\n"
    assert READERS[name](name).to_numpy().tolist() == wanted
    whole = Path(name).read_bytes()
    with tuned(**SMALL, whole_bytes=100):
        assert split(TABLE, *SHUFFLE, "-O", name, "--overwrite").code == 0
    assert Path(name).read_bytes() == whole
    assert {path for path, data in snapshot().items() if data or "." in path} == {"data.csv", name}


def test_npz_and_text():
    split(ids(40), "-O", "x.npz")
    with np.load("x.npz") as arrays:
        assert arrays["features"].ravel().tolist() == list(range(40))
    split('t\n"a, b"\n c\n', "-O", "x.txt")
    assert Path("x.txt").read_text() == "a, b\n c\n"
    split('t\n"a\nb"\n', "-O", "y.txt").fails(1, "row 0", "line break")
    split(TABLE, "-O", "y.txt").fails(1, "one column of text")


@pytest.mark.parametrize("settings", [{}, SMALL])
def test_a_file_for_each_field(settings):
    call = *SHUFFLE, "--splits", "train=.8,test=.2", "--epochs", 2, "--world-size", 2, "-b", 30
    batches = split(TABLE, *call).batches

    def rows(**keys):
        return [n for batch in batches if keys.items() <= batch.items() for n in batch["indices"]]

    with tuned(**settings):
        assert split(TABLE, *call, "-O", "a/{split}-{rank}.csv").code == 0
        assert split(TABLE, *call, "-O", "b/{epoch}/{split}/{rank}-{batch}.csv").code == 0
    assert len(visible("a")) == 4
    assert ids_in("a/test-1.csv") == rows(split="test", rank=1)
    assert len(list(Path("b").rglob("*.csv"))) == len(batches)
    assert ids_in("b/1/train/0-000002.csv") == rows(split="train", epoch=1, rank=0, batch=2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-O x.csv --splits a=.5,b=.5", "put {split} in the name, or pick one with --only"),
        ("-f csv --splits a=.5,b=.5", "-O and {split}"),
        ("-O x.csv --world-size 2", "{rank}"),
        ("-O x.csv --num-batches 2", "{batch}"),
        ("-O x.csv --max-bytes 1MB", "{batch}"),
        ("-O x.csv --partition-by kind", "{partition}"),
        ("-O {batch}.csv --epochs 2", "{epoch}"),
        ("-O {split}.csv", "needs --splits"),
        ("-O {part}.csv", "must be one of {split}"),
        ("-O {batch:02d}.csv", "must be one of"),
        ("-O {.csv", "for a brace in the name itself"),
        ("-O x.xlsx", "writes no '.xlsx' files"),
        ("-O x.parquet.gz", "says gzip"),
        ("-O x.csv -o out", "use one"),
        ("-O x.csv --manifest x.csv", "a file of their own"),
        ("-o out --manifest m.json", "its own manifest"),
        ("-f npz", "-O"),
        ("-O x.jsonl --verbatim", "not csv to jsonl"),
        ("--verbatim --features id", "--features can't apply"),
    ],
)
def test_what_makes_no_sense(arguments, words):
    split(TABLE, *arguments.split()).fails(2, words)
    assert list(snapshot()) == ["data.csv"]


def test_a_file_with_no_rows_has_its_header():
    assert split("a,b\n", "-O", "{{x}}.csv").code == split("a,b\n", "-O", "x.parquet").code == 0
    assert Path("{x}.csv").read_text() == "a,b\n"
    assert pq.read_table("x.parquet").column_names == ["a", "b"]
    assert split("a,b\n", "-f", "csv").stdout == b"a,b\n"


def test_groups_need_no_batch_size():
    assert split(TABLE, "--group", "kind", "-O", "x.csv").code == 0
    assert ids_in("x.csv") == [*range(0, 200, 3), *(n for n in range(200) if n % 3)]


def test_keys_that_stay_are_noted_only_beside_a_label():
    table = {"user": [1, 2, 3, 4], "kind": list("abab"), "y": [0, 1, 0, 1]}
    cut = "--splits", "a=.5,b=.5", "--group", "user", "--stratify", "kind", "--seed", 0
    assert "key" not in split(table, *cut, "-O", "{split}.csv").stderr
    notes = split(table, *cut, "--label", "y", "-O", "{split}.tsv").stderr
    assert "'user' is used by --group" in notes
    assert "'kind' is used by --stratify" in notes


def test_existing_files():
    save("old", "b.csv")
    os.chmod("b.csv", 0o600)
    call = "--splits", "a=.5,b=.5", "-O", "{split}.csv"
    split(TABLE, *call).fails(1, "b.csv exists", "--overwrite")
    assert split(TABLE, *call, "--overwrite", "--dry-run").code == 0
    assert snapshot() == {"data.csv": TABLE.encode(), "b.csv": b"old"}
    assert split(TABLE, *call, "--overwrite", "--fsync").code == 0
    assert (len(ids_in("b.csv")), stat.S_IMODE(os.stat("b.csv").st_mode)) == (100, 0o600)
    os.symlink("data.csv", "link.csv")
    for name in ("data.csv", "link.csv"):
        split(TABLE, "-O", name, "--overwrite").fails(1, "is an input")
    os.mkfifo("pipe.csv")
    split(TABLE, "-O", "pipe.csv", "--overwrite").fails(1, "not a regular file")
    split(TABLE, "-O", ".", "--overwrite").fails(1, "is a folder")


def visible(folder="o"):
    return sorted(name for name in snapshot(folder) if not name.startswith("."))


@pytest.mark.parametrize(
    "command", [["split"], ["run", "--", "cat"], ["run", "--attach", "--", "sed", "s/.*/1/"]]
)
@pytest.mark.parametrize(
    ("name", "first", "second", "left"),
    [
        ("{split}.csv", "--splits a=.6,b=.2,c=.2", "--splits a=.8,c=.2", "a.csv c.csv"),
        ("{batch}.csv", "--num-batches 3", "--num-batches 1", "000000.csv"),
        ("{batch}.csv", "-b 50 --stream", "-b 200 --stream", "000000.csv"),
        (
            "k={partition}/r.csv",
            "--partition-by kind",
            "--partition-by kind --num-samples 1",
            "k=b k=b/r.csv",
        ),
        ("{epoch}-{rank}.csv", "--epochs 2 --world-size 2", "--world-size 1", "0-0.csv"),
    ],
)
def test_no_file_of_an_earlier_run_is_left(command, name, first, second, left):
    def write(options):
        if "--attach" in command and "--stream" in options:
            options += " -f jsonl"
        return batchcli(
            command[0], "data.csv", "-O", f"o/{name}", "--seed", 0, *options.split(), *command[1:]
        )

    save(TABLE)
    assert write(first).code == 0
    before = snapshot()
    write(second).fails(1, "exists", "--overwrite")
    assert snapshot() == before
    assert "of an earlier run" in write(second + " --overwrite").stderr
    assert visible() == left.split()


def test_only_listed_and_unchanged_files_are_removed():
    split(TABLE, "--splits", "train=.6,val=.2,test=.2", "-O", "old/{split}.csv")
    shutil.copytree("old", "o", copy_function=shutil.copyfile)
    save("id,kind\n", "o/mine.csv")
    again = partial(split, TABLE, "--splits", "train=.8,test=.2", "-O", "./o/{split}.csv", "--overwrite")
    written = Path("o/val.csv").read_text()
    save(written.replace("a", "b"), "o/val.csv")
    before = snapshot()
    again().fails(1, "o/val.csv", "has been changed")
    again("--dry-run").fails(1, "o/val.csv", "has been changed")
    assert snapshot() == before
    save(written, "o/val.csv")
    assert "warning" not in again().stderr
    assert visible() == ["mine.csv", "test.csv", "train.csv"]
    assert sorted(duckdb.sql("SELECT id::INT FROM read_csv('o/*', header=true)").fetchall()) == [
        (row,) for row in range(200)
    ]


def test_a_run_with_only_new_names_needs_overwrite_too():
    split(TABLE, "--splits", "a=.5,b=.5", "-O", "o/{split}.csv")
    again = partial(split, TABLE, "--splits", "c=.5,d=.5", "-O", "o/{split}.csv")
    refused = again()
    refused.fails(1, "o/a.csv exists, from an earlier run")
    os.remove(refused.stderr.split()[-1])
    assert (again().code, len(visible())) == (0, 4)


@pytest.mark.parametrize(
    ("name", "whole", "parts"),
    [
        ("{split}.csv", "--splits a=.5,b=.5", ["--only a", "--only b"]),
        ("{split}.csv", "--folds 3 --fold 1", ["--only train", "--only validation"]),
        ("{rank}-{batch}.csv", "--world-size 2", ["--rank 0", "--rank 1"]),
        ("{batch}.csv", "-b 50", ["--start-batch 0 --max-batches 2", "--start-batch 2"]),
        ("{epoch}.csv", "--shuffle", ["--start-epoch 1 --epochs 2", "--start-epoch 0"]),
    ],
)
def test_a_part_keeps_the_other_parts(name, whole, parts):
    call = *whole.split(), "--seed", 0, "-O"
    for part in parts:
        assert split(TABLE, *call, f"o/{name}", *part.split()).code == 0
    for part in parts:
        assert split(TABLE, *call, f"o/{name}", *part.split(), "--overwrite").code == 0
    split(TABLE, *call, f"whole/{name}", *(["--epochs", 2] if "epoch" in name else []))
    assert snapshot("o") == snapshot("whole")


def test_a_part_removes_what_belongs_to_no_part():
    split(TABLE, "--splits", "a=.4,b=.3,c=.3", "-b", 40, "-O", "o/{split}{batch}.csv")
    split(
        TABLE,
        "--splits",
        "a=.2,b=.8",
        "--seed",
        0,
        "--only",
        "a",
        "-b",
        40,
        "-O",
        "o/{split}{batch}.csv",
        "--overwrite",
    )
    assert visible() == ["a000000.csv", "b000000.csv", "b000001.csv"]


def test_dividing_one_of_the_files_further_keeps_the_others():
    split(TABLE, "--splits", "rest=.8,test=.2", "-O", "o/{split}.csv")
    assert batchcli("split", "o/rest.csv", "--splits", "train=.8,val=.2", "-O", "o/{split}.csv").code == 0
    assert visible() == ["rest.csv", "test.csv", "train.csv", "val.csv"]


def test_files_that_are_on_no_list_get_a_warning():
    split(TABLE, "--num-batches", 3, "-O", "p{batch}.csv")
    shutil.rmtree(".batchcli-files")
    assert (
        "'p000002.csv'" in split(TABLE, "--num-batches", 2, "-O", "p{batch}.csv", "--overwrite", "-q").stderr
    )


def test_a_list_cannot_name_a_file_outside_its_pattern():
    split(TABLE, "--splits", "a=.5,b=.5", "-O", "o/{split}.csv")
    os.rename("o/b.csv", "b.csv")
    (path,) = Path("o/.batchcli-files").iterdir()
    path.write_text(path.read_text().replace("b.csv", "../b.csv"))
    split(TABLE, "--splits", "a=1.0", "-O", "o/{split}.csv", "--overwrite").fails(1, "is damaged")
    assert Path("b.csv").exists()


def test_two_names_for_one_place_are_refused():
    os.makedirs("o/a")
    os.symlink("a", "o/a1")
    table = "k,n\na,1\na1,2\n"
    split(table, "--partition-by", "k", "-O", "o/{partition}/r.csv").fails(
        1, "two files would be named", "link"
    )
    command = "run", "data.csv", "--partition-by", "k", "-O", "o/{partition}/r.csv", "--", "touch", "started"
    batchcli(*command).fails(1, "two files would be named")
    split(table, "--splits", "a=1,a1=1", "-o", "o", "--overwrite").fails(1, "are one folder")
    for option in ("--manifest", "--rejects"):
        split(table, "--splits", "a=1,b=1", "-O", "{split}.csv", option, "b.csv").fails(
            1, "two files would be"
        )
    assert sorted(snapshot()) == ["data.csv", "o", "o/a", "o/a1"]


@pytest.mark.parametrize("name", ["shuffled.csv", "x.PARQUET", "x.jsonl.gz", "x.json"])
def test_a_folder_named_like_a_file_is_refused(name):
    split(TABLE, "-o", name).fails(2, f"-O {name} writes one file")
    batchcli("run", "data.csv", "--attach", "-o", name, "--", "cat").fails(2, "-O")
    with pytest.raises(library.OptionError, match="output_file="):
        library.split("data.csv", output=name)
    assert split(TABLE, "-o", name + "/").code == split(TABLE, "-o", name, "--overwrite").code == 0
    assert batchcli("verify", name, "--source").code == 0


@pytest.mark.parametrize(
    ("arguments", "may_continue"),
    [
        ("split bad.csv", False),
        ("split bad.csv --stream", False),
        ("split bad.csv -o out --resume", True),
        ("run bad.csv -- cat", False),
        ("run bad.csv --journal j -- cat", True),
    ],
)
def test_the_file_of_rejects_is_replaced_only_on_request(arguments, may_continue):
    command, *rest = arguments.split()
    save("a,b\n1,2\n3\n", "bad.csv")
    save("precious\n", "keep.txt")
    batchcli(command, "--rejects", "keep.txt", *rest).fails(1, "keep.txt exists", "--overwrite")
    assert Path("keep.txt").read_text() == "precious\n"
    assert batchcli(command, "--rejects", "keep.txt", "--overwrite", *rest).code == 0
    assert json.loads(Path("keep.txt").read_text())["line"] == 3
    assert batchcli(command, "--rejects", "keep.txt", *rest).code == (0 if may_continue else 1)


def test_the_library_spares_a_file_that_holds_no_rejects():
    save("a,b\n1,2\n3\n")
    save("precious\n", "keep.txt")
    for function in (library.TableDataset, library.batches):
        with pytest.raises(library.OutputError, match="exists"):
            function("data.csv", rejects="keep.txt")
    assert [len(library.TableDataset("data.csv", rejects="bad")) for _ in range(2)] == [1, 1]


def test_a_bad_last_row_or_a_full_disk_leaves_the_old_files():
    save(ids(50_000))
    save(ids(50_000) + "1,2\n", "bad.csv")
    save("old", "a.csv")
    before, call = snapshot(), ["--splits", "a=10,b=rest", "-O", "{split}.csv", "--overwrite"]
    batchcli("split", "bad.csv", *call).fails(1, "line 50002")
    batchcli("split", "bad.csv", "--stream", "-O", "a.csv", "--overwrite").fails(1, "line 50002")

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    process("split", "data.csv", *call, preexec_fn=limit_files).fails(1, "b.csv: can't write it")
    assert snapshot() == before


def test_a_file_that_cannot_take_its_place_brings_the_others_back():
    save("old", "a/x.csv")
    save("in the way", "b")
    before = snapshot() | {"data.csv": TABLE.encode()}
    split(TABLE, "--splits", "c=.2,a=.4,b=.4", "-O", "{split}/x.csv", "--overwrite").fails(1, "b/x.csv")
    assert snapshot() == before


def test_a_kill_leaves_nothing_under_a_final_name_and_the_next_run_tidies():
    save("old", "x.csv")
    with start("-", "--stream", "-O", "x.csv", "--overwrite", stdin=PIPE) as run:
        run.stdin.write(ids(50_000).encode())
        run.stdin.flush()
        wait_for(".batchcli-staging*/new/*")
        batchcli("split", "-", "-O", "x.csv", "--overwrite", stdin=b"a\n1\n").fails(1, "another batchcli run")
        run.kill()
    assert Path("x.csv").read_text() == "old"
    batchcli("split", "-", "-O", "x.csv", "--overwrite", stdin=b"a\n1\n")
    assert snapshot() == {"x.csv": b"a\n1\n"}


@pytest.mark.parametrize("more", [[], ["--stream"]])
def test_rows_on_stdout(more):
    assert split(TABLE, "-f", "csv", *more).stdout == TABLE.encode()
    assert gzip.decompress(split(TABLE, "-O", "-", "--compression", "gzip", *more).stdout) == TABLE.encode()
    assert split(TABLE, "-O", "-", "-f", "jsonl", *more).stdout.splitlines()[1] == b'{"id":1,"kind":"a"}'
    wanted = pd.read_csv("data.csv").to_dict("list")
    assert pq.read_table(io.BytesIO(split(TABLE, "-f", "parquet", *more).stdout)).to_pydict() == wanted
    assert pa.ipc.open_file(split(TABLE, "-f", "arrow", *more).stdout).read_all().to_pydict() == wanted


def test_epochs_share_one_header_even_beyond_memory():
    wanted = split(TABLE, *SHUFFLE, "--epochs", 2, "-b", 150).flat("indices")
    with tuned(**SMALL, whole_bytes=100):
        assert (
            ids_in(io.BytesIO(split(TABLE, *SHUFFLE, "--epochs", 2, "-b", 150, "-f", "csv").stdout)) == wanted
        )


def test_jsonl_alone_prints_rows_as_other_formats_do():
    assert split(TABLE, "-f", "jsonl").stdout == split(TABLE, "-O", "-", "-f", "jsonl").stdout


def test_a_stream_into_files():
    def stream(*arguments):
        return batchcli(
            "split", "-", "--stream", "-b", 1, *arguments, stdin=Trickle([b"a,b\n1,\n", b"2,x\n", b"3,y\n"])
        )

    assert stream("-O", "all.csv").code == stream("-O", "{rank}-{batch}.csv", "--world-size", 2).code == 0
    assert {name: Path(name).read_bytes()[4:] for name in visible(".")} == {
        "all.csv": b"1,\n2,x\n3,y\n",
        "0-000000.csv": b"1,\n",
        "1-000000.csv": b"2,x\n",
        "0-000001.csv": b"3,y\n",
    }
    stream("-O", "x.parquet").fails(1, "no value in 'b'", "--types")
    stream("-o", "out", "-f", "parquet").fails(1, "no value in 'b'", "--types")


@pytest.mark.parametrize("output", ["-O {batch}.csv.gz", "-O x.parquet", "-f csv", "--orient records"])
def test_a_manifest_is_verified(output):
    assert split(TABLE, "--shuffle", "-b", 80, "--manifest", "runs/m.json", *output.split()).code == 0
    manifest = json.loads(Path("runs/m.json").read_text())
    assert (manifest["rows"], manifest["batches"], manifest["inputs"][0]["path"]) == (200, 3, "data.csv")
    before = snapshot()
    assert batchcli("verify", "runs/m.json", "--source").code == 0
    assert snapshot() == before
    save(TABLE.replace("199", "991"))
    batchcli("verify", "runs/m.json", "--source").fails(1, "data.csv: the input has changed")
    if (path := manifest["files"][0]["path"]) != "-":
        path = path.removeprefix("../")
        assert batchcli("verify", "runs/m.json").code == 0
        save(before[path][:-1] + b"?", path)
        batchcli("verify", "runs/m.json").fails(1, path, "checksum")


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_copied_manifest_stands_for_the_copied_files(is_absolute):
    pattern = os.path.join(os.getcwd() * is_absolute, "old/{batch}.csv")
    assert split(TABLE, "--num-batches", 2, "-O", pattern, "--manifest", "old/m.json").code == 0
    shutil.copytree("old", "new")
    save("damaged", "new/000001.csv")
    batchcli("verify", "new/m.json").fails(1, "new/000001.csv", "7 bytes")
    os.rename("old", "moved")
    assert batchcli("verify", "moved/m.json", "--source").code == 0
    os.chdir("moved")
    assert batchcli("verify", "m.json").code == 0


def test_a_manifest_behind_a_link_finds_its_files():
    os.makedirs("deep/down")
    os.symlink("deep/down", "runs")
    assert split(TABLE, "-O", "x.csv", "--manifest", "runs/m.json").code == 0
    assert batchcli("verify", "runs/m.json").code == 0


def test_the_library_writes_files_too():
    manifest = library.split(save(TABLE), num_batches=2, output_file=Path("{batch}.csv"))
    assert [(file["path"], file["rows"]) for file in manifest["files"]] == [
        ("000000.csv", 100),
        ("000001.csv", 100),
    ]
    with pytest.raises(library.OptionError, match="yields dicts"):
        library.batches("data.csv", format="csv")


RECORDS = [
    b'{"id":"a","body":{"t":1}}\n',
    b'{ "body":{"t":0.50}, "id":"\\u0062","note":"x","n":"NA"}\r\n',
    b'{"n":1e2}\n',
]


@pytest.mark.parametrize("settings", [{}, SMALL])
def test_verbatim(settings):
    records = RECORDS * 20
    name = save(gzip.compress(b"".join([*records[:9], b"\n{bad\n", *records[9:]])), "r.jsonl.gz")
    call = "split", name, "--rejects", os.devnull
    order = [n - (n > 9) for n in batchcli(*call, *SHUFFLE).flat("indices")]
    with tuned(**settings):
        result = batchcli(*call, *SHUFFLE, "--verbatim")
        assert batchcli(*call, "--verbatim", "--stream", "-b", 1).stdout == b"".join(records)
        assert batchcli(*call, *SHUFFLE, "--verbatim", "-o", "out").code == 0
    assert result.stdout == b"".join(records[n] for n in order)
    assert b"".join(path.read_bytes() for path in sorted(Path("out").glob("batch*"))) == result.stdout
    assert "respelled" not in result.stderr
    assert "read as null" not in result.stderr
    assert batchcli("cat", "out").rows == batchcli(*call, *SHUFFLE).rows
    assert batchcli("verify", "out", "--source").code == 0


def test_plain_text_leaves_as_it_came():
    content = 'It rained, all day\r\n\n"The bus" was\rlate\n Nobody came\n'
    assert split(content, "--verbatim", "-O", "a.txt", name="c.txt").code == 0
    assert Path("a.txt").read_bytes() == content.encode()
    assert split(content, "-f", "lines", name="c.txt").stdout == content.replace("\r\n", "\n").encode()
    assert split(content, "-o", "out", name="c.txt").code == 0
    assert batchcli("cat", "out").rows == batchcli("split", "out").rows == batchcli("split", "c.txt").rows


def test_quiet_hides_notes_but_no_warning(caplog):
    assert split(TABLE, "-O", "x.csv", "-q").stderr == ""
    assert "warning: --batch-size is given twice" in split(TABLE, "-b", 1, "-b", 2, "-q").stderr
    many = split(ids(10_001), "-b", 1, "-o", "out", "--dry-run", "-q")
    assert "warning: this makes 10,001 shards" in many.stderr
    library.split("data.csv", batch_size=1, output="out", dry_run=True, quiet=True)
    assert "warning: this makes 10,001 shards" in caplog.text
