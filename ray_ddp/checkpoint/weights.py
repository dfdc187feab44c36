"""Reads weights out of a run folder or a state_dict file."""

import logging
import pickle
from collections.abc import Mapping
from typing import IO, NamedTuple

import torch
from torch import nn

from ray_ddp.checkpoint.formats import v2, v3
from ray_ddp.checkpoint.formats.v1 import OTHER_PARTS, States
from ray_ddp.checkpoint.frozen import FrozenWeightsLost, Sources
from ray_ddp.checkpoint.manifest import (
    EVALUATED,
    Checkpoints,
    Damaged,
    Manifest,
    best_first,
    name_of,
    step_at,
    stored_name,
    up_to,
)
from ray_ddp.checkpoint.reading import load_tensors, whole_weights
from ray_ddp.checkpoint.result import has_weights
from ray_ddp.checkpoint.serialization import load
from ray_ddp.errors import InputError
from ray_ddp.store.folder import Folder, open_folder, split_location
from ray_ddp.store.ownership import is_run
from ray_ddp.store.run import WEIGHTS, is_result, read_summary
from ray_ddp.utils.wording import some_of

logger = logging.getLogger(__name__)

Weights = dict[str, torch.Tensor]
SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")
WRAPPER_PREFIXES = ("module.", "_orig_mod.")


class RunWeights(NamedTuple):
    state: Weights
    file: str
    manifest: Manifest | None  # None for the run's own model.pt


def run_weights(folder: Folder, which: str = "best", sources: Sources = tuple) -> RunWeights:
    """Returns the best or the last weights of a run, and where they came from.

    Raises InputError if it has none, or if the frozen weights that they need are lost.
    """
    if which not in ("best", "last"):
        raise InputError(f"weights must be 'best' or 'last', not {which!r}.")
    checkpoints, summary = Checkpoints(folder, sources), read_summary(folder)
    end = summary["steps"] if is_result(summary) else None
    manifests = checkpoints.known if end is None else up_to(checkpoints.known, end)
    order: list[Manifest | None] = [*reversed(manifests.values())]
    order.insert(len(order) if end is None else int(end in manifests), None)
    if which == "best":
        if checkpoints.has_lost_best(manifests[max(manifests)]) if manifests else end:
            logger.warning("Note: the best checkpoint of %s is missing or damaged.", folder)
        order[:0] = best_first(manifests)
    for manifest in order:
        path = _weights_file(folder, manifest)
        try:
            if manifest:
                return RunWeights(_whole_weights(checkpoints, manifest), path, manifest)
            if has_weights(folder) and (found := folder.open(WEIGHTS)):
                return RunWeights(_state_dict(found.file, path), path, None)
            if WEIGHTS in folder.names():
                raise Damaged
        except Damaged:
            logger.warning("Note: %s is damaged; trying the next weights.", path)
        except FrozenWeightsLost as lost:
            # Only a finished run's model.pt holds the very weights that were asked for.
            if not (
                which == "last" and manifest and manifest["step"] == end and has_weights(folder)
            ):
                raise
            logger.warning("Note: %s", lost)
    raise InputError(f"{folder} has no saved weights yet.")


def _whole_weights(checkpoints: Checkpoints, manifest: Manifest) -> Weights:
    return whole_weights(checkpoints, manifest, load_tensors(checkpoints.open(manifest, WEIGHTS)))


def _weights_file(folder: Folder, manifest: Manifest | None) -> str:
    if manifest is None:
        return folder.path(WEIGHTS)
    return folder.path(f"{name_of(manifest['step'])}/{stored_name(manifest, WEIGHTS)}")


def saved_parts(folder: Folder, weights_file: str) -> States:
    """Returns the rest of the state in the checkpoint that `run_weights` took, if it took one."""
    checkpoints = Checkpoints(folder)
    for step, manifest in checkpoints.known.items():
        if _weights_file(folder, manifest) == weights_file:
            for file in (each for each in manifest["files"] if each.startswith(OTHER_PARTS)):
                try:
                    return load(checkpoints.open(manifest, file))
                except Damaged as damage:
                    raise InputError(f"{folder.path(name_of(step))}: {damage}.") from None
    return {}


def initial_weights(location: str, sources: Sources = tuple) -> Weights:
    """Returns the weights that --init-from names: a run, a checkpoint's folder or a file."""
    folder = open_folder(location)
    if is_run(folder):
        return run_weights(folder, "best", sources).state
    if folder.names():
        folder = folder.child(_weights_among(folder))
    parent, name = split_location(folder.location)
    if (found := open_folder(parent).open(name)) is None:
        fix = " A run keeps only its best and its last --keep-checkpoints." * bool(
            step_at(location)
        )
        raise InputError(f"--init-from {folder} is neither a run folder nor a file.{fix}")
    weights = _state_dict(found.file, str(folder))
    if not (v2.left_out(weights) or v3.is_split(weights)):
        return weights
    if place := step_at(parent):
        checkpoints = Checkpoints(place[0], sources)
        manifest = checkpoints.known.get(place[1])
        if manifest and ("frozen" in manifest or any(map(v3.FILE.fullmatch, manifest["files"]))):
            try:
                return whole_weights(checkpoints, manifest, weights)
            except Damaged as damage:
                raise InputError(f"--init-from {open_folder(parent)}: {damage}.") from None
    raise InputError(
        f"--init-from {folder} is from a checkpoint that leaves out its run's frozen weights, or "
        "those that each rank stores. Give the run folder, or the file in its place there."
    )


def _weights_among(folder: Folder) -> str:
    """Returns the name of the weights in a checkpoint's folder, ours or one of Ray Train's."""
    names = folder.names()
    ours = [name for name in (EVALUATED + WEIGHTS, WEIGHTS) if name in names]
    found = ours[:1] or [name for name in names if name.endswith(SUFFIXES)]
    if len(found) != 1:
        problem = f"has {some_of(found)}" if found else "is neither a run folder nor a file"
        raise InputError(f"--init-from {folder} {problem}. Give the file that has the weights.")
    return found[0]


def _state_dict(file: IO[bytes], where: str) -> Weights:
    try:
        state: object = load_tensors(file)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError, OSError):
        state = None
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
            state = state[wrapper]
    if not isinstance(state, Mapping) or not (
        any(map(torch.is_tensor, state.values())) or v3.is_split(state)
    ):
        raise InputError(
            f"{where} is not a plain state_dict, and other pickles are never loaded. "
            "Save it with torch.save(model.state_dict(), path)."
        )
    return dict(state)


def differing(one: Weights, other: Weights) -> list[str]:
    """Returns the names that only one has, or whose values differ. A NaN equals a NaN."""

    def is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
        if a.shape != b.shape:
            return False
        return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())

    both = one.keys() & other.keys()
    return [name for name in one | other if name not in both or not is_same(one[name], other[name])]


def make_room_for(model: nn.Module, weights: Mapping[str, object]) -> None:
    """Makes the buffers that `forward` has made or resized since, so that the weights load."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    modules = dict(model.named_modules(remove_duplicate=False))
    own, device = model.state_dict(), next(model.parameters(), torch.empty(0)).device
    for name, value in weights.items():
        parent, _, key = name.rpartition(".")
        if name in parameters or parent not in modules or not isinstance(value, torch.Tensor):
            continue
        held = getattr(modules[parent], key, None)
        if held is None and name not in own:
            vars(modules[parent]).pop(key, None)
            modules[parent].register_buffer(key, torch.empty_like(value, device=device))
        elif isinstance(held, torch.Tensor) and (held.shape != value.shape or 0 in held.stride()):
            setattr(modules[parent], key, held.new_empty(value.shape))


def load_matching(model: nn.Module, weights: Weights, origin: str) -> str:
    """Loads the tensors whose names and shapes fit, and returns a note on what was left out.

    Raises InputError if fewer than half fit.
    """
    own = model.state_dict()
    for prefix in WRAPPER_PREFIXES * 2:
        if not own.keys() & weights.keys():
            weights = {name.removeprefix(prefix): value for name, value in weights.items()}
    fitting = {
        name: weights[name]
        for name, value in own.items()
        if name in weights and getattr(weights[name], "shape", 0) == getattr(value, "shape", 0)
    }
    left = [name for name in own if name not in fitting]
    listed = ", ".join(left if len(left) <= 6 else [*left[:6], "..."])
    if len(fitting) < len(left):
        raise InputError(
            f"--init-from {origin} is of another model: it has no tensor of the right shape for "
            f"{len(left)} of {len(own)} ({listed})."
        )
    make_room_for(model, fitting)
    model.load_state_dict(fitting, strict=False)
    return f"Starting from {origin}" + (f", except for {listed}, which do not fit" if left else "")
