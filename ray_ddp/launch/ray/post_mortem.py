"""Why a worker's process ended, as far as its standard error tells."""

import os
import re

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_ddp.launch.control.messages import Join
from ray_ddp.utils.wording import SHARDING

TAIL_BYTES, TAIL_LINES, STACK_FRAMES = 64 << 10, 15, 6
FETCH_SECONDS = 10
# Ray's crash handler names the signal, and Python's faulthandler describes it.
NAMED_SIGNAL = re.compile(r"\*\*\* (SIG[A-Z]+) received")
DESCRIBED_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
STACK = "Stack (most recent call first):"  # after SIGTERM, faulthandler prints this alone
CRASH_DUMP = re.compile(rf"\*\*\* SIG[A-Z]+ received|Fatal Python error: |{re.escape(STACK)}")
RAYS_MARKER = re.compile(r":(job_id|actor_name|task_name):")


def describe_crash(worker: Join) -> str | None:
    """Returns the signal and the end of the worker's stderr, or None if its node is gone too."""
    tail = _fetch_tail(worker)
    if tail is None:
        return None
    who = f"Process {worker.pid} (rank {worker.rank} on host {worker.host})"
    if signal := signal_in(tail):
        headline = f"{who} was killed by {signal}."
    else:  # Ray does not pass on an exit status, and these two leave no trace
        headline = f"{who} was killed by SIGKILL, as when memory runs out, or called _exit."
        headline += f" {SHARDING}"
    if not (lines := last_words(tail)):
        return headline
    return "\n  ".join([f"{headline} The end of its standard error, {worker.stderr}:", *lines])


def last_words(stderr: str) -> list[str]:
    """Returns the last lines before any crash dump, then the innermost Python frames of that."""
    before, *dump = CRASH_DUMP.split(stderr, maxsplit=1)
    lines = [line for line in before.splitlines() if line.strip() and not RAYS_MARKER.match(line)]
    frames = re.findall(r'^  File ".*', "".join(dump), re.MULTILINE)[:STACK_FRAMES]
    return lines[-TAIL_LINES:] + ([STACK, *frames] if frames else [])


def signal_in(stderr: str) -> str | None:
    """Returns the name of the fatal signal that the text reports, if it reports one."""
    if named := NAMED_SIGNAL.search(stderr):
        return named[1]
    if described := re.search(r"Fatal Python error: (.*)", stderr):
        return DESCRIBED_SIGNALS.get(described[1])
    return "SIGTERM" if STACK in stderr else None


def _fetch_tail(worker: Join) -> str | None:
    def read_tail(path: str) -> str:  # nested, so that it travels by value and imports nothing
        if not os.path.isfile(path):
            return ""
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - TAIL_BYTES))
            return file.read().decode(errors="replace")

    if worker.node == ray.get_runtime_context().get_node_id():
        return read_tail(worker.stderr)
    there = NodeAffinitySchedulingStrategy(worker.node, soft=False)
    task = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(read_tail)
    try:
        return str(ray.get(task.remote(worker.stderr), timeout=FETCH_SECONDS))
    except ray.exceptions.RayError:
        return None
