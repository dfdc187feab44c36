"""Unix sockets between the ranks of one host: a barrier in microseconds, where gloo takes 3 ms.

The sockets have abstract names, so nothing is left in the file system, whatever kills the run.
"""

import contextlib
import os
import pickle
import secrets
import socket
import struct
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from ray_ddp.errors import PeerLost

SPIN_SECONDS = 0.002  # waking a sleeping process takes about as long as a small step's sum
ROUND_BYTES = 32 << 10
MAX_RANKS = 128  # each rank holds a socket to every other

Value = TypeVar("Value")


class UnixSocketGroup:
    """Raises PeerLost when a rank has gone, or has not answered within the timeout."""

    def __init__(
        self, rank: int, peers: dict[int, socket.socket], timeout: float, spin: bool
    ) -> None:
        self.rank, self.size, self.peers = rank, len(peers) + 1, peers
        self._spin = SPIN_SECONDS if spin else 0.0
        self._deliver: Callable[[], None] | None = None
        limit = struct.pack("ll", int(timeout), int(timeout % 1 * 1e6))
        for peer in peers.values():
            # The kernel's timeout, since Python's would also apply to the non-blocking reads.
            peer.settimeout(None)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)

    @classmethod
    def connect(
        cls, rank: int, all_gather: Callable[[tuple], list[tuple]], timeout: float, threads: int
    ) -> "UnixSocketGroup | None":
        """Returns None, on every rank, unless all share a kernel, network namespace and user."""
        if sys.platform != "linux":
            name, home = None, None
        else:
            name = f"\0ray_ddp-{secrets.token_hex(16)}"
            with open("/proc/sys/kernel/random/boot_id") as boot:
                home = (boot.read(), os.readlink("/proc/self/ns/net"), os.getuid())
        with socket.socket(socket.AF_UNIX) as listener:
            if name:
                listener.bind(name)
                listener.listen(MAX_RANKS)
            everyone = all_gather((name, home))
            if name is None or len(everyone) > MAX_RANKS or any(h != home for _, h in everyone):
                return None
            peers = {}
            try:
                for lower in range(rank):
                    peers[lower] = socket.socket(socket.AF_UNIX)
                    peers[lower].connect(everyone[lower][0])
                    peers[lower].sendall(bytes([rank]))
                listener.settimeout(timeout)
                while len(peers) < len(everyone) - 1:
                    peer, _ = listener.accept()
                    if _user_of(peer) == os.getuid():
                        peers[peer.recv(1)[0]] = peer
            except (OSError, IndexError) as error:
                raise PeerLost(f"a rank on this host went away ({error})") from None
        cores_for_all = len(everyone) * threads <= len(os.sched_getaffinity(0))
        return cls(rank, dict(sorted(peers.items())), timeout, spin=cores_for_all)

    def barrier(self) -> None:
        """Also carries the value of a `start_all_gather`, which then costs no system call."""
        if self._deliver:
            deliver, self._deliver = self._deliver, None
            deliver()
            return
        self._send(b".")
        for peer in self.peers:
            self._receive(peer, 1)

    def start_all_gather(self, value: Value) -> Callable[[], list[Value]]:
        """Returns a function that gives every rank's value."""
        values: list[Value] = []

        def result() -> list[Value]:
            if self._deliver:
                self.barrier()
            return values

        self._deliver = lambda: values.extend(self.all_gather(value))
        return result

    def all_gather(self, value: Value) -> list[Value]:
        """Returns every rank's value."""
        message = pickle.dumps(value)
        # All ranks send before they receive, so a round must fit a socket's buffer.
        self._send(struct.pack("I", len(message)) + message[:ROUND_BYTES])
        lengths, parts = {}, {}
        for peer in self.peers:
            (lengths[peer],) = struct.unpack("I", self._receive(peer, 4))
            parts[peer] = [self._receive(peer, min(lengths[peer], ROUND_BYTES))]
        for start in range(ROUND_BYTES, max(len(message), *lengths.values()), ROUND_BYTES):
            self._send(message[start : start + ROUND_BYTES])
            for peer, length in lengths.items():
                parts[peer].append(self._receive(peer, min(length - start, ROUND_BYTES)))
        values = [pickle.loads(b"".join(each)) for each in parts.values()]
        values.insert(self.rank, value)
        return values

    def share(self, descriptor: int | None) -> int | None:
        """Passes rank 0's open file, or its lack of one, to every rank."""
        try:
            if self.rank == 0:
                for peer in self.peers.values():
                    socket.send_fds(peer, [b"."], [] if descriptor is None else [descriptor])
                return descriptor
            message, descriptors, _, _ = socket.recv_fds(self.peers[0], 1, 1)
        except OSError:
            message = b""
        if not message:
            raise PeerLost("a rank on this host went away")
        return descriptors[0] if descriptors else None

    def _send(self, message: bytes) -> None:
        for rank, peer in self.peers.items():
            try:
                if message:
                    peer.sendall(message)
            except OSError:
                raise PeerLost(f"rank {rank} went away") from None

    def _receive(self, rank: int, length: int) -> bytes:
        peer, received = self.peers[rank], b""
        spin_until = time.perf_counter() + self._spin
        while len(received) < length:
            spinning = time.perf_counter() < spin_until
            try:
                part = peer.recv(length - len(received), socket.MSG_DONTWAIT if spinning else 0)
            except BlockingIOError:
                if spinning:
                    os.sched_yield()
                    continue
                raise PeerLost(f"rank {rank} did not answer in time") from None
            except OSError:
                part = b""
            if not part:
                raise PeerLost(f"rank {rank} went away")
            received += part
        return received

    def interrupt(self) -> None:
        """Makes every wait for a peer fail, now and later. Any thread may call it."""
        for peer in self.peers.values():
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for peer in self.peers.values():
            peer.close()


def _user_of(peer: socket.socket) -> int:
    return struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
