"""A Dask cluster, an S3 server and a web server, all on 127.0.0.1."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from tests.runtime.s3 import S3Server

LOOPBACK = "127.0.0.1"
NO_PROFILER = {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}


@contextmanager
def running(folder, *commands):
    """Start these `dask` commands on the loopback address, yield their processes, and kill them afterwards."""
    import psutil

    shared = [
        "--host",
        LOOPBACK,
        "--protocol",
        "tcp",
        "--no-dashboard",
        "--dashboard-address",
        f"{LOOPBACK}:0",
    ]
    script = Path(__file__).with_name("dask_commands.py")
    with subprocess.Popen(
        [sys.executable, "-P", script, json.dumps([command + shared for command in commands])],
        cwd=folder,
        env=os.environ | NO_PROFILER,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as parent:
        processes = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        try:
            assert len(processes) == len(commands)
            yield processes
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def dask_cluster(folder, workers):
    """Start a scheduler and workers as the docs do, and yield the scheduler's address and the workers' processes."""
    import distributed

    file = Path(folder, "scheduler.json")
    scheduler = ["scheduler", "--port", "0", "--scheduler-file", str(file)]
    worker = [
        "worker",
        "--scheduler-file",
        str(file),
        "--nthreads",
        "1",
        "--no-nanny",
        "--memory-limit",
        "2GB",
    ]
    with running(folder, scheduler, *[worker] * workers) as processes:
        with distributed.Client(scheduler_file=str(file), set_as_default=False) as client:
            if workers:
                client.wait_for_workers(workers, 60)
        yield json.loads(file.read_text())["address"], processes[1:]


def s3_server(buckets, refuses):
    """Serve `buckets`, a dict of objects for each bucket. Deny a request if `refuses(method, path)` is true."""
    return serving(S3Server((LOOPBACK, 0), buckets, refuses))


class Files(BaseHTTPRequestHandler):
    """Serves the current folder, with no ranges and no HEAD. A file named cut.* breaks off.

    The query may set the `status`, and the `coding` that the file is said to be sent in.
    """

    def do_GET(self):
        path = Path(self.path.split("?")[0][1:])
        if not path.is_file():
            self.send_error(404)
            return
        content = path.read_bytes()
        query = dict(parse_qsl(urlsplit(self.path).query))
        self.send_response(int(query.get("status", 200)))
        if "coding" in query:
            self.send_header("Content-Encoding", query["coding"])
        self.send_header("Content-Length", str(len(content) + (path.stem == "cut")))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def web_server():
    return serving(ThreadingHTTPServer((LOOPBACK, 0), Files))


@contextmanager
def serving(server):
    """Run a server on a thread during the block, and yield its address."""
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    try:
        yield f"http://{LOOPBACK}:{server.server_port}"
    finally:
        server.shutdown()
        thread.join()
        server.server_close()
