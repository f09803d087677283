"""`batchcli run`, with real child processes."""

import gzip
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from subprocess import PIPE

import pytest

import batchcli as library
from tests.support import batchcli, ids, process, save, snapshot, wait_for
from tests.write.support import DOUBLED, LOGGED, RUN_MARKS, begun, records, run, started

pytestmark = RUN_MARKS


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


@pytest.mark.slow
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


@pytest.mark.slow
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
