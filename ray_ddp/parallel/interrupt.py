"""Wakes a rank that waits in a gloo collective for a peer that will never answer.

gloo's own `abort` does nothing, and a host that has vanished closes no connection.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Iterable
from typing import TypeAlias

Socket: TypeAlias = tuple[int, int]  # its descriptor and its inode


def open_sockets() -> set[Socket]:
    """Returns those of this process. psutil would read the table of the whole machine."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found


def shut_down(sockets: Iterable[Socket]) -> None:
    """Ends those that are still open TCP connections, which makes any wait on them fail."""
    for descriptor, _ in open_sockets().intersection(sockets):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as own:
            is_tcp = own.family != socket.AF_UNIX and own.type == socket.SOCK_STREAM
            if is_tcp and own.getpeername():  # which raises for one that listens
                own.shutdown(socket.SHUT_RDWR)
