"""Object storage and the web, against servers on 127.0.0.1."""

import gzip
import json
import os
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from tests.runtime.servers import dask_cluster, s3_server, web_server
from tests.support import batchcli, ids, manifest, save, snapshot, split, start, tuned
from tests.tables import csv_of, table

s3fs = pytest.importorskip("s3fs")
BUCKETS, REFUSED = {}, []
CALL = ["-b", 50, "--shuffle", "--seed", 1, "--splits", "train=.8,test=.2"]


@pytest.fixture(scope="module", autouse=True)
def store():
    with (
        s3_server(BUCKETS, lambda *request: any(is_refused(*request) for is_refused in REFUSED)) as address,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("AWS_ENDPOINT_URL", address)
        s3fs.S3FileSystem.clear_instance_cache()
        yield s3fs.S3FileSystem(endpoint_url=address, use_listings_cache=False)
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def bucket(store):
    store.mkdir(name := os.urandom(8).hex())
    return f"s3://{name}"


@pytest.fixture
def objects(store):
    return lambda url: {path.removeprefix(url[5:] + "/"): store.cat_file(path) for path in store.find(url)}


@contextmanager
def refusing(method, ending):
    REFUSED.append(lambda own, path: own == method and path.endswith(ending))
    try:
        yield
    finally:
        REFUSED.clear()


def local_files(*arguments):
    assert batchcli("split", *arguments, "-o", "local").code == 0
    return {path: data for path, data in snapshot("local").items() if data is not None}


def wait_until(is_true):
    deadline = time.monotonic() + 30
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_shards_and_spill_files_go_to_the_store_and_come_back(bucket, objects):
    wanted, out = local_files(save(csv_of(table())), *CALL), f"{bucket}/a/out"
    with tuned(3000, spill_bytes=20_000):
        result = batchcli(
            "split",
            "-",
            *CALL,
            "-o",
            f"{bucket}/piped",
            "--temp-dir",
            f"{bucket}/temp",
            stdin=csv_of(table()),
        )
        assert result.code == 0, result.stderr
    assert objects(f"{bucket}/piped")["test/batch-000001.csv"] == wanted["test/batch-000001.csv"]
    assert objects(f"{bucket}/temp") == {}
    assert batchcli("split", "data.csv", *CALL, "-o", out).code == 0
    assert objects(out) == wanted
    assert batchcli("verify", out, "--source").code == 0
    for command, level in [("cat", ""), ("cat", "/test"), ("split", "/train/")]:
        assert batchcli(command, out + level).batches == batchcli(command, "local" + level).batches
    assert json.loads(batchcli("inspect", out, "--json").stdout)["rows"] == 400


@pytest.mark.parametrize("name", ["data.csv", "data.csv.gz", "data.parquet", "data.npy"])
def test_large_objects_are_read_by_ranges(store, bucket, name):
    numbers = np.random.default_rng(0).random(60_000)
    content = ("x\n" + "".join(f"{number}\n" for number in numbers)).encode()
    save({"x": numbers} if "parquet" in name else gzip.compress(content) if "gz" in name else content, name)
    if "npy" in name:
        np.save(name, numbers)
    store.put_file(name, f"{bucket}/{name}")
    with tuned(200_000, spill_bytes=2_000_000):
        assert (
            batchcli("split", f"{bucket}/{name}", *CALL).stdout
            == batchcli("split", name, *CALL).stdout
            != b""
        )
    batchcli("split", f"{bucket}/{name}", "-b", 60_000, "-o", "a")
    batchcli("split", name, "-b", 60_000, "-o", "b")
    assert manifest("a")["inputs"][0]["fingerprint"] == manifest("b")["inputs"][0]["fingerprint"]


def test_more_than_a_thousand_objects_in_a_listing(store, bucket):
    # Markers are listed but not read. They come first, so the first page ends among the parts.
    numbers, held = [*range(12), *range(595, 605), *range(990, 1010)], BUCKETS[bucket.removeprefix("s3://")]
    held |= {f"in/k=0/_started-{n}": b"" for n in range(970)}
    held |= {f"in/k={n // 600}/part-{n}.csv": f"id\n{n}\n".encode() for n in numbers}
    store.pipe({f"{bucket}/in/_SUCCESS": b"", f"{bucket}/input-too.csv": b"id\n-1\n"})
    assert batchcli("split", f"{bucket}/in").rows == [[n, n // 600] for n in numbers]
    assert batchcli("split", f"{bucket}/in/k=?/part-100?.csv", "--features", "id").rows == [
        [n] for n in range(1000, 1010)
    ]


def test_what_is_missing_or_in_the_way(store, bucket, objects):
    batchcli("split", f"{bucket}/nothing.csv").fails(1, "no such object")
    split(ids(3), "-o", "s3://no-such-bucket/out").fails(1, "no such bucket")
    batchcli("verify", f"{bucket}/out").fails(1, "no .manifest.json")
    store.pipe(f"{bucket}/out/batch-000000.csv", b"mine")
    split(ids(3), "-o", f"{bucket}/out").fails(1, "not empty")
    split(ids(3), "-o", f"{bucket}/out", "--resume").fails(1, "not empty")
    split(ids(3), "-o", f"{bucket}/out", "--overwrite").fails(2, "object store")
    assert objects(bucket) == {"out/batch-000000.csv": b"mine"}


@pytest.mark.parametrize("failing", ["train/batch-000004.csv", ".manifest.json"])
def test_a_failing_upload(bucket, objects, failing):
    wanted, call = local_files(save(ids(400)), *CALL), ["split", "data.csv", *CALL, "-o", f"{bucket}/out"]
    with refusing("PUT", failing), tuned(block_bytes=1):
        batchcli(*call).fails(1, "can't write shards there", "Access Denied to ***")
        assert objects(bucket) == {}
        batchcli(*call, "--resume").fails(1, "can't write shards there")
    batchcli("verify", f"{bucket}/out").fails(1, "not a finished shard folder")
    batchcli("split", f"{bucket}/out").fails(1, "was killed")
    with refusing("PUT", "train/batch-000000.csv"):
        assert "resuming" in batchcli(*call, "--resume").stderr
    assert objects(f"{bucket}/out") == wanted
    assert "already finished" in batchcli(*call, "--resume").stderr


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
def test_a_second_run_is_refused_until_the_first_is_killed(store, bucket, objects):
    wanted, call = local_files(save(ids(400)), *CALL), ["data.csv", *CALL, "-o", f"{bucket}/out"]
    with start(*call, "--epochs", 500, stdin=PIPE) as run:
        wait_until(lambda: store.find(f"{bucket}/out/train"))
        batchcli("split", *call).fails(1, "another batchcli run")
        run.kill()
    assert "removing the shards of an interrupted run" in batchcli("split", *call).stderr
    assert objects(f"{bucket}/out") == wanted


def test_a_run_on_another_machine_holds_its_folders_until_its_lease_runs_out(store, bucket, objects):
    lease = json.dumps({"system": "elsewhere", "process": 1, "time": time.time()}).encode()
    others = {"out/.batchcli-staging/lock": lease, f"temp/batchcli-spill-{'0' * 16}/lock": lease}
    store.pipe({f"{bucket}/{name}": data for name, data in others.items()})
    call = ["-o", f"{bucket}/out", "--temp-dir", f"{bucket}/temp"]
    split(ids(3), *call).fails(1, "another batchcli run")
    assert split(ids(3), *call[2:]).code == 0
    assert objects(bucket) == others
    with mock.patch("time.time", return_value=time.time() + 121):
        assert split(ids(3), *call).code == 0
    assert sorted(objects(bucket)) == ["out/.manifest.json", "out/batch-000000.csv"]


@pytest.mark.parametrize("command", ["verify", "cat"])
def test_a_manifest_there_is_not_trusted(store, bucket, command):
    split(ids(3), "-o", f"{bucket}/out")
    good = store.cat_file(path := f"{bucket}/out/.manifest.json")
    store.pipe(path, good.replace(b'"batch-0', b'"../batch-0'))
    batchcli(command, f"{bucket}/out").fails(1, "not the path of a shard inside the folder")
    store.pipe(path, good.replace(b'"format_version": 3', b'"format_version": 4'))
    batchcli(command, f"{bucket}/out").fails(1, "upgrade batchcli")
    store.pipe({path: good, f"{bucket}/out/batch-000000.csv": b"id\n0\n1\n3\n"})
    batchcli(command, f"{bucket}/out").fails(1, "batch-000000.csv", "differs")


@pytest.mark.slow
def test_a_cluster_reads_spills_and_writes_there(store, bucket, objects, tmp_path_factory):
    pytest.importorskip("distributed")
    store.pipe(source := f"{bucket}/data.csv", csv_of(table()))
    wanted = local_files(source, *CALL)
    with dask_cluster(tmp_path_factory.mktemp("dask"), 2) as (address, _), tuned(3000):
        result = batchcli("split", source, *CALL, "-o", f"{bucket}/out", "--cluster", address)
    assert objects(f"{bucket}/out") == wanted, result.stderr


def test_other_kinds_of_url():
    wanted = local_files(save(ids(400)), *CALL)
    assert batchcli("split", "data.csv", *CALL, "-o", Path("out").absolute().as_uri()).code == 0
    assert {path: data for path, data in snapshot("out").items() if data is not None} == wanted
    assert batchcli("split", "data.csv", *CALL, "-o", "memory://out").code == 0
    assert batchcli("cat", "memory://out").batches == batchcli("cat", "out").batches
    batchcli("split", "data.csv", "-o", "memory://out[1]").fails(2, "can't hold")
    batchcli("split", "nonesuch://a/b.csv").fails(2, "knows no such kind of URL")


def test_the_web():
    save(table())
    save(ids(9), "cut.csv")
    save(gzip.compress(b"a\n1\n2\n"), "small.csv.gz")
    with web_server() as address:
        assert batchcli("split", f"{address}/data.parquet").stdout == batchcli("split", "data.parquet").stdout
        assert batchcli("split", f"{address}/small.csv.gz", "--stream").rows == [[1], [2]]
        batchcli("split", f"{address}/cut.csv").fails(1, "cut.csv: can't read it")
        batchcli("split", f"{address}/nothing.csv").fails(1, "404")


def test_credentials_reach_no_manifest_and_no_message(bucket):
    save("a;b\n1;2\n")
    save("y\n1\n", "y.csv")
    save("a,b\n1\n", "bad.csv")
    with web_server() as address:
        signed = (address.replace("//", "//ann:hunter2@") + "/{}?X-Amz-Signature=hunter3&x=1").format
        results = [batchcli("split", signed("data.csv"), "--labels-file", signed("y.csv"), "-o", "out")]
        results += [batchcli("split", signed(name)) for name in ("nothing.csv", "bad.csv")]
        results += [
            batchcli("split", signed("bad.csv"), "--rejects", "bad"),
            batchcli("inspect", signed("data.csv")),
        ]
    results += [batchcli("split", signed("data.csv")), batchcli("split", "s3://key:hunter/4@bucket/a.csv")]
    results += [
        split(ids(3), "-o", "s3://key:hunter5@bucket/out"),
        batchcli("verify", "s3://key:hunter6@bucket/out"),
    ]
    assert [result.code for result in results] == [0, 1, 1, 0, 0, 1, 2, 2, 2]
    assert manifest()["options"]["inputs"] == [f"{address}/data.csv"]
    assert "hunter" not in f"{results}{snapshot()}"


def test_a_run_that_has_lost_its_lease_writes_no_more(store, bucket, objects):
    theirs, clock = json.dumps({"token": "another", "time": time.time()}).encode(), [time.time()]

    def suspend(method, path):
        if path.endswith("batch-000002.csv"):
            store.pipe(f"{bucket}/out/.batchcli-staging/lock", theirs)
            clock[0] += 200

    REFUSED.append(suspend)
    with mock.patch("batchcli.runtime.storage.lease.time", mock.Mock(time=lambda: clock[0])):
        result = split(ids(9), "-b", 1, "-j", 1, "-o", f"{bucket}/out")
    REFUSED.clear()
    result.fails(1, "took this folder over")
    assert max(objects(f"{bucket}/out")) == "batch-000002.csv"


def test_a_download_is_the_whole_file_or_an_error():
    whole = gzip.compress(ids(5000).encode())
    save(whole[: len(whole) // 2], "half.csv")
    save(gzip.compress(b"a\n1\n") + gzip.compress(b"2\n"), "two.csv")
    save(ids(3))
    with web_server() as address:
        batchcli("split", f"{address}/half.csv?coding=gzip").fails(1, "half.csv", "cut short")
        assert batchcli("split", f"{address}/half.csv?coding=gzip", "--stream").code == 1
        assert batchcli("split", f"{address}/two.csv?coding=gzip").rows == [[1], [2]]
        batchcli("split", f"{address}/data.csv?coding=br").fails(1, "encoded as br")
        for status in (202, 206):
            batchcli("split", f"{address}/data.csv?status={status}").fails(1, f"answered {status}")


def test_no_object_of_an_earlier_run_is_left(bucket, objects, store):
    def write(splits, *more):
        return split(ids(10), "--splits", splits, "-O", f"{bucket}/o/{{split}}.csv", *more)

    store.pipe_file(f"{bucket}/o/mine.csv", b"id\n")
    assert write("train=.6,val=.2,test=.2").code == 0
    write("a=.5,b=.5").fails(1, "from an earlier run", "--overwrite")
    assert write("train=.8,test=.2", "--overwrite").code == 0
    assert sorted(name for name in objects(f"{bucket}/o") if name[0] != ".") == [
        "mine.csv",
        "test.csv",
        "train.csv",
    ]
    split(ids(10), "-o", f"{bucket}/shuffled.csv").fails(2, "-O")


def test_archives_tables_and_lines_behind_urls(store, bucket):
    with zipfile.ZipFile("d.zip", "w") as archive:
        archive.writestr("train.svm", "1 1:2\n")
        archive.writestr("test.svm", "0 1:3\n")
    write_deltalake("t", pa.table({"id": [1, 2, 3], "k": [0, 0, 1]}), partition_by=["k"])
    DeltaTable("t").delete("id = 2")
    save("{}", "ice/metadata/v1.metadata.json")
    save("x\n1\n", "real.zip/a.csv")
    for path, content in snapshot().items():
        if content is not None:
            store.pipe_file(f"{bucket}/{path}", content)
    assert sorted(batchcli("split", f"{bucket}/t").rows) == [[1, 0], [3, 1]]
    batchcli("split", f"{bucket}/ice").fails(1, "Iceberg")
    for pattern in ("t/*/*.parquet", "**/*.parquet", "t/k=0"):
        batchcli("split", f"{bucket}/{pattern}").fails(1, f"the Delta table {bucket}/t,")
    store.pipe_file(f"{bucket}/ice/data/k=1/0.parquet", b"PAR1")
    batchcli("split", f"{bucket}/ice/data/*/*.parquet").fails(1, "the Iceberg table")
    for name in ("a.csv", "_temporary/0/a.csv"):
        store.pipe_file(f"{bucket}/spark/{name}", b"x\n1\n")
    assert batchcli("split", f"{bucket}/spark/**/*.csv").rows == [[1]]
    with web_server() as address:
        for root in (bucket, address):
            assert batchcli("split", f"{root}/d.zip/train.svm").rows == [[1, 2]]
            assert batchcli("split", f"{root}/real.zip/a.csv").rows == [[1]]


def test_a_stream_writes_shards_of_many_batches_to_the_store(bucket, objects):
    call = save(ids(60_000)), "--stream", "-b", 5000, "--batches-per-shard", 4, "--world-size", 2
    assert batchcli("split", *call, "-o", f"{bucket}/out").code == 0
    assert objects(f"{bucket}/out") == local_files(*call)
    assert batchcli("verify", f"{bucket}/out", "--source").code == 0


def test_resume_accepts_the_objects_that_were_uploaded(bucket, objects):
    call = save(ids(9)), "-b", 3, "-O", f"{bucket}/o/{{batch}}.csv", "--resume"
    with refusing("PUT", "000002.csv"):
        batchcli("split", *call).fails(1, "000002.csv")
    assert batchcli("split", *call).code == 0
    assert objects(f"{bucket}/o")["000002.csv"] == b"id\n6\n7\n8\n"
    assert "already finished" in batchcli("split", *call).stderr
