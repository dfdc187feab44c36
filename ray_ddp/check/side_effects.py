"""Finds what a pass does besides computing, where that makes a run depend on its micro-batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from ray_ddp.check.habits import Habits
from ray_ddp.check.inexact import CUT
from ray_ddp.check.trials import GPU_TOLERANCE
from ray_ddp.data import nested
from ray_ddp.data.seeding import seed_all
from ray_ddp.parallel.buffers import copies, put_back
from ray_ddp.parallel.checksum import checksum
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.recipe import Batch
from ray_ddp.utils.reachable import Key, variables
from ray_ddp.utils.wording import some_of

Pass = Callable[[Batch], Batch]
Marks = dict[Key, tuple[str, float]]  # each variable's name, and its value or checksum


def marks_of(roots: Iterable[object], skipped: Iterable[object] = ()) -> Marks:
    """Returns the numbers and tensors that the roots can reach, and the skipped ones cannot."""
    return {
        key: (name, checksum([value]) if isinstance(value, Tensor) else value)
        for key, name, value in variables(roots, skipped)
    }


def changed(before: Marks, after: Marks) -> set[str]:
    return {name for key, (name, mark) in after.items() if before.get(key, (0, mark))[1] != mark}


def carried_state(
    passes: Sequence[Pass],
    batches: Sequence[Batch],
    trained: TrainedModules,
    roots: Sequence[object],
    habits: Habits,
) -> Iterator[str]:
    """Warns, and tells `habits`, if a pass depends on the one before other than by buffers.

    With a second batch, each phase takes that too, as it does in a step that accumulates.
    """
    fixed = {name for name, p in trained.named_parameters() if not p.requires_grad}
    at_start = copies(trained, {*dict(trained.named_buffers()), *fixed})
    held = [*trained.parameters(), *trained.buffers()]

    def step(micros: Sequence[Batch]) -> list[Tensor]:
        found = []
        for run_pass in passes:
            for number, batch in enumerate(micros):
                seed_all("probe", device=held[0].device)
                result = nested.to_cpu(run_pass(nested.map_tensors(torch.clone, batch)))
                found += [] if number else [tensor for _, tensor in nested.tensors(result)]
                put_back(trained, at_start, resize=False)
        return found

    first, before = step(batches[:1]), marks_of(roots, held)
    second, after = step(batches), marks_of(roots, held)
    third, last = step(batches[:1]), marks_of(roots, held)
    counters = {
        name
        for key, (name, mark) in last.items()
        if key in before and key in after and _counts(before[key][1], after[key][1], mark)
    }
    habits.remembers = not (_same(first, second, held[0]) and _same(first, third, held[0]))
    if counters or habits.remembers:
        names = counters | changed(before, after) | changed(after, last)
        yield (
            f"Warning: a pass keeps {some_of(names) or 'something'} for the next, which is another "
            f"micro-batch's. If the loss uses it, it is not exact, {CUT}. Count steps in a "
            "callback, and let each phase compute what it needs."
        )


def gradient_effects(
    passes: Sequence[Pass], batch: Batch, trained: TrainedModules
) -> Iterator[str]:
    """Warns of what treats a micro-batch's gradient as if it were the whole batch's."""
    trainable = {name: p for name, p in trained.named_parameters() if p.requires_grad}
    hooked = {name for name, parameter in trainable.items() if _has_uneven_hook(parameter)}
    hooked |= {n for n, m in trained.named_modules() if getattr(m, "scale_grad_by_freq", False)}
    if hooked:
        yield (
            f"Warning: the gradient of {some_of(n.removeprefix('model.') for n in hooked)} is "
            f"reworked for each micro-batch, {CUT}. To change the whole batch's, use "
            "--clip-grad-norm or optimizer.register_step_pre_hook."
        )
    watched = min(trainable.values(), key=Tensor.numel)
    watched.grad = mark = torch.ones_like(watched)
    for run_pass in passes:
        run_pass(nested.map_tensors(torch.clone, batch))
    if watched.grad is not mark or mark._version:
        yield (
            "Warning: forward calls backward() or zero_grad(), which disturbs the gradients of "
            f"the other micro-batches, {CUT}. Take inner gradients with torch.autograd.grad."
        )


def _counts(*values: float) -> bool:
    first, second, third = values
    return all(type(value) is int for value in values) and 0 < third - second <= second - first < 99


def _same(ones: list[Tensor], others: list[Tensor], weight: Tensor) -> bool:
    tolerance = 0 if weight.is_cpu else GPU_TOLERANCE
    return len(ones) == len(others) and all(
        one.shape == other.shape and one.allclose(other, tolerance, tolerance, equal_nan=True)
        for one, other in zip(ones, others, strict=True)
    )


def _has_uneven_hook(parameter: nn.Parameter) -> bool:
    """A hook that is linear, such as a mask, gives the same on parts as on their sum."""
    for hook in (parameter._backward_hooks or {}).values():
        one, other = (100 * torch.randn_like(parameter) for _ in range(2))
        whole, first, second = (hook(each.clone()) for each in (one + other, one, other))
        if whole is None or first is None or second is None:  # it only looks
            continue
        if (whole - first - second).norm() > 0.02 * whole.norm():
            return True
    return False
