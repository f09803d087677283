"""The recipe for an embedding API, against a service that fails, stalls and limits its rate."""

import json
import os
import re
import shutil
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support import ROOT, SAMPLES
from tests.test_docs import needs_a_shell, shell


def vector(text):
    return [len(text) + 0.5, sum(text.encode()) + 0.5]


class Service(BaseHTTPRequestHandler):
    def do_POST(self):
        texts, server = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"], self.server
        fault = next(server.faults, None)
        if fault == "stall":
            server.is_over.wait()
        elif fault:
            self.send_error(fault)
        else:
            server.paid.append(texts)
            data = [{"index": at, "embedding": vector(text)} for at, text in enumerate(texts)]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": data[::-1]}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def service(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.faults, server.paid, server.is_over = (
            iter([500, "stall", 429, None, 429]),
            [],
            threading.Event(),
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"EMBEDDINGS_URL": url, "MODEL": "m", "API_KEY": "k", "no_proxy": "*"}.items():
            monkeypatch.setenv(name, value)
        yield server
        server.is_over.set()
        server.shutdown()


@pytest.mark.slow
@needs_a_shell
@pytest.mark.skipif(os.name != "posix", reason="starts POSIX commands")
def test_each_text_gets_its_vector_and_is_paid_for_once(service):
    recipe = (ROOT / "docs" / "recipes.md").read_text("utf-8").split("## Call an embedding API")[1]
    script, line = re.findall(r"```(?:py|sh)\n(.*?)```", recipe, re.DOTALL)
    Path("embed.py").write_text(script)
    shutil.copytree(SAMPLES, "sample_data")
    said = shell(line.replace("--timeout 60", "--timeout 4"))
    for phrase in ("HTTP Error 500", "HTTP Error 429", "ended after --timeout 4"):
        assert phrase in said
    texts = [json.loads(record)["text"] for record in (SAMPLES / "texts.jsonl").read_text().splitlines()]
    rows = pq.read_table("embedded.parquet").to_pylist()
    assert [(row["text"], row["embedding"]) for row in rows] == [(text, vector(text)) for text in texts]

    Path("embedded.parquet").unlink()
    assert "ran 0 batches" in shell(line)
    assert pq.read_table("embedded.parquet").to_pylist() == rows
    assert Counter(text for batch in service.paid for text in batch) == Counter(texts)
    assert max(sum(map(len, batch)) for batch in service.paid) <= 2000
