"""The blocks of a set, and how many are shuffled together. These rules are part of the format."""

from functools import cached_property

import numpy as np

MEMORY_BYTES = 256 << 20  # a window up to this is held by each process, and a larger one is mapped
FEWEST_LANES, MOST_LANES = 24, 256
LANE_BLOCKS = 24  # a set gets a lane for so many blocks
WANTED_BLOCKS, MOST_BLOCKS = 256, 1 << 19
SMALLEST_BLOCK, USUAL_BLOCK = 4 << 10, 1 << 20  # bytes


def block_bytes(total: int) -> int:
    """Returns the size of a block in a set of that many bytes, for formats that leave a choice."""
    size = max(SMALLEST_BLOCK, min(total // WANTED_BLOCKS, USUAL_BLOCK), 2 * total // MOST_BLOCKS)
    return 1 << size.bit_length() - 1  # so a set that grows a little keeps its indexes


class Layout:
    """`rows` and `sizes` are each block's samples and decoded bytes, in the order of the files."""

    def __init__(self, rows: np.ndarray, sizes: np.ndarray) -> None:
        self.rows, self.sizes = rows, sizes
        self.firsts = np.concat([[0], np.cumsum(rows)])  # each block's first sample, and the end
        self.samples, self.bytes = int(self.firsts[-1]), int(sizes.sum())

    def __len__(self) -> int:
        return len(self.rows)

    def blocks_of(self, indices: np.ndarray) -> np.ndarray:
        return self.firsts.searchsorted(indices, side="right") - 1

    @cached_property
    def lanes(self) -> int:
        """The number of blocks that are read side by side."""
        fitting = MEMORY_BYTES * len(self) // max(1, self.bytes)
        wanted = min(MOST_LANES, len(self) // LANE_BLOCKS, fitting)
        return min(len(self), max(FEWEST_LANES, wanted))

    @cached_property
    def window(self) -> int:
        """The most bytes that those blocks can have."""
        return int(np.partition(self.sizes, -self.lanes)[-self.lanes :].sum())

    @cached_property
    def largest(self) -> int:
        return int(self.sizes.max())

    @property
    def is_mapped(self) -> bool:
        """Whether processes share decoded blocks on the disk, in place of holding their own."""
        return self.window > 2 * MEMORY_BYTES

    @property
    def fits_in_memory(self) -> bool:
        return self.bytes <= MEMORY_BYTES
