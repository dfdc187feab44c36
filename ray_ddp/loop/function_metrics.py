"""The value of plain metric functions on a whole validation set.

Small outputs are kept, and each function is called once on all of them. Of larger ones only the
running mean is kept, for a function that proves to be a mean on each pair of micro-batches.
"""

import contextlib
import math
import pickle
from collections.abc import Callable, Sequence
from typing import NamedTuple, SupportsFloat

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from ray_ddp.data import nested
from ray_ddp.data.cpu_fallback import helped_on
from ray_ddp.data.labels import NO_LABEL
from ray_ddp.data.reorder import joined_in_order
from ray_ddp.engine.denominators import Denominators
from ray_ddp.engine.objective import Metrics
from ray_ddp.errors import InputError, refuse_inexact
from ray_ddp.loop.whole_set import Part
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch

KEPT_BYTES = 32 << 20
TOLERANCE = 1e-4
PADDINGS = (NO_LABEL, -1, 0)  # of whole numbers; floats are padded with 0


class _Value(NamedTuple):
    """A metric on one batch, and each weight that it might have."""

    value: float
    weights: dict[str, float]


class FunctionMetrics:
    """Call `add` with each of this rank's micro-batches, then `result` on every rank."""

    def __init__(self, metrics: Metrics, world: World, allows_inexact: bool) -> None:
        self._metrics, self._world, self._allows_inexact = metrics, world, allows_inexact
        self._keeps_all = False
        self.reset()

    def reset(self) -> None:
        self._kept: list[Part] = []
        self._bytes = 0
        self._last: Batch = None
        self._values: dict[str, list[_Value]] = {name: [] for name in self._metrics}
        self._ruled_out: set[tuple[str, str]] = set()  # (metric, weight)
        self._pairs = 0

    def add(self, part: Part) -> None:
        if kind := _object_in(part.pair):
            refuse_inexact(
                self._allows_inexact,
                f"the outputs hold a {kind}, which cannot be joined over the validation set for "
                "the metrics. Give the recipe a forward that returns tensors.",
            )
            for name, metric in self._metrics.items():
                self._values[name].append(self._value(metric, part.pair))
            return
        self._bytes += sum(tensor.nbytes for _, tensor in nested.tensors(part.pair))
        self._kept.append(part._replace(pair=nested.to_cpu(part.pair)) if self._keeps_all else part)
        if self._bytes > KEPT_BYTES and not self._keeps_all:
            self._reduce_kept()

    def result(self, layout: nested.Layout) -> dict[str, float] | None:
        """Returns the values, or None if it needs all micro-batches a second time."""
        world = self._world
        sizes, have_parts = zip(*world.all_gather((self._bytes, bool(self._kept))), strict=True)
        is_small = sum(sizes) <= KEPT_BYTES
        if any(have_parts) and (is_small or self._keeps_all):
            own = [part._replace(pair=nested.to_cpu(part.pair)) for part in self._kept]
            ranks_parts = world.gather(cloudpickle.dumps(own))  # a class may be a function's own
            parts = sorted(
                (p for each in ranks_parts for p in pickle.loads(each)), key=lambda p: p.slot
            )
            with world.alone():
                found = self._of_whole(parts, layout, is_small) if world.rank == 0 else None
            if (found := world.broadcast(found)) is not None:
                return found
        with world.alone():
            self._reduce_kept()
        ranks = world.all_gather((self._values, self._ruled_out, self._pairs))
        ruled_out = {each for _, own, _ in ranks for each in own}
        values = {name: [v for own, *_ in ranks for v in own[name]] for name in self._metrics}
        means = {name: _mean(name, each, ruled_out) for name, each in values.items() if each}
        is_proven = any(pairs for *_, pairs in ranks)
        if not (is_small or self._keeps_all) and (None in means.values() or not is_proven):
            self._keeps_all = True
            return None
        for name in (name for name, mean in means.items() if mean is None):
            refuse_inexact(
                self._allows_inexact,
                f"the metric {name!r} is no mean, and the validation set's outputs do not join "
                "into one batch for it. Compute it in score=, which gets a tensor for each sample.",
            )
            means[name] = _mean(name, values[name], set())
        return {name: math.nan if mean is None else mean for name, mean in means.items()}

    def _of_whole(
        self, parts: Sequence[Part], layout: nested.Layout, on_device: bool
    ) -> dict[str, float] | None:
        """Calls each function on all outputs. Returns None if they do not join."""
        device = self._world.device
        if not parts:
            return {}
        sizes, places = [part.samples for part in parts], [part.places for part in parts]
        for fill in (None, *PADDINGS):
            with contextlib.suppress(nested.Unjoinable):
                pairs = [part.pair for part in parts]
                pairs = pairs if fill is None else self._padded(pairs, fill)
                whole = joined_in_order(pairs, sizes, places, layout)
                break
        else:
            return None
        whole = nested.map_tensors(
            lambda t: t.to(device) if on_device else t, nested.widened(whole)
        )
        return {
            name: _number(name, helped_on(device, metric)(*whole))
            for name, metric in self._metrics.items()
        }

    def _padded(self, pairs: Sequence[Batch], fill: int) -> list[Batch]:
        """Pads all to the same lengths. Raises Unjoinable if a metric would notice that."""
        padded = _resized(pairs, max, fill)
        for before, after in zip(pairs, padded, strict=True):
            for metric in self._metrics.values():
                one, other = (self._value(metric, each).value for each in (before, after))
                if not (_is_close(one, other) or (math.isnan(one) and math.isnan(other))):
                    raise nested.Unjoinable("a metric counts the padding")
        return padded

    def _reduce_kept(self) -> None:
        """Keeps each metric's values in place of the outputs, and tests it on each two in a row."""
        while self._kept:
            pair = self._kept.pop(0).pair
            for name, metric in self._metrics.items():
                self._values[name].append(self._value(metric, pair))
            if self._last is not None:
                self._test_on(self._last, pair)
            self._last = pair

    def _test_on(self, *pairs: Batch) -> None:
        self._pairs += 1
        try:
            cropped = _resized(pairs, min, 0)
            joined = nested.join(cropped, [1, 1], {})
        except nested.Unjoinable:
            self._ruled_out |= {(name, "") for name in self._metrics}
            return
        is_cropped = _shapes(cropped) != _shapes(pairs)
        for name, metric in self._metrics.items():
            parts = (
                [self._value(metric, each) for each in cropped]
                if is_cropped
                else self._values[name][-2:]
            )
            whole = self._value(metric, joined)
            for key in whole.weights:
                mean = _weighted(parts, key)
                if not (
                    _is_close(mean, whole.value) or (math.isnan(mean) and not whole.weights[key])
                ):
                    self._ruled_out.add((name, key))

    def _value(self, metric: Callable[..., SupportsFloat], pair: Batch) -> _Value:
        try:
            with Denominators(sees_all=False) as tracer:
                value = float(helped_on(self._world.device, metric)(*nested.widened(pair)))
        except Exception:  # as an area under a curve does for one class
            return _Value(math.nan, {"rows": 1.0})
        counts = {f"denominator {n}": float(each) for n, each in enumerate(tracer.found)}
        _, targets = pair
        if isinstance(targets, Tensor) and not targets.is_floating_point():
            counts["labels"] = float((targets >= 0).sum())
        return _Value(value, counts | {"rows": nested.rows((targets, pair)) or 1})


def _object_in(tree: Batch) -> str | None:
    """Names a class in it that hides tensors, as a distribution does."""
    if (members := nested.members_of(tree)) is not None:
        return next(filter(None, map(_object_in, members.values())), None)
    held = () if isinstance(tree, Tensor) else getattr(tree, "__dict__", {}).values()
    return type(tree).__name__ if any(isinstance(v, Tensor | np.ndarray) for v in held) else None


def _mean(name: str, values: Sequence[_Value], ruled_out: set[tuple[str, str]]) -> float | None:
    """Returns the mean by the first weight that every test has left, or None if none is left."""
    keys = max((each.weights for each in values), key=len, default={})
    left = [key for key in keys if ruled_out.isdisjoint([(name, key), (name, "")])]
    return _weighted(values, left[0]) if left else None


def _weighted(values: Sequence[_Value], key: str) -> float:
    terms = [(each.weights[key], each.value) for each in values if each.weights.get(key)]
    total = math.fsum(weight for weight, _ in terms)
    return sum(sorted(weight * value for weight, value in terms)) / total if total else math.nan


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=TOLERANCE, abs_tol=1e-9)


def _shapes(trees: Sequence[Batch]) -> list[list[torch.Size]]:
    return [[tensor.shape for _, tensor in nested.tensors(tree)] for tree in trees]


def _resized(trees: Sequence[Batch], choose: Callable[..., int], fill: int) -> list[Batch]:
    """Pads or crops the trees' tensors to the same lengths on all axes but the first."""
    shapes = _shapes(trees)
    if len({tuple(map(len, each)) for each in shapes}) > 1:
        raise nested.Unjoinable("they hold different tensors")
    common = [[*map(choose, zip(*each, strict=True))] for each in zip(*shapes, strict=True)]

    def resized(tree: Batch) -> Batch:
        wanted = iter(common)

        def of_tensor(tensor: Tensor) -> Tensor:
            more = [to - own for to, own in zip(next(wanted), tensor.shape, strict=True)][1:]
            sides = [side for each in reversed(more) for side in (0, each)]
            value = 0 if tensor.is_floating_point() or tensor.dtype is torch.bool else fill
            return torch.nn.functional.pad(tensor, sides, value=value) if any(more) else tensor

        return nested.map_tensors(of_tensor, tree)

    return list(map(resized, trees))


def _number(name: str, value: SupportsFloat) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"the metric {name!r} must be one number.") from None
