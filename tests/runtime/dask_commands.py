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
    processes = [context.Process(target=dask, args=it) for it in json.loads(sys.argv[1])]
    for it in processes:
        it.start()
    print(*(it.pid for it in processes), flush=True)
    # In any order, since a test waits for the one that it ended to be gone.
    while alive := multiprocessing.active_children():
        multiprocessing.connection.wait([it.sentinel for it in alive])
