"""A `batchcli` for shell lines that forks from a warm interpreter, since imports take most of a short run.

The stand-in hands its streams, arguments, folder and environment to a fork, and exits with that one's code.
Signals and other descriptors don't get through, so tests of those start the real command.
"""

import gc
import marshal
import os
import runpy
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

STAND_IN = """
import marshal, os, socket, sys
mine, theirs = socket.socketpair()
socket.send_fds(socket.socket(fileno={line}), [b"."], [0, 1, 2, theirs.fileno()])
theirs.close()
mine.sendall(marshal.dumps((sys.argv, os.getcwd(), dict(os.environ))))
os._exit(mine.recv(1)[0])
"""


@contextmanager
def stand_in(folder):
    """Put a `batchcli` script in `folder`, and yield the descriptor that a shell must inherit to run it."""
    line, far_end = socket.socketpair()
    script = Path(folder, "stand_in.py")
    script.write_text(STAND_IN.format(line=line.fileno()))
    Path(folder, "batchcli").write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{script}" "$@"\n')
    Path(folder, "batchcli").chmod(0o755)
    with far_end, subprocess.Popen([sys.executable, "-P", __file__], stdin=far_end), line:
        yield line.fileno()


def run(streams, caller):
    """Run one command with the caller's streams and settings, and send its exit code to the caller."""
    sys.argv, folder, environment = marshal.load(caller.makefile("rb"))
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        caller.send(bytes([code if code >= 0 else 128 - code]))
        os._exit(0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin, sys.stdout = open(0, closefd=False), open(1, "w", closefd=False)  # noqa: SIM115
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    runpy.run_module("batchcli", run_name="__main__")
    sys.exit()


def serve():
    """Import what most commands need, and then fork for each request that arrives on stdin."""
    import numpy.random  # noqa: F401
    import pyarrow.csv
    import pyarrow.parquet  # noqa: F401

    from batchcli import split  # noqa: F401

    gc.freeze()
    line = socket.socket(fileno=os.dup(0))
    while descriptors := socket.recv_fds(line, 1, 4)[1]:
        if not os.fork():
            run(descriptors[:3], socket.socket(fileno=descriptors[3]))
        for descriptor in descriptors:
            os.close(descriptor)
    with suppress(ChildProcessError):
        while True:
            os.wait()


if __name__ == "__main__":
    serve()
