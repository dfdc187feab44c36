"""The files of a sharded checkpoint that hold what one rank alone held, since format 3.

A rank's file is a list of entries, each with the `path` of keys to a place in the state and the
`value` there. With `rows`, the value is some rows of a tensor, and the other files have `ELSEWHERE`
in its place, so that a reader of model.pt alone fails. The rows are dealt as by `torch.chunk`.
"""

import copy
import re
import secrets
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeAlias, TypedDict

from torch import Tensor

from ray_ddp.callback import StateDict
from ray_ddp.checkpoint.partial import LazyTensor, LocalShard

FILE = re.compile(r"rank-\d+-[0-9a-f]{8}\.pt")
ELSEWHERE = "split over the files rank-*.pt"

Path: TypeAlias = tuple[Hashable, ...]


class Entry(TypedDict):
    path: list[Hashable]  # from the name of a part of the state on
    value: object
    rows: tuple[int, int] | None  # the first one's number, and how many the tensor has


def file_for(rank: int) -> str:
    """Returns a new name each time, so that no launch can overwrite a file that counts."""
    return f"rank-{rank}-{secrets.token_hex(4)}.pt"


def files_in(names: Iterable[str]) -> list[str]:
    """Returns the ranks' files among these, in the order of the ranks."""
    return sorted(filter(FILE.fullmatch, names), key=lambda name: int(name.split("-")[1]))


def split(state: StateDict, path: Path = ()) -> tuple[StateDict, list[Entry]]:
    """Returns the state without its pieces, and those as a rank's file."""
    rest, entries = copy.copy(state), []  # which keeps torch's `_metadata`
    for key, value in state.items():
        if isinstance(value, LocalShard):
            entries.append(Entry(path=[*path, key], value=value.value, rows=value.rows))
            if value.rows:
                rest[key] = ELSEWHERE
            else:
                del rest[key]
        elif isinstance(value, dict):
            inner, found = split(value, (*path, key))
            if found:
                rest[key] = inner
                entries += found
    return rest, entries


def is_split(weights: Mapping[str, object]) -> bool:
    return any(isinstance(value, str) and value == ELSEWHERE for value in weights.values())


def join(states: StateDict, entries: Iterable[Entry]) -> None:
    """Puts all ranks' entries into the parts that `states` has. Tied weights stay one tensor."""
    rows: dict[Path, list[tuple[int, Tensor]]] = {}
    for entry in entries:
        if entry["path"][0] not in states:
            continue
        if entry["rows"] and isinstance(entry["value"], Tensor):
            rows.setdefault(tuple(entry["path"]), []).append((entry["rows"][0], entry["value"]))
        else:
            _put(states, entry["path"], entry["value"])
    joined: dict[int, LazyTensor] = {}
    for path, pieces in rows.items():
        tensors = [tensor for _, tensor in sorted(pieces, key=lambda piece: piece[0])]
        if id(tensors[0]) not in joined:
            joined[id(tensors[0])] = LazyTensor.joining(tensors)
        _put(states, path, joined[id(tensors[0])])


def _put(state: dict, path: Iterable[Hashable], value: object) -> None:
    *parents, last = path
    for key in parents:
        state = state[key]
    state[last] = value
