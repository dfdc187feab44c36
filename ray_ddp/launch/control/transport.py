"""Requests, replies and news over TCP, for those who have a token.

torch's TCPStore would not do: it has no authentication, and asks the name server about each client.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import secrets
import socket
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, cast

from ray_ddp.launch.control.messages import (
    Idle,
    Join,
    Listener,
    Reply,
    Request,
    decode,
    encode,
)

CONNECT_SECONDS = 30
VANISHED_SECONDS = 5
TOKEN_LENGTH = 32
BACKLOG = 4096
TICK_SECONDS, TICK_SECONDS_EACH = 0.05, 5e-5  # for each client, since a tick looks at them all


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
    @property
    def news(self) -> object:
        """Changes whenever `reply_to` may have something new."""

    def handle(self, request: Request) -> Reply:
        """Answers without waiting for anything."""

    def reply_to(self, listener: Listener) -> Reply:
        """Returns what the listener would hear if it asked now."""

    def disconnected(self, listener: Listener, is_silent: bool) -> None:
        """Is called when its connection has closed, or its host has stopped answering."""


class ControlServer:
    """Serves `handler` on a free port of `host`, on one thread, which also calls `tick`.

    It admits the token in its `address`, and the tokens that have these `digests`. Nobody need
    poll: ranks and agents are sent each change.
    With `probes_hosts`, a client counts as gone after VANISHED_SECONDS without a sign of its host.
    """

    def __init__(
        self,
        host: str,
        handler: Handler,
        tick: Callable[[], object],
        probes_hosts: bool = False,
        digests: Iterable[str] = (),
    ) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, backlog=BACKLOG)
        self.handler, self.probes_hosts = handler, probes_hosts
        self.address = Address(host, listener.getsockname()[1], new_token())
        self.digests = {digest_of(self.address.token.encode()), *digests}
        self.sessions: set[_Session] = set()
        self._tick, self._news = tick, handler.news
        self._loop, self._closed = asyncio.SelectorEventLoop(), asyncio.Event()
        self._thread = threading.Thread(
            target=lambda: self._loop.run_until_complete(self._serve(listener)),
            name="coordinator",
            daemon=True,
        )
        self._thread.start()

    def publish(self) -> None:
        """Tells the listeners of any change. Only the server's thread calls it."""
        if (news := self.handler.news) != self._news:
            self._news = news
            for session in list(self.sessions):
                session.send_news()

    def close(self) -> None:
        """Sends the last news, and ends all connections."""
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()
        self._loop.close()

    async def _serve(self, listener: socket.socket) -> None:
        server = await self._loop.create_server(
            lambda: _Session(self), sock=listener, backlog=BACKLOG
        )
        self._keep_time()
        await self._closed.wait()
        server.close()
        self.publish()
        for session in list(self.sessions):
            session.transport.abort()
        await asyncio.sleep(0)  # in which the sockets close

    def _keep_time(self) -> None:
        seconds = max(TICK_SECONDS, TICK_SECONDS_EACH * len(self.sessions))
        self._loop.call_later(seconds, self._keep_time)
        self._tick()
        self.publish()


class _Session(asyncio.Protocol):
    def __init__(self, server: ControlServer) -> None:
        self._server, self._received, self._is_admitted = server, bytearray(), False
        self._listener: Listener | None = None
        self._last: Reply | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._server.sessions.add(self)
        self._limit = asyncio.get_running_loop().call_later(CONNECT_SECONDS, self.transport.abort)
        own = transport.get_extra_info("socket")
        own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._server.probes_hosts:
            _probe_host(own, TCP_USER_TIMEOUT=1000 * VANISHED_SECONDS)

    def data_received(self, data: bytes) -> None:
        self._received += data
        try:
            if not self._is_admitted and len(self._received) >= TOKEN_LENGTH:
                self._admit()
            if self._is_admitted and b"\n" in data:
                *lines, self._received = self._received.split(b"\n")
                for line in lines:
                    self._answer(decode(bytes(line)))
        except ValueError:
            self.transport.abort()
        self._server.publish()

    def connection_lost(self, error: Exception | None) -> None:
        self._limit.cancel()
        self._server.sessions.discard(self)
        if self._listener:
            is_silent = not isinstance(error, ConnectionError | None)
            self._server.handler.disconnected(self._listener, is_silent)

    def send_news(self) -> None:
        if self._listener and not self.transport.is_closing():
            reply = self._server.handler.reply_to(self._listener)
            if reply != self._last:
                self._last = reply
                self.transport.write(encode(dataclasses.replace(reply, is_news=True)))

    def _admit(self) -> None:
        if digest_of(bytes(self._received[:TOKEN_LENGTH])) not in self._server.digests:
            raise ValueError("not the token")
        del self._received[:TOKEN_LENGTH]
        self._is_admitted = True
        self._limit.cancel()

    def _answer(self, request: object) -> None:
        if not isinstance(request, Request):
            raise ValueError("not a request")
        if isinstance(request, Join | Idle):
            self._listener = request.agent if isinstance(request, Idle) else request
        self._last = self._server.handler.handle(request)
        self.transport.write(encode(self._last))


def _probe_host(connection: socket.socket, **options: int) -> None:
    """The far kernel answers these probes, however busy or frozen the process there is."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options |= {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": VANISHED_SECONDS}
    for name, value in options.items():
        if hasattr(socket, name):  # as on Linux
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Connection:
    """A client's end. Making it, and each call, raises OSError if the server is out of reach."""

    def __init__(self, address: Address, probes_host: bool = False) -> None:
        self._socket = socket.create_connection(address[:2], CONNECT_SECONDS)
        self._socket.settimeout(None)
        if probes_host:
            _probe_host(self._socket)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(address.token.encode())
        self._received = bytearray()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, request: Request) -> None:
        self._socket.sendall(encode(request))

    def receive(self) -> list[Reply]:
        """Waits for data, and returns the replies that are now whole."""
        if not (data := self._socket.recv(1 << 16)):
            raise ConnectionError("the connection was closed")
        self._received += data
        if b"\n" not in data:
            return []
        *lines, self._received = self._received.split(b"\n")
        return [cast(Reply, decode(bytes(line))) for line in lines]

    def ask(self, request: Request) -> Reply:
        """Returns the answer. It is for a client that gets no news."""
        self.send(request)
        while not (replies := self.receive()):
            pass
        return replies[0]

    def close(self) -> None:
        """Also ends another thread's `receive`."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
