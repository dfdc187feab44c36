"""Which parameters --shard full leaves whole on every rank, where their gradients are summed."""

import collections
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.utils.reachable import variables


def kept_whole(trained: TrainedModules, holders: Sequence[object]) -> dict[Tensor, str]:
    """Returns the reason for each. `holders` are the recipe's objects, which may keep a weight."""
    return dict(reversed([*_reasons(trained, holders)]))


def _reasons(trained: TrainedModules, holders: Sequence[object]) -> Iterator[tuple[Tensor, str]]:
    own = list(trained.model.parameters())
    for parameter in trained.loss.parameters() if trained.loss else ():
        yield parameter, "the loss holds it"
    for layer in trained.model.modules():
        if isinstance(layer, torch.jit.ScriptModule):
            yield from ((parameter, "it is in TorchScript") for parameter in layer.parameters())
    dense = []
    for parameter in own:
        if parameter.ndim == 0 or parameter.numel() == 0:
            yield parameter, "it has no rows"
        elif type(parameter) is not nn.Parameter or parameter.layout is not torch.strided:
            yield parameter, "it is no plain tensor"
        elif not parameter.is_floating_point():
            yield parameter, "it is no real float"
        elif parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            yield parameter, "it has a hook"
        else:
            dense.append(parameter)
    by_type = collections.Counter[torch.dtype]()
    for parameter in dense:
        by_type[parameter.dtype] += parameter.nbytes * parameter.requires_grad
    for parameter in dense:
        if parameter.requires_grad and parameter.dtype != by_type.most_common(1)[0][0]:
            yield parameter, "most trained weights have another type"
    # FSDP gives the layer a new parameter, which any other reference would miss.
    users = collections.Counter(_memory_of(t) for t in (*dense, *trained.buffers()))
    registries = {id(layer._parameters) for layer in trained.modules()}
    for (holder, _), _, value in variables([trained, *holders], ()):
        if isinstance(value, Tensor) and holder not in registries:
            users[_memory_of(value)] += 1
    for parameter in dense:
        if users[_memory_of(parameter)] > 1:
            yield parameter, "it is also held outside its layer"


def _memory_of(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.data_ptr() if is_plain else id(tensor)
