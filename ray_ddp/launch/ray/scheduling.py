"""Keeps a local Ray's own processes from interrupting the ranks.

Each of them wakes a hundred times a second, and one interrupted rank holds up all. Under Linux's
batch policy they keep their share of the processor, but take it when a rank waits or its turn ends.
"""

import contextlib
import os
import sys
from collections.abc import Iterator

from ray_ddp.launch.environment import environment

MARK = "RAY_DDP_BATCH_POLICY"  # tells a rank that it has the policy from us, and not from the user


@contextlib.contextmanager
def starting_in_batch_policy() -> Iterator[None]:
    """The processes that this thread starts in the block have that policy, and pass it on."""
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    _set_policy(os.SCHED_BATCH)
    try:
        with environment({MARK: "1"}):
            yield
    finally:
        _set_policy(os.SCHED_OTHER)


def leave_batch_policy() -> None:
    """Gives a rank's thread, and those that it will start, the usual policy back."""
    if os.environ.get(MARK):
        _set_policy(os.SCHED_OTHER)


def _set_policy(policy: int) -> None:
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        os.sched_setscheduler(0, policy, os.sched_param(0))
