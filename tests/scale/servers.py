"""A Dask cluster, an S3 server and a web server, all on 127.0.0.1."""

import json
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.scale.s3 import S3Server

LOOPBACK = "127.0.0.1"


@contextmanager
def running(folder, *arguments):
    command = [sys.executable, "-m", "dask", *arguments, "--host", LOOPBACK, "--protocol", "tcp"]
    command += ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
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


def s3_server(refuses):
    """`refuses` gets each request's method and path."""
    return serving(S3Server((LOOPBACK, 0), refuses))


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
