"""A strategy owns the model: it places it, builds the optimizer, clips, and gives the state."""

import contextlib
import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal, Protocol, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ray_ddp.callback import StateDict, Stateful
from ray_ddp.checkpoint.partial import LocalShard, fetched
from ray_ddp.checkpoint.weights import make_room_for
from ray_ddp.config import Config
from ray_ddp.errors import InputError
from ray_ddp.parallel.buffers import Buffers, differing_ranks
from ray_ddp.parallel.dtensors import local
from ray_ddp.parallel.embeddings import adding_rows, large_tables
from ray_ddp.parallel.optimizers import Optimizers
from ray_ddp.parallel.reducers.base import GradientReducer, Weights
from ray_ddp.parallel.reducers.choice import choose_reducer
from ray_ddp.parallel.reducers.tree import Tree
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch
from ray_ddp.utils.device import HALF_DTYPES, is_gpu
from ray_ddp.utils.wording import some_of

NORM_ROW = 4096
DIRECTLY = contextlib.nullcontext(operator.call)
Trials: TypeAlias = Iterable[Sequence[Callable[[], object]]]  # each is forward passes of one kind


class Strategy(Protocol):
    """How the model is held by the ranks. Every rank calls each method at the same point."""

    model: nn.Module  # what the recipe's functions are given
    trained: TrainedModules
    optimizers: Optimizers
    buffers: Buffers
    reducer: GradientReducer  # it is replaced when parameters are frozen or unfrozen
    is_sharded: bool  # whether no rank has all of the state
    requires_equal_passes: bool  # whether every pass is a collective

    def check(self) -> None:
        """Raises InputError for a model or an optimizer that it cannot hold."""

    def on_trial(self) -> contextlib.AbstractContextManager[None]:
        """Readies the model for the dry run, in which each rank runs it by itself."""

    def choose_units(
        self,
        trials: Trials,
        written: Collection[str],
        reused: Collection[nn.Module],
        is_steered: bool,
    ) -> list[str]:
        """Settles how `split` will cut the model, and returns notes on that. Call it `on_trial`.

        `written` names the tensors that forward changes. Each rank calls the `reused` layers as
        often as its batch needs. If the run `is_steered`, later passes may be unlike the trials.
        """

    def split(self) -> None:
        """Ends the start, up to which the model is an ordinary one. It may replace parameters."""

    def micro_batch(self) -> contextlib.AbstractContextManager[Callable[..., Batch]]:
        """Spans a forward pass and any backward pass. Call the forward pass through its value."""

    def in_callback(self) -> contextlib.AbstractContextManager[None]:
        """Lets the block use the model as a whole one. It may require the ranks to do alike."""

    def unscale(self, scaler: torch.amp.GradScaler, optimizer: Optimizer) -> None:
        """Is the scaler's `unscale_`, with the same verdict on every rank."""

    def updating(
        self, optimizers: Sequence[Optimizer], steps: bool = True
    ) -> contextlib.AbstractContextManager[None]:
        """In the block the optimizers change this rank's share of the weights.

        Unless it `steps`, they may also change those without a gradient.
        """

    def hold_unfrozen(self) -> None:
        """Gives the optimizers the parameters that were frozen at the start, and are not now."""

    def as_stored(self, own: Tensor, like: Tensor) -> Tensor | LocalShard:
        """Returns what this rank stores of its values, which it holds as it does `like`."""

    def optimizer_state(self) -> Stateful:
        """Returns the optimizers as a part of the state. It takes `LazyTensor` tensors."""

    def follow_freezing(self) -> None:
        """Takes note of parameters that were frozen or unfrozen. It costs little if none were."""

    def zero_grad(self) -> None:
        """Starts a step."""

    def backward(self, loss: Tensor | None, last: bool, slot: int | None) -> None:
        """Adds one micro-batch's gradients. Call it at least once a step, and `last` once."""

    def backward_without_effect(self, loss: Tensor | None) -> None:
        """Runs a dummy's backward pass, for the collectives in it."""

    def reduce_gradients(self, weights: Weights) -> float | Tensor | None:
        """Leaves each gradient as the sum over all ranks, or None if no rank has one.

        Returns the sum of all ranks' weights, or None if it is known to be the expected one. A
        tensor is on the device, and is not 0.
        """

    def scale_gradients(self, factor: float | Tensor) -> None:
        """Multiplies the summed gradients."""

    def clip_grad_norm(self, parameters: Sequence[Tensor], max_norm: float | None) -> Tensor:
        """Returns the norm of their summed gradients, and clips them if `max_norm` is given."""

    def broadcast_weights(self) -> None:
        """Gives every rank the parameters and buffers of rank 0."""

    def differing_ranks(self) -> list[int]:
        """Returns the ranks whose parameters should equal rank 0's and do not."""

    def state_dict(self) -> StateDict:
        """Returns the model's state, with a `LocalShard` for a DTensor. Tied weights are one."""

    def load_state_dict(self, state: StateDict, /) -> None:
        """Loads the whole model's state, whose tensors may be `LazyTensor`."""


class Replicated:
    """Each rank holds the whole model and optimizer, and a reducer sums the gradients.

    `holders` are the recipe's other objects.
    """

    is_sharded = requires_equal_passes = False

    def __init__(
        self,
        model: nn.Module,
        loss: object,
        build_optimizers: Callable[[TrainedModules], Optimizers],
        config: Config,
        channels_last: bool | Literal["gpu"],
        world: World,
        holders: Sequence[object] = (),
    ) -> None:
        self._world = world
        self.model, self.trained = model, TrainedModules(model, loss)
        self._place(holders)
        on_gpu = is_gpu(world.device)
        self._channels_last = on_gpu if channels_last == "gpu" else channels_last
        if self._channels_last:
            _use_channels_last(self.model)
        self.optimizers = build_optimizers(self.trained)
        self.trained.adopt(self.optimizers.parameters(), world.device)
        self.buffers = Buffers(self.trained, world)
        self._allow_inexact = config.allow_inexact
        self._trains_in_half = config.precision == "native"
        self._sync = Tree.name if config.reproducible else config.sync
        self._names: dict[Tensor, str] = {p: name for name, p in self.trained.named_parameters()}
        self._parameters = list(self._names)
        self._frozen_at_start = [p for p in self._parameters if not p.requires_grad]
        self._trainable, self._tables = self._flags(), large_tables(self.trained)
        self.reducer = self._new_reducer()

    def _place(self, holders: Sequence[object]) -> None:
        self.trained.move_to(self._world.device)

    def _new_reducer(self) -> GradientReducer:
        return choose_reducer(self._sync, self.trained, self._world)

    def check(self) -> None:
        pass

    def on_trial(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def choose_units(
        self,
        trials: Trials,
        written: Collection[str],
        reused: Collection[nn.Module],
        is_steered: bool,
    ) -> list[str]:
        return []

    def split(self) -> None:
        pass

    def micro_batch(self) -> contextlib.AbstractContextManager[Callable[..., Batch]]:
        return DIRECTLY

    def in_callback(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def unscale(self, scaler: torch.amp.GradScaler, optimizer: Optimizer) -> None:
        scaler.unscale_(optimizer)

    def updating(
        self, optimizers: Sequence[Optimizer], steps: bool = True
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def optimizer_state(self) -> Stateful:
        return self.optimizers

    def follow_freezing(self) -> None:
        if (flags := self._flags()) == self._trainable:
            return
        self._trainable = flags
        self.hold_unfrozen()
        if any(flags):
            # A new one, so that the order of the sums is the same after a resume.
            self.reducer.close()
            self.reducer = self._new_reducer()
        for parameter in self._parameters:
            if not parameter.requires_grad:
                parameter.grad = None

    def hold_unfrozen(self) -> None:
        unfrozen = {self._names[p]: p for p in self._frozen_at_start if p.requires_grad}
        half = [name for name, parameter in unfrozen.items() if parameter.dtype in HALF_DTYPES]
        if half and not self._trains_in_half:
            raise InputError(
                f"{some_of(half)} was unfrozen in half precision, in which small updates round to "
                "nothing. Have model() give it in float32, or add --precision native."
            )
        self.optimizers.hold(unfrozen)

    def zero_grad(self) -> None:
        for parameter in self.reducer.parameters:
            parameter.grad = None

    def backward(self, loss: Tensor | None, last: bool, slot: int | None) -> None:
        reducer = self.reducer
        if loss is None or not (self._tables and reducer.adds_passes_in_place):
            return reducer.backward(loss, last, slot)
        with adding_rows(loss, self._tables, reducer.zeros_for):
            reducer.backward(loss, last, slot)

    def backward_without_effect(self, loss: Tensor | None) -> None:
        if loss is not None:
            self.reducer.backward_without_effect(loss)

    def reduce_gradients(self, weights: Weights) -> float | Tensor | None:
        flags = self._flags()
        refrozen = flags != self._trainable
        summed = self.reducer.sum(refrozen, weights)
        if not summed.needs_exchange:
            return summed.weight
        ranks = self._world.all_gather_small((weights.own, flags if refrozen else None))
        if changed := [flags for _, flags in ranks if flags]:
            self._catch_up(changed[0])
        return math.fsum(weight for each, _ in ranks for weight in each)

    def scale_gradients(self, factor: float | Tensor) -> None:
        self.reducer.scale(factor)

    def clip_grad_norm(self, parameters: Sequence[Tensor], max_norm: float | None) -> Tensor:
        is_all = parameters is self.reducer.parameters
        flat = self.reducer.flat_gradients() if is_all else None
        if flat is not None and flat.itemsize >= 4:
            return _clip_flat(flat, max_norm)
        dense = [g.coalesce().values() if g.is_sparse else g for g in _gradients(parameters)]
        norm = nn.utils.get_total_norm(dense)
        if max_norm:
            nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def broadcast_weights(self) -> None:
        tensors = [*self._parameters, *self.trained.buffers()]
        if differing_ranks(tensors, self._world):  # equal ones cost no traffic
            self._world.broadcast_tensors(tensors)

    def differing_ranks(self) -> list[int]:
        if not self.reducer.communicates:
            return []
        return differing_ranks(self._parameters, self._world)

    def as_stored(self, own: Tensor, like: Tensor) -> Tensor | LocalShard:
        return own

    def state_dict(self) -> StateDict:
        return self.weights_of(self.model)

    def weights_of(self, module: nn.Module) -> StateDict:
        """Returns the module's state as a checkpoint holds it. Tied weights stay one value."""
        state = module.state_dict(keep_vars=True)
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        plain = {
            id(t): self.as_stored(local(t).contiguous(), t)
            if t.layout == torch.strided
            else t.detach()
            for t in tensors.values()
        }
        state.update({name: plain[id(tensor)] for name, tensor in tensors.items()})
        return state

    def load_state_dict(self, state: StateDict, /) -> None:
        state = fetched(state)
        make_room_for(self.model, state)
        self.model.load_state_dict(state)

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]

    def _catch_up(self, flags: list[bool]) -> None:
        """Sums the gradients of parameters that were unfrozen inside the forward pass."""
        summed = set(self.reducer.parameters)
        late = [
            p for p, flag in zip(self._parameters, flags, strict=True) if flag and p not in summed
        ]
        used = self._world.all_gather_small([p.grad is not None for p in late])
        for parameter, by_rank in zip(late, zip(*used, strict=True), strict=True):
            if any(by_rank):
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                total = self._world.all_reduce(own.to_dense() / self.reducer.loss_factor)
                parameter.grad = torch.empty_like(parameter).copy_(total)
        for parameter, flag in zip(self._parameters, flags, strict=True):
            parameter.requires_grad_(flag)  # a rank without samples has not seen it
        self.follow_freezing()


def _clip_flat(gradients: Tensor, max_norm: float | None) -> Tensor:
    """Is torch's clip_grad_norm_. It goes row by row, since one long float32 sum loses digits."""
    whole = len(gradients) - len(gradients) % NORM_ROW
    rows = torch.linalg.vector_norm(gradients[:whole].view(-1, NORM_ROW), dim=1)
    norm = torch.linalg.vector_norm(torch.cat([rows, gradients[whole:]]))
    if max_norm:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        if not (factor.is_cpu and factor == 1):
            gradients.mul_(factor)
    return norm


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _use_channels_last(model: nn.Module) -> None:
    # A convolution follows its weight's layout, so the inputs need no conversion.
    for parameter in model.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
