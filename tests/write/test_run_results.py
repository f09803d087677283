"""The results of `batchcli run`: attached to their rows, returned to Python, and listed in a manifest."""

import csv
import hashlib
import io
import json
import os
import re
import time
from collections import Counter
from datetime import date
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchcli as library
from tests.support import batchcli, ids, manifest, save, tuned
from tests.write.support import DOUBLED, LOGGED, RUN_MARKS, records, run, started

pytestmark = RUN_MARKS


class TestAttach:
    @pytest.mark.slow
    @pytest.mark.parametrize(
        "order",
        [
            "",
            "--shuffle --drop-last",
            "--replacement --num-samples 300",
            "--shuffle --epochs 3",
            "--splits a=.5,b=.5 --world-size 2",
            "--partition-by group",
            "--sampler balanced --stratify group",
        ],
    )
    @pytest.mark.parametrize("spills", [False, True])
    def test_each_result_is_on_its_row(self, order, spills):
        table = "id,group\n" + "".join(f"{number},g{number % 7 // 5}\n" for number in range(60))
        options = [
            save(table),
            "-b",
            7,
            "--seed",
            3,
            "--index-column",
            "row",
            "-f",
            "parquet",
            *order.split(),
        ]
        script = r"""awk -F'[:,}]' '{print "{\"twice\":" 2*$2 ",\"at\":" NR "}"}'"""
        with tuned(chunk_bytes=100, block_bytes=100, spill_bytes=400 if spills else None):
            result = batchcli("run", *options, "--attach", "-o", "out", "--", "sh", "-c", script)
        assert result.code == 0, result.stderr
        assert batchcli("split", *options, "-o", "plain").code == 0
        paths = [shard["path"] for shard in manifest("plain")["shards"]]
        assert [shard["path"] for shard in manifest()["shards"]] == paths != []
        for path in paths:
            rows = pq.ParquetFile(f"plain/{path}").read().to_pylist()
            wanted = [row | {"twice": 2 * row["id"], "at": at} for at, row in enumerate(rows, 1)]
            assert pq.ParquetFile(f"out/{path}").read().to_pylist() == wanted
        assert manifest()["source_rows"] == 60
        assert batchcli("verify", "out").code == 0

    def test_the_rows_keep_their_types_and_spelling(self):
        result = run(
            "a,b\n1.50,007\n",
            "--attach",
            "--batch-format",
            "npz",
            "--types",
            "b=int",
            "-f",
            "csv",
            script="echo [1,2]",
        )
        assert result.stdout == b'a,b,result\n1.50,7,"[1,2]"\n'
        table = pa.table({"day": [date(2024, 1, 2)], "small": pa.array([1], pa.int8())})
        result = run(
            table, "--attach", "--batch-format", "csv", "-f", "parquet", script="""echo '{"e": [0.5]}'"""
        )
        found = pq.read_table(io.BytesIO(result.stdout))
        assert found.select(["day", "small"]).equals(table)
        assert found["e"].to_pylist() == [[0.5]]

    @pytest.mark.parametrize("format", ["jsonl", "csv", "parquet", "batch"])
    def test_json_lines_get_the_results_as_they_were_written(self, format):
        save('{"a": 1.0, "b": {}}\r\n {} \n"text"\n[1, 2]\nnull\n12345678901234567890123', "results")
        result = run(ids(6), "--attach", "--batch-format", format, script="cat results")
        assert result.stdout.decode().splitlines() == [
            '{"id":0,"a": 1.0, "b": {}}',
            '{"id":1}',
            '{"id":2,"result":"text"}',
            '{"id":3,"result":[1, 2]}',
            '{"id":4,"result":null}',
            '{"id":5,"result":12345678901234567890123}',
        ]

    def test_verbatim_records_and_empty_results(self):
        result = run('{"a": 1.50 }\n{}\n', "--attach", "--verbatim", script="echo 1; echo 2", name="a.jsonl")
        assert result.stdout == b'{"a": 1.50,"result":1}\n{"result":2}\n'
        assert run(ids(1), "--attach", "-f", "csv", script="echo {}").stdout == b"id\n0\n"

    @pytest.mark.parametrize(
        ("printed", "phrase"),
        [
            ("1\n", "1 line for 2 rows"),
            ("1\n2\n\n", "3 lines for 2 rows"),
            ("1\n\n", "line 2 of its output is not one JSON value"),
            ('1\n2,"x":3\n', "more than one value"),
            ('{"a":1,"a":2}\n1\n', "appears twice"),
            ("[" * 100 + "]" * 100 + "\n1\n", "limit of 64"),
            (b'1\n"\xff"\n', "line 2"),
        ],
    )
    def test_other_output_is_a_failed_attempt(self, printed, phrase):
        save(printed, "printed")
        result = run(ids(2), "--attach", "--retries", 1, "--journal", "j", script="cat printed")
        result.fails(1, "batch 0 failed after 2 attempts", phrase)
        assert not list(Path("j").iterdir())

    def test_a_clash_is_named_and_not_paid_for_twice(self):
        options = ["--attach", "--retries", 3, "--journal", "j"]
        for _ in range(2):
            run("result\n1\n", *options, script=LOGGED + "echo 1").fails(1, "a second column 'result'")
        assert started() == [0]

    @pytest.mark.parametrize("output", ["x.jsonl", "x.parquet"])
    def test_an_echoed_column_is_checked_against_its_row(self, output):
        echo = r"""awk -F'[:}]' '{print "{ \"id\" : " $2 " , \"half\": " $2/2 "0 }"}'"""
        reversed_once = f"{echo} | if [ $BATCHCLI_ATTEMPT = 1 ]; then sort -r; else cat; fi"
        options = ["--attach", "-O", output]
        table = "id\n1\n3\n"
        run(table, *options, script=reversed_once).fails(
            1, "line 1 of its output has '3' for 'id'", "has '1'"
        )
        assert run(table, *options, "--retries", 1, script=reversed_once).code == 0
        if output == "x.jsonl":
            assert Path(output).read_text() == '{"id":1,"half": 0.50}\n{"id":3,"half": 1.50}\n'
        else:
            assert pq.read_table(output).to_pydict() == {"id": [1, 3], "half": [0.5, 1.5]}

    @pytest.mark.parametrize(
        ("format", "read"),
        [
            ("csv", lambda data: list(csv.DictReader(io.StringIO(data.decode())))),
            ("csv", lambda data: pd.read_csv(io.BytesIO(data)).to_dict("records")),
            ("parquet", lambda data: pq.read_table(io.BytesIO(data)).to_pylist()),
        ],
    )
    def test_a_whole_row_may_be_echoed_as_its_format_spells_it(self, format, read):
        columns = {"id": [1, 2], "x": [0.1, None], "ok": [True, False], "zip": ["007", "010"], "v": [[1], []]}
        save(columns | {"x": pa.array(columns["x"], pa.float32())})
        options = {"attach": True, "batch_format": format, "output_file": "x.parquet"}
        library.run("data.parquet", lambda data: [row | {"new": 5} for row in read(data)], **options)
        assert pq.read_table("x.parquet").drop_columns("new").equals(pq.read_table("data.parquet"))
        with pytest.raises(library.CommandError, match="must keep the order of the rows"):
            library.run("data.parquet", lambda data: read(data)[::-1], overwrite=True, **options)

    def test_an_output_that_cannot_be_is_refused_before_any_command(self):
        run("t\nword\n", "--attach", "-O", "x.npz", script=LOGGED).fails(1, "'t'")
        run(ids(4), "--attach", "-O", "x.txt", script=LOGGED).fails(2, "one column")
        for name in ("csv", "jsonl"):
            save("", f"1-000003.{name}")
            options = ["-b", 1, "--epochs", 2, "--attach", "-O", "{epoch}-{batch}." + name]
            run(ids(4), *options, script=LOGGED).fails(1, "1-000003", "exists")
        assert not started()

    def test_json_lines_hold_no_nan(self):
        save('{"a": [NaN, -Infinity], "b": "NaN"}', "results")
        again = partial(run, ids(1), "--attach", script="cat results")
        assert again().stdout == b'{"id":0,"a": [null, null], "b": "NaN"}\n'
        assert "written as null" in again().stderr
        assert json.loads(again("--non-finite", "string").stdout)["a"] == ["NaN", "-Infinity"]
        again("--non-finite", "error").fails(1, "batch 0", "NaN")

    def test_a_folder_is_read_like_any_other(self):
        assert run(ids(4), "-b", 2, "--attach", "-o", "out", script=DOUBLED).code == 0
        assert batchcli("cat", "out").rows == [[number, 2 * number] for number in range(4)]
        assert b"batchcli run data.csv" in batchcli("inspect", "out").stdout
        batchcli("verify", "out", "--source").fails(2, "results of a command")


class TestLibrary:
    def test_a_command(self):
        assert library.run(save(ids(3)), ["cat"], batch_size=2) == [records(2), b'{"id":2}\n']
        assert (
            library.run(["data.csv"], command=["sh", "-c", DOUBLED], attach=True, output_file="x.parquet")
            is None
        )
        assert pq.read_table("x.parquet")["twice"].to_pylist() == [0, 2, 4]

    def test_a_function(self):
        def embed(rows):
            return np.array([[row["id"], 0.5] for row in rows])

        rows = library.run(save(ids(5)), embed, batch_size=2, attach=True, shuffle=True, seed=1)
        assert Counter(row["id"] for row in rows) == Counter(range(5))
        assert all(row["result"] == [row["id"], 0.5] for row in rows)
        assert library.run("data.csv", lambda batch: batch["indices"], batch_format="batch") == [
            b"0\n1\n2\n3\n4\n"
        ]
        assert library.run("data.csv", bytes.upper, batch_format="csv") == [ids(5).upper().encode()]

    def test_a_function_that_raises_is_retried_and_then_is_the_cause(self):
        calls = []

        def fail(rows):
            calls.append(time.monotonic())
            raise KeyError("gone")

        with pytest.raises(library.CommandError, match="batch 0 failed after 3 attempts: KeyError") as caught:
            library.run(save(ids(1)), fail, retries=2)
        assert isinstance(caught.value.__cause__, KeyError)
        assert [
            later - earlier >= least
            for (earlier, later), least in zip(pairwise(calls), (0.5, 1), strict=True)
        ] == [True, True]

    def test_a_function_may_return_a_table(self):
        table = pa.table({"day": [date(2024, 1, 2)]})
        for result in (table, table.to_pandas()):
            assert library.run(save(ids(1)), lambda _, returned=result: returned, attach=True) == [
                {"id": 0, "day": "2024-01-02"}
            ]

    def test_wrong_arguments(self):
        with pytest.raises(TypeError, match="a list of words"):
            library.run(save(ids(1)), "wc -l")
        with pytest.raises(ValueError, match="timeout is for a command"):
            library.run("data.csv", len, timeout=1)


@pytest.mark.parametrize(
    "arguments",
    [
        ["-O", "{batch}.txt.gz", "--", "wc", "-l"],
        ["--", "wc", "-l"],
        ["--attach", "-O", "x.jsonl", "--", "sed", "s/.*/1/"],
        ["--attach", "-O", "x.parquet", "--", "sed", "s/.*/1/"],
    ],
)
def test_a_run_has_a_manifest(arguments):
    result = batchcli(
        "run", save(ids(10)), "-b", 4, "--shuffle", "--seed", 5, "--manifest", "m.json", *arguments
    )
    recorded = json.loads(Path("m.json").read_text())
    assert (recorded["rows"], recorded["batches"], recorded["options"]["seed"]) == (10, 3, 5)
    assert recorded["inputs"][0]["bytes"] == len(ids(10))
    for file in recorded["files"]:
        data = result.stdout if file["path"] == "-" else Path(file["path"]).read_bytes()
        assert (file["bytes"], file["sha256"]) == (len(data), hashlib.sha256(data).hexdigest())
    assert batchcli("verify", "m.json").code == (0 if "-O" in arguments else 1)
    batchcli("verify", "m.json", "--source").fails(2, "results of a command")


def test_a_failed_run_leaves_no_manifest():
    assert batchcli("run", save(ids(10)), "--manifest", "m.json", "--", "false").code == 1
    assert os.listdir() == ["data.csv"]


@pytest.mark.slow
def test_results_too_large_for_one_parquet_file_are_refused_after_the_first_batches():
    def run(limit, rows):
        started = []

        def embed(batch):
            started.append(len(batch))
            return ["x" * 4000] * len(batch)

        options = {"batch_size": 100, "jobs": 1, "attach": True, "memory_limit": limit}
        try:
            library.run(save(ids(rows)), embed, output_file="x.parquet", **options)
        except library.OptionError as error:
            return sum(started), str(error)
        return sum(started), ""

    paid, refusal = run("200MB", 15_000)
    assert paid <= 1000
    assert run(re.search(r"(\S+) would do", refusal)[1], 15_000) == (15_000, "")
