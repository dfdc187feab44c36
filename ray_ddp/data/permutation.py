"""Shuffles that are computed for any position, and never held whole. They are part of the format.

The arithmetic is spelt out, since numpy's and torch's generators may change between releases.
"""

import numpy as np

ROUNDS = 6
CHUNK = 8192  # positions that are worked out at once, which is faster than a batch at a time
GOLDEN = 0x9E3779B97F4A7C15


def hashed(values: np.ndarray, keys: np.ndarray | int) -> np.ndarray:
    """Returns 64 random bits for each value: that output of SplitMix64, seeded with its key."""
    bits = (values.astype(np.uint64) + 1) * GOLDEN + keys
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


def permuted(positions: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Returns what is at each position in the shuffle of `range(size)` that its key stands for.

    A Feistel network permutes the next power of four, and is applied until the result is in range.
    """
    halves = np.maximum(2, (np.frexp(sizes - 1)[1] + 1) // 2).astype(np.uint64)
    values, limits = positions.astype(np.uint64), sizes.astype(np.uint64)
    open_ = np.arange(len(values))
    while len(open_):
        half, key = halves[open_], keys[open_]
        mask = (1 << half) - 1
        left, right = values[open_] >> half, values[open_] & mask
        for number in range(ROUNDS):
            left, right = right, (left + hashed(right * ROUNDS + number, key)) & mask
        values[open_] = left << half | right
        open_ = open_[values[open_] >= limits[open_]]
    return values.astype(np.int64)


class LazyOrder:
    """`range(size)`, shuffled by the key if there is one. It is sliced as an array would be."""

    def __init__(self, size: int, key: int | None) -> None:
        self._size, self._key = size, key
        self._first, self._kept = 0, np.empty(0, np.int64)

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self._size)
        if start < self._first or stop > self._first + len(self._kept):
            found = np.arange(start, min(self._size, max(stop, start + CHUNK)))
            if self._key is not None:
                keys = np.full(len(found), self._key, np.uint64)
                found = permuted(found, np.full(len(found), self._size), keys)
            self._first, self._kept = start, found
        return self._kept[start - self._first : stop - self._first]
