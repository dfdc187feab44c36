"""Joins a padded batch's rows into one sequence, in which each token still attends as before.

The sequence leaves out the padding and whatever follows a row's last label. Rows that begin alike,
as with a system prompt or the prompt of a preference pair, hold that beginning once.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ray_ddp.utils.device import send

# Attention pads rows of about one length to the longest: by at most this share, or so many tokens.
PADDED_SHARE, PADDED_TOKENS = 0.25, 32
DESCRIPTIONS = ("__get__", "dim", "size", "numel", "is_floating_point", "__hash__")


class Joined(NamedTuple):
    inputs: dict[str, Tensor]  # the model's keywords
    places: np.ndarray  # in the sequence, of each token of the flattened batch that it holds


class RowMask(Tensor):
    """An attention mask without values, which makes torch's attention go row by row.

    transformers hands a mask of four axes on as it is. A model that computes with the mask in any
    other way gets a TypeError.
    """

    padded: Tensor  # the places of each row's tokens, row after row and with padding
    shapes: list[tuple[int, int]]  # the rows and the length of each group in `padded`
    own: Tensor  # for each place, where `padded` has it

    @classmethod
    def of(cls, rows: Sequence[np.ndarray], length: int, device: torch.device) -> "RowMask":
        """Takes the places of each row's tokens in a sequence of that length."""
        groups: list[list[np.ndarray]] = []
        for row in sorted(rows, key=len, reverse=True):
            longest = len(groups[-1][0]) if groups else 0
            if not groups or longest - len(row) > max(PADDED_SHARE * longest, PADDED_TOKENS):
                groups.append([])
            groups[-1].append(row)
        padded = np.concat(
            [np.pad(r, (0, len(g[0]) - len(r)), constant_values=-1) for g in groups for r in g]
        )
        own = np.zeros(length, np.int64)
        own[padded[padded >= 0]] = np.flatnonzero(padded >= 0)
        values = torch.ones((), dtype=torch.bool, device="cpu").expand(1, 1, length, length)
        mask = values.as_subclass(cls)
        mask.padded, mask.own = (to_tensor(each, device) for each in (padded.clip(0), own))
        mask.shapes = [(len(group), len(group[0])) for group in groups]
        return mask

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is scaled_dot_product_attention:
            return _attend(*args, **(kwargs or {}))  # type: ignore[arg-type]
        if func.__name__ in DESCRIPTIONS:
            return super().__torch_function__(func, types, args, kwargs)
        raise TypeError(f"{func.__name__} cannot take the mask of joined rows")


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: RowMask, **settings: object
) -> Tensor:
    """Is causal attention within each row. A row's padding comes last, so it needs no mask."""
    sizes = [rows * length for rows, length in attn_mask.shapes]

    def by_group(heads: Tensor) -> list[Tensor]:
        tokens = heads.squeeze(0).transpose(0, 1).index_select(0, attn_mask.padded)
        pairs = zip(tokens.split(sizes), attn_mask.shapes, strict=True)
        return [group.unflatten(0, shape).transpose(1, 2) for group, shape in pairs]

    settings["is_causal"] = True
    outputs = [
        scaled_dot_product_attention(*group, **settings).transpose(1, 2).flatten(0, 1)  # type: ignore[arg-type]
        for group in zip(*map(by_group, (query, key, value)), strict=True)
    ]
    return torch.cat(outputs).index_select(0, attn_mask.own).transpose(0, 1)[None]


def join_rows(
    batch: Mapping[str, np.ndarray], wanted: np.ndarray, window: float, device: torch.device
) -> Joined | None:
    """Returns a sequence that gives the outputs at the `wanted` places of the flattened batch.

    It returns None if a row is longer than `window`, or its layout is neither padding on the right
    nor `position_ids` that count from 0 in each sample.
    """
    ids, positions = batch["input_ids"].ravel(), _positions(batch)
    if positions is None or (positions[wanted] < 0).any() or positions[wanted].max() >= window:
        return None
    # `wanted` is in order, so each row's entry ends up as its last wanted token.
    ends = dict(zip((wanted - positions[wanted]).tolist(), (wanted + 1).tolist(), strict=True))
    places, rows, own = np.full(len(ids), -1), list[np.ndarray](), list[np.ndarray]()
    before, length = ids[:0], 0
    for start in sorted(ends, key=lambda start: ids[start : ends[start]].tobytes()):
        tokens = ids[start : ends[start]]
        shared = _shared_length(before, tokens)
        new = np.arange(length, length := length + len(tokens) - shared)
        rows.append(np.concat([rows[-1][:shared], new]) if rows else new)
        own.append(np.arange(start + shared, ends[start]))
        places[start : ends[start]], before = rows[-1], tokens
    if length == 1:  # which transformers takes for a step of generation
        return None
    kept = np.concat(own)
    inputs = {
        "input_ids": to_tensor(ids[None, kept], device),
        "position_ids": to_tensor(positions[None, kept], device),
        "attention_mask": RowMask.of(rows, length, device),
    }
    return Joined(inputs, places)


def _positions(batch: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """Returns each token's place in its sample, and -1 for padding."""
    rows, columns = batch["input_ids"].shape
    if (given := batch.get("position_ids")) is not None:
        if "attention_mask" in batch or given.shape != (rows, columns) or given[:, 0].any():
            return None
        return given.ravel() if ((np.diff(given) == 1) | (given[:, 1:] == 0)).all() else None
    mask = batch.get("attention_mask", np.ones((rows, columns))) != 0
    if mask.shape != (rows, columns) or (mask[:, 1:] > mask[:, :-1]).any():
        return None
    return np.where(mask, np.arange(columns), -1).ravel()


def _shared_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


def to_tensor(values: np.ndarray, device: torch.device) -> Tensor:
    return send(torch.from_numpy(np.ascontiguousarray(values, np.int64)), device)
