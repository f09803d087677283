"""Runs each `dask` command of a JSON list in a fork, so that they share the imports, and prints their ids."""

import gc
import json
import multiprocessing
import multiprocessing.connection
import sys

gc.set_threshold(200_000)


def dask(*arguments):
    from dask.__main__ import main

    sys.argv = ["dask", *arguments]
    main()


if __name__ == "__main__":
    import distributed  # noqa: F401
    import pandas  # noqa: F401

    gc.freeze()
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    processes = [context.Process(target=dask, args=command) for command in json.loads(sys.argv[1])]
    for process in processes:
        process.start()
    print(*(process.pid for process in processes), flush=True)
    # The processes are reaped in any order, since a test waits until the one that it killed is gone.
    while alive := multiprocessing.active_children():
        multiprocessing.connection.wait([process.sentinel for process in alive])
