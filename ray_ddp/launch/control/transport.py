"""Requests and replies over TCP, for those who have a token.

torch's TCPStore would not do: it has no authentication, and asks the name server about each client.
"""

import hashlib
import secrets
import socket
import socketserver
import threading
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from ray_ddp.launch.control.messages import Join, Reply, Request, decode, encode

CONNECT_SECONDS = 30
VANISHED_SECONDS = 5
TOKEN_LENGTH = 32


class Address(NamedTuple):
    host: str
    port: int
    token: str


def new_token() -> str:
    return secrets.token_hex(TOKEN_LENGTH // 2)


def digest_of(token: bytes) -> str:
    """Returns what a server knows a token by. It may be public, as it does not give the token."""
    return hashlib.sha256(token).hexdigest()


class Handler(Protocol):
    def handle(self, request: Request) -> Reply:
        """Answers without waiting for anything."""

    def disconnected(self, joined: Join, vanished: bool) -> None:
        """Is called when a rank's connection has closed, or its host has stopped answering."""


class ControlServer(socketserver.ThreadingTCPServer):
    """Serves `handler` on a free port of `host`, with a thread for each connection.

    It admits the token in its `address`, and the tokens that have these `digests`.
    With `probes_hosts`, a client counts as gone after VANISHED_SECONDS without a sign of its host.
    """

    daemon_threads = True
    request_queue_size = 1024

    def __init__(
        self, host: str, handler: Handler, probes_hosts: bool = False, digests: Iterable[str] = ()
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), _Session)
        self.handler, self.probes_hosts = handler, probes_hosts
        self.address = Address(host, self.server_address[1], new_token())
        self.digests = {digest_of(self.address.token.encode()), *digests}
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Session(socketserver.StreamRequestHandler):
    server: ControlServer
    disable_nagle_algorithm = True

    def handle(self) -> None:
        joined: Join | None = None
        vanished = False
        try:
            self.request.settimeout(CONNECT_SECONDS)
            if digest_of(self.rfile.read(TOKEN_LENGTH)) not in self.server.digests:
                return
            self.request.settimeout(None)
            if self.server.probes_hosts:
                _probe_host(self.request, TCP_USER_TIMEOUT=1000 * VANISHED_SECONDS)
            while isinstance(request := decode(self.rfile.readline()), Request):
                joined = request if isinstance(request, Join) else joined
                self.wfile.write(encode(self.server.handler.handle(request)))
        except (OSError, ValueError) as error:
            vanished = not isinstance(error, ConnectionError | ValueError)
        finally:
            if joined:
                self.server.handler.disconnected(joined, vanished)


def _probe_host(connection: socket.socket, **options: int) -> None:
    """The far kernel answers these probes, however busy or frozen the process there is."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options |= {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": VANISHED_SECONDS}
    for name, value in options.items():
        if hasattr(socket, name):  # as on Linux
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Connection:
    """A client's end. Making it, and `ask`, raise OSError if the server is out of reach."""

    def __init__(self, address: Address, probes_host: bool = False) -> None:
        self._socket = socket.create_connection(address[:2], CONNECT_SECONDS)
        if probes_host:
            _probe_host(self._socket)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")
        self._socket.sendall(address.token.encode())

    def ask(self, request: Request, timeout: float | None = None) -> Reply:
        self._socket.settimeout(timeout)
        self._socket.sendall(encode(request))
        line = self._replies.readline()
        if line.endswith(b"\n") and isinstance(reply := decode(line), Reply):
            return reply
        raise ConnectionError("the connection was closed")

    def close(self) -> None:
        self._replies.close()
        self._socket.close()
