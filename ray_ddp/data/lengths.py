"""Groups a batch's samples by length, so that its micro-batches are padded little.

The groups follow from the lengths and the micro-batch size alone. Only who computes them depends on
the workers. A stored run's dropout masks depend on the groups, so this is part of the format.
"""

import heapq
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ray_ddp.recipe import Batch

PASS_SAMPLES = 5  # a pass costs as much as this many samples of the batch's mean length, by itself
GPU_PASS_LENGTH = 2048  # and on a GPU, which launching kernels holds up, at least this many tokens
BUDGETS = 64  # that are tried for a batch


class Group(NamedTuple):
    """A slice of the sorted samples."""

    start: int
    stop: int
    cost: int


class Measure(NamedTuple):
    """How to find a sample's length, and the least that a pass costs by itself, in that unit."""

    length: Callable[[Batch], object]
    least_pass_cost: int = 0


@dataclass(frozen=True)
class Lengths:
    """`values` has a length, of at least 1, for each sample of a data set."""

    values: np.ndarray
    least_pass_cost: int = 0
    are_joined: bool = False  # whether a pass has no padding, and so costs the sum of its lengths

    def longest_first(self, indices: np.ndarray) -> np.ndarray:
        """Returns the places in `indices` that sort them."""
        return np.argsort(-self.values[indices], kind="stable")

    def grouped(self, indices: np.ndarray, most: int, lanes: int) -> tuple[np.ndarray, list[Group]]:
        """Returns places in `indices`, and the slices of them that are the micro-batches."""
        places = self.longest_first(indices)
        if not self.are_joined:
            return places, self._padded_groups(indices[places], most, lanes)
        lengths = self.values[indices[places]].tolist()
        hands = _balanced(lengths, lanes, max(most, -(-len(lengths) // lanes)))
        edges = itertools.pairwise(itertools.accumulate(map(len, hands), initial=0))
        costs = (sum(lengths[number] for number in hand) for hand in hands)
        groups = [Group(*span, cost) for span, cost in zip(edges, costs, strict=True)]
        return places[np.concat(hands)], groups

    def _padded_groups(self, indices: np.ndarray, most: int, lanes: int) -> list[Group]:
        """Cuts sorted samples into groups of up to `most`, which that many lanes finish soonest."""
        lengths = self.values[indices].tolist()
        total = sum(lengths)
        overhead = max(PASS_SAMPLES * total // len(lengths), self.least_pass_cost)
        largest = lengths[0] * min(most, len(lengths))
        # Whole numbers, so that every processor finds the same. Each is 15/16 of the one before.
        budgets = (largest * 15**n // 16**n for n in range(BUDGETS))
        best: tuple[int, list[Group]] | None = None
        for groups, _ in itertools.groupby(_cut(lengths, each, most, overhead) for each in budgets):
            if best and total + len(groups) * overhead >= lanes * best[0]:
                break  # so many passes would be slower even without padding
            duration = max(sum(groups[n].cost for n in hand) for hand in dealt(groups, lanes))
            if best is None or duration < best[0]:
                best = duration, groups
        assert best
        return best[1]


def dealt(groups: Sequence[Group], workers: int) -> list[list[int]]:
    """Returns the groups of each worker. The costliest that is left goes to the least loaded."""
    hands: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for number in sorted(range(len(groups)), key=lambda n: -groups[n].cost):
        load, worker = loads[0]
        heapq.heapreplace(loads, (load + groups[number].cost, worker))
        hands[worker].append(number)
    return [sorted(hand) for hand in hands]


def _balanced(lengths: list[int], lanes: int, most: int) -> list[list[int]]:
    """Deals sorted samples out. Each goes to the lane with the fewest tokens that has room."""
    hands: list[list[int]] = [[] for _ in range(lanes)]
    loads = [(0, lane) for lane in range(lanes)]
    for number, length in enumerate(lengths):
        load, lane = heapq.heappop(loads)
        hands[lane].append(number)
        if len(hands[lane]) < most:
            heapq.heappush(loads, (load + length, lane))
    return hands


def _cut(lengths: list[int], budget: int, most: int, overhead: int) -> list[Group]:
    """Fills each group up to `budget`, padding included. BatchNorm refuses a lone sample."""
    edges, least = [0], min(2, most)
    while (start := edges[-1]) < len(lengths):
        edges.append(min(len(lengths), start + max(least, min(most, budget // lengths[start]))))
    if len(edges) > 2 and edges[-1] - edges[-2] < least:
        edges[-2:-1] = [edges[-2] - 1] if edges[-2] - edges[-3] > least else []
    return [Group(a, b, (b - a) * lengths[a] + overhead) for a, b in itertools.pairwise(edges)]
