"""Why a rank's process ended, by its exit code and the standard error that it shares with us."""

import os
import re
import signal

from ray_ddp.utils.redaction import redacted
from ray_ddp.utils.wording import SHARDING

STDERR = "/dev/stderr"
TAIL_BYTES, TAIL_LINES, STACK_FRAMES = 64 << 10, 15, 6
STACK = "Stack (most recent call first):"  # after SIGTERM, faulthandler prints this alone
CRASH_DUMP = re.compile(rf"Fatal Python error: |{re.escape(STACK)}")


def stderr_position() -> int:
    return os.fstat(2).st_size


def describe_crash(who: str, exit_code: int, position: int) -> str:
    """Returns the signal or the status, and the end of what was written from that position on."""
    if exit_code == -signal.SIGKILL:
        headline = f"{who} was killed by SIGKILL, as when memory runs out. {SHARDING}"
    elif exit_code < 0:
        names = {each.value: each.name for each in signal.Signals}
        headline = f"{who} was killed by {names.get(-exit_code, f'signal {-exit_code}')}."
    else:
        headline = f"{who} exited with status {exit_code}."
    if not (lines := last_words(_tail(position))):
        return headline
    headline += f" The end of its standard error, {os.path.realpath(STDERR)}:"
    return redacted("\n  ".join([headline, *lines]))


def last_words(stderr: str) -> list[str]:
    """Returns the last lines before any crash dump, then the innermost Python frames of that."""
    before, *dump = CRASH_DUMP.split(stderr, maxsplit=1)
    lines = [line for line in before.splitlines() if line.strip()]
    frames = re.findall(r'^  File ".*', "".join(dump), re.MULTILINE)[:STACK_FRAMES]
    return lines[-TAIL_LINES:] + ([STACK, *frames] if frames else [])


def _tail(position: int) -> str:
    if not os.path.isfile(STDERR):
        return ""
    with open(STDERR, "rb") as file:
        file.seek(max(position, stderr_position() - TAIL_BYTES))
        return file.read().decode(errors="replace")
