"""One line on what held a run back, from where each rank's time went."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

NOTABLE_SHARE = 0.3
SLOW_FACTOR = 1.5
LEAST_SECONDS = 1.0  # shorter runs are mostly noise


class StepTimes(NamedTuple):
    """A rank's samples, and its seconds in each part of their steps."""

    samples: float = 0
    data: float = 0.0
    compute: float = 0.0
    sync: float = 0.0
    norms: float = 0.0  # the part of `sync` that BatchNorm's statistics took


def diagnose(
    ranks: Sequence[StepTimes], hosts: Sequence[str], sync: str, auto: bool, batched_data: bool
) -> str | None:
    """Returns the line, or None if nothing stands out."""
    total = max(rank.data + rank.compute + rank.sync for rank in ranks)
    if total < LEAST_SECONDS:
        return None
    pace = {
        number: (rank.data + rank.compute) / rank.samples
        for number, rank in enumerate(ranks)
        if rank.samples
    }
    slowest = max(pace, key=pace.__getitem__)
    others = [value for number, value in pace.items() if number != slowest]
    waiting = [rank.sync / total for rank in ranks]
    factor = pace[slowest] / statistics.median(others) if others else 1
    if factor > SLOW_FACTOR and max(waiting) - waiting[slowest] > NOTABLE_SHARE:
        return (
            f"rank {slowest} on host {hosts[slowest]} is slow: {factor:.1f}x the others' "
            "time a sample. Look for other load there, or try --profile."
        )
    if (data := max(rank.data for rank in ranks) / total) > NOTABLE_SHARE:
        fix = "a larger --micro-batch-size" if batched_data else "more --loader-workers"
        return f"waiting on data for {data:.0%} of each step. Try {fix}."
    norms = min(rank.norms for rank in ranks) / total
    if norms > max(NOTABLE_SHARE, min(waiting)) / 2:
        return (
            f"waiting on BatchNorm's statistics for {norms:.0%} of each step. With "
            "--micro-batch-size, and no --sync-batchnorm, each micro-batch has its own."
        )
    if min(waiting) > NOTABLE_SHARE:
        if sync == "shared-memory":
            return (
                f"waiting on other ranks for {min(waiting):.0%} of each step. "
                "Try a larger --batch-size or a lower --num-workers."
            )
        one_host = len(set(hosts)) == 1
        better = "auto" if one_host and not auto else "powersgd"
        fix = "" if sync == better else f"--sync {better}, or "
        return (
            f"waiting on the network for {min(waiting):.0%} of each step. "
            f"Try {fix}a larger --batch-size."
        )
    return None
