"""The command as a real process, among pipes, signals and terminals."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

import pytest

from tests.support import SAMPLES, ids, process, save, split, start, strict_json, wait_for

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def test_the_main_job():
    result = process("split", SAMPLES / "data.csv", "--batch-size", 10, "--shuffle")
    assert result.each("size") == [10] * 100
    assert sorted(result.flat("indices")) == list(range(1000))


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_ends_the_run_quietly(unbuffered):
    with start(
        save(ids(200_000)), "-b", 1, stdout=PIPE, env=os.environ | {"PYTHONUNBUFFERED": unbuffered}
    ) as run:
        assert strict_json(run.stdout.readline())["features"] == [[0]]
        run.stdout.close()
        assert (run.wait(60), run.stderr.read()) == (0, b"")


def test_a_non_blocking_pipe_loses_nothing():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with start(save(ids(100_000)), "-b", 1, stdout=writer) as run, open(reader, "rb") as lines:
        os.close(writer)
        assert [strict_json(line)["batch"] for line in lines] == list(range(100_000))
    assert run.returncode == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_stdout_is_an_error():
    with open("/dev/full", "wb") as full, start(save(ids(3)), stdout=full) as run:
        assert run.stderr.read() == b"batchcli: error: can't write to stdout: No space left on device\n"
    assert run.returncode == 1


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.parametrize("stage", ["waiting for stdin", "writing shards", "blocked on stdout"])
def test_a_signal_cleans_up(number, code, stage):
    save(ids(100_000))
    arguments = {
        "waiting for stdin": ["-", "-o", "out"],
        "writing shards": ["data.csv", "-b", 100, "--epochs", 10**3, "-o", "out"],
        "blocked on stdout": ["data.csv", "--epochs", 10**6],
    }[stage]
    with start(*arguments, "-q", stdin=PIPE, stdout=PIPE) as run:
        if stage == "blocked on stdout":
            run.stdout.readline()
        else:
            wait_for(".batchcli*/" + ("new/*/batch-*" if stage == "writing shards" else "lock"))
        run.send_signal(number)
        assert run.wait(60) == code
        assert all(line.startswith(b"batchcli: warning: ") for line in run.stderr)
    assert os.listdir() == ["data.csv"]


def test_a_second_run_on_the_same_folder_is_refused():
    with start("-", "-o", "out", stdin=PIPE) as first:
        wait_for(".batchcli*/lock")
        split(ids(3), "-o", "out").fails(1, "another batchcli run")
        first.communicate(b"a\n1\n", 60)
    assert Path("out/batch-000000.csv").read_text() == "a\n1\n"


def test_output_is_utf8_in_any_locale():
    ascii_only = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert process("split", save("名,n\n猫,1\n"), env=os.environ | ascii_only).rows == [["猫", 1]]


def on_a_terminal(*arguments, delay):
    import pty
    import termios

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with start("-", "-o", "out", *arguments, stdin=PIPE, stdout=DEVNULL, stderr=terminal) as run:
        os.close(terminal)
        wait_for(".batchcli*/lock")
        time.sleep(delay)
        run.communicate(b"a\n1\n", 60)
    shown = b""
    with suppress(OSError), open(screen, "rb", 0) as reader:
        while block := reader.read(4096):
            shown += block
    return shown.decode()


@pytest.mark.slow
def test_long_work_on_a_terminal_shows_a_bar():
    assert "%|" in on_a_terminal(delay=1.1)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--no-progress", "--quiet"])
def test_the_bar_can_be_turned_off(flag):
    assert "%|" not in on_a_terminal(flag, delay=1.1)


def test_a_pipe_gets_a_bar_only_when_asked():
    assert split(ids(3)).stderr == ""
    assert "%|" in split(ids(3), "--progress").stderr


def imported(*arguments):
    command = [sys.executable, "-v", "-m", "batchcli", *map(str, arguments)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return set(re.findall(r"^import '(\w+)", log, re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [["data.csv"], ["data.parquet", "-o", "out"], ["data.csv", "-o", "out", "-f", "npz"]],
    ids=str,
)
def test_pandas_is_not_imported(arguments):
    modules = imported("split", SAMPLES / arguments[0], "--shuffle", *arguments[1:])
    assert "pyarrow" in modules
    assert "pandas" not in modules


def test_help_imports_neither_numpy_nor_pyarrow():
    assert imported("split", "--help") & {"click", "numpy", "pyarrow"} == {"click"}
