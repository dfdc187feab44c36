"""Wakes a rank that waits in a gloo collective for a peer that will never answer.

gloo's own `abort` does nothing, and a host that has vanished closes no connection.
"""

import contextlib
import os
import socket
from collections.abc import Iterable
from typing import TypeAlias

import psutil

Connection: TypeAlias = tuple[int, tuple]  # its descriptor and its far end


def tcp_connections() -> set[Connection]:
    """Returns those of this process."""
    return {(each.fd, each.raddr) for each in psutil.Process().net_connections("tcp") if each.raddr}


def shut_down(connections: Iterable[Connection]) -> None:
    """Ends those that are still open, which makes any wait on them fail."""
    for descriptor, _ in tcp_connections().intersection(connections):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as own:
            own.shutdown(socket.SHUT_RDWR)
