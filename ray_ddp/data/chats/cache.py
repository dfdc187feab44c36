"""Tokenizes a split's files once on each node."""

import array
import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from filelock import FileLock

from ray_ddp.data.cache import cache_key, cache_root, make_private_folder, open_private
from ray_ddp.data.chats.encoding import Encoder
from ray_ddp.data.chats.examples import COLUMNS, BadRow, Chat, Example, examples_of
from ray_ddp.data.chats.files import bad_row, read_rows
from ray_ddp.data.chats.tokenized import COUNTS
from ray_ddp.data.progress import with_progress
from ray_ddp.data.shards.files import ShardFile
from ray_ddp.errors import InputError

LAYOUT = 2  # raise it when the tokens of a row change, so that old entries are made again


class Tokens(NamedTuple):
    """The samples of a split that have something to learn. Each array has a row for each."""

    file: Path
    edges: np.ndarray
    checksums: np.ndarray
    prompts: np.ndarray  # a hash of the text, which no tokenizer changes
    wholes: np.ndarray  # the same, with the answers
    rows: int  # in the files
    cut: int
    is_chat: bool
    first_place: str


def tokenize(files: Sequence[ShardFile], encoder: Encoder, pairs: bool, as_chat: bool) -> Tokens:
    """Returns the split from the cache, or puts it there. Raises InputError for a bad row."""
    settings = _identity_of(encoder), pairs, as_chat
    folder = cache_root() / "tokens" / cache_key([each.path for each in files], settings)
    entry = folder / cache_key([(each.size, each.version, each.inode) for each in files], LAYOUT)
    try:
        make_private_folder(folder)
        with FileLock(folder.with_suffix(".lock"), mode=0o600):
            if found := _read(entry):
                return found
            for outdated in folder.iterdir():
                outdated.unlink()
            _build(entry, files, encoder, pairs, as_chat)
            found = _read(entry)
    except OSError as error:
        raise InputError(
            f"cannot write the tokens to {folder}: {error.strerror or error}. "
            "Set RAY_DDP_CACHE to a writable folder with room."
        ) from None
    assert found
    return found


def _identity_of(encoder: Encoder) -> str:
    tokenizer = encoder.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    settings = type(tokenizer).__name__, tokenizer.chat_template, tokenizer.special_tokens_map
    return cache_key([rules, *settings, encoder.most])


def _read(entry: Path) -> Tokens | None:
    """Returns None if the entry is missing or damaged."""
    with contextlib.suppress(Exception), np.load(entry.with_suffix(".npz")) as index:
        arrays = [index[name] for name in Tokens._fields[1:5]]
        if entry.stat().st_size == 4 * arrays[0].max(initial=0):
            return Tokens(entry, *arrays, *json.loads(index["facts"].item()))
    return None


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Turns BadRow into an InputError that names the row."""
    try:
        yield
    except BadRow as problem:
        raise bad_row(place, problem) from None


def _build(
    entry: Path, files: Sequence[ShardFile], encoder: Encoder, pairs: bool, as_chat: bool
) -> None:
    def examples() -> Iterator[tuple[str, list[Example]]]:
        for place, row in (each for file in files for each in read_rows(file, COLUMNS)):
            with naming(place):
                found = examples_of(row, pairs, as_chat)
            yield place, found

    rows = sum(1 for _ in examples())  # first, so that a bad row costs no tokenizing
    ends, marks = array.array("q", [0]), array.array("Q")
    cut, is_chat, first_place = 0, False, ""
    with _written(entry) as file:
        for place, own in with_progress(examples(), rows, "Tokenizing"):
            with naming(place):
                encoded = encoder.encode(own)
            cut += any(each.was_cut for each in encoded)
            if all(each.counts.any() for each in encoded):
                stored = [each.tokens | each.counts * np.uint32(COUNTS) for each in encoded]
                file.write(content := np.concat(stored).tobytes())
                for each in stored:
                    ends.append(ends[-1] + len(each))
                marks.extend([zlib.crc32(content), _hash(_prompt(own[0])), _hash(own)])
                is_chat, first_place = is_chat or isinstance(own[0], Chat), first_place or place
    width, table = 1 + pairs, np.array(marks, np.uint64).reshape(-1, 3)
    edges = np.array(ends)[width * np.arange(len(table))[:, None] + np.arange(width + 1)]
    facts = json.dumps([rows, cut, is_chat, first_place])
    # The index comes last: tokens without one are what a killed build leaves.
    with _written(entry.with_suffix(".npz")) as file:
        np.savez(
            file, facts=facts, **dict(zip(Tokens._fields[1:5], [edges, *table.T], strict=True))
        )


@contextlib.contextmanager
def _written(path: Path) -> Iterator[IO[bytes]]:
    with open(partial := path.with_suffix(".part"), "wb", opener=open_private) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _prompt(example: Example) -> object:
    if isinstance(example, Chat):
        return example.messages[: example.counted[-1]]
    return example.prompt or example.completion


def _hash(value: object) -> int:
    text = json.dumps(value, sort_keys=True, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
