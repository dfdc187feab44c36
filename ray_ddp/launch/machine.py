"""Facts about this machine: its cores and network interfaces."""

import contextlib
import ctypes
import ipaddress
import os
import platform
import resource
import socket
from pathlib import Path

import psutil

from ray_ddp.errors import InputError

LOOPBACK = "127.0.0.1"
SPARE_FILES = 256  # for all that a process opens besides its connections
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # from malloc.h


def usable_cores() -> int:
    """Returns how many this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores or 1, int(quota) // int(period))
    return max(1, cores or 1)


def threads_for(cpus: float) -> int:
    return max(1, min(int(cpus), usable_cores()))


def allow_open_files(connections: int) -> None:
    """Raises this process's limit for that many. Raises InputError if it may not."""
    needed, (soft, hard) = connections + SPARE_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise InputError(
            f"this many workers need {needed:,} open files in one process, and host "
            f"{socket.gethostname()} allows {hard:,}. Raise the hard limit there: `ulimit -Hn`, "
            "LimitNOFILE for systemd, or --ulimit nofile for Docker."
        )
    if 0 <= soft < 2 * needed:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (hard if 0 <= hard < 2 * needed else 2 * needed, hard)
        )


def keep_freed_memory() -> None:
    """Keeps glibc from returning large blocks to the kernel, which each step would fault in."""
    _mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc allows
    _mallopt(M_TRIM_THRESHOLD, 1 << 30)
    _mallopt(M_TOP_PAD, 64 << 20)  # keeps the heaps of threads other than the main one


def return_freed_memory() -> None:
    """Has glibc return large blocks at once. Their gaps would grow to the size of a model."""
    _mallopt(M_MMAP_THRESHOLD, 2 << 20)


def _mallopt(setting: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc" and not any(n.startswith("MALLOC_") for n in os.environ):
        ctypes.CDLL(None).mallopt(setting, value)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def outside_addresses() -> list[str]:
    """Returns the IPv4 addresses at which other machines may reach this one."""
    up = {name for name, interface in psutil.net_if_stats().items() if interface.isup}
    held = (each for name, own in psutil.net_if_addrs().items() if name in up for each in own)
    found = {each.address for each in held if each.family == socket.AF_INET}
    return sorted(address for address in found if not is_loopback(address))


def address_towards(peer: str) -> str:
    """Returns this machine's address on the route to `peer`, without sending anything."""
    with socket.socket(socket.AF_INET6 if ":" in peer else socket.AF_INET, socket.SOCK_DGRAM) as s:
        s.connect((peer, 9))
        return str(s.getsockname()[0])


def interface_variables(address: str) -> dict[str, str]:
    """Returns the variables that put gloo and NCCL on the interface that holds `address`.

    Left alone, gloo goes by the host name, which Debian maps to 127.0.1.1.
    """
    wanted = LOOPBACK if is_loopback(address) else address
    for name, held in psutil.net_if_addrs().items():
        if any(each.address == wanted for each in held):
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    return {}
