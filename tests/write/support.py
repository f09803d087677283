"""What the tests of `batchcli run` share."""

import os
from pathlib import Path

import pytest

from tests.support import batchcli, save, start

RUN_MARKS = [
    pytest.mark.skipif(os.name != "posix", reason="starts POSIX commands"),
    pytest.mark.usefixtures("quick_retries"),
]
LOGGED = 'echo "$BATCHCLI_BATCH" >> started; '
# For rows of one column of integers.
DOUBLED = r"""awk -F'[:,}]' '{print "{\"twice\":" 2*$2 "}"}'"""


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
