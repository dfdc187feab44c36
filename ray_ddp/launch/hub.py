"""The line between ranks and their supervisor: JSON requests and replies over TCP.

Not torch's TCPStore, which has no authentication and asks the name server about every client.
"""

import contextlib
import hmac
import json
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

MAX_GREETING = 4096
GREETING_SECONDS = 30

Message = dict[str, Any]


class Address(NamedTuple):
    host: str
    port: int
    token: str


class Session(Protocol):
    def answer(self, message: Message) -> Message: ...
    def hung_up(self) -> None: ...


class Hub(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str, greet: Callable[[Message], Session]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), _Handler)
        self.greet = greet
        self.address = Address(host, self.server_address[1], secrets.token_hex(16))
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(socketserver.StreamRequestHandler):
    server: Hub
    disable_nagle_algorithm = True

    def handle(self) -> None:
        try:
            self.request.settimeout(GREETING_SECONDS)
            greeting = json.loads(self.rfile.readline(MAX_GREETING))
            if not hmac.compare_digest(greeting["token"], self.server.address.token):
                return
            self.request.settimeout(None)
        except (OSError, ValueError, KeyError, TypeError):
            return
        session = self.server.greet(greeting)
        try:
            with contextlib.suppress(OSError, json.JSONDecodeError):
                for line in self.rfile:
                    self.wfile.write(_encode(session.answer(json.loads(line))))
        finally:
            session.hung_up()


class Connection:
    def __init__(self, address: Address, greeting: Message) -> None:
        self.socket = socket.create_connection(address[:2], GREETING_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self.socket.makefile("rb")
        self.socket.sendall(_encode({**greeting, "token": address.token}))

    def ask(self, message: Message, timeout: float | None) -> Message:
        self.socket.settimeout(timeout)
        self.socket.sendall(_encode(message))
        line = self._replies.readline()
        if not line.endswith(b"\n"):
            raise ConnectionError("the connection was closed")
        return dict(json.loads(line))

    def close(self) -> None:
        self._replies.close()
        self.socket.close()


def _encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"
