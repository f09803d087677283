"""A Dask cluster, an S3 server and a web server, all on 127.0.0.1."""

import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.scale.s3 import S3Server

LOOPBACK = "127.0.0.1"
# Dask's own command, without the sweeps for garbage among its imports and without its sampling profiler.
DASK = "import gc; gc.set_threshold(200_000); from dask.__main__ import main; main()"
NO_PROFILER = {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}


@contextmanager
def running(folder, *arguments):
    command = [sys.executable, "-c", DASK, *arguments, "--host", LOOPBACK, "--protocol", "tcp"]
    command += ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
    with subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | NO_PROFILER,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def dask_cluster(folder, workers):
    """Yields the scheduler's address and the workers' processes, as the docs start them."""
    import distributed

    file = Path(folder, "scheduler.json")
    with ExitStack() as started:
        started.enter_context(running(folder, "scheduler", "--port", "0", "--scheduler-file", file))
        options = [
            "worker",
            "--scheduler-file",
            file,
            "--nthreads",
            "1",
            "--no-nanny",
            "--memory-limit",
            "2GB",
        ]
        processes = [started.enter_context(running(folder, *options)) for _ in range(workers)]
        with distributed.Client(scheduler_file=str(file), set_as_default=False) as client:
            if workers:
                client.wait_for_workers(workers, 60)
        yield json.loads(file.read_text())["address"], processes


def s3_server(buckets, refuses):
    """`buckets` holds a dict of objects for each. `refuses` gets each request's method and path."""
    return serving(S3Server((LOOPBACK, 0), buckets, refuses))


class Files(BaseHTTPRequestHandler):
    """Serves the current folder, with no ranges and no HEAD. A file named cut.* breaks off."""

    def do_GET(self):
        path = Path(self.path.split("?")[0][1:])
        if not path.is_file():
            self.send_error(404)
            return
        content = path.read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content) + (path.stem == "cut")))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def web_server():
    return serving(ThreadingHTTPServer((LOOPBACK, 0), Files))


@contextmanager
def serving(server):
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    try:
        yield f"http://{LOOPBACK}:{server.server_port}"
    finally:
        server.shutdown()
        thread.join()
        server.server_close()
