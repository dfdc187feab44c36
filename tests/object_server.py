"""Serves a folder's subfolders as read-only S3 buckets on loopback, and counts what it sends.

Unlike moto, it reads only the range that is asked for, and can be told to fail.
"""

import contextlib
import http.server
import os
import threading
import urllib.parse
from pathlib import Path
from xml.sax.saxutils import escape

REFUSALS = {"busy": 503, "RequestTimeout": 400, "AccessDenied": 403}


def etag(path):
    status = path.stat()
    return f'"{status.st_size:x}-{status.st_mtime_ns:x}"'


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        path = self.server.root / urllib.parse.unquote(self.path).lstrip("/")
        if not path.is_file():
            return self.reply(404)
        self.reply(200, headers={"ETag": etag(path), "Content-Length": path.stat().st_size})

    def do_GET(self):
        address = urllib.parse.urlsplit(self.path)
        path = self.server.root / urllib.parse.unquote(address.path).lstrip("/")
        if address.query:
            return self.list(path, dict(urllib.parse.parse_qsl(address.query)).get("prefix", ""))
        if not path.is_file():
            return self.reply(404)
        if self.headers["If-Match"] not in (None, etag(path)):
            return self.reply(412)
        fault = self.server.faults.pop() if self.server.faults else None
        fault = "busy" if (self.server.root / "outage").exists() else fault
        if fault in REFUSALS:
            return self.reply(REFUSALS[fault], f"<Error><Code>{fault}</Code></Error>".encode())
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with path.open("rb") as file:
            body = os.pread(file.fileno(), last + 1 - first, first)
        headers = {"ETag": etag(path), "Content-Length": len(body)}
        if fault == "cut":
            self.close_connection = True
            return self.reply(206, body[:-1], headers)
        self.server.sent.append((path.name, first, len(body)))
        self.reply(206, body, headers)

    def list(self, bucket, prefix):
        files = {str(p.relative_to(bucket)): p for p in sorted(bucket.rglob("*")) if p.is_file()}
        items = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{path.stat().st_size}</Size>"
            f"<ETag>{etag(path)}</ETag></Contents>"
            for key, path in files.items()
            if key.startswith(prefix)
        )
        self.reply(200, f"<ListBucketResult>{items}</ListBucketResult>".encode())

    def reply(self, status, body=b"", headers=None):
        self.send_response_only(status)
        for name, value in (headers or {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class ObjectServer(http.server.ThreadingHTTPServer):
    """`sent` has each range as (file's name, start, bytes).

    Each of the `faults` spoils one read: it is "cut" or one of REFUSALS. All reads are
    refused while the served folder has a file "outage".
    """

    request_queue_size = 128

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.sent, self.faults = Path(root).absolute(), [], []

    def server_bind(self):
        http.server.socketserver.TCPServer.server_bind(self)  # HTTPServer's looks its name up

    def address(self, path, access="anonymous=true"):
        server = f"scheme=http&endpoint_override=127.0.0.1:{self.server_address[1]}"
        return f"s3://{path}?{server}&{access}"


@contextlib.contextmanager
def serving(root):
    with ObjectServer(root) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
