"""Web servers and object stores that behave as real ones do on a bad day, all on 127.0.0.1."""

import socket
import struct
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.runtime.s3 import S3Server, answer, error
from tests.runtime.servers import LOOPBACK, serving
from tests.support import batchcli, ids, save

s3fs = pytest.importorskip("s3fs")


class Scripted(BaseHTTPRequestHandler):
    """Gives each of `server.script` in turn, and then the table."""

    def do_GET(self):
        self.server.asked.append(self.requestline.removeprefix("GET ").removesuffix(" HTTP/1.1"))
        self.server.users.append(self.headers["Authorization"])
        step = next(self.server.script, (200, {}))
        if step == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
            return
        if isinstance(step, bytes):
            self.wfile.write(step)
            return
        self.send_response(step[0])
        for name, value in step[1].items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(ids(2).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def fetch(monkeypatch):
    monkeypatch.setattr("batchcli.runtime.storage.web.BACKOFF_SECONDS", 0.001)
    with serving(server := ThreadingHTTPServer((LOOPBACK, 0), Scripted)) as address:

        def fetched(*script, path="/data.csv", user=""):
            server.script, server.asked, server.users = iter(script), [], []
            return batchcli("split", address.replace("//", f"//{user}") + path), server.asked

        fetched.server, fetched.address = server, address
        yield fetched


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("/a%2Fb/d.csv?Policy=x%2F%3d%7E~_&Key=a%3Bb;c*", None),
        ("/d.csv?signature=" + "s" * 20_000, None),
        ("/my data/50%.csv?q=a%2Fb c", "/my%20data/50%25.csv?q=a%2Fb%20c"),
    ],
    ids=["signed", "long", "spaces"],
)
def test_an_address_is_sent_as_it_is_meant(fetch, written, sent):
    for result, asked in (fetch((302, {"Location": written})), fetch(path=written)):
        assert (result.rows, asked[-1]) == ([[0], [1]], sent or written)


def test_a_password_follows_a_redirect_only_to_its_own_server(fetch):
    with serving(other := ThreadingHTTPServer((LOOPBACK, 0), Scripted)) as elsewhere:
        other.script, other.asked, other.users = iter(()), [], []
        result, _ = fetch(
            *((302, {"Location": f"{address}/b.csv"}) for address in (fetch.address, elsewhere)), user="u:p@"
        )
    assert (result.rows, fetch.server.users, other.users) == ([[0], [1]], ["Basic dTpw"] * 2, [None])


def test_a_connection_that_is_reset_is_tried_again(fetch):
    assert fetch("reset", "reset", "reset")[0].rows == [[0], [1]]


def test_passing_failures_are_retried(fetch):
    start = time.monotonic()
    result, asked = fetch((503, {}), b"", (429, {"Retry-After": "1"}), (502, {"Retry-After": "soon"}))
    assert (result.rows, len(asked)) == ([[0], [1]], 5)
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize(
    ("step", "tries", "phrase"),
    [
        ((503, {}), 5, "the server answered 503 Service Unavailable, 5 times"),
        ((429, {"Retry-After": "3600"}), 1, "asks for a wait of over 60 seconds"),
        ((403, {}), 1, "the server answered 403"),
        ((307, {"Location": "data.csv"}), 11, "redirects more than 10 times"),
        ((302, {"Location": "file:///data.csv"}), 1, "which is no web address"),
        (b"id\n0\n1\n", 1, "is not HTTP that can be read"),
    ],
)
def test_others_end_the_run_with_their_cause(fetch, step, tries, phrase):
    result, asked = fetch(*[step] * 20)
    result.fails(1, phrase)
    assert len(asked) == tries


@pytest.fixture
def store(monkeypatch):
    with serving(server := S3Server((LOOPBACK, 0), {"bucket": {}}, lambda *_: False)) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
        s3fs.S3FileSystem.clear_instance_cache()


def written(store, *more):
    result = batchcli("split", save(ids(4)), "-b", 2, "-o", "s3://bucket/out", *more)
    assert result.code == 0, result.stderr
    assert batchcli("cat", "s3://bucket/out").rows == [[0], [1], [2], [3]]
    return result.stderr, [key for key in store.buckets["bucket"] if "staging" in key]


def test_a_store_with_no_conditional_put(store):
    def unconditional(buckets, method, path, query, headers, body):
        if headers["If-None-Match"]:
            return error(
                501, "NotImplemented", "A header you provided implies functionality that is not implemented"
            )
        return answer(buckets, method, path, query, headers, body)

    store.answer = unconditional
    said, left = written(store)
    assert ("the store allows no lock" in said, left) == (True, [])


def test_a_lock_that_lands_but_answers_with_an_error(store):
    faults = [error(500, "InternalError", "We encountered an internal error")]

    def flaky(buckets, method, path, *request):
        found = answer(buckets, method, path, *request)
        return faults.pop() if faults and (method, path[-4:]) == ("PUT", "lock") else found

    store.answer = flaky
    said, left = written(store)
    assert (faults, "lock" in said, left) == ([], False, [])


@pytest.mark.parametrize(
    "denial",
    [
        error(403, "AccessDenied", "Access Denied"),
        (200, {}, b"<DeleteResult><Error><Key>lock</Key><Code>AccessDenied</Code></Error></DeleteResult>"),
    ],
)
def test_a_lock_that_cannot_be_removed_is_named(store, denial):
    store.answer = lambda buckets, method, *request: (
        denial if method == "POST" else answer(buckets, method, *request)
    )
    said, left = written(store)
    assert "warning: can't remove s3://bucket/out/.batchcli-staging" in said
    assert "out/.batchcli-staging/lock" in left


@pytest.mark.parametrize("source", ["t/*", "t/**", "t", "t/*/*"])
def test_emrs_folder_markers_are_passed_over(store, source):
    objects = {"t/a/0.csv": ids(2).encode(), "t/a_$folder$": b"", "t/a/b_$folder$": b"", "t_$folder$": b""}
    store.buckets["bucket"] |= objects
    for name, content in objects.items():
        save(content, name)
    assert batchcli("split", f"s3://bucket/{source}").rows == batchcli("split", source).rows == [[0], [1]]


def test_plain_files_go_to_a_store(store):
    assert batchcli("split", save(ids(2)), "-O", "s3://bucket/a.csv").code == 0
    assert store.buckets["bucket"] == {"a.csv": ids(2).encode()}
    batchcli("split", "data.csv", "-O", "s3://bucket/a.csv").fails(1, "exists")
