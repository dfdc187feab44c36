"""The order of an epoch over blocks, a function of the layout and a key. It is part of the format.

The blocks, as they are stored, are cut into lanes of about equally many samples, so a set that is
sorted by class has a few lanes for each class. A lane reads its blocks in a random order, and each
block's samples in a random order. The epoch takes from all lanes in turn, from each in proportion
to its size. So every stretch of it is a stratified sample of the set, and needs one block a lane.
"""

from typing import NamedTuple

import numpy as np

from ray_ddp.data.permutation import hashed, permuted
from ray_ddp.data.seeding import derive
from ray_ddp.data.shards.layout import LANE_BLOCKS, Layout

CHUNK = 8192  # samples, that are worked out at once
STRETCH = 1024


class _Chunk(NamedTuple):
    first: int  # its position in the epoch
    indices: np.ndarray
    lanes: np.ndarray  # of each sample
    before: np.ndarray  # the samples that each lane has given to earlier chunks


class BlockOrder:
    """It is sliced as an array of the epoch's samples would be. Without a key it is unshuffled.

    A visit is a lane's stay in a block. The visits of all lanes, one lane after the other, form a
    line of as many places as there are samples, and each lane's cursor moves along its part of it.
    """

    def __init__(self, layout: Layout, key: int | None) -> None:
        self._layout, self._key = layout, key
        if key is None:
            self._blocks, self._skipped = np.arange(len(layout)), np.zeros(len(layout), np.int64)
            self._visits, self._lanes = layout.firsts, np.array([0, layout.samples])
        else:
            self._plan(key)
        self._sizes = np.diff(self._lanes)
        self._chunks = -(-layout.samples // CHUNK)
        self._kept: list[_Chunk] = []  # the last two, since `blocks` looks further than a step
        rows = layout.samples // len(layout)
        # So many samples end only a few blocks, and can share one call of `blocks`.
        self.stretch = max(rows, min(STRETCH, rows * len(self._sizes) // 4))

    def _plan(self, key: int) -> None:
        layout, count = self._layout, self._layout.lanes
        # Turned, so that other blocks share a lane in each epoch.
        stored = np.roll(np.arange(len(layout)), derive(key, "turn") % len(layout))
        middles = np.cumsum(layout.rows[stored]) - layout.rows[stored] // 2
        edges = np.arange(len(layout))
        if count < len(layout):
            edges = middles.searchsorted([n * layout.samples // count for n in range(count)])
        blocks, skipped, rows = [], [], []
        for lane in filter(len, np.split(stored, edges)):
            lane = lane[np.argsort(hashed(lane, derive(key, "blocks")), kind="stable")]
            skip, take = np.zeros(len(lane), np.int64), layout.rows[lane]
            # Lanes begin in mid-block, or else equal blocks would all be replaced at once. The
            # rest of that block comes last and is fetched again, which only a long lane can afford.
            if len(lane) >= LANE_BLOCKS and (late := derive(key, int(lane[0])) % int(take[0])):
                lane, skip, take = (
                    np.append(lane, lane[0]),
                    np.append(skip, 0),
                    np.append(take, late),
                )
                skip[0], take[0] = late, take[0] - late
            blocks.append(lane)
            skipped.append(skip)
            rows.append(take)
        self._blocks, self._skipped = np.concat(blocks), np.concat(skipped)
        self._visits = np.cumsum(np.concat([[0], *rows]))  # the place where each begins
        self._lanes = np.cumsum([0, *(each.sum() for each in rows)])

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self._layout.samples)
        parts = [np.empty(0, np.int64)]
        while start < stop:
            first, indices, *_ = self._chunk_at(start)
            parts.append(indices[start - first : stop - first])
            start += len(parts[-1])
        return np.concat(parts)

    def blocks(self, start: int, stop: int, ahead: int) -> list[int]:
        """Returns the blocks that a slice needs, and more while new ones fit in `ahead` bytes.

        They come in the order of their first use, and none of them is only needed earlier.
        """
        begins, ends = self._cursors(start), self._cursors(stop)
        most = 2 + 2 * ahead * len(self._layout) // (max(1, self._layout.bytes) * len(begins))
        firsts = self._visits.searchsorted(begins, side="right") - 1
        lasts = np.minimum(
            self._visits.searchsorted(ends) + most, self._visits.searchsorted(self._lanes[1:])
        )
        lanes, visits = _ranges(firsts, np.where(begins < self._lanes[1:], lasts, firsts))
        places = np.maximum(self._visits[visits], begins[lanes])
        is_ahead = places >= ends[lanes]
        times = (places - self._lanes[lanes]) / self._sizes[lanes]
        by_use = np.lexsort((times, is_ahead))
        blocks, is_ahead = self._blocks[visits[by_use]], is_ahead[by_use]
        # A lane may be too slow to have a sample in the slice, and must keep its block.
        is_begun = (self._visits[visits] < begins[lanes])[by_use]
        costs = np.cumsum(np.where(is_begun, 0, self._layout.sizes[blocks]))
        return blocks[is_begun | ~is_ahead | (costs <= ahead)].tolist()

    def _cursors(self, position: int) -> np.ndarray:
        """Returns each lane's place after that many samples of the epoch."""
        if position >= self._layout.samples:
            return self._lanes[1:]
        first, _, lanes, before = self._chunk_at(position)
        taken = np.bincount(lanes[: position - first], minlength=len(self._sizes))
        return self._lanes[:-1] + before + taken

    def _before(self, chunk: int) -> np.ndarray:
        """Returns the samples that each lane gives to the chunks before this one."""
        return np.array([size * chunk // self._chunks for size in self._sizes.tolist()])

    def _chunk_at(self, position: int) -> _Chunk:
        for kept in self._kept:
            if 0 <= position - kept.first < len(kept.indices):
                return kept
        chunk = position * self._chunks // self._layout.samples
        while self._before(chunk + 1).sum() <= position:
            chunk += 1
        before = self._before(chunk)
        lanes, counts = _ranges(before, self._before(chunk + 1))
        indices = places = self._lanes[lanes] + counts
        if self._key is not None:
            jitter = (hashed(places, derive(self._key, "turns")) >> 44) / (1 << 20)
            turns = np.argsort((counts + jitter) / self._sizes[lanes], kind="stable")
            lanes, places = lanes[turns], places[turns]
            visits = self._visits.searchsorted(places, side="right") - 1
            blocks = self._blocks[visits]
            within = places - self._visits[visits] + self._skipped[visits]
            keys = hashed(blocks, derive(self._key, "rows"))
            rows = permuted(within, self._layout.rows[blocks], keys)
            indices = self._layout.firsts[blocks] + rows
        self._kept = [_Chunk(int(before.sum()), indices, lanes, before), *self._kept[:1]]
        return self._kept[0]


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the numbers in all the ranges, after the number of the range that each is from."""
    lengths = stops - starts
    owners = np.repeat(np.arange(len(starts)), lengths)
    return owners, np.arange(len(owners)) + (stops - np.cumsum(lengths))[owners]
