"""`read_shards` and `read_tokens`: from a pattern to a data set."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral

import numpy as np
from numpy.typing import DTypeLike

from ray_ddp.data.progress import with_progress
from ray_ddp.data.shards.atomic import name_for
from ray_ddp.data.shards.dataset import ShardedDataset
from ray_ddp.data.shards.files import THREADS, ShardFile
from ray_ddp.data.shards.format import Format, Scan
from ray_ddp.data.shards.identity import ShardMark
from ray_ddp.data.shards.index import Index
from ray_ddp.data.shards.layout import block_bytes
from ray_ddp.data.shards.patterns import Pattern, find_files
from ray_ddp.data.shards.reader import BlockReader
from ray_ddp.data.shards.tar import Tar
from ray_ddp.data.shards.tokens import Tokens
from ray_ddp.errors import InputError
from ray_ddp.logs import warn_once
from ray_ddp.recipe import Batch
from ray_ddp.wording import some_of

PARQUET = (".parquet", ".parq", ".pq")
TAR = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")  # all but one to be refused
TOKENS = (".bin", ".npy")
CHECKSUMMED_BYTES = 4 << 30  # a local set up to this is read through once, to notice any change


def read_shards(
    pattern: Pattern,
    transform: Callable[[Batch], Batch] | None = None,
    *,
    classes: Sequence[str] = (),
) -> ShardedDataset:
    """Returns the samples of Parquet or WebDataset tar files, local or at s3://, as a data set.

    Args:
        pattern: A glob, a brace range such as "train-{000..127}.tar", a folder, or a list of these.
        transform: Gets each sample, with the generators seeded for it. A row of Parquet is a dict
            of Python values, and a sample of a tar a dict of "__key__" and each extension's bytes.
        classes: The names of the classes, for the model's `info` and the pictures.

    Raises:
        InputError: If a shard is missing, damaged, or unlike the others. It is named.
        StorageError: If one stays out of reach for --storage-timeout.
    """
    files = find_files(pattern, PARQUET + TAR)
    is_parquet = files[0].path.lower().endswith(PARQUET)
    if others := [
        f.path for f in files if not f.path.lower().endswith(PARQUET if is_parquet else TAR)
    ]:
        raise InputError(
            f"read_shards reads either .parquet or .tar files, and the pattern also matches "
            f"{some_of(others)}. End it in the shards' extension."
        )
    if is_parquet:
        from ray_ddp.data.shards.parquet import Parquet  # pyarrow is slow to import

        return _dataset(files, Parquet.of(_root(files), files), transform, classes)
    return _dataset(files, Tar(block_bytes(_size(files))), transform, classes)


def read_tokens(
    pattern: Pattern, context: int, *, dtype: DTypeLike | None = None
) -> ShardedDataset:
    """Returns flat token files as a data set of (inputs, next tokens), each `context` int64s.

    Samples follow each other without overlap, and none spans two files.

    Args:
        pattern: As for `read_shards`.
        context: The tokens of a sample.
        dtype: The type of the tokens in files without a header. Left out, it is uint16, and a file
            that looks otherwise is refused. Files of numpy (.npy) and llm.c state their own.

    Raises:
        InputError, StorageError: As `read_shards` does.
    """
    if isinstance(context, bool) or not isinstance(context, Integral) or context < 1:
        raise InputError(f"read_tokens needs a context of at least 1 token, not {context!r}.")
    kind, files = _token_type(dtype), find_files(pattern, TOKENS)
    return _dataset(files, Tokens(int(context), kind, block_bytes(_size(files))), None, ())


def _token_type(dtype: DTypeLike | None) -> str | None:
    if dtype is None:
        return None
    try:
        if np.dtype(dtype).kind in "iu":
            return np.dtype(dtype).str
    except TypeError:
        pass
    raise InputError(f"dtype must be numpy's for whole numbers, such as 'uint32', not {dtype!r}.")


def _dataset(
    files: list[ShardFile],
    format: Format,
    transform: Callable[[Batch], Batch] | None,
    classes: Sequence[str],
) -> ShardedDataset:
    is_small = _size(files) <= CHECKSUMMED_BYTES
    indexes = [Index(file, format, is_small and not file.is_remote) for file in files]
    pool = ThreadPoolExecutor(THREADS)
    try:
        scans = list(with_progress(pool.map(Index.scan, indexes), len(files), "Indexing shards"))
    finally:
        pool.shutdown(cancel_futures=True)
    _check(files, scans, format)
    root = _root(files)
    marks = [_mark(file, scan, root) for file, scan in zip(files, scans, strict=True)]
    blocks, ends = np.concat([s.blocks for s in scans]), np.cumsum([len(s.blocks) for s in scans])
    return ShardedDataset(BlockReader(indexes, blocks, ends), marks, transform, classes)


def _check(files: list[ShardFile], scans: list[Scan], format: Format) -> None:
    filled = {file: scan for file, scan in zip(files, scans, strict=True) if len(scan.blocks)}
    if empty := some_of(file.path for file in files if file not in filled):
        text = f"there is no sample in {empty}"
        if isinstance(format, Tokens):
            text += f", since one takes {format.context + 1:,} tokens"
        if not filled:
            raise InputError(f"{text}. Check the pattern.")
        warn_once(f"Warning: {text}.")
    (first, usual), *others = filled.items()
    for file, scan in others:
        if scan.columns != usual.columns:
            raise InputError(
                f"the shard {file} has the columns {scan.columns}, and {first} has "
                f"{usual.columns}. Leave one kind out of the pattern."
            )


def _mark(file: ShardFile, scan: Scan, root: str) -> ShardMark:
    digest = name_for(file.size, scan.digest)[:12]
    checksum = digest if scan.is_whole else scan.checksum
    place = name_for(file.path)[:8] if file.is_remote else ""
    return ShardMark(file.path.removeprefix(root), digest, checksum, place, file.version)


def _root(files: list[ShardFile]) -> str:
    """Returns the deepest folder that holds all the files."""
    levels = zip(*(file.path.split("/")[:-1] for file in files), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return "".join(f"{names[0]}/" for names in shared)


def _size(files: list[ShardFile]) -> int:
    return sum(file.size for file in files)
