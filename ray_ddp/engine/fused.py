"""Steps torch's own optimizers with their fused kernels, where those compute the same.

It is decided for each step, and leaves no mark on the optimizer's settings or its checkpoint.
"""

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ray_ddp.parallel.optimizers import has_hooks
from ray_ddp.utils.device import is_gpu

# In narrower types the fused kernels round less often, which is a visible change.
WIDE_TYPES = (torch.float32, torch.float64)
SGD_SETTINGS = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")

Group: TypeAlias = dict[str, Any]  # as torch declares it
# Whether each parameter with a gradient has a momentum; None for one that no fused kernel takes.
Starts: TypeAlias = set[bool | None]
FITTING = ({True}, {False})  # fused SGD starts all of a group's momenta at once, or none
Gather: TypeAlias = Callable[[list[Starts]], list[list[Starts]]]


@dataclass
class _Verdict:
    """What `_look` has found for a group, and all that it went by."""

    layouts: Sequence[tuple[object, ...]]
    state: list[weakref.ref[Tensor]]
    starts: Starts
    has_placed_steps: bool = False

    def holds(self, values: list[object]) -> bool:
        own = map(operator.call, self.state)
        return len(values) == len(self.state) and all(map(operator.is_, values, own))


_verdicts = weakref.WeakKeyDictionary[Optimizer, dict[int, _Verdict]]()  # by the group's id


def _is_watched(optimizer: Optimizer) -> bool:
    return has_hooks(optimizer) or bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)


@contextlib.contextmanager
def fusing(optimizer: Optimizer, all_gather: Gather | None = None) -> Iterator[None]:
    """Sets `fused` in the groups that have not chosen, and whose present gradients allow it.

    With `all_gather`, ranks that each step a share choose as one would that stepped all.
    """
    groups = []
    if type(optimizer) in (SGD, Adam, AdamW, Adagrad) and not _is_watched(optimizer):
        groups = list(filter(_is_open, optimizer.param_groups))
        own = [_starts(optimizer, group) for group in groups]
        by_group = zip(groups, *(all_gather(own) if all_gather else [own]), strict=True)
        groups = [group for group, *ranks in by_group if set().union(*ranks) in FITTING]
    for group in groups:
        group["fused"] = True
        if not (verdict := _verdicts[optimizer][id(group)]).has_placed_steps:
            _place_steps(optimizer, group)
            verdict.has_placed_steps = True
    try:
        yield
    finally:
        for group in groups:
            group["fused"] = None
            _mark_changed([p for p in group["params"] if p.grad is not None])


class DirectSgd:
    """Calls SGD's fused kernel as `step` would, which takes a small model twice as long."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._checked: list[Tensor] = []  # gradients, while they are the same views of a buffer

    def step(self) -> bool:
        """Returns False, having changed nothing, if the optimizer must take this step itself."""
        optimizer, calls = self._optimizer, []
        if type(optimizer) is not SGD or "step" in vars(optimizer) or _is_watched(optimizer):
            return False
        for group in optimizer.param_groups:
            if not (group["fused"] or _is_open(group)):
                return False
            parameters, state = group["params"], optimizer.state
            gradients = [g for p in parameters if (g := p.grad) is not None]
            moving = parameters if group["momentum"] else ()
            found = (state[p].get("momentum_buffer") for p in moving if p in state)
            momenta = [each for each in found if each is not None]
            if not parameters or (len(gradients), len(momenta)) != (len(parameters), len(moving)):
                return False
            calls.append((group, gradients, momenta))
        held = [t for group, grads, momenta in calls for t in (*group["params"], *grads, *momenta)]
        if list(map(id, held)) != list(map(id, self._checked)):
            if not all(
                g["params"][0].is_cpu and _starts(optimizer, g) in FITTING for g, _, _ in calls
            ):
                return False
            self._checked = held if calls[0][1][0]._base is not None else []
        with torch.no_grad():
            for group, gradients, momenta in calls:
                settings = {name: group[name] for name in SGD_SETTINGS}
                torch._fused_sgd_(
                    group["params"], gradients, momenta, is_first_step=False, **settings
                )
                _mark_changed(group["params"])
        return True


def _mark_changed(parameters: list[Tensor]) -> None:
    """A model may renew a cache by its weight's version, which only the plain kernels raise."""
    torch.autograd.graph.increment_version(parameters)


def _is_open(group: Group) -> bool:
    """Tells whether the user has left the kernel to torch."""
    chosen = group.get("fused") is not None or group.get("foreach") is not None
    return not (chosen or group.get("capturable") or group.get("differentiable"))


def _starts(optimizer: Optimizer, group: Group) -> Starts:
    """Looks at the tensors again only if one has been replaced, or lies otherwise."""
    if any(isinstance(each, Tensor) for each in (group["lr"], *group.get("betas", ()))):
        return {None}
    state, known = optimizer.state, _verdicts.setdefault(optimizer, {})
    stepped = [(p, g) for p in group["params"] if (g := p.grad) is not None]
    if any(g.layout is not torch.strided for _, g in stepped):
        return {None}
    layouts = [(p.shape, p.stride(), g.stride(), g.dtype) for p, g in stepped]
    held = [value for p, _ in stepped for value in state.get(p, {}).values()]
    last = known.get(id(group))
    if not (last and last.layouts == layouts and last.holds(held)):
        references = [weakref.ref(each) for each in held if isinstance(each, Tensor)]
        last = known[id(group)] = _Verdict(layouts, references, _look(optimizer, group))
    return last.starts


def _place_steps(optimizer: Optimizer, group: Group) -> None:
    """Loading leaves the counts on the CPU."""
    for parameter in group["params"]:
        if "step" in (state := optimizer.state.get(parameter, {})):
            state["step"] = state["step"].to(parameter.device, torch.float32)


def _look(optimizer: Optimizer, group: Group) -> Starts:
    """A fused kernel runs through memory, and would pair the wrong elements of other layouts."""
    started: Starts = set()
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        on_gpu = is_gpu(parameter.device) and not isinstance(optimizer, Adagrad)
        is_plain = type(parameter) is nn.Parameter and parameter.dtype in WIDE_TYPES
        if not (is_plain and (parameter.is_cpu or on_gpu)):
            return {None}
        state = optimizer.state.get(parameter, {})
        started.add(state.get("momentum_buffer") is not None)
        others = [v for key, v in state.items() if key != "step" and isinstance(v, Tensor)]
        if not _lie_alike(parameter, gradient, *others):
            return {None}
    return started


def _lie_alike(*tensors: Tensor) -> bool:
    if any(each.layout is not torch.strided or each.dtype != tensors[0].dtype for each in tensors):
        return False
    form = torch.contiguous_format if tensors[0].is_contiguous() else torch.channels_last
    return all(each.is_contiguous(memory_format=form) for each in tensors)
