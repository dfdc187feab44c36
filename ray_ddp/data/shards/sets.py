"""`read_shards` and `read_tokens`: from a pattern to a data set."""

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import DTypeLike

from ray_ddp.data.progress import with_progress
from ray_ddp.data.shards import agreement, formats
from ray_ddp.data.shards.atomic import name_for
from ray_ddp.data.shards.columns import Kind
from ray_ddp.data.shards.dataset import ShardedDataset
from ray_ddp.data.shards.files import THREADS, ShardFile
from ray_ddp.data.shards.format import Format, Scan
from ray_ddp.data.shards.gzipped import Gzipped
from ray_ddp.data.shards.identity import ShardMark
from ray_ddp.data.shards.index import Index
from ray_ddp.data.shards.layout import block_bytes
from ray_ddp.data.shards.patterns import Pattern, find_files, shared_folder
from ray_ddp.data.shards.reader import DECODED_BYTES, BlockReader
from ray_ddp.data.shards.tokens import Tokens
from ray_ddp.errors import InputError
from ray_ddp.recipe import Batch
from ray_ddp.utils.logs import warn_once
from ray_ddp.utils.wording import some_of

if TYPE_CHECKING:
    import pyarrow as pa

TOKENS = (".bin", ".npy")
# A set up to this, on a disk or in S3, is read through once, to notice any change.
CHECKSUMMED_BYTES, CHECKSUMMED_S3_BYTES = 4 << 30, 256 << 20


def read_shards(
    pattern: Pattern,
    transform: Callable[[Batch], Batch] | None = None,
    *,
    classes: Sequence[str] = (),
    format: Literal["parquet", "arrow", "jsonl", "csv", "tar"] | None = None,
    column_types: "Mapping[str, str | pa.DataType] | None" = None,
    key_ends: Literal["first dot", "last dot"] | None = None,
    trust_copies: bool = False,
) -> ShardedDataset:
    """Returns the samples of tables or WebDataset tars, local or at s3://, as a data set.

    Args:
        pattern: A glob, a brace range such as "train-{000..127}.tar", a folder, or a list of these.
        transform: Gets each sample, with the generators seeded for it. A table's row is a dict of
            Python values, and a sample of a tar a dict of "__key__" and each extension's bytes.
        classes: The names of the classes, for the model's `info` and the pictures. Left out, they
            are those that Hugging Face's files give their labels.
        format: That of the files, if their extension does not tell it.
        column_types: Arrow's types, such as "string" or "float64", for columns of JSON Lines or
            CSV, or for those in the names of folders.
        key_ends: Where the key ends in the names of a tar's files. Left out, that is at the first
            dot, and names that look as if they go on are refused.
        trust_copies: Whether a shard that was copied or written again counts as the same if its
            size and footer are, where not all of it is compared.

    Raises:
        InputError: If a shard is missing, damaged, or unlike the others. It is named.
        StorageError: If one stays out of reach for --storage-timeout.
    """
    found = find_files(pattern, formats.searched_for(format))
    chosen = formats.chosen(found, format, column_types or {}, key_ends)
    indexes = _indexes(found.files, chosen)
    scans = _scanned(indexes)
    filled = _filled(found.files, scans, "")
    columns, stated = agreement.columns(filled, column_types or {}), agreement.classes(filled)
    if key_ends is None:
        agreement.refuse_dotted_keys(filled)
    dataset = _dataset(indexes, scans, transform, classes if len(classes) else stated, trust_copies)
    dataset.columns, dataset.nulls = columns, agreement.nulls(scans)
    dataset.classes_are_stated = not len(classes)
    dataset.read_alike = functools.partial(
        _read_like, columns, format, column_types or {}, key_ends
    )
    return dataset


def _read_like(
    like: Mapping[str, Kind],
    format: str | None,
    column_types: "Mapping[str, str | pa.DataType]",
    key_ends: str | None,
    pattern: Pattern,
) -> ShardedDataset:
    """Reads other files with the types of a set's columns, which a few rows may not show."""
    found = find_files(pattern, formats.searched_for(format))
    indexes = _indexes(found.files, formats.chosen(found, format, column_types, key_ends, like))
    filled = _filled(found.files, scans := _scanned(indexes), "")
    if key_ends is None:
        agreement.refuse_dotted_keys(filled)
    dataset = _dataset(indexes, scans, None, (), False)
    dataset.columns = agreement.columns(filled, ())
    return dataset


def read_tokens(
    pattern: Pattern, context: int, *, dtype: DTypeLike | None = None, trust_copies: bool = False
) -> ShardedDataset:
    """Returns flat token files as a data set of (inputs, next tokens), each `context` int64s.

    Samples follow each other without overlap, and none spans two files.

    Args:
        pattern: As for `read_shards`.
        context: The tokens of a sample.
        dtype: The type of the tokens, such as "uint16". Files without a header need it. Those of
            numpy (.npy) and llm.c state their own.
        trust_copies: As for `read_shards`.

    Raises:
        InputError, StorageError: As `read_shards` does.
    """
    if isinstance(context, bool) or not isinstance(context, Integral) or context < 1:
        raise InputError(f"read_tokens needs a context of at least 1 token, not {context!r}.")
    kind, files = _token_type(dtype), find_files(pattern, [TOKENS]).files
    tokens = Tokens(int(context), kind, block_bytes(_size(files)))
    indexes = _indexes(files, [tokens] * len(files))
    scans = _scanned(indexes)
    _filled(files, scans, f", since one takes {context + 1:,} tokens")
    dataset = _dataset(indexes, scans, None, (), trust_copies)
    dataset.read_alike = functools.partial(read_tokens, context=context, dtype=dtype)
    return dataset


def _token_type(dtype: DTypeLike | None) -> str | None:
    if dtype is None:
        return None
    try:
        if np.dtype(dtype).kind in "iu":
            return np.dtype(dtype).str
    except TypeError:
        pass
    raise InputError(f"dtype must be numpy's for whole numbers, such as 'uint32', not {dtype!r}.")


def _indexes(files: list[ShardFile], chosen: Sequence[Format]) -> list[Index]:
    size = _size(files)
    is_small = {False: size <= CHECKSUMMED_BYTES, True: size <= CHECKSUMMED_S3_BYTES}
    pairs = zip(files, chosen, strict=True)
    return [Index(file, format, is_small[file.is_remote]) for file, format in pairs]


def _scanned(indexes: list[Index]) -> list[Scan]:
    whole = max(each.file.size * isinstance(each.format, Gzipped) for each in indexes)
    pool = ThreadPoolExecutor(min(THREADS, 1 + DECODED_BYTES // (1 + whole)))
    try:
        return list(with_progress(pool.map(Index.scan, indexes), len(indexes), "Indexing shards"))
    finally:
        pool.shutdown(cancel_futures=True)


def _filled(files: list[ShardFile], scans: list[Scan], why: str) -> dict[ShardFile, Scan]:
    """Returns the files that have samples, and names the others."""
    filled = {file: scan for file, scan in zip(files, scans, strict=True) if len(scan.blocks)}
    if empty := some_of(file.path for file in files if file not in filled):
        if not filled:
            raise InputError(f"there is no sample in {empty}{why}. Check the pattern.")
        warn_once(f"Note: there is no sample in {empty}{why}.")
    return filled


def _dataset(
    indexes: list[Index],
    scans: list[Scan],
    transform: Callable[[Batch], Batch] | None,
    classes: Sequence[str],
    trust_copies: bool,
) -> ShardedDataset:
    root = shared_folder([index.file.path for index in indexes])
    marks = [_mark(index.file, scan, root) for index, scan in zip(indexes, scans, strict=True)]
    if trust_copies:
        marks = [mark._replace(version="") for mark in marks]
    blocks, ends = np.concat([s.blocks for s in scans]), np.cumsum([len(s.blocks) for s in scans])
    return ShardedDataset(BlockReader(indexes, blocks, ends), marks, transform, classes)


def _mark(file: ShardFile, scan: Scan, root: str) -> ShardMark:
    digest = name_for(file.size, scan.digest)[:12]
    checksum = digest if scan.is_whole else scan.checksum
    place = name_for(file.path)[:8] if file.is_remote else ""
    return ShardMark(file.path.removeprefix(root), digest, checksum, place, file.version)


def _size(files: list[ShardFile]) -> int:
    return sum(file.size for file in files)
