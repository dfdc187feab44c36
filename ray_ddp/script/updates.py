"""A script's optimizers on several workers: fused steps, and under --shard a share of the state."""

import contextlib
import functools
import logging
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
from ray_ddp.parallel.sharding.base import Sharded
from ray_ddp.parallel.strategy import Replicated
from ray_ddp.recipe import Batch
from ray_ddp.utils.patching import patched

logger = logging.getLogger(__name__)
State = defaultdict[Tensor, StateDict]


class Updates:
    """Takes the optimizers' steps while `installed`, and is their part of a checkpoint.

    An optimizer is sharded for as long as its `state` is a `Share`, which the script cannot use
    without making it whole. From then on every rank takes that optimizer's whole step.
    """

    def __init__(self, strategy: Replicated, world: LockstepWorld) -> None:
        self._strategy, self._world = strategy, world
        self._optimizers = list(dict.fromkeys(strategy.optimizers.named.values()))
        self._stored = strategy.optimizer_state()
        self._shares: dict[Optimizer, Share] = {}
        self._has_noted = False

    def state_dict(self) -> StateDict:
        strategy = self._strategy
        with contextlib.ExitStack() as stack:
            for optimizer in self._shares:
                assert isinstance(strategy, Sharded)
                own = {p: s for p, s in held_state(optimizer).items() if strategy.share_of(p, s)}
                stack.enter_context(patched(optimizer, "state", own))
            for optimizer in self._optimizers:
                _refuse_removed_parameters(optimizer)
            return self._stored.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        for optimizer in self._shares:
            optimizer.state = held_state(optimizer)
        self._stored.load_state_dict(state)
        for share in self._shares.values():
            share.stand_in()

    def move_states(self) -> None:
        """Takes what an optimizer holds before its first step to its parameters' new device."""
        for optimizer in self._optimizers:
            for parameter in parameters_of(optimizer):
                if state := optimizer.state.get(parameter):
                    state.update(_beside(parameter, state))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Has each `step` use its fused kernel, and under --shard update only this rank's share.

        One worker keeps the script's own kernels, and so its bits.
        """
        with contextlib.ExitStack() as stack:
            for optimizer in self._optimizers if self._world.size > 1 else ():
                stack.enter_context(patched(optimizer, "step", self._step_of(optimizer)))
                if self._strategy.is_sharded:
                    stack.enter_context(self._sharded(optimizer))
            yield

    def _step_of(self, optimizer: Optimizer) -> Callable[..., object]:
        own, strategy, world = optimizer.step, self._strategy, self._world

        @functools.wraps(own)
        def step(*args: Batch, **kwargs: Batch) -> object:
            has_closure = any((*args, *kwargs.values()))
            if not isinstance(optimizer.state, Share):
                self._note_whole()
                with contextlib.nullcontext() if has_closure else fusing(optimizer):
                    return own(*args, **kwargs)
            if has_closure:
                raise InputError("--shard cannot split a step that takes a closure. Drop one.")
            world.meet()
            with (
                patched(optimizer, "state", held_state(optimizer)),
                patched(optimizer, "step", own),  # which the strategy may watch
                world.together(),
                strategy.updating([optimizer]),
                fusing(optimizer, world.all_gather_small),
            ):
                return optimizer.step()

        return step

    @contextlib.contextmanager
    def _sharded(self, optimizer: Optimizer) -> Iterator[None]:
        """The script's own `state_dict` gathers copies on the host, and leaves the shares be."""
        save = optimizer.state_dict

        def state_dict() -> StateDict:
            if not isinstance(optimizer.state, Share):
                return save()
            with patched(optimizer, "state", held_state(optimizer)):
                state = save()
            return state | {"state": _gathered(state["state"], self._world)}

        self._shares[optimizer] = Share(optimizer, self._world)
        try:
            with patched(optimizer, "state_dict", state_dict):
                yield
        finally:
            optimizer.state = held_state(optimizer)
            del self._shares[optimizer]

    def _note_whole(self) -> None:
        if self._shares and not self._has_noted and self._world.rank == 0:
            self._has_noted = True
            logger.info(
                "Note: the script has used or replaced an optimizer's state, so every worker now "
                "holds all of that. To only read it, call optimizer.state_dict()."
            )


class Share(MutableMapping[Tensor, StateDict]):
    """Stands in for a sharded `optimizer.state`. Its first use puts the whole state back."""

    __slots__ = ("_is_whole", "_optimizer", "_world", "held")

    def __init__(self, optimizer: Optimizer, world: LockstepWorld) -> None:
        self._optimizer, self._world = optimizer, world
        self.stand_in()

    def stand_in(self) -> None:
        """Takes the place of the optimizer's state, which has only this rank's share."""
        self.held: State = self._optimizer.state
        vars(self._optimizer)["state"], self._is_whole = self, False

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
        if not self._is_whole:
            held, parameters = self.held, parameters_of(self._optimizer)
            own = {number: held[p] for number, p in enumerate(parameters) if p in held}
            for number, state in _gathered(own, self._world).items():
                parameter = parameters[number]  # put last, so that the order is a plain loop's
                held[parameter] = held.pop(parameter, {}) or _beside(parameter, state)
            self._is_whole = True
            if vars(self._optimizer)["state"] is self:
                self._optimizer.state = held
        return self.held


def held_state(optimizer: Optimizer) -> State:
    """Returns what this rank has of the optimizer's state."""
    state: State | Share = optimizer.state
    return state.held if isinstance(state, Share) else state


def _gathered(own: dict[int, StateDict], world: LockstepWorld) -> dict[int, StateDict]:
    """Returns all ranks' states on the host, by the number of their parameter."""
    place = f"{world.place and world.place()} (where --shard gathers the optimizer's state)"
    with patched(world, "place", lambda: place):
        ranks = world.all_gather(copy_to_cpu(own))
    return dict(sorted(pair for each in ranks for pair in each.items()))


def _refuse_removed_parameters(optimizer: Optimizer) -> None:
    if {key for key in optimizer.state if isinstance(key, Tensor)} - set(parameters_of(optimizer)):
        raise InputError(
            f"{type(optimizer).__name__} has state for a parameter that was taken out of its "
            "groups, and torch cannot save that. Leave the parameter in and call "
            "requires_grad_(False) on it, or add `del optimizer.state[parameter]`."
        )


def _beside(parameter: Tensor, state: StateDict) -> StateDict:
    """Torch keeps a step count on the host."""
    return nested.map_tensors(lambda t: t.to(parameter.device) if t.ndim else t, state)
