"""Tells whether one call of a module can be split, for a loop whose step cannot be tried."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ray_ddp.check.draws import host_generators
from ray_ddp.check.equivalence import Differs, failure_as_difference, splits
from ray_ddp.check.measures import is_close
from ray_ddp.check.row_wise import Search, ways
from ray_ddp.check.samples import RowsOf
from ray_ddp.check.trial import Subject, Trial
from ray_ddp.data import nested
from ray_ddp.engine.calls import count_rows
from ray_ddp.engine.method import Axes, Signature
from ray_ddp.engine.objective import Objective, StepOutput
from ray_ddp.engine.rows import PLAIN
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch


class Verdict(NamedTuple):
    """How calls of this kind are split."""

    signature: Signature
    advancing: Sequence[str]  # as in `Method`, for a module named "model"
    draws: bool  # whether it takes random numbers


class _AnyLoss(Objective):
    """A loss to which every output matters, and each in its own way."""

    def __init__(self, call: Batch, half: torch.dtype | None, device: torch.device) -> None:
        super().__init__("fp32", device)
        self._call, self.half = call, half

    def __call__(self, model: nn.Module, batch: Batch, watch: bool = False) -> StepOutput:
        args, kwargs = nested.map_tensors(torch.clone, self._call)
        loss = torch.zeros((), dtype=torch.float64, device=self._device)
        outputs = model.forward(*args, **kwargs)
        if _has_objects(outputs):
            raise Differs("it returns an object, such as a distribution, that cannot be joined")
        for _, output in nested.tensors(outputs):
            if output.requires_grad and output.numel():
                values = (output.abs() if output.is_complex() else output).flatten()
                values = values.to(torch.promote_types(values.dtype, torch.float32))
                shifts = torch.arange(len(values), device=values.device).sin()
                loss = loss + (values.nan_to_num(0, 0, 0).asinh() + shifts).square().mean()
        return StepOutput(loss, None, {})


def verdict_on(
    module: nn.Module, call: Batch, size: int, least: int, norms: Sequence[nn.Module], world: World
) -> Verdict | None:
    """Tries the call on `size` of its rows, whole and in parts of at least `least`.

    The statistics of the `norms` are taken care of. The module is left as it was.
    """
    kind = world.device.type
    ambient = [torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else []
    for axes in ways(call, least, None):
        for half in (None, *ambient):  # some code takes only its own precision
            with (
                torch.inference_mode(False),
                torch.autocast(kind, half, enabled=half is not None, cache_enabled=False),
                # An activation checkpoint around the call must not count these passes' tensors.
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
            ):
                rows = min(size, count_rows(call, axes) or 0)
                small = _first_rows(call, axes, rows, widens=bool(ambient) and not half)
                trained = TrainedModules(module, None)
                inputs = (tensor for _, tensor in nested.tensors(small) if tensor.requires_grad)
                trained.adopt(inputs, world.device)
                samples = RowsOf(None, rows, world.device)
                subject = Subject(trained, [], samples, world, least, rows, True, norms, True)
                objectives = {"": _AnyLoss(small, half, world.device)}
                with subject.without_trace(), contextlib.suppress(Differs):
                    with Trial(subject, objectives, lambda *_: (), rows) as trial:
                        if verdict := _judge(trial, module, small, axes):
                            return verdict
                    break
    return None


def _judge(trial: Trial, module: nn.Module, call: Batch, axes: Axes) -> Verdict | None:
    """Raises Differs if the module cannot even take these rows as a whole."""
    with failure_as_difference():
        trial.move_from_initial_weights()
        trial.subject.samples.seed()
        before = host_generators()
        trial.take_whole()
    draws = trial.draws.any or host_generators() != before
    with contextlib.suppress(Differs):
        with failure_as_difference(), trial.experiment():
            trial.draws.replay(0)
            signature = Search(trial).signature(module, module.forward, call, axes)
            is_row_wise = signature and _is_same_alone(trial, module, call, signature)
        if signature and is_row_wise and not (trial.whole[""].touched or trial.writes_weights()):
            return Verdict(signature, splits(trial, {"model": [signature]})[0].advancing, draws)
    return None


def _is_same_alone(trial: Trial, module: nn.Module, call: Batch, signature: Signature) -> bool:
    """Tells whether each row gives the same with no other, as it does not if the longest counts."""
    snapshot, count = trial.snapshot_of(module), trial.size

    def outputs(places: list[int]) -> list[Tensor]:
        axes = iter(signature.inputs.values())
        args, kwargs = nested.map_tensors(
            lambda t: (
                t.clone()
                if (a := next(axes)) is None
                else t.movedim(a, 0)[places].movedim(0, a).contiguous()
            ),
            call,
        )
        trial.draws.replay(0)
        with snapshot.watching():
            found = nested.tensors(module.forward(*args, **kwargs))
        snapshot.restore()
        pairs = zip(found, signature.outputs.values(), strict=True)
        return [t.movedim(axis or 0, 0).unflatten(0, (len(places), -1)) for (_, t), axis in pairs]

    if trial.draws.recorded:  # which cannot be given to such rows
        return True
    with torch.no_grad():
        whole = outputs(list(range(count)))
        # Twice, since some code takes no single row.
        alone = ([each[0] for each in outputs([row, row])] for row in range(count))
        return all(
            is_close(one, [t[n] for t in whole], trial.tolerance) for n, one in enumerate(alone)
        )


def is_cache(value: object) -> bool:
    """Tells what a language model returns, unasked, for its next token."""
    return type(value).__name__.endswith("Cache")


def _has_objects(tree: Batch) -> bool:
    if (members := nested.members_of(tree)) is None:
        return not (isinstance(tree, (Tensor, *PLAIN)) or is_cache(tree))
    return any(map(_has_objects, members.values()))


def _first_rows(call: Batch, axes: Axes, rows: int, widens: bool) -> Batch:
    found = iter(axes.values())

    def cut(tensor: Tensor) -> Tensor:
        part = tensor if (axis := next(found)) is None else tensor.narrow(axis, 0, rows)
        part = nested.widened(part.detach()) if widens else part.detach()
        return nn.Parameter(part.clone()) if tensor.requires_grad else part.clone()

    return nested.map_tensors(cut, call)
