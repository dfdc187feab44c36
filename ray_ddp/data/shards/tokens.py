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
FOREIGN = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow",
    b"\x1f\x8b\x08": "gzip",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"\xfd7zXZ": "xz",
    b"\x89HDF": "HDF5",
    b"GGUF": "GGUF",
    b"MMIDIDX": "an index of Megatron",
    b"LITPKDS": "lit-gpt's packed data",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"\x80\x02\x8a\x0a": "torch.save",
}


@dataclass(frozen=True)
class Tokens:
    """A block's note is the type of its tokens. `dtype` is that of files without a header."""

    context: int
    dtype: str | None
    block_bytes: int

    def scan(self, file: ShardFile, add_note: AddNote) -> Scan:
        places = (0, file.size // 16 * 8, max(0, file.size - LOOKED_AT) // 8 * 8)
        parts = [file.read(place, place + LOOKED_AT) for place in dict.fromkeys(places)]
        dtype, offset, tokens = _header(file, parts[0]) or self._without_header(file, parts[0])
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

    def _without_header(self, file: ShardFile, head: bytes) -> tuple[np.dtype, int, int]:
        if kind := _foreign_header(head):
            raise InputError(
                f"{file} has the header of {kind}, which read_tokens does not know. Load the "
                "tokens with the library that wrote them, and store them with numpy.save."
            )
        if self.dtype is None:
            raise InputError(
                f"{file} has no header that gives the type of its tokens. Tell read_tokens the "
                "type that it was written with: dtype='uint16' for nanoGPT's files, or 'uint8', "
                "'uint32', 'int32' or 'int64'. A run that began without dtype has read 'uint16'."
            )
        dtype = np.dtype(self.dtype)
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


def _foreign_header(head: bytes) -> str | None:
    """Names the format whose signature the file begins with."""
    first = int.from_bytes(head[:4], "little")
    if head[4:10] == b'\0\0\0\0{"':
        return "safetensors"
    if first // 10**6 == 20 and head[LLM_C_BYTES // 2 : LLM_C_BYTES] == bytes(LLM_C_BYTES // 2):
        return f"llm.c's format {first}"  # a date, and then mostly zeros
    return next((kind for start, kind in FOREIGN.items() if head.startswith(start)), None)
