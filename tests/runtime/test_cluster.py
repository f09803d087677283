"""--cluster, against a real scheduler and worker processes."""

import gzip
import os
import socket
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchcli.core.chunk import Chunk
from batchcli.formats.delimited import sections
from tests.arrow_samples import SAMPLES
from tests.plan.test_series import make_series, with_holes
from tests.runtime.servers import dask_cluster
from tests.support import batchcli, ids, process, save, snapshot, split, start, tuned, wait_for
from tests.tables import ORDERS, csv_of, outcome, table
from tests.tokens.tiny import save_records, save_tokenizer, sentences

pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("dask"), 2) as (address, _):
        yield address


def assert_same_on_cluster(address, *arguments, stdin=b""):
    wanted = outcome(*arguments, "-o", "out", stdin=stdin)
    before = set(os.listdir())
    # No chunk of rows may come to be in this process.
    with tuned(1000), mock.patch.object(Chunk, "cells", side_effect=AssertionError):
        assert outcome(*arguments, "-o", "out", "--cluster", address, stdin=stdin) == wanted
    assert set(os.listdir()) == before


@pytest.mark.slow
@pytest.mark.parametrize("order", ["unshuffled ranks", "epochs", "balanced", "bucketed", "holdout"])
def test_orders(address, order):
    assert_same_on_cluster(address, save(csv_of(table())), *ORDERS[order].split())


@pytest.mark.parametrize(
    "output", ["-f parquet --dtype float32", "-f npz --exclude text", "-f jsonl --encode-labels", "--dry-run"]
)
def test_outputs(address, output):
    assert_same_on_cluster(address, save(csv_of(table())), "--shuffle", "-l", "kind", *output.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--dedupe-by kind,text --split-order hash --splits train=.5,test=.5 "
        "--fill median --scale minmax --categories kind=onehot",
        "--mix 1,2 --length list --max-tokens 20 --sampler packed --concat --oversize truncate --shuffle",
    ],
)
def test_preparing_a_training_set(address, options):
    path = save(table().append_column("list", [[[n] * (n % 23) for n in range(400)]]))
    assert_same_on_cluster(address, path, path, *options.split())


@pytest.mark.parametrize("row_group_size", [None, 30])
def test_parquet(address, row_group_size):
    pq.write_table(
        table().append_column("list", [[[1] * (n % 4) for n in range(400)]]),
        "data.parquet",
        row_group_size=row_group_size,
    )
    assert_same_on_cluster(address, "data.parquet", "--shuffle", "--pad", 0)


def test_many_inputs_with_labels_and_bad_records(address):
    save(gzip.compress(csv_of(table()[:100])), "in/k=1/a.csv.gz")
    save(csv_of(table()[100:]).replace(b"\n200,", b"\n200,,") + b",,,,,\n", "in/k=2/b.csv")
    labels = "id,y\n" + "".join(f"{n},{n % 3}\n" for n in range(399, -1, -1))
    arguments = ["in", "--labels-file", "-", "--on", "id", "--rejects", "bad", "--shuffle"]
    assert_same_on_cluster(address, *arguments, stdin=labels.encode())


def test_one_csv_is_cut_for_many_workers_even_where_cells_look_like_rows(address):
    save("a,b\n" + "".join(f'{n},"' + "1,2\n" * 40 + '"\n' for n in range(100)))
    with mock.patch.object(
        sections.Section, "__init__", autospec=True, side_effect=sections.Section.__init__
    ) as made:
        assert_same_on_cluster(address, "data.csv", "--shuffle")
    assert made.call_count > 8


def test_bad_data_names_its_line(address):
    with tuned(1000):
        split(ids(3000) + "1,2\n", "-o", "out", "--cluster", address).fails(1, "line 3002")
    split(ids(3000), "-o", "out", "--dtype", "int8", "--cluster", address).fails(1, "row 128")
    assert os.listdir() == ["data.csv"]


@pytest.mark.skipif(
    not os.path.exists("/proc/self/cwd"), reason="needs a path that differs between processes"
)
@pytest.mark.parametrize(
    "arguments",
    [
        "/proc/self/cwd/data.csv -o out",
        "data.csv -o /proc/self/cwd/out",
        "data.csv -o out --temp-dir /proc/self/cwd/t",
    ],
)
def test_a_path_that_the_workers_cannot_see(address, arguments):
    save(ids(3))
    batchcli("split", *arguments.split(), "--cluster", address).fails(
        1, "Dask worker", "can't see /proc/self/cwd/", "share"
    )
    assert not Path("out").exists()


def test_an_unreachable_scheduler():
    with socket.socket() as unused, tuned(connect_seconds=0.5):
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        split(ids(3), "-o", "out", "--cluster", address).fails(
            1, f"can't reach a Dask scheduler at {address}"
        )
    assert os.listdir() == ["data.csv"]


@pytest.mark.slow
def test_a_worker_killed_midway_and_then_none_left(tmp_path_factory):
    call = [save(ids(60_000)), "-b", 100, "--shuffle", "--seed", 1, "--epochs", 3, "-q"]
    assert batchcli("split", *call, "-o", "local").code == 0
    with dask_cluster(tmp_path_factory.mktemp("dask"), 2) as (address, workers):
        with start(*call, "-o", "out", "--cluster", address) as run:
            wait_for(".batchcli*/new/epoch-000/batch-*")
            workers[0].kill()
            assert run.poll() is None
            assert (run.wait(120), run.stderr.read()) == (0, b"")
        workers[1].terminate()
        workers[1].wait()
        with tuned(connect_seconds=1):
            batchcli("split", *call, "-o", "other", "--cluster", address).fails(1, "has no workers")
    assert snapshot("out") == snapshot("local")


@pytest.mark.slow
def test_a_local_cluster():
    call = ["split", save(csv_of(table())), "--shuffle", "--seed", 1]
    assert batchcli(*call, "-o", "threads").code == 0
    result = process(*call, "-o", "out", "--cluster", "local", "-j", 2)
    assert result.stderr == "batchcli: wrote 400 rows in 13 batches to 13 shards in out\n"
    assert snapshot("out") == snapshot("threads")


def test_every_type(address):
    columns = {name: pa.concat_arrays([array] * 30) for name, (array, _) in SAMPLES.items()}
    assert_same_on_cluster(address, save(columns), "--shuffle", "-b", 50)


@pytest.mark.slow
def test_unlike_inputs_of_many_formats(address):
    save("".join(f"{n % 2} 1:{n}\n" for n in range(200)), "a.svm")
    save(gzip.compress(b'{"label":[5,6],"price":["$1.50","$2"]}'), "b.json.gz")
    save("label::v\n" + '# "a\n7::"[1,\n2]"\n' * 200, "c.dat")
    options = (
        "--union --source-column from --comment # --types price=amount,v=json --rename label=y --shuffle"
    )
    assert_same_on_cluster(address, "a.svm", "b.json.gz", "c.dat", *options.split())


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--seq-len 16 --epochs 2", "--max-length 9 --oversize split --pad auto"])
def test_tokens(address, options):
    pytest.importorskip("tokenizers")
    tokens = ["--tokenizer", save_tokenizer(), "--shuffle", "-f", "parquet", *options.split()]
    assert_same_on_cluster(address, save_records(sentences(300)), *tokens)


@pytest.mark.slow
def test_windows(address):
    options = (
        "--time day --series shop -l y --window 3 --fill previous --scale series --categories day=calendar"
    )
    source = save(with_holes(make_series([200, 90, 150])).drop(columns="word").to_csv(index=False))
    assert_same_on_cluster(address, source, *options.split(), "--shuffle", "-f", "npz", "--types", "day=date")


def test_columns_that_are_parsed_from_json(address):
    cells = "".join(f'"[{row}, {row % 7}]"\n' for row in range(400))
    assert_same_on_cluster(
        address, save(f"pair\n{cells}"), "--types", "pair=json", "--shuffle", "-f", "parquet"
    )
