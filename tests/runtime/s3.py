"""As much of S3's protocol as s3fs speaks in these tests, in memory. Anything else is answered with 501."""

import hashlib
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

PAGE = 1000


def xml(**fields):
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())


def error(status, code, message):
    return status, {}, f"<Error>{xml(Code=code, Message=message)}</Error>".encode()


def etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


def listing(objects, query):
    """Answer a ListObjectsV2 request with one page of keys."""
    prefix = query.get("prefix", "")
    delimiter = query.get("delimiter")
    entries = {}
    for key in sorted(key for key in objects if key.startswith(prefix)):
        if delimiter and (end := key.find(delimiter, len(prefix)) + 1):
            entries[key[:end]] = f"<CommonPrefixes>{xml(Prefix=key[:end])}</CommonPrefixes>"
        else:
            facts = xml(Key=key, Size=len(objects[key]), ETag=etag(objects[key]))
            entries[key] = f"<Contents>{facts}</Contents>"
    left = [key for key in entries if key > query.get("continuation-token", "")]
    page = left[: min(int(query.get("max-keys", PAGE)), PAGE)]
    more = (
        xml(IsTruncated="true", NextContinuationToken=page[-1]) if page != left else xml(IsTruncated="false")
    )
    found = xml(KeyCount=len(page)) + more + "".join(entries[key] for key in page)
    return 200, {}, f"<ListBucketResult>{found}</ListBucketResult>".encode()


def download(content, wanted_range):
    """Answer a GET with an object, or with the range of it that a Range header asks for."""
    headers = {"ETag": etag(content)}
    if not wanted_range:
        return 200, headers, content
    first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", wanted_range).groups()
    start, stop = int(first), min(int(last or len(content)) + 1, len(content))
    if start >= stop:
        return error(416, "InvalidRange", "The requested range is not satisfiable")
    return 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"}, content[start:stop]


def answer(buckets, method, path, query, headers, body):
    """Carry out one request, and return the response's status, headers and body."""
    bucket, _, key = path[1:].partition("/")
    if method == "PUT" and not key:
        buckets.setdefault(bucket, {})
        return 200, {}, b""
    if (objects := buckets.get(bucket)) is None:
        return error(404, "NoSuchBucket", "The specified bucket does not exist")
    match method, bool(key):
        case "HEAD", False:
            return 200, {}, b""
        case "GET", False if "list-type" in query:
            return listing(objects, query)
        case "POST", False if "delete" in query:
            for element in ElementTree.fromstring(body).iterfind(".//{*}Key"):
                objects.pop(element.text, None)
            return 200, {}, b"<DeleteResult/>"
        case "GET" | "HEAD", True if not query:
            if key not in objects:
                return error(404, "NoSuchKey", "The specified key does not exist.")
            return download(objects[key], headers["Range"])
        case "PUT", True if not query:
            if headers["If-None-Match"] == "*" and key in objects:
                return error(412, "PreconditionFailed", "At least one of the pre-conditions did not hold")
            objects[key] = body
            return 200, {"ETag": etag(body)}, b""
    return error(501, "NotImplemented", f"The tests' S3 server has no {method} {path} {query}")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # Some clients are killed.
        with suppress(ConnectionError):
            super().handle()

    def respond(self):
        url = urlsplit(self.path)
        path = unquote(url.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        size = int(self.headers["Content-Length"] or 0)
        body = self.rfile.read(size)
        if len(body) < size:
            raise ConnectionError
        if self.server.refuses(self.command, path):
            status, headers, content = error(403, "AccessDenied", "Access Denied to made-up-secret")
        else:
            with self.server.lock:
                request = self.command, path, query, self.headers, body
                status, headers, content = self.server.answer(self.server.buckets, *request)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    def log_message(self, *arguments):
        pass


class S3Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, address, buckets, refuses):
        super().__init__(address, Handler)
        self.refuses = refuses
        self.buckets = buckets
        self.lock = threading.Lock()
        # A test may replace this, to make the store misbehave.
        self.answer = answer
