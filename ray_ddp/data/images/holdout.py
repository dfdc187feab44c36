"""Decides which of a set's training images are held out for validation."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import numpy as np

VALIDATION_SHARE = 0.2
HELD_OUT_BELOW = np.uint64(int(VALIDATION_SHARE * 2**64))

_legacy = ContextVar("legacy_splits", default=False)


@contextlib.contextmanager
def legacy_splits(on: bool) -> Iterator[None]:
    """Has images listed and split as they were for runs that did not yet split by content."""
    token = _legacy.set(on)
    try:
        yield
    finally:
        _legacy.reset(token)


def is_legacy() -> bool:
    return _legacy.get()


def held_out_by_content(labels: Sequence[str], digests: np.ndarray) -> np.ndarray:
    """Marks the images whose digest lies in the lowest fifth of all 64-bit numbers.

    So that a small class is on both sides, its lowest digest is always held out, and its highest
    never. Equal digests get the same mark, whatever their labels.
    """
    classes = [digests[members] for members in _by_label(labels)]
    lowest, highest = [each.min() for each in classes], [each.max() for each in classes]
    return ((digests < HELD_OUT_BELOW) | np.isin(digests, lowest)) & ~np.isin(digests, highest)


def held_out_by_position(labels: Sequence[str]) -> np.ndarray:
    """Marks a fifth of each class, by a shuffle of the list. Stored runs depend on every draw."""
    generator, held_out = np.random.RandomState(0), np.zeros(len(labels), bool)
    for members in _by_label(labels):
        count = min(len(members) - 1, max(1, round(VALIDATION_SHARE * len(members))))
        held_out[generator.permutation(members)[:count]] = True
    return held_out


def _by_label(labels: Sequence[str]) -> list[list[int]]:
    members = collections.defaultdict(list)
    for position, label in enumerate(labels):
        members[label].append(position)
    return list(members.values())
