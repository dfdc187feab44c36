"""Turns a checkpoint of any format into the state that it holds."""

import zipfile
from typing import IO, Any

from torch import Tensor

from ray_ddp.callback import StateDict
from ray_ddp.checkpoint.formats import v1, v2, v3
from ray_ddp.checkpoint.manifest import Checkpoint, Checkpoints, Manifest
from ray_ddp.checkpoint.partial import LazyTensor, lazy_tensors_in, replaced
from ray_ddp.checkpoint.serialization import load, tensors_in
from ray_ddp.utils import paging


def states_of(checkpoint: Checkpoint) -> v1.States:
    """Returns each part's state, and closes the files.

    Where the checkpoint or this launch is sharded, large tensors are `LazyTensor`. Those that the
    ranks read for themselves are `StoredTensor`.
    """
    ranks = v3.files_in(checkpoint.files)
    mapped = bool(ranks) or paging.is_enabled()
    files = {name: load(file, mapped) for name, file in checkpoint.files.items()}
    states = v1.decode(files, checkpoint.manifest["position"])
    if checkpoint.frozen:
        v2.complete(states["model"], load(checkpoint.frozen, mapped))
    v3.join(states, (entry for name in ranks for entry in files[name]))
    if mapped:
        found = [each for each in tensors_in(states) if type(each) is Tensor]
        new: dict[int, object] = {id(each): each for each in lazy_tensors_in(states)}
        new |= {id(t): LazyTensor.joining([t]) if paging.is_large(t) else t.clone() for t in found}
        states = replaced(states, new)
    v3.join(states, checkpoint.shares or ())
    return states


def whole_weights(checkpoints: Checkpoints, manifest: Manifest, weights: StateDict) -> StateDict:
    """Returns a checkpoint's model.pt with all that it leaves to other files. Raises Damaged."""
    if "frozen" in manifest:
        v2.complete(weights, load_tensors(checkpoints.open_frozen(manifest["frozen"])))
    if not v3.is_split(weights):
        return weights
    names = v3.files_in(manifest["files"])
    files = (load(checkpoints.open(manifest, name), mapped=True) for name in names)
    v3.join({"model": weights}, (entry for file in files for entry in file))
    keep = paging.copy_of if paging.is_enabled() else lambda tensor: tensor
    return replaced(weights, {id(each): keep(each.fetch()) for each in lazy_tensors_in(weights)})


def load_tensors(file: IO[bytes]) -> Any:
    """Is `load`, which in a sharded launch leaves the tensors in the file, if it is a zip."""
    mapped = paging.is_enabled() and zipfile.is_zipfile(file)
    file.seek(0)
    state = load(file, mapped)
    for tensor in filter(paging.is_large, tensors_in(state) if mapped else ()):
        paging.keep_out_of_memory(tensor)
    return state
