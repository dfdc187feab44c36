"""Gives a fork its own hyperparameters, where restoring the parent's state would undo them.

Optimizers, schedulers and buffers hold hyperparameters beside their state. So each run records how
they began, and a fork takes its own value wherever it begins otherwise than its parent did.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
from torch import Tensor, nn

from ray_ddp.checkpoint.fork import Fork
from ray_ddp.checkpoint.formats.v1 import States
from ray_ddp.checkpoint.frozen import is_plain
from ray_ddp.errors import InputError
from ray_ddp.utils.checksum import checksum
from ray_ddp.utils.wording import some_of

# The parts of the state that hold hyperparameters, by how their names begin.
SCRIPTS = "the script's "
PARTS = ("optimizer", "wrapped_optimizers", "rates", SCRIPTS)
# What is no hyperparameter in them. A resume stretches a schedule's total by itself.
SKIPPED = re.compile(r"(wrapped_)?optimizers?/.*\b(state|params)|rates/total")
MAX_ITEMS = 1000  # a longer list or dict holds data
WEIGHTS, BUFFER = "weights", "buffer/"

Hyperparameters: TypeAlias = dict[str, float]  # numbers by their paths, and tensors' checksums


def hyperparameters_in(states: States) -> Hyperparameters:
    """Returns the numbers in the states of parts that have just been built."""
    found: Hyperparameters = {}
    for part, state in states.items():
        _map_numbers(state, part, found.setdefault)
    return found


def take_new_hyperparameters(states: States, fork: Fork, now: Hyperparameters) -> None:
    """Changes the parent's states. Raises InputError for a change that cannot be made in them.

    A number that training has moved since, as a scheduler does the rate, changes in proportion.
    """
    before = fork["hyperparameters"]

    def changed(path: str, value: float) -> float:
        if path.endswith("/lr") and fork["had_schedule"]:
            return now.get(path, value)
        if path.endswith("/lr") and (peak := f"{path[:-2]}initial_lr") in before:
            path = peak  # under a warm-up, the rate itself may begin at 0 in both runs
        old, new = before.get(path), now.get(path)
        if old is None or new is None or old == new:
            return value
        if value == old:
            return new
        return value * (new / old) if old and isinstance(value, float) else value

    for part in [name for name in states if name.startswith(PARTS)]:
        if part.startswith(SCRIPTS):
            _refuse_other_shape(part, before, now)
        states[part] = _map_numbers(states[part], part, changed)
    if "rates" in states:
        states["rates"]["is_parents"] = True  # a recipe's scheduler is built and stepped anew


def _refuse_other_shape(part: str, before: Hyperparameters, now: Hyperparameters) -> None:
    """A script's scheduler cannot be built and stepped anew, so only its rates may change."""
    was, new = ({p for p in each if p.startswith(f"{part}/")} for each in (before, now))
    names = {path.rpartition("/")[2] for path in new}
    has_curve = "last_epoch" in names and "patience" not in names
    differing = was ^ new
    if has_curve:
        differing |= {p for p in was & new if before[p] != now[p] and not re.search(r"lrs?\b", p)}
    if differing:
        paths = some_of(path.removeprefix(f"{part}/state/") for path in differing)
        raise InputError(f"a fork cannot change {paths} of {part}. Undo that, or use --init-from.")


class InitialBuffers:
    """The buffers with which a model begins, such as class weights. Make it before any restore."""

    def __init__(self, model: nn.Module) -> None:
        starts = (p.detach().flatten()[:64] for p in filter(is_plain, model.parameters()))
        buffers = {BUFFER + n: checksum([b]) for n, b in model.named_buffers() if is_plain(b)}
        self.checksums: Hyperparameters = {WEIGHTS: checksum(starts), **buffers}
        self._has_same_seed = True
        self._model, self._own = model, dict[str, tuple[Tensor, float]]()

    def hold(self, fork: Fork) -> None:
        """Call before the parent's state is restored."""
        before = fork["hyperparameters"]
        self._has_same_seed = before[WEIGHTS] == self.checksums[WEIGHTS]
        for name, buffer in self._model.named_buffers():
            if (first := before.get(BUFFER + name)) not in (
                None,
                self.checksums.get(BUFFER + name),
            ):
                self._own[name] = buffer.clone(), first

    def put_back(self) -> None:
        """Call after each restore. Raises InputError if a buffer's value cannot be told."""
        for name, (own, first) in self._own.items():
            now = checksum([buffer := self._model.get_buffer(name)])
            if now not in (first, self.checksums[BUFFER + name]) and self._has_same_seed:
                raise InputError(
                    f"the fork begins the buffer {name.rpartition('.')[2]} with another value than "
                    "its parent, whose training has updated it since. Keep the parent's value, or "
                    "replace the buffer by a formula of the step, or use --init-from."
                )
            if now != first:  # under another seed, it is state that began as another draw
                continue
            if not self._has_same_seed:
                raise InputError(
                    f"the fork builds other initial weights and another {name} than its parent, so "
                    "that buffer may be a random draw which the trained weights depend on. Keep "
                    "the parent's seed and initialisation, or use --init-from."
                )
            buffer.copy_(own)


def _map_numbers(value: object, path: str, function: Callable[[str, float], float]) -> object:
    """Returns the value with the function's results in place of its finite numbers."""
    if SKIPPED.fullmatch(path):
        return value
    if isinstance(value, Tensor) and value.ndim == 0 and not value.is_complex():
        return torch.full_like(value, _map_numbers(value.item(), path, function))  # type: ignore[arg-type]
    if isinstance(value, int | float):
        return function(path, value) if math.isfinite(value) else value
    if not isinstance(value, Mapping | list | tuple) or len(value) > MAX_ITEMS:
        return value
    items = dict(value.items() if isinstance(value, Mapping) else enumerate(value))
    mapped = {key: _map_numbers(each, f"{path}/{key}", function) for key, each in items.items()}
    if all(mapped[key] is each for key, each in items.items()):
        return value
    if isinstance(value, Mapping):
        return mapped
    return tuple(mapped.values()) if isinstance(value, tuple) else list(mapped.values())
