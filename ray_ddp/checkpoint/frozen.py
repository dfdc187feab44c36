"""Stores a model's frozen weights once, and leaves those that have not changed out of checkpoints.

`requires_grad` only picks the candidates. Each save compares their bits, since an averaged teacher
or a callback changes weights that have no gradient.
"""

import contextlib
import hashlib
import io
import itertools
import pickle
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from ray_ddp.callback import StateDict
from ray_ddp.checkpoint import serialization
from ray_ddp.checkpoint.formats import v2
from ray_ddp.checkpoint.formats.v2 import FROZEN, FrozenRecord
from ray_ddp.errors import InputError
from ray_ddp.store.folder import PARTIAL, Folder, content_of
from ray_ddp.store.run import WEIGHTS
from ray_ddp.utils.checksum import checksums
from ray_ddp.utils.logs import warn_once

MIN_BYTES, MIN_SHARE = 64 << 10, 0.1  # less is not worth a checkpoint that cannot stand alone

Sum = TypeVar("Sum")
Sources: TypeAlias = Callable[[], Iterable[Mapping[str, Any]]]  # gives state_dicts, if it must


class FrozenWeightsLost(InputError):
    """The stored frozen weights are missing or fail their checksum."""


def frozen_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the frozen parameters by their names in the state_dict, or none if they are few."""
    if all(parameter.requires_grad for parameter in model.parameters()):
        return {}
    state = model.state_dict(keep_vars=True)
    frozen: dict[str, Tensor] = {
        name: value
        for name, value in state.items()
        if isinstance(value, nn.Parameter) and not value.requires_grad
        if is_plain(value) or hasattr(value, "to_local")  # one that FSDP has split
    }
    return frozen if _is_much(frozen.values(), state.values()) else {}


def store(folder: Folder, tensors: Mapping[str, Tensor]) -> FrozenRecord:
    """Writes the tensors to their file, and returns once it is stored."""
    state = _on_cpu(tensors)
    digests, attempts = digests_of(state), list[serialization.FileRecord]()
    file = v2.file_for(digests)
    folder.write(file, lambda into: attempts.append(serialization.save(state, into)))
    size, sha256 = attempts[-1]["bytes"], attempts[-1]["sha256"]
    return {"file": file, "bytes": size, "sha256": sha256, "tensors": digests}


def _on_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    distinct = {id(each): each for each in tensors.values()}
    plain = {key: each.detach().cpu().contiguous() for key, each in distinct.items()}
    return {name: plain[id(each)] for name, each in tensors.items()}


class FrozenFile:
    """A run's stored frozen weights, against which a rank compares its own at each save.

    A digest needs the tensor on the CPU, and is slow. So once a tensor has matched its digest, a
    checksum stands in for that, which is computed where the tensor is.
    """

    def __init__(self, record: FrozenRecord, just_stored: Mapping[str, Tensor]) -> None:
        self.record, self._matched = record, _each(checksums, just_stored)

    def leave_out(self, weights: StateDict) -> StateDict | None:
        """Returns the weights without those that the file holds, or None if those are few."""
        digests = self.record["tensors"]
        now = _each(checksums, {n: weights[n] for n in digests if is_plain(weights.get(n))})
        unknown = {name: digests[name] for name in now if name not in self._matched}
        self._matched |= {name: now[name] for name in unchanged_names(weights, unknown)}
        same = [name for name in now if self._matched.get(name) == now[name]]
        if not _is_much((weights[name] for name in same), weights.values()):
            return None
        return v2.without(weights, same, self.record["file"])


def unchanged_names(weights: Mapping[str, Any], digests: Mapping[str, str]) -> list[str]:
    """Returns the names of the weights that still have these digests."""
    now = digests_of({name: weights[name] for name in digests if is_plain(weights.get(name))})
    return [name for name, digest in now.items() if digest == digests[name]]


def open_stored(folder: Folder, record: FrozenRecord, sources: Sources = tuple) -> IO[bytes]:
    """Returns the record's file, or if it is lost, a temporary one that is made from `sources`.

    Raises FrozenWeightsLost if neither they nor the run's model.pt have the very same tensors.
    """
    found = folder.open(record["file"])
    if found and found.sha256 == record["sha256"]:
        return found.file
    path, fault = folder.path(record["file"]), "has changed" if found else "is missing"
    if found:
        found.file.close()
    # The file itself may be one that another torch has written again, in other bytes.
    own = (_tensors_in(folder, name) for name in (record["file"], WEIGHTS))
    for weights in itertools.chain(own, sources()):
        if len(unchanged_names(weights, record["tensors"])) == len(record["tensors"]):
            warn_once(f"Note: {path} {fault}. The same frozen weights were found elsewhere.")
            return _Rebuilt({name: weights[name] for name in record["tensors"]})
    raise FrozenWeightsLost(
        f"{path}, the frozen weights that the run's checkpoints need, {fault}, and model() does "
        "not give them. The run was left as it is. Restore that file from a copy of the run, or "
        "train under another --name."
    )


class _Rebuilt(io.BufferedRandom):
    """A temporary file of frozen weights."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        serialization.save(_on_cpu(tensors), self)
        self.seek(0)


def repair(folder: Folder, record: FrozenRecord, file: IO[bytes]) -> None:
    """Stores what `open_stored` returned, if it had to make it. Hold the folder's lock."""
    if isinstance(file, _Rebuilt):
        folder.write(record["file"], content_of(file))
        file.seek(0)


def _tensors_in(folder: Folder, name: str) -> Mapping[str, Tensor]:
    with contextlib.suppress(
        pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError
    ):
        if (found := folder.open(name)) and isinstance(
            state := serialization.load(found.file), dict
        ):
            return state
    return {}


def is_intact(folder: Folder, record: FrozenRecord) -> bool:
    """Reads the record's file, and tells whether its checksum is right."""
    return folder.sha256(record["file"]) == record["sha256"]


def remove_all_but(folder: Folder, needed: Collection[str]) -> None:
    """Removes the other files of frozen weights, half-written ones too, and none of the user's."""
    names, unused = folder.names(FROZEN), []
    for name in names:
        partial = PARTIAL.fullmatch(name)
        is_ours = v2.FILE.fullmatch(f"{FROZEN}/{partial[1] if partial else name}")
        if is_ours and f"{FROZEN}/{name}" not in needed:
            unused.append(name)
    if unused and unused == names:
        folder.remove_files(FROZEN, unused)
    else:  # one by one, since that would cut a link to the folder
        for name in unused:
            folder.remove(f"{FROZEN}/{name}")


def is_plain(value: object) -> bool:
    """A subclass, such as a quantized weight, may hold more than its bits."""
    if not isinstance(value, Tensor) or type(value) not in (Tensor, nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_meta)


def _is_much(part: Iterable[object], whole: Iterable[object]) -> bool:
    return _bytes(part) >= max(MIN_BYTES, MIN_SHARE * _bytes(whole))


def _bytes(values: Iterable[object]) -> int:
    tensors = serialization.tensors_in(list(values))
    return sum(each.numel() * each.element_size() for each in tensors)


def digests_of(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return _each(lambda some: list(map(_digest, some)), tensors)


def _each(
    sums: Callable[[list[Tensor]], list[Sum]], tensors: Mapping[str, Tensor]
) -> dict[str, Sum]:
    """Returns each tensor's sum by its name. Those of CPU tensors are computed side by side."""
    distinct = {id(each): each for each in tensors.values()}
    if all(each.is_cpu for each in distinct.values()):
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # hashing releases the GIL
            found = list(pool.map(lambda each: sums([each])[0], distinct.values()))
    else:  # another thread would not wait for this one's stream
        found = sums(list(distinct.values()))
    by_id = dict(zip(distinct, found, strict=True))
    return {name: by_id[id(each)] for name, each in tensors.items()}


def _digest(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    digest.update(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
