"""A process that imports torch once, and forks a rank whenever one is needed.

It runs none of the user's code and starts no device, so each rank begins as a new Python would.
Python's own fork server can serve only the process that started it, and would import Ray.
"""

import contextlib
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from multiprocessing.process import BaseProcess

from ray_ddp.utils.imports import collector_paused
from ray_ddp.utils.sockets import socket_folder

SOCKET = "/fork"
NUMBER = struct.Struct("i")  # a process id, and later its exit code
POLL_SECONDS = 0.2  # a rank's own children may keep its sentinel open
BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    f"import {__name__} as server; server.serve(*sys.argv[1:])"
)


@contextlib.contextmanager
def fork_server(module: str, variables: Mapping[str, str], quiet: bool) -> Iterator[str]:
    """Yields its address at once, while it imports. It ends with the block, or with this process.

    It calls `module.warm_up()`, and each child calls `module.main(channel)`.
    """
    parent = socket_folder(tempfile.gettempdir(), f"/ray_ddp-12345678{SOCKET}")
    address = tempfile.mkdtemp(prefix="ray_ddp-", dir=parent) + SOCKET  # only this user's
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        path = json.dumps([os.path.abspath(entry) for entry in sys.path])
        server = subprocess.Popen(
            [sys.executable, "-c", BOOTSTRAP, module, str(listener.fileno()), path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL if quiet else None,
            pass_fds=[listener.fileno()],
            env=variables,
            start_new_session=True,  # so that a terminal's signals leave the ranks time to save
        )
    try:
        yield address
    finally:
        server.terminate()
        server.communicate()
        shutil.rmtree(os.path.dirname(address), ignore_errors=True)


class ForkedProcess:
    """A child of the server, with this process's standard output and error.

    It is killed, with its own children, when this process ends. Raises OSError without a server.
    """

    def __init__(self, address: str) -> None:
        self.channel, theirs = multiprocessing.Pipe()
        self._server = socket.socket(socket.AF_UNIX)
        with theirs:
            self._server.connect(address)
            socket.send_fds(self._server, [b"."], [1, 2, theirs.fileno()])
        self.pid = 0

    def fileno(self) -> int:
        """Is readable when `poll` is due."""
        return self._server.fileno()

    def poll(self) -> int | None:
        """Returns the exit code once the process has ended. Raises EOFError if the server has."""
        try:
            (number,) = NUMBER.unpack(self._server.recv(NUMBER.size, socket.MSG_WAITALL))
        except (OSError, struct.error):
            self.kill()
            raise EOFError from None
        if self.pid:
            return int(number)
        self.pid = number
        return None

    def kill(self) -> None:
        if self.pid:
            _kill_group(self.pid)

    def close(self) -> None:
        """Has the server kill it, unless it has ended."""
        self._server.close()
        self.channel.close()


def serve(module: str, descriptor: str) -> None:
    """Is the server's program. It returns when its standard input closes."""
    listener = socket.socket(fileno=int(descriptor))
    children: dict[socket.socket, BaseProcess] = {}
    signal.signal(signal.SIGTERM, lambda *_: _leave(listener, children))
    # A child meets a failed import again, and can report it.
    with collector_paused(for_good=True), contextlib.suppress(Exception):
        importlib.import_module(module).warm_up()
    while True:
        awaited: list = [0, listener, *children, *(child.sentinel for child in children.values())]
        ready = multiprocessing.connection.wait(awaited, POLL_SECONDS if children else None)
        if 0 in ready:
            _leave(listener, children)
        for client, child in list(children.items()):
            if client in ready or child.sentinel in ready or not child.is_alive():
                if client in ready:
                    child.kill()
                child.join(POLL_SECONDS)
                if child.exitcode is not None:
                    _kill_group(child.pid or 0)
                    _tell(client, child.exitcode)
                    client.close()
                    children.pop(client).close()
        if listener in ready:
            client = listener.accept()[0]
            given = socket.recv_fds(client, 1, 3)[1]
            children[client] = child = multiprocessing.get_context("fork").Process(
                target=_become_rank, args=(module, given, [listener, client, *children])
            )
            child.start()
            _tell(client, child.pid or 0)
            for each in given:
                os.close(each)


def _become_rank(module: str, given: list[int], servers: list[socket.socket]) -> None:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for each in servers:
        each.close()
    output, errors, channel = given
    for source, target in ((output, 1), (errors, 2), (os.open(os.devnull, os.O_RDONLY), 0)):
        os.dup2(source, target)
        os.close(source)
    os.set_inheritable(channel, False)
    multiprocessing.set_start_method(None, force=True)  # which is still the user's to choose
    importlib.import_module(module).main(multiprocessing.connection.Connection(channel))


def _leave(listener: socket.socket, children: Mapping[socket.socket, BaseProcess]) -> None:
    for child in children.values():
        _kill_group(child.pid or 0)
    shutil.rmtree(os.path.dirname(listener.getsockname()), ignore_errors=True)
    os._exit(0)


def _tell(client: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        client.sendall(NUMBER.pack(number))


def _kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):
        if leader:
            os.killpg(leader, signal.SIGKILL)
