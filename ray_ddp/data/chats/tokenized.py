"""The data set of tokenized rows, which lie in one file of the node's cache."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from ray_ddp.data.labels import NO_LABEL

COUNTS = 1 << 31  # the bit of a stored token that says that it counts in the loss

Sample: TypeAlias = Mapping[str, list[Tensor]]  # with one row, or a pair's two


class TokenizedSet(Dataset):
    """`edges` has for each sample the places in `file` at which its rows begin and end."""

    def __init__(self, file: Path, edges: np.ndarray, checksums: np.ndarray) -> None:
        self._file, self._edges = file, edges
        self.checksums = checksums  # by which a resume notices a change in any sample
        self.lengths = (edges[:, -1] - edges[:, 0]).astype(np.int32)
        self.summary = self.chat_template = ""  # of a training set
        self._read = _reader_of(file)

    def __len__(self) -> int:
        return len(self._edges)

    def __getitem__(self, index: int) -> Sample:
        rows = [self._read(*span) for span in itertools.pairwise(self._edges[index].tolist())]
        return {
            "input_ids": [row % COUNTS for row in rows],
            "labels": [torch.where(row >= COUNTS, row - COUNTS, NO_LABEL) for row in rows],
        }

    def __reduce__(self) -> tuple[type["TokenizedSet"], tuple[object, ...]]:
        return TokenizedSet, (self._file, self._edges, self.checksums)


def _reader_of(file: Path) -> functools.partial[Tensor]:
    return functools.partial(_read, np.memmap(file, np.uint32, "r"))


def _read(tokens: np.ndarray, start: int, stop: int) -> Tensor:
    return torch.from_numpy(np.array(tokens[start:stop], np.int64))


def padded(samples: Sequence[Sample]) -> dict[str, Tensor]:
    """Collates the samples' rows, and pads them on the right."""
    ids, labels = ([row for each in samples for row in each[n]] for n in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, True, 0),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), True, 0),
        "labels": pad_sequence(labels, True, NO_LABEL),
    }


def length_of(sample: Sample) -> int:
    return sum(map(len, sample["input_ids"]))
