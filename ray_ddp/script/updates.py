"""A script's optimizers on several workers: fused steps, and under --shard a share of the state."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping

from torch import Tensor
from torch.optim import Optimizer

from ray_ddp.callback import StateDict
from ray_ddp.checkpoint.serialization import copy_to_cpu
from ray_ddp.data import nested
from ray_ddp.engine.fused import fusing
from ray_ddp.errors import InputError
from ray_ddp.parallel.lockstep import LockstepWorld
from ray_ddp.parallel.optimizers import parameters_of
from ray_ddp.parallel.strategy import Replicated
from ray_ddp.recipe import Batch
from ray_ddp.utils.patching import patched

State = defaultdict[Tensor, StateDict]


class Updates:
    """Takes the optimizers' steps while `installed`, and is their part of a checkpoint."""

    def __init__(self, strategy: Replicated, world: LockstepWorld) -> None:
        self._strategy, self._world = strategy, world
        self._optimizers = list(dict.fromkeys(strategy.optimizers.named.values()))
        self._stored = strategy.optimizer_state()
        self._hides_shares = False

    def state_dict(self) -> StateDict:
        with self._shares():
            return self._stored.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        with self._shares():
            self._stored.load_state_dict(state)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Has each `step` use its fused kernel, and under --shard update only this rank's share.

        One worker keeps the script's own kernels, and so its bits.
        """
        with contextlib.ExitStack() as stack:
            for optimizer in self._optimizers if self._world.size > 1 else ():
                stack.enter_context(patched(optimizer, "step", self._step_of(optimizer)))
                if self._strategy.is_sharded:
                    stack.enter_context(self._saved_whole(optimizer))
            if self._strategy.is_sharded and self._world.size > 1:
                self._hide_shares({})
                stack.callback(self._show_shares)
            yield

    def _step_of(self, optimizer: Optimizer) -> Callable[..., object]:
        own, strategy, world = optimizer.step, self._strategy, self._world

        @functools.wraps(own)
        def step(*args: Batch, **kwargs: Batch) -> object:
            has_closure = any((*args, *kwargs.values()))
            if not strategy.is_sharded:
                with contextlib.nullcontext() if has_closure else fusing(optimizer):
                    return own(*args, **kwargs)
            if has_closure:
                raise InputError("--shard cannot split a step that takes a closure. Drop one.")
            world.meet()
            with (
                self._shares(),
                patched(optimizer, "step", own),  # which the strategy may watch
                world.together(),
                strategy.updating([optimizer]),
                fusing(optimizer, world.all_gather_small),
            ):
                return optimizer.step()

        return step

    @contextlib.contextmanager
    def _saved_whole(self, optimizer: Optimizer) -> Iterator[None]:
        """The script's own `state_dict` gathers on the host, where there is more room."""
        save = optimizer.state_dict

        def state_dict() -> StateDict:
            with self._shares():
                state = save()
            ranks = self._world.all_gather(copy_to_cpu(state["state"]))
            return state | {"state": dict(sorted(pair for each in ranks for pair in each.items()))}

        with patched(optimizer, "state_dict", state_dict):
            yield

    @contextlib.contextmanager
    def _shares(self) -> Iterator[None]:
        """In the block each optimizer's `state` is a plain dict with this rank's share."""
        if not self._hides_shares:
            yield
            return
        views = self._show_shares()
        try:
            yield
        finally:
            self._hide_shares(views)

    def _show_shares(self) -> dict[Optimizer, "WholeState"]:
        states: dict[Optimizer, object] = {each: each.state for each in self._optimizers}
        views = {each: state for each, state in states.items() if isinstance(state, WholeState)}
        for optimizer, view in views.items():
            optimizer.state = view.held
        self._hides_shares = False
        # An optimizer without a view has loaded a whole state, or been given a new one.
        if len(views) < len(self._optimizers) or any(view.is_whole for view in views.values()):
            self._strategy.check()
        return views

    def _hide_shares(self, views: dict[Optimizer, "WholeState"]) -> None:
        for optimizer in self._optimizers:
            view = views[optimizer] if optimizer in views else WholeState(optimizer, self._world)
            view.held, view.is_whole = optimizer.state, False
            vars(optimizer)["state"] = view
        self._hides_shares = True


class WholeState(MutableMapping[Tensor, StateDict]):
    """A sharded `optimizer.state` as the script sees it. Its first use after a step gathers it.

    Every rank then makes the same edits, and each parameter's owner keeps those to its own.
    """

    __slots__ = ("_optimizer", "_world", "held", "is_whole")

    def __init__(self, optimizer: Optimizer, world: LockstepWorld) -> None:
        self._optimizer, self._world = optimizer, world
        self.held: State = optimizer.state
        self.is_whole = False

    def __getitem__(self, parameter: Tensor) -> StateDict:
        return self._whole()[parameter]

    def __setitem__(self, parameter: Tensor, state: StateDict) -> None:
        self._whole()[parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self._whole()[parameter]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._whole())

    def __len__(self) -> int:
        return len(self._whole())

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._whole()

    def get(self, parameter: Tensor, default: Batch = None) -> Batch:
        """Unlike the inherited one, it adds no empty state."""
        return self._whole().get(parameter, default)

    def __reduce__(self) -> tuple[object, ...]:
        return defaultdict, (dict, dict(self._whole()))

    def _whole(self) -> State:
        if not self.is_whole:
            held, parameters = self.held, parameters_of(self._optimizer)
            own = {number: held[p] for number, p in enumerate(parameters) if p in held}
            ranks = self._world.all_gather(copy_to_cpu(own))
            for number, state in sorted(pair for each in ranks for pair in each.items()):
                parameter = parameters[number]  # put last, so that the order is a plain loop's
                held[parameter] = held.pop(parameter, {}) or _beside(parameter, state)
            self.is_whole = True
        return self.held


def _beside(parameter: Tensor, state: StateDict) -> StateDict:
    """Torch keeps a step count on the host."""
    return nested.map_tensors(lambda t: t.to(parameter.device) if t.ndim else t, state)
