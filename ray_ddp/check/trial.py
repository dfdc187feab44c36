"""One small batch, on which passes are run and compared without leaving a trace."""

import collections
import contextlib
import operator
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from ray_ddp.check.draws import BatchDraws, Draws
from ray_ddp.check.measures import Measure, sketches, tolerance_of
from ray_ddp.check.ranges import RangeChecks
from ray_ddp.check.samples import Read, Samples
from ray_ddp.check.weights import Counts
from ray_ddp.data import nested
from ray_ddp.data.seeding import preserved_generators
from ray_ddp.engine.kernels import kernels_for
from ray_ddp.engine.objective import NOTHING, Objective, StepOutput
from ray_ddp.parallel.batchnorm import forwards_with
from ray_ddp.parallel.buffers import NormLayer
from ray_ddp.parallel.dtensors import is_dtensor, local
from ray_ddp.parallel.patching import DeferredHooks, replaced_forwards
from ray_ddp.parallel.reducers.base import gradients_of
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch
from ray_ddp.utils import paging
from ray_ddp.utils.device import is_gpu
from ray_ddp.utils.snapshot import Change, Snapshot, unchanged

NOISE = 0.1  # of a weight, by which it is moved from its initial value
ROUNDINGS = 30  # by so many of those, weights are moved to see what rounding does
SMALL_WEIGHT = 1e-3  # a layer that starts below it would hide what it is given

Changes = dict[Hashable, Change]


@dataclass
class Subject:
    """What is checked: a model, the user's objects around it, and its data."""

    trained: TrainedModules
    holders: Sequence[object]  # whose state a step may change
    samples: Samples
    world: World
    micro_batch_size: int
    batch_size: int
    trains: bool  # or else only losses are compared
    norms: Sequence[nn.Module] = ()  # BatchNorm layers whose statistics the engine takes care of
    norms_see_all: bool = False  # whether those are the whole batch's, or each micro-batch's
    strategy: Strategy | None = None  # set if each pass is a collective
    is_steered: bool = False  # whether the user's code runs between steps, and may change them

    @property
    def least_rows(self) -> int:
        """Is the fewest samples that a micro-batch has."""
        return min(2, self.micro_batch_size)

    def micro_batch(self) -> contextlib.AbstractContextManager[Callable[..., Batch]]:
        if self.strategy:
            return self.strategy.micro_batch()
        return contextlib.nullcontext(operator.call)

    @contextlib.contextmanager
    def without_trace(self) -> Iterator[None]:
        """Surrounds the trials, which then leave the process as it was."""
        with (
            self.world.alone(),
            preserved_generators(),
            kernels_for(self.world.device, "fp32"),  # TF32 would blur the comparisons
            unchanged(self.samples.dataset, self.samples.collate, tensors=False),
            torch.compiler.set_stance("force_eager"),  # these shapes never come again
            warnings.catch_warnings(action="ignore"),  # the real passes give them
            paging.enabled(bool(self.strategy)),
        ):
            yield

    def all_find(self, value: bool) -> bool:
        """Tells whether it is true on all ranks that take the passes together."""
        return self.world.all(value) if self.strategy else value


class Result(NamedTuple):
    """What one phase gave on the whole batch or on a part."""

    measure: Measure
    counts: Counts
    changes: Changes
    shapes: list[tuple[torch.Size, torch.dtype]]  # of the outputs and targets
    first_draw: int
    touched: set[Tensor]  # the parameters whose gradients the step itself takes or resets


class Trial:
    """Use it as a context, which puts the weights back at its end."""

    def __init__(
        self, subject: Subject, objectives: Mapping[str, Objective], read: Read, size: int
    ) -> None:
        self.subject, self.objectives, self.read, self.size = subject, objectives, read, size
        trained = subject.trained
        self._all = list(trained.parameters())
        self.parameters: list[Tensor] = [p for p in self._all if p.requires_grad]
        self.sizes = torch.tensor(
            [p.numel() for p in self.parameters], dtype=torch.float64, device="cpu"
        )
        halves = [each.half for each in objectives.values() if each.half]
        self.tolerance = tolerance_of([p.dtype for p in trained.parameters()] + halves)
        self.loss_tolerance = self.tolerance
        self._snapshot = Snapshot([trained, subject.holders])
        self._weights: list[Tensor] = []  # as they were, once they are moved
        self._moments: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._forwards = forwards_with(self._normalize, subject.norms)
        self.normalized = collections.Counter[nn.Module]()  # values, by layer
        self.draws = Draws(subject.world.device)
        self._ignored: set[int] = set(map(id, subject.samples.generators))
        for layer in () if subject.norms_see_all or not subject.norms else trained.modules():
            if isinstance(layer, NormLayer):  # whose statistics go by micro-batches
                self._ignored.update(map(id, layer.buffers()))
        self.batch_bytes, self.is_last = 0, True  # the latter: whether no other batch is tried
        self.whole: dict[str, Result] = {}
        self.floors: dict[str, Measure] = {}

    def __enter__(self) -> "Trial":
        return self

    def __exit__(self, *_error: object) -> None:
        for parameter, values in zip(self.parameters, self._weights, strict=False):
            local(parameter).data.copy_(values)

    def move_from_initial_weights(self) -> None:
        """Adds noise, since a layer of zeros or a teacher's copy of the model hides a term."""
        for number, weight in enumerate(self._movable()):
            noise = _noise_like(weight, number)
            if weight.numel() and weight.abs().max() < SMALL_WEIGHT:
                spread = NOISE * weight[0].numel() ** -0.5 if weight.ndim > 1 else NOISE
                weight.add_(noise.sub_(0.5 * (weight.ndim > 1)), alpha=spread)
            else:  # towards 0, so that a variance or a probability stays one
                weight.addcmul_(weight, noise, value=-NOISE)

    def measure_rounding(self) -> None:
        """Takes the whole batch again at weights that differ by rounding, and sets `floors`."""
        for number, weight in enumerate(self._movable()):
            amount = min(ROUNDINGS * torch.finfo(weight.dtype).eps, 0.01)
            weight.addcmul_(weight, _noise_like(weight, -1 - number), value=-2 * amount)
        before = self.whole
        self.take_whole()
        self.floors = {p: before[p].measure.minus(each.measure) for p, each in self.whole.items()}

    def take_whole(self) -> None:
        """Runs each phase on the whole batch, as a plain loop would, and sets `whole`."""
        self.draws, self._moments, self.whole = Draws(self.subject.world.device), {}, {}
        with self.experiment():
            batch = self.read(0, self.size)
            self.batch_bytes = sum(tensor.nbytes for _, tensor in nested.tensors(batch))
            for phase, objective in self.objectives.items():
                self.whole[phase] = self.take(objective, batch, self.size)
        self.whole_normalized, self.whole_batch_draws = self.normalized, self.batch_draws

    @contextlib.contextmanager
    def experiment(self) -> Iterator[None]:
        """Runs the block from the same state and random draws as every other."""
        self.subject.samples.seed()
        self.normalized, self.batch_draws = collections.Counter(), BatchDraws(self.draws)
        for parameter in self.parameters:
            parameter.grad = None
        try:
            with (
                replaced_forwards(self._forwards),
                DeferredHooks(self.parameters),
                self.batch_draws.outside(self.subject.trained.model),
                self._snapshot.watching(),
                RangeChecks() if is_gpu(self.subject.world.device) else contextlib.nullcontext(),
                self.draws,
                torch.set_grad_enabled(self.subject.trains),
            ):
                yield
        finally:
            self._snapshot.restore()

    def take(
        self,
        step: Callable[[nn.Module, Batch, bool], StepOutput],
        batch: Batch,
        samples: int,
        aliases: Iterable[Mapping[Tensor, Tensor]] = (),
    ) -> Result:
        """Takes a forward and a backward pass. The gradients of any `aliases` count too."""
        subject, first_draw, rows = self.subject, self.draws.count, nested.rows(batch)
        touched: set[Tensor] = set()

        def noted() -> StepOutput:
            with self._noting_gradients(touched):
                return step(subject.trained.model, nested.map_tensors(torch.clone, batch), True)

        with subject.micro_batch() as run:
            output = NOTHING if batch is None else run(noted)
            loss = output.loss if output.loss is None or subject.trains else output.loss.detach()
            if loss is not None and loss.requires_grad and subject.strategy:
                loss.backward()
            pairs = [(n, each.get(p)) for each in aliases for n, p in enumerate(self.parameters)]
            wanted = [*enumerate(self.parameters), *((n, a) for n, a in pairs if a is not None)]
            found = gradients_of(None if subject.strategy else loss, [each for _, each in wanted])
        with _disable_current_modes():  # which only slow this down
            rest = [parameter.grad for parameter in self.parameters]
            places = torch.tensor([n for n, _ in wanted], dtype=torch.long, device="cpu")
            gradients = sketches(rest).index_add_(0, places, sketches(found))
            for parameter in self.parameters:
                parameter.grad = None
            self.loss_tolerance = max(
                self.loss_tolerance, 0 if loss is None else tolerance_of([loss.dtype])
            )
            counts = Counts(
                samples,
                rows,
                None if output.weight is None else float(output.weight),
                list(map(float, output.denominators)),
                loss is not None,
            )
            shapes = [
                (t.shape, t.dtype) for _, t in nested.tensors((output.outputs, output.targets))
            ]
            measure = Measure(0.0 if loss is None else loss.item(), gradients)
            return Result(measure, counts, self.changes(), shapes, first_draw, touched)

    def snapshot_of(self, module: nn.Module) -> Snapshot:
        """Returns one to take inside a pass, in which FSDP exchanges and frees split parameters."""
        if not self.subject.strategy:
            return Snapshot([module])
        whole = {p for p in self._all if not is_dtensor(p)}
        split = (p for p in module.parameters() if p not in whole)
        return Snapshot([module], without=[*split, *(m._parameters for m in module.modules())])

    def writes_weights(self) -> bool:
        """Tells whether a pass has written to one, if only its own values, as `max_norm` does."""
        return not self._snapshot.written().isdisjoint(map(id, self._all))

    def changes(self, snapshot: Snapshot | None = None) -> Changes:
        """Returns what has changed and matters. Hooks and methods that are set up late do not."""
        return {
            key: change
            for key, change in (snapshot or self._snapshot).changes().items()
            if (key[0] if isinstance(key, tuple) else key) not in self._ignored
            and (isinstance(change.value, nn.Module) or not callable(change.value))
        }

    @contextlib.contextmanager
    def _noting_gradients(self, touched: set[Tensor]) -> Iterator[None]:
        """Adds the parameters that the block differentiates, and one if it resets the gradients."""
        if not (self.subject.trains and self.parameters):
            yield
            return
        witness = min(self.parameters, key=Tensor.numel)
        witness.grad = mark = torch.zeros_like(witness)
        with contextlib.ExitStack() as hooks:
            # Inside a pass of FSDP, the layers hold other tensors.
            for own, held in zip(self._all, self.subject.trained.parameters(), strict=False):
                if held.requires_grad:
                    hooks.enter_context(held.register_hook(lambda _, own=own: touched.add(own)))
            yield
        if witness.grad is not mark or mark._version:
            touched.add(witness)

    def _movable(self) -> Iterator[Tensor]:
        self._weights = self._weights or [paging.copy_of(local(p), "cpu") for p in self.parameters]
        return (local(p).data for p in self.parameters if p.is_floating_point())

    def _normalize(
        self, layer: nn.Module, inputs: Tensor, *_running: Tensor | None, **settings: Batch
    ) -> Tensor:
        """Normalizes by the moments of the layer's first call on the whole batch, as constants."""
        if layer not in self._moments:
            wide = inputs.detach().to(torch.promote_types(inputs.dtype, torch.float32))
            self._moments[layer] = torch.var_mean(wide, [0, *range(2, inputs.ndim)], correction=0)
        self.normalized[layer] += inputs.numel()
        weight, like = (
            settings["weight"],
            inputs if settings["weight"] is None else settings["weight"],
        )
        variance, mean = (each.to(like.dtype) for each in self._moments[layer])
        # A channel that is the same in all samples would blow up any rounding.
        eps = settings["eps"]
        return functional.batch_norm(
            inputs, mean, variance + 0.01 * variance.mean(), weight, settings["bias"], eps=eps
        )


def _noise_like(weight: Tensor, seed: int) -> Tensor:
    """Returns numbers between 0 and 1, the same on any device. A pattern repeats, for speed."""
    generator = torch.Generator().manual_seed(seed)
    pattern = torch.rand(min(weight.numel(), 10_007), generator=generator, device="cpu").to(weight)
    times = -(-weight.numel() // max(1, len(pattern)))
    return pattern.repeat(times)[: weight.numel()].view(weight.shape)
