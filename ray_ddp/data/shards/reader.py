"""Gets blocks into a process: from their files, through the node's cache, and ahead of need."""

import collections
import contextlib
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ray_ddp.data.shards.cache import BlockCache, block_folder
from ray_ddp.data.shards.files import THREADS, with_retries
from ray_ddp.data.shards.format import Content, Samples
from ray_ddp.data.shards.index import Index, remove_old_indexes
from ray_ddp.data.shards.layout import Layout
from ray_ddp.data.shards.settings import get_shard_settings
from ray_ddp.errors import InputError

AHEAD_BYTES = 128 << 20
DECODED_BYTES = 128 << 20  # at once, since decoding takes a few times a block's size
SPARE_BYTES = 32 << 20  # of blocks that nobody asked for ahead, in a set too large for memory


class Lease:
    """A block stays in the process, or on its way there, for as long as its lease is kept."""

    __slots__ = ("__weakref__", "fetched", "samples")

    def __init__(self) -> None:
        self.fetched: Future[None] | None = None
        self.samples: Samples | None = None


class BlockReader:
    """`ends` counts the blocks up to the end of each file. One thread may call it at a time."""

    # With no __dict__, the dry run's search for state and generators does not enter it.
    __slots__ = ("_blocks", "_ends", "_index_bytes", "_leases", "_spare", "indexes", "layout")

    def __init__(self, indexes: Sequence[Index], blocks: np.ndarray, ends: np.ndarray) -> None:
        self.indexes, self._blocks, self._ends = indexes, blocks, ends
        self.layout = Layout(blocks["rows"], blocks["size"])
        self._index_bytes: int | None = None
        self._leases = weakref.WeakValueDictionary[int, Lease]()
        self._spare = collections.OrderedDict[int, Lease]()

    def __reduce__(self) -> tuple[type["BlockReader"], tuple[object, ...]]:
        return BlockReader, (self.indexes, self._blocks, self._ends)

    @property
    def index_bytes(self) -> int:
        """Those of the node. They are counted at the first read, when all sets have theirs."""
        if self._index_bytes is None:
            self._index_bytes = remove_old_indexes()
        return self._index_bytes

    @property
    def room(self) -> int:
        """The bytes that blocks may take on the node's disk, beside the indexes."""
        limit = get_shard_settings().cache_bytes
        return max(limit // 2, limit - self.index_bytes)

    @property
    def ahead(self) -> int:
        """The bytes to fetch before they are needed."""
        window = self.layout.window
        if self.layout.is_mapped:
            return min(window, self.room // 2)
        return min(window, AHEAD_BYTES, self.room // 2 if self.is_remote else window)

    @property
    def is_remote(self) -> bool:
        return any(index.file.is_remote for index in self.indexes)

    def index_of(self, block: int) -> Index:
        return self.indexes[int(self._ends.searchsorted(block, side="right"))]

    def places_of(self, samples: np.ndarray) -> tuple[list[str], list[int]]:
        """Returns the path of each sample's file, and the sample's number in that file."""
        files = self._ends.searchsorted(self.layout.blocks_of(samples), side="right")
        firsts = self.layout.firsts[np.where(files, self._ends[files - 1], 0)]
        return [self.indexes[file].file.path for file in files], (samples - firsts).tolist()

    def schedule(self, reads: Sequence[np.ndarray]) -> list[list[int]]:
        """Returns, for each of these reads in turn, the blocks to have at hand by then."""
        needed = [np.unique(self.layout.blocks_of(indices)).tolist() for indices in reads]
        later = np.array(list(dict.fromkeys(itertools.chain(*needed))), int)
        places = {block: place for place, block in enumerate(later.tolist())}
        ends, ahead = np.cumsum(self.layout.sizes[later]), min(self.ahead, AHEAD_BYTES)

        @functools.cache
        def with_next(*blocks: int) -> list[int]:
            last = max(places[block] for block in blocks)
            stop = ends.searchsorted(ends[last] + ahead, side="right")
            return [*blocks, *later[last + 1 : max(stop, last + 2)].tolist()]

        return [with_next(*blocks) for blocks in needed]

    def lease(self, blocks: Sequence[int], leases: dict[int, Lease]) -> None:
        """Makes `leases` those of the blocks. New ones are fetched in order, on other threads."""
        for block in leases.keys() - set(blocks):  # first, to make room
            del leases[block]
        pool = _pool(os.getpid(), min(THREADS, 1 + DECODED_BYTES // (1 + self.layout.largest)))
        for block in blocks:
            if (lease := self._leases.get(block)) is None:
                lease = self._leases[block] = Lease()
                lease.fetched = pool.submit(self._fetch, block, weakref.ref(lease))
            leases[block] = lease

    def samples(self, block: int, keep: bool = True) -> Samples:
        """Waits for the block. Without a lease, only the last few that were used are kept."""
        lease = self._leases.get(block)
        if lease is None:
            lease = self._leases[block] = Lease()
            if keep:
                self._keep(block, lease)
        elif block in self._spare:
            self._spare.move_to_end(block)
        if lease.samples is None and lease.fetched:
            lease.fetched.result()
        if lease.samples is None:
            lease.samples = self._load(block, retries=True)
        return lease.samples

    def _keep(self, block: int, lease: Lease) -> None:
        self._spare[block] = lease
        if not self.layout.fits_in_memory:
            while len(self._spare) > 1 and self.layout.sizes[list(self._spare)].sum() > SPARE_BYTES:
                self._spare.popitem(last=False)

    def _fetch(self, block: int, wanted: Callable[[], Lease | None]) -> None:
        """Tries once. Whoever needs the block tries again, and gets the error."""
        if lease := wanted():
            with contextlib.suppress(Exception):
                lease.samples = self._load(block, retries=False)

    def _load(self, block: int, retries: bool) -> Samples:
        index = self.index_of(block)
        start, stop, _, _, *note_span = self._blocks[block].item()
        file, note, name = index.file, index.note(*note_span), f"{index.name}-{start}"
        cache = BlockCache(block_folder(), self.room)

        def read() -> Content:
            try:
                return file.read_once(start, stop)
            except PermissionError as error:
                if not file.is_remote:
                    raise
                # The file has been read before, so a key or a policy may only be being replaced.
                raise ConnectionError(str(error)) from None

        def fetch() -> Content:
            return with_retries(file.path, read) if retries else read()

        def decode(raw: Content) -> Content:
            return index.format.decode(file, start, raw, note)

        if self.layout.is_mapped:
            decoded = cache.get(f"{name}-decoded", lambda: decode(fetch()), mapped=True)
        elif file.is_remote:
            try:
                decoded = decode(cache.get(name, fetch, mapped=False))
            except InputError:
                cache.discard(name)  # it may have been spoilt on its way
                raise
        else:
            decoded = decode(fetch())
        return index.format.samples(file, decoded, note)


@functools.cache
def _pool(_process: int, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "ray_ddp-shards")
