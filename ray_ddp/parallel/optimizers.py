"""A run's optimizers, as one part of the state."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from ray_ddp.callback import StateDict
from ray_ddp.checkpoint.numpy_values import load_optimizer
from ray_ddp.checkpoint.partial import fetched
from ray_ddp.errors import InputError
from ray_ddp.utils.patching import patched

Table = TypeVar("Table", bound=dict)


class Optimizers:
    """`given` is what the recipe returned. In `named`, a lone optimizer has the name ""."""

    def __init__(self, given: Optimizer | Mapping[str, Optimizer]) -> None:
        self.given = given
        self.named = dict(given) if isinstance(given, Mapping) else {"": given}

    def parameters(self) -> list[Tensor]:
        return list(dict.fromkeys(p for each in self.named.values() for p in parameters_of(each)))

    def hold(self, unfrozen: Mapping[str, Tensor]) -> None:
        """Adds parameters that no optimizer holds. Raises InputError if their group is unclear."""
        held = set(self.parameters())
        missing = {name: parameter for name, parameter in unfrozen.items() if parameter not in held}
        if not missing:
            return
        groups = [group for each in self.named.values() for group in each.param_groups]
        if len(groups) > 1:
            raise InputError(
                f"{next(iter(missing)).removeprefix('model.')} was unfrozen, and none of the "
                f"{len(groups)} parameter groups holds it. Give the recipe's optimizer function a "
                "parameter named all_parameters or model, and put the frozen ones into a group too."
            )
        groups[0]["params"].extend(missing.values())
        groups[0].get("param_names", []).extend(missing)

    def grouping(self, names: Mapping[Tensor, str]) -> dict[str, list[list[str]]]:
        """Returns the names of each optimizer's parameters, group by group."""
        if any(parameter not in names for parameter in self.parameters()):
            raise InputError(
                "an optimizer was given a tensor during the run that is neither the model's nor "
                "the loss's. Make it a part of the model from the start, frozen if need be."
            )
        return {
            name: [[names[p] for p in group["params"]] for group in optimizer.param_groups]
            for name, optimizer in self.named.items()
        }

    def regroup(
        self, grouping: Mapping[str, Sequence[Sequence[str]]], named: Mapping[str, Tensor]
    ) -> None:
        """Makes the groups that `grouping` gave, so that the optimizers' state can be loaded."""
        for name, optimizer in self.named.items():
            groups = optimizer.param_groups
            groups[len(grouping[name]) :] = []
            groups += [dict(groups[0], params=[]) for _ in grouping[name][len(groups) :]]
            for group, members in zip(groups, grouping[name], strict=True):
                group["params"][:] = [named[member] for member in members]

    def state_dict(self) -> StateDict:
        if isinstance(self.given, Optimizer):
            return self.given.state_dict()
        return {name: optimizer.state_dict() for name, optimizer in self.named.items()}

    def load_state_dict(self, state: StateDict) -> None:
        state = fetched(state)
        for name, optimizer in self.named.items():
            _load_in_place(optimizer, state if optimizer is self.given else state[name])


class Wrapped:
    """The state of optimizers inside others, which a wrapper such as SAM's does not save."""

    def __init__(self, optimizers: Optimizers) -> None:
        self._inner = {
            f"{name}.{key}": (outer, inner)
            for name, outer in optimizers.named.items()
            for key, inner in optimizers_in(outer).items()
            if inner.state is not outer.state
        }
        self._sharing = [pair for pair in self._inner.values() if _share_groups(*pair)]

    def state_dict(self) -> StateDict:
        return {key: inner.state_dict() for key, (_, inner) in self._inner.items()}

    def load_state_dict(self, state: StateDict) -> None:
        for key, (_, inner) in self._inner.items():
            _load_in_place(inner, state[key])
        for outer, inner in self._sharing:  # loading gave each a list of its own
            inner.param_groups = outer.param_groups


def _load_in_place(optimizer: Optimizer, state: StateDict) -> None:
    """The groups and the state stay the objects that they were, since users' code may hold them.

    It acts where torch would replace them, and so also on the optimizers inside a wrapper.
    """
    replace = Optimizer.__setstate__

    def refill(own: Optimizer, new: StateDict) -> None:
        has_both = {"state", "param_groups"} <= new.keys() & vars(own).keys()  # a new copy has none
        if has_both and len(own.param_groups) == len(new["param_groups"]):
            own.param_groups[:] = map(_refilled, own.param_groups, new["param_groups"])
            held = _refilled(own.state, new["state"])
            new = new | {"param_groups": own.param_groups, "state": held}
        replace(own, new)

    with patched(Optimizer, "__setstate__", refill):
        load_optimizer(optimizer, state)


def _refilled(old: Table, new: Table) -> Table:
    """Gives the old dict, and the dicts and tensors in it, the new one's content."""
    content = dict(new)
    for key, value in content.items():
        held = old.get(key)
        if isinstance(value, dict) and isinstance(held, dict):
            content[key] = _refilled(held, value)
        elif _can_take(held, value):
            content[key], old[key].data = held, value
    old.clear()
    old.update(content)
    return old


def _can_take(held: object, value: object) -> bool:
    if not (type(held) is Tensor and type(value) is Tensor):
        return False
    is_dense = held.layout is value.layout is torch.strided
    return is_dense and (held.dtype, held.device) == (value.dtype, value.device)


def optimizers_in(wrapper: Optimizer) -> dict[str, Optimizer]:
    return {key: each for key, each in vars(wrapper).items() if isinstance(each, Optimizer)}


def _share_groups(outer: Optimizer, inner: Optimizer) -> bool:
    return outer.param_groups[0] is inner.param_groups[0]


def has_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
