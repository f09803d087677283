"""What changes when stdout is a terminal."""

import os
import signal
from contextlib import suppress
from subprocess import Popen

import pytest

from tests.support import COMMAND, batchcli, ids, save

pty = pytest.importorskip("pty")


def on_a_terminal(*arguments, stop=None, **environment):
    screen, terminal = pty.openpty()
    settings = (
        {key: value for key, value in os.environ.items() if key != "NO_COLOR"}
        | {"TERM": "xterm"}
        | environment
    )
    shown = b""
    with Popen([*COMMAND, *map(str, arguments)], stdout=terminal, stderr=terminal, env=settings) as run:
        os.close(terminal)
        with suppress(OSError), open(screen, "rb", 0) as reader:
            while block := reader.read(1 << 16):
                if stop and not shown:
                    run.send_signal(stop)
                shown += block
    return shown.decode().splitlines()


def test_batches_on_a_terminal_end_with_a_hint():
    *batches, hint = on_a_terminal("split", save(ids(3)), "-b", 1)
    assert batches == batchcli("split", "data.csv", "-b", 1).stdout.decode().splitlines()
    assert "-o DIR" in hint
    assert on_a_terminal("split", "data.csv", "-b", 1, "-q") == batches


def test_the_hint_follows_a_flood_that_is_stopped():
    lines = on_a_terminal("split", save(ids(1000)), "--epochs", 10**9, stop=signal.SIGTERM)
    assert lines[-1].startswith("batchcli: these batches went to the terminal; -O FILE")


def test_shards_get_no_hint_and_cat_gets_its_own():
    assert on_a_terminal("split", save(ids(3)), "-o", "out") == [
        "batchcli: wrote 3 rows in 1 batch to 1 shard in out"
    ]
    assert "batchcli inspect" in on_a_terminal("cat", "out")[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "has_color"),
    [({}, True), ({"NO_COLOR": ""}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)],
    ids=str,
)
def test_color(environment, has_color):
    text = "\n".join(on_a_terminal("inspect", save(ids(3)), "-l", "id", **environment))
    assert ("3 classes" in text, "\x1b" in text) == (True, has_color)
