"""`batchcli run`, with real child processes."""

import csv
import gzip
import hashlib
import io
import json
import os
import random
import re
import signal
import subprocess
import sys
import textwrap
import time
from collections import Counter
from datetime import date
from functools import partial
from itertools import pairwise
from pathlib import Path
from subprocess import DEVNULL, PIPE

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchcli as library
from tests.support import batchcli, ids, manifest, process, save, snapshot, start, tuned, wait_for

pytestmark = pytest.mark.skipif(os.name != "posix", reason="starts POSIX commands")
LOGGED = 'echo "$BATCHCLI_BATCH" >> started; '
# For rows of one column of integers.
DOUBLED = r"""awk -F'[:,}]' '{print "{\"twice\":" 2*$2 "}"}'"""


@pytest.fixture(autouse=True)
def quick_retries():
    with tuned(retry_seconds=0.01):
        yield


def run(content, *arguments, script="cat", name=None):
    return batchcli("run", save(content, name), *arguments, "--", "sh", "-c", script)


def begun(*arguments, script, **settings):
    return start(*arguments, "--", "sh", "-c", script, command="run", **settings)


def records(count):
    return "".join(f'{{"id":{number}}}\n' for number in range(count)).encode()


def started():
    """The batches that were since the last call."""
    path = Path("started")
    found = sorted(map(int, path.read_text().split())) if path.exists() else []
    path.unlink(missing_ok=True)
    return found


def assert_all_ended(path="pids"):
    pids, deadline = Path(path).read_text().split(), time.monotonic() + 10
    assert pids
    for pid in pids:
        status = partial(subprocess.run, ["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True)
        while status().stdout.strip()[:1] not in ("", "Z"):
            assert time.monotonic() < deadline, f"process {pid} lives on"
            time.sleep(0.02)


def test_output_keeps_its_order_while_a_slow_batch_holds_one_slot():
    # The first ends only once the last has run.
    script = "case $BATCHCLI_BATCH in 0) until [ -e last ]; do sleep .01; done;; 39) touch last;; esac; cat"
    result = run(ids(120), "-b", 3, "-j", 2, "--timeout", 30, script=script)
    assert (result.code, result.stdout) == (0, records(120))


def test_jobs_and_rate_are_kept():
    script = "mkdir busy || exit 1; sleep .02; rmdir busy"
    assert run(ids(4), "-b", 1, "--jobs", 1, script=script).code == 0
    times = []
    library.run(save(ids(5)), lambda _: times.append(time.monotonic()), batch_size=1, jobs=5, rate="600/min")
    assert times[-1] - times[0] > 0.3
    assert len(times) == 5


@pytest.mark.parametrize("format", ["csv", "tsv", "jsonl", "parquet", "arrow", "npz"])
@pytest.mark.parametrize("cut", [["-b", 7], ["--max-bytes", 1500]])
def test_a_batch_is_the_file_that_split_writes(format, cut):
    content = "a,b\n" + "1.50,007\n2,8\n" * (10 if "-b" in cut else 130)
    options = [save(content), *cut, "--shuffle", "--seed", 1, "--types", "b=int"]
    assert batchcli("split", *options, "-f", format, "-O", "split/{batch}").code == 0
    for way, command in (("stdin", ["cat"]), ("file", ["cat", "{}"])):
        assert (
            batchcli("run", *options, "--batch-format", format, "-O", way + "/{batch}", "--", *command).code
            == 0
        )
        assert snapshot(way) == snapshot("split") != {}


def test_the_command_is_told_which_batch_it_has():
    options = [save(ids(20)), "-b", 2, "--splits", "a=.5,b=.5", "--epochs", 2, "--world-size", 2, "--seed", 0]
    lines = batchcli("split", *options)
    assert batchcli("run", *options, "--batch-format", "batch", "--", "cat").stdout == lines.stdout
    script = "echo $BATCHCLI_SPLIT $BATCHCLI_EPOCH $BATCHCLI_RANK $BATCHCLI_BATCH $BATCHCLI_ATTEMPT"
    told = batchcli("run", *options, "--", "sh", "-c", script).stdout.decode().splitlines()
    assert told == ["{split} {epoch} {rank} {batch} 1".format(**batch) for batch in lines.batches]


def test_a_command_inherits_only_the_users_environment():
    variables = {name: value for name, value in os.environ.items() if name != "OPENBLAS_NUM_THREADS"}
    result = process("run", save(ids(1)), "--", "env", env=variables)
    assert b"BATCHCLI_BATCH=0" in result.stdout
    assert b"OPENBLAS" not in result.stdout


def test_data_reaches_no_shell_and_no_argument():
    cell = "$(touch pwned); `touch pwned` {} --help"
    result = batchcli("run", save({"v": [cell]}), "--partition-by", "v", "--", "echo", "$HOME", "*", "a{}")
    assert result.stdout == b"$HOME * a{}\n"
    assert json.loads(run({"v": [cell]}).stdout) == {"v": cell}
    assert not Path("pwned").exists()


def test_stderr_passes_in_whole_lines_as_text():
    script = r"printf 'a%s' $BATCHCLI_BATCH >&2; sleep .05; printf 'b\r\n\033[2J\0\377' >&2"
    lines = run(ids(3), "-b", 1, "-j", 3, "-q", script=script).stderr.splitlines()
    assert sorted(lines) == sorted(
        f"batchcli: batch {batch}: {line}"
        for batch in range(3)
        for line in (f"a{batch}b", r"\x1b[2J\x00\xff")
    )


def test_nothing_of_a_failed_attempt_is_written():
    result = run(ids(6), "-b", 2, "--retries", 2, script="cat; [ $BATCHCLI_ATTEMPT = 3 ] || exit 7")
    assert (result.code, result.stdout) == (0, records(6))
    assert "batch 1: trying again in 0.02 s, as attempt 2 failed: exit code 7" in result.stderr
    assert "ran 3 batches, retried 3" in result.stderr


@pytest.mark.parametrize("keeps_going", [False, True])
def test_a_batch_that_fails_for_good(keeps_going):
    script = LOGGED + "cat; [ $BATCHCLI_BATCH != 2 ] || { echo one >&2; echo why >&2; exit 3; }"
    options = ["-b", 1, "-j", 1, *(["--keep-going"] if keeps_going else [])]
    result = run(ids(5), *options, script=script)
    assert result.code == 1
    assert [json.loads(line)["id"] for line in result.stdout.splitlines()] == (
        [0, 1, 3, 4] if keeps_going else [0, 1]
    )
    assert started() == ([0, 1, 2, 3, 4] if keeps_going else [0, 1, 2])
    assert result.stderr.endswith("error: batch 2 failed: exit code 3; its stderr ends: one | why\n")
    for output in (["-O", "x.txt"], ["--attach", "-O", "x.parquet"], ["--attach", "-o", "x"]):
        run(ids(5), *options, *output, script=script.replace("cat", "echo 1")).fails(1, "batch 2 failed")
    assert sorted(snapshot()) == ["data.csv", "started"]


def test_commands_that_misbehave():
    assert run({"v": ["x" * 3_000_000]}, script="echo unread").stdout == b"unread\n"
    assert run(ids(1), script="echo a; echo b > /dev/stdout").stdout == b"a\nb\n"
    run(ids(1), script="kill -9 $$").fails(1, "batch 0 failed: it was killed by SIGKILL")
    run(ids(1), "--timeout", 0.1, script="exec >&- 2>&-; sleep 60").fails(1, "ended after --timeout 0.1")
    batchcli("run", "missing.csv", "--", "no-such-program").fails(1, "there is no command 'no-such-program'")
    batchcli("run", "missing.csv", "--", "wc -l").fails(1, "there is no shell")
    os.chmod(save(b"\x00\x01", "binary"), 0o755)
    batchcli("run", save(ids(1)), "--retries", 9, "--", "./binary").fails(1, "can't start './binary'")
    moved = batchcli(
        "run",
        save(ids(1)),
        "--retries",
        1,
        "--",
        "sh",
        "-c",
        'mv "$0" m; cat m; [ $BATCHCLI_ATTEMPT = 2 ]',
        "{}",
    )
    assert moved.stdout == records(1)


def test_a_script_with_no_interpreter_line_is_run_by_sh():
    os.chmod(save('echo "$1"; cat\n', "my script"), 0o755)
    assert batchcli("run", save(ids(2)), "--", "./my script", "a b").stdout == b"a b\n" + records(2)


def test_ctrl_z_stops_the_commands_too_and_costs_no_timeout():
    def wait_until_stopped(pid, is_wanted):
        deadline = time.monotonic() + 10
        while (b"T" in subprocess.check_output(["ps", "-o", "stat=", "-p", str(pid)])) != is_wanted:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    script = "sleep 60 > /dev/null 2>&1 & echo $! > pid; touch up; until [ -e go ]; do sleep .01; done; cat"
    # As under a shell, it has a group of its own.
    with begun(save(ids(2)), "--timeout", 2, script=script, stdout=PIPE, process_group=0) as running:
        try:
            wait_for("up")
            grandchild = int(Path("pid").read_text())
            for pause in (2, 0):
                running.send_signal(signal.SIGTSTP)
                wait_until_stopped(running.pid, True)
                wait_until_stopped(grandchild, True)
                time.sleep(pause)
                running.send_signal(signal.SIGCONT)
                wait_until_stopped(grandchild, False)
        finally:
            Path("go").touch()
            running.send_signal(signal.SIGCONT)
        assert running.communicate(timeout=20) == (records(2), b"")


def test_what_a_command_leaves_behind_is_ended():
    script = "sleep 60 > /dev/null & echo $! >> pids; (sleep .1; echo late) & echo early"
    assert run(ids(2), "-b", 1, script=script).stdout == b"early\nlate\n" * 2
    too_late = "(sleep 60; echo late) & echo $! >> pids; echo early"
    run(ids(1), script=too_late).fails(1, "output may be cut short", "wait for that process")
    stubborn = "trap '' TERM; sleep 60 & echo $! $$ >> pids; wait"
    run(ids(1), "--timeout", 0.2, script=stubborn).fails(1, "--timeout")
    assert_all_ended()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("source", ["data.csv", "-"])
def test_no_process_outlives_a_signal(number, source):
    save(ids(9))
    script = "trap '' TERM; sleep 60 & echo $! $$ >> pids; touch up$BATCHCLI_BATCH; wait"
    options = ["--stream"] if source == "-" else ["-O", "out.txt"]
    with begun(source, "-b", 1, "-j", 3, *options, script=script, stdin=PIPE) as running:
        running.stdin.write(ids(2).encode())
        running.stdin.flush()
        wait_for("up0")
        wait_for("up1")
        # On a busy machine, a command may get this far before batchcli has told its reaper of it.
        time.sleep(0.2 if number == signal.SIGKILL else 0)
        running.send_signal(number)
        assert running.wait(20) == (-number if number == signal.SIGKILL else 128 + number)
        assert running.stderr.read() == b""
    assert_all_ended()
    assert not Path("out.txt").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_gigabyte_of_output_waits_on_disk():
    script = """if [ $BATCHCLI_BATCH = 0 ]; then until [ -e made ]; do sleep .05; done
        else head -c 1000M /dev/zero; touch made; fi"""
    with begun(
        save(ids(2)), "-b", 1, "-j", 2, "--memory-limit", "250MB", script=script, stdout=PIPE
    ) as running:
        size = sum(len(running.stdout.read(1 << 20)) for _ in range(990))
        status = Path(f"/proc/{running.pid}/status").read_text()
        assert size + len(running.stdout.read()) == 1000 << 20
    assert running.returncode == 0
    assert int(status.split("VmHWM:")[1].split()[0]) * 1024 < 250e6


def test_a_reader_that_leaves_ends_the_run_quietly():
    script = LOGGED + "head -c 2000000 /dev/zero"
    with begun(save(ids(500)), "-b", 1, "-j", 2, script=script, stdout=PIPE) as running:
        running.stdout.read(1)
        time.sleep(0.3)
        running.stdout.close()
        assert (running.wait(20), running.stderr.read()) == (0, b"")
    assert len(started()) < 15


def test_a_stream_is_answered_while_it_is_open():
    script = f"[ $BATCHCLI_BATCH != 2 ] && {DOUBLED}"
    with begun(
        "-", "--stream", "-b", 1, "--attach", script=script, stdin=PIPE, stdout=PIPE, bufsize=0
    ) as running:
        for number in (4, 5):
            running.stdin.write(b'{"id":%d}\n' % number)
            assert json.loads(running.stdout.readline()) == {"id": number, "twice": 2 * number}
        running.stdin.write(b'{"id":6}\n')
        assert running.wait(20) == 1
        assert b"batch 2 failed" in running.stderr.read()


def test_a_bad_record_ends_a_stream_after_the_batches_before_it():
    result = batchcli("run", "-", "--stream", "-b", 2, "--", "cat", stdin=records(4) + b"{oops\n")
    assert (result.code, result.stdout) == (1, records(4))
    assert "line 5" in result.stderr


def test_the_bar_counts_what_was_retried_and_what_failed():
    script = "sleep .12; [ $BATCHCLI_BATCH != 1 ]"
    shown = run(ids(4), "-b", 1, "-j", 1, "--progress", "--retries", 1, "--keep-going", script=script).stderr
    assert "running:" in shown
    assert any(
        "4/4 [" in line and "<00:" in line and "1 failed, 1 retried" in line for line in shown.split("\r")
    )


def test_files_of_the_output():
    options = ["-b", 2, "--world-size", 2]
    assert run(ids(8), *options, "-O", "r{rank}.log.gz").code == 0
    found = [gzip.decompress(Path(f"r{rank}.log.gz").read_bytes()) for rank in range(2)]
    assert [len(output.splitlines()) for output in found] == [4, 4]
    assert sorted(b"".join(found).splitlines()) == records(8).splitlines()
    run(ids(8), "-O", "data.csv", "--overwrite", script=LOGGED).fails(1, "is an input")
    assert run("id\n", "-O", "none.txt", script=LOGGED).code == 0
    assert (Path("none.txt").read_bytes(), started()) == (b"", [])


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("-o out", "--attach makes a table"),
        ("-O x.parquet", "--attach makes a table"),
        ("-f csv", "--batch-format"),
        ("--attach -O x.doc", "writes no '.doc'"),
        ("--attach --stream -O x.parquet", "writes only JSON Lines"),
        ("--attach --splits a=.5,b=.5", "splits would be mixed"),
        ("--attach -o out --journal out/j", "inside the output folder"),
        ("--resume", "--journal DIR"),
        ("--cluster local", "on this machine"),
        ("--rate 5", "10/s"),
        ("--timeout 0", "above 0"),
        ("--jobs 0", "at least 1"),
    ],
)
def test_options_that_make_no_sense(options, phrase):
    run(ids(2), *options.split(), script=LOGGED).fails(2, phrase)
    assert not started()


def test_the_command_needs_its_dashes():
    batchcli("run", save(ids(2)), "wc", "-l").fails(2, "name a command after --")


class TestJournal:
    def test_only_what_changed_is_run_again(self):
        options, script = ["-b", 2, "--journal", "j"], LOGGED + "cat"
        assert (
            "would start 5 batches; the journal holds 0"
            in run(ids(10), *options, "--dry-run", script=script).stderr
        )
        assert not Path("j").exists()
        assert (run(ids(10), *options, script=script).stdout, started()) == (records(10), [0, 1, 2, 3, 4])
        edited = ids(11).replace("\n5\n", "\n55\n")
        assert (
            "would start 2 batches; the journal holds 4"
            in run(edited, *options, "--dry-run", script=script).stderr
        )
        again = run(edited, *options, script=script)
        assert (again.stdout, started()) == (records(11).replace(b":5}", b":55}"), [2, 5])
        assert "ran 2 batches, took 4 from the journal" in again.stderr
        run(edited, *options, script=script + " ")
        assert len(started()) == 6

    def test_equal_batches_each_get_their_command(self):
        first = run("v\n1\n1\n1\n", "-b", 1, "--journal", "j", script=LOGGED + "echo $BATCHCLI_BATCH")
        again = run("v\n1\n1\n1\n", "-b", 1, "--journal", "j", script=LOGGED + "echo $BATCHCLI_BATCH")
        assert (first.stdout, again.stdout, started()) == (b"0\n1\n2\n", b"0\n1\n2\n", [0, 1, 2])

    def test_an_entry_serves_only_its_own_batch_number_and_split(self):
        os.mkdir("up")
        again = partial(run, script="cat > up/$BATCHCLI_SPLIT$BATCHCLI_BATCH")
        again("id\n1\n2\n", "-b", 1, "--journal", "j")
        again("id\n0\n1\n2\n", "-b", 1, "--journal", "j")
        assert b"".join(Path(f"up/{number}").read_bytes() for number in range(3)) == records(3)
        for splits in ("a=1,b=1", "b=1,a=1"):
            again(ids(2), "--splits", splits, "--split-order", "source", "--journal", "j")
        assert Path("up/b0").read_bytes() == records(1)

    @pytest.mark.parametrize(
        ("command", "edited", "words"),
        [
            ([sys.executable, "s.py"], "s.py", "the script 's.py' has changed"),
            ([sys.executable, "-m", "s"], "helper.py", "the script 'helper.py' has changed"),
            (
                ["sh", "-c", f"'{sys.executable}' s.py | cat"],
                "prompt.txt",
                "the file 'prompt.txt' has changed",
            ),
            (["sh", "-c", "cat <'my prompt'"], "my prompt", "the file 'my prompt' has changed"),
            (["./s.sh"], "s.sh", "'s.sh' has changed"),
        ],
    )
    def test_an_edited_script_is_an_error_with_two_ways_out(self, command, edited, words):
        save("import helper\nprint(open('prompt.txt').read())\n", "s.py")
        for name in ("helper.py", "prompt.txt", "my prompt", "s.sh"):
            os.chmod(save("# first\n", name), 0o755)
        again = partial(batchcli, "run", save(ids(1)), "--journal", "j", "--", *command)
        first = again()
        os.utime(edited)
        assert "took 1 from the journal" in again().stderr
        save(Path(edited).read_text() + "# second\n", edited)
        refused = again()
        refused.fails(1, words, "to start again")
        os.remove(re.search("run only the rest, delete (.*?);", refused.stderr)[1])
        kept = again()
        assert (kept.stdout, "took 1 from the journal" in kept.stderr) == (first.stdout, True)
        save("# third\n", edited)
        again().fails(1, words)

    @pytest.mark.parametrize("exists", [False, True])
    def test_a_log_that_the_command_appends_to_is_no_change(self, exists):
        if exists:
            save("old\n", "log")
        for rows in (1, 2, 2, 3):
            result = batchcli("run", save(ids(rows)), "-b", 1, "--journal", "j", "--", "tee", "-a", "log")
            assert result.stdout == records(rows)
        assert Path("log").read_bytes() == b"old\n" * exists + records(3)

    def test_a_changed_environment_variable_is_an_error_but_a_new_credential_is_not(self, monkeypatch):
        again = partial(run, ids(1), "--journal", "j", script="echo $MODEL; : $API_KEY")
        monkeypatch.setenv("MODEL", "small")
        for key in ("first", "second"):
            monkeypatch.setenv("API_KEY", key)
            assert again().stdout == b"small\n"
        monkeypatch.setenv("MODEL", "large")
        again().fails(1, "the environment variable MODEL has changed")

    def test_a_damaged_entry_is_done_again(self):
        again = partial(run, ids(12), "-b", 2, "--journal", "j", script=LOGGED + "cat")
        again()
        started()
        torn, flipped, emptied, swapped, other, _ = Path("j").glob("?" * 32)
        torn.write_bytes(torn.read_bytes()[:-1])
        flipped.write_bytes(flipped.read_bytes().replace(b"id", b"ie", 1))
        emptied.write_bytes(b"")
        swapped.write_bytes(other.read_bytes())
        assert (again().stdout, len(started())) == (records(12), 4)
        assert (again().stdout, started()) == (records(12), [])

    def test_it_keeps_the_seed(self):
        again = partial(run, ids(50), "-b", 5, "--shuffle", "--journal", "j", script=LOGGED + "cat")
        assert again().stdout == again().stdout != records(50)
        assert len(started()) == 10

    def test_a_run_that_does_nothing_leaves_the_seed(self):
        again = partial(run, ids(50), "-b", 5, "--shuffle", "--journal", "j")
        first = again()
        again("--seed", 3, "--weights", "nope").fails(2, "nope")
        assert again().stdout == first.stdout

    def test_an_epoch_keeps_its_own_output(self):
        again = partial(run, ids(1), "--epochs", 2, "--journal", "j", script="echo $BATCHCLI_EPOCH")
        assert (again().stdout, again("--start-epoch", 1).stdout) == (b"0\n1\n", b"1\n")

    def test_two_runs_cannot_share_it(self):
        with begun(
            save(ids(1)), "--journal", "j", script="touch up; until [ -e go ]; do sleep .01; done"
        ) as first:
            wait_for("up")
            second = batchcli("run", "data.csv", "--journal", "j", "--", "cat")
            Path("go").touch()
        second.fails(1, "another batchcli run is using this journal")
        assert first.returncode == 0

    @pytest.mark.slow
    @pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
    def test_kills_cost_at_most_the_batches_in_flight(self, output):
        draws, script, jobs = random.Random(0), LOGGED + "touch up; sleep .02; " + DOUBLED, 3
        options = [save(ids(400)), "-b", 4, "--shuffle", "--seed", 0, "--attach", "-j", jobs]
        for _ in range(3):
            Path("up").unlink(missing_ok=True)
            with begun(*options, "--journal", "j", "-O", output, script=script, stderr=DEVNULL) as running:
                wait_for("up")
                time.sleep(draws.uniform(0, 0.12))
                running.kill()
            assert not Path(output).exists()
        assert batchcli("run", *options, "--journal", "j", "-O", output, "--", "sh", "-c", script).code == 0
        assert 100 <= len(started()) <= 100 + 3 * jobs
        assert batchcli("run", *options, "-O", f"whole-{output}", "--", "sh", "-c", DOUBLED).code == 0
        assert Path(output).read_bytes() == Path(f"whole-{output}").read_bytes()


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

    def test_the_journal_tells_functions_apart(self):
        calls = []

        def times(rows, factor):
            calls.append(factor)
            return [row["id"] * factor for row in rows]

        functions = [partial(times, factor=factor) for factor in (2, 2, 3)] + [
            lambda _: [1, 1],
            lambda _: [2, 2],
        ]
        found = [library.run(save(ids(2)), function, journal="j") for function in functions]
        assert found == [[b"0\n2\n"], [b"0\n2\n"], [b"0\n3\n"], [b"1\n1\n"], [b"2\n2\n"]]
        assert calls == [2, 3]

        class Model:
            def __init__(self, name):
                self.name = name

            def __call__(self, rows):
                return self.name

        def logged(function):
            return lambda rows: function(rows)

        functions = [Model("a"), Model("b"), Model("c").__call__, Model("d").__call__]
        functions += [logged(lambda _: "e"), logged(lambda _: "f")]
        assert (
            b"".join(library.run("data.csv", function, journal="j")[0] for function in functions) == b"abcdef"
        )

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            ("FACTOR = 3", "the variable 'FACTOR'"),
            ("PROMPT = 'b'", "the variable 'PROMPT'"),
            ("SETTINGS['stop'][0] = '!'", "the variable 'SETTINGS'"),
            ("model.temperature = 0.7", "the variable 'model.temperature'"),
            ("Model.top_k = 9", "the variable 'model.top_k'"),
            ("work = make(6)", "the variable 'offset'"),
            ("def helper(number): return number", "the code of helper()"),
            ("open('notes.txt', 'w').close()", "the file 'notes.txt'"),
        ],
    )
    def test_a_changed_value_that_a_function_reads_is_an_error(self, change, words):
        source = """
            FACTOR, PROMPT, SETTINGS, UNUSED, calls, cache = 2, "a", {"stop": ["."]}, 1, 0, {}
            class Model:
                top_k = 5
                def __init__(self): self.temperature, self.tokens = 0.5, 0
                def ask(self):
                    self.tokens += 1
                    return [self.temperature, self.top_k]
            model = Model()
            def helper(number): return number * FACTOR
            def make(offset):
                def work(rows):
                    global calls
                    calls += 1
                    cache[calls] = rows
                    with open("notes.txt") as notes:
                        return [helper(offset), PROMPT, SETTINGS, model.ask(), notes.read()]
                return work
            work = make(5)
        """
        save("note", "notes.txt")
        program = {}
        exec(textwrap.dedent(source), program)
        first = library.run(save(ids(2)), program["work"], batch_size=1, journal="j")
        program["UNUSED"] = 2
        assert library.run("data.csv", program["work"], batch_size=1, journal="j") == first
        assert program["calls"] == 2
        exec(change, program)
        with pytest.raises(library.CommandError, match=re.escape(f"{words} has changed")):
            library.run("data.csv", program["work"], batch_size=1, journal="j")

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
