"""Flat token files: a sample is `context` tokens and the tokens that follow each of them."""

import hashlib
import io
from dataclasses import dataclass

import numpy as np
import torch

from ray_ddp.data.shards.files import ShardFile
from ray_ddp.data.shards.format import BLOCK, AddNote, Content, Samples, Scan
from ray_ddp.errors import InputError

LOOKED_AT = 4096  # bytes, at the start, the middle and the end of a file
LLM_C_TYPES, LLM_C_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024  # by the header's first number
OTHER_FORMATS = (b"PK\x03\x04", b"PAR1", b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"MMIDIDX")


@dataclass(frozen=True)
class Tokens:
    """A block's note is the type of its tokens. `dtype` is that of files without a header."""

    context: int
    dtype: str | None
    block_bytes: int

    def scan(self, file: ShardFile, add_note: AddNote) -> Scan:
        places = (0, file.size // 16 * 8, max(0, file.size - LOOKED_AT) // 8 * 8)
        parts = [file.read(place, place + LOOKED_AT) for place in dict.fromkeys(places)]
        dtype, offset, tokens = _header(file, parts[0]) or self._without_header(file, parts)
        if self.dtype and np.dtype(self.dtype).itemsize != dtype.itemsize:
            raise InputError(f"the header of {file} says {dtype}. Leave out dtype=.")
        if offset + tokens * dtype.itemsize != file.size:
            raise file.damaged(f"{file.size - offset:,} bytes are not {tokens:,} tokens of {dtype}")
        if not tokens:
            raise file.damaged("it is empty")
        samples, width = (tokens - 1) // self.context, self.context * dtype.itemsize
        each = max(1, self.block_bytes // width)
        firsts = np.arange(0, samples, each)
        blocks = np.zeros(len(firsts), BLOCK)
        blocks["rows"] = np.minimum(each, samples - firsts)
        blocks["size"] = blocks["rows"] * width + dtype.itemsize
        blocks["start"] = offset + firsts * width
        blocks["stop"] = blocks["start"] + blocks["size"]
        blocks["note"], blocks["note_stop"] = add_note(dtype.str.encode())
        return Scan(blocks, hashlib.sha256(b"".join([dtype.str.encode(), *parts])).hexdigest())

    def decode(self, file: ShardFile, start: int, raw: Content, note: bytes) -> Content:
        return raw

    def samples(self, file: ShardFile, decoded: Content, note: bytes) -> Samples:
        tokens, context = np.frombuffer(decoded, note.decode()), self.context

        def sample(row: int) -> tuple[torch.Tensor, ...]:
            run = tokens[row * context : (row + 1) * context + 1]
            return tuple(torch.from_numpy(part.astype(np.int64)) for part in (run[:-1], run[1:]))

        return sample

    def _without_header(self, file: ShardFile, parts: list[bytes]) -> tuple[np.dtype, int, int]:
        if self.dtype is None and (doubt := _doubt(file, parts)):
            raise InputError(
                f"{file} has no header, and {doubt}. If it is a flat file of tokens, give "
                "read_tokens their type, such as dtype='uint32' or dtype='uint16'."
            )
        dtype = np.dtype(self.dtype or "<u2")
        return dtype, 0, file.size // dtype.itemsize


def _header(file: ShardFile, head: bytes) -> tuple[np.dtype, int, int] | None:
    """Returns the type, the first byte and the number of the tokens, if the file states them."""
    magic, _, tokens = np.frombuffer(head[:12].ljust(12, b"\0"), "<u4").tolist()
    if magic in LLM_C_TYPES:
        return np.dtype(LLM_C_TYPES[magic]), LLM_C_BYTES, tokens
    if not head.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    stream = io.BytesIO(head)
    try:
        is_first = np.lib.format.read_magic(stream) == (1, 0)
        formats = np.lib.format
        read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, _, dtype = read(stream)
    except ValueError as error:
        raise file.damaged(error) from None
    if len(shape) != 1 or dtype.kind not in "iu":
        raise InputError(
            f"{file} holds {dtype} of the shape {shape}. read_tokens needs whole numbers in one "
            "dimension: save array.ravel()."
        )
    return dtype, stream.tell(), shape[0]


def _doubt(file: ShardFile, parts: list[bytes]) -> str | None:
    """Says why the bytes are unlikely to be uint16, as nanoGPT writes them."""
    if parts[0].startswith(OTHER_FORMATS):
        return "begins as an archive or a table does"
    if file.size % 2:
        return "has an odd number of bytes, so it is cut short or is not uint16"
    content = b"".join(part[: len(part) // 4 * 4] for part in parts)
    if len(content) < 64:
        return None
    low, high = np.frombuffer(content, "<u2").reshape(-1, 2).max(0).tolist()
    if (low and not high) or (high < 16 and low >= 256):
        return "its numbers look wider than uint16"
    exponents = np.frombuffer(content, "<u4") >> 23 & 0xFF  # as float32: 0, or 1e-6 to 1e7
    if (exponents > 0).mean() > 0.5 and np.isin(exponents, [0, *range(107, 151)]).all():
        return "its numbers look like floats"
    if content.decode(errors="replace").translate(dict.fromkeys(b"\t\n\r")).isprintable():
        return "its bytes look like text" if b" " in content else None
    return None
