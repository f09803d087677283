"""Runs a command in copy after copy of the folder `start`, and kills each run one change to the disk later."""

import gc
import itertools
import os
import shutil
import signal
import sys
from contextlib import chdir

from batchcli.cli.main import run
from batchcli.cli.process import prepare_process
from tests.support import tuned

CHANGES = {"os.rename", "os.mkdir", "os.remove", "os.rmdir"}


def die_at(step):
    """Make this process kill itself just before its change to the disk with this number."""
    steps = itertools.count()

    def hook(event, arguments):
        is_change = event in CHANGES or (event == "open" and arguments[2] & os.O_CREAT)
        if is_change and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


if __name__ == "__main__":
    prepare_process()
    # A whole run first, so that no fork has anything left to import.
    with chdir(shutil.copytree("start", "warm-up")), tuned(100, 100, spill_bytes=3000) as tuning:
        run(sys.argv[1:], tuning)
    gc.freeze()
    for step in itertools.count():
        shutil.copytree("start", f"step-{step}")
        if not (child := os.fork()):
            os.chdir(f"step-{step}")
            die_at(step)
            os._exit(run(sys.argv[1:], tuning))
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)
