"""The file of frozen weights that a run's checkpoints share, since format 2.

In a checkpoint's model.pt, each tensor that is left out has that file's name in its place, so that
a reader of model.pt alone fails, also with `strict=False`.
"""

import copy
import hashlib
import json
import re
from collections.abc import Collection, Mapping
from typing import TypedDict

from ray_ddp.callback import StateDict

FROZEN = "frozen"  # the subfolder of a run, and a key of a manifest and of config.json
FILE = re.compile(rf"{FROZEN}/weights-[0-9a-f]{{16}}\.pt")


class FrozenRecord(TypedDict):
    """A manifest's `frozen`."""

    file: str  # relative to the run folder
    bytes: int
    sha256: str
    tensors: dict[str, str]  # name -> digest of its type, shape and bits


def file_for(digests: Mapping[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(digests, sort_keys=True).encode())
    return f"{FROZEN}/weights-{digest.hexdigest()[:16]}.pt"


def without(weights: StateDict, names: Collection[str], file: str) -> StateDict:
    """Returns a checkpoint's model.pt, given the tensors that `file` holds as they are."""
    rest = copy.copy(weights)  # which keeps torch's `_metadata`
    rest.update(dict.fromkeys(names, file))
    return rest


def left_out(weights: Mapping[str, object]) -> list[str]:
    """Returns the names of the tensors that a model.pt leaves to a file of frozen weights."""
    return [name for name, v in weights.items() if isinstance(v, str) and FILE.fullmatch(v)]


def complete(weights: StateDict, frozen: StateDict) -> None:
    """Puts the frozen tensors that a model.pt leaves out back into it."""
    weights.update({name: frozen[name] for name in left_out(weights)})
