"""Kills what is left of a local Ray. It is also a program, which imports nothing of the package.

Each of Ray's daemons leads a session. Its workers leave its process group but stay in its session.
Left alone, an agent or a worker that is just starting looks for the dead daemons for a minute.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Iterator

import psutil


def kill_sessions(sessions: Collection[int]) -> None:
    """Kills every process in those sessions, including any that they start meanwhile."""
    killed: set[int] = set()
    while found := set(_members(sessions)) - killed:
        killed |= found
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def _members(sessions: Collection[int]) -> Iterator[int]:
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) in sessions:
                yield pid


@contextlib.contextmanager
def reaping(sessions: Collection[int]) -> Iterator[None]:
    """Has another process kill those sessions if this one is killed within the block."""
    reaper = subprocess.Popen(
        [sys.executable, __file__, *map(str, sessions)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        reaper.kill()
        reaper.communicate()


if __name__ == "__main__":
    sys.stdin.read()
    kill_sessions(set(map(int, sys.argv[1:])))
