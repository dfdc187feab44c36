"""Moves a batch of any kind to the device."""

import collections
import copy
import types
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakTensorKeyDictionary

from ray_ddp.data import nested
from ray_ddp.recipe import Batch
from ray_ddp.utils.device import CPU, accelerator, can_pin, is_gpu, send

MAX_DEPTH = 32  # of containers and objects; what lies deeper stays where it is
NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, nn.Module)
PLAIN = (str, bytes, int, float, type(None))

_labels = WeakTensorKeyDictionary()  # on a GPU -> its original, and its version on arrival


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Returns a batch of the same types with its tensors on the device. The original is unchanged.

    It goes into mappings, sequences and objects' attributes. An object with a `to` moves itself.
    """
    if device == CPU:
        return batch
    done: dict[int, tuple[Batch, Batch]] = {}  # holds each original, so that its id stays its own

    def moved(value: Batch, depth: int) -> Batch:
        if isinstance(value, PLAIN + NOT_DATA) or depth > MAX_DEPTH:
            return value
        if id(value) not in done:
            done[id(value)] = value, value  # for an object that refers to itself
            done[id(value)] = value, changed(value, depth + 1)
        return done[id(value)][1]

    def changed(value: Batch, depth: int) -> Batch:
        if isinstance(value, Tensor):
            return _sent(value, device)
        if isinstance(value, PackedSequence):  # its batch_sizes must stay on the CPU
            return value.to(device)  # type: ignore[arg-type]
        if callable(getattr(type(value), "to", None)) and not isinstance(value, Mapping):
            own = copy.copy(value)  # a `to` may work in place
            result = own.to(device)
            return own if result is None else result
        if isinstance(value, collections.deque):
            return collections.deque((moved(each, depth) for each in value), value.maxlen)
        members = nested.members_of(value)
        before = _attributes(value) if members is None else members
        after = {key: moved(each, depth) for key, each in before.items()}
        is_same = all(after[key] is each for key, each in before.items())
        result = value if is_same else nested.rebuilt(value, after)
        if isinstance(value, dict) and (attributes := _attributes(value)):  # as in `batch.image`
            result = copy.copy(result)
            vars(result).update({key: moved(each, depth) for key, each in attributes.items()})
        return result

    return moved(batch, 0)


def with_host_copy(labels: Tensor, original: Tensor) -> Tensor:
    """Returns the labels, after noting that `original` has their values on the CPU."""
    if labels.stride() == original.stride() and not labels.is_inference():
        _labels[labels] = original, labels._version
    return labels


def host_copy(labels: Tensor) -> Tensor | None:
    """Returns the values of labels that `to_device` sent, or of a view of them, without a wait.

    Returns None for any other tensor, and once they were changed in a way that their version shows.
    """
    if torch.compiler.is_compiling():
        return None
    sent = labels if labels._base is None else labels._base
    original, version = _labels.get(sent, (None, None))
    if original is None or (labels._version, labels.dtype) != (version, original.dtype):
        return None
    offset = original.storage_offset() + labels.storage_offset() - sent.storage_offset()
    return original.as_strided(labels.shape, labels.stride(), offset)


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    if not (tensor.dtype is torch.int64 and is_gpu(device) and can_pin(tensor)):
        return send(tensor, device)
    original = accelerator().pinned(tensor)
    return with_host_copy(send(original, device), original)


def _attributes(value: object) -> dict:
    if not (hasattr(value, "__dict__") or hasattr(value, "__slots__")):
        return {}
    slots = (name for kind in type(value).__mro__ for name in _slots(kind))
    return getattr(value, "__dict__", {}) | {
        n: getattr(value, n) for n in slots if hasattr(value, n)
    }


def _slots(kind: type) -> list[str]:
    members = vars(kind).items() if "__slots__" in vars(kind) else ()
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
