"""The objects that a script has given to `start`, and their parts of the state."""

import dataclasses
import functools
import sys
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DistributedSampler

from ray_ddp.callback import StateDict, Stateful
from ray_ddp.checkpoint.formats.v1 import States
from ray_ddp.checkpoint.identity import describe_model, describe_optimizers
from ray_ddp.checkpoint.partial import fetched
from ray_ddp.checkpoint.weights import make_room_for
from ray_ddp.config import Config
from ray_ddp.data import nested
from ray_ddp.engine.modes import Freezing
from ray_ddp.errors import InputError, TrainingError
from ray_ddp.parallel.buffers import differing_ranks
from ray_ddp.parallel.lockstep import LockstepWorld
from ray_ddp.parallel.optimizers import Optimizers, Wrapped
from ray_ddp.parallel.sharding.zero import ShardedOptimizer
from ray_ddp.parallel.strategy import Replicated
from ray_ddp.parallel.trained import Extras
from ray_ddp.script.updates import Updates
from ray_ddp.store.run import Document
from ray_ddp.utils.device import is_gpu
from ray_ddp.utils.reachable import is_users_file, walk

SCHEDULERS = (LRScheduler, ReduceLROnPlateau)
DRIFT = 1e-3  # of a weight's norm, by which kernels that round differently may move it
WITHOUT_DDP = (
    "ray_ddp shares the work out by itself. Take out init_process_group, DistributedDataParallel, "
    "DistributedSampler and any all_reduce, and give the loader the batch size of all workers "
    "together."
)


class Registry:
    """Every rank must make the same calls. Raises InputError for what it cannot hold."""

    def __init__(self, named: Mapping[str, object], config: Config, world: LockstepWorld) -> None:
        self.named = {name: each for name, each in named.items() if each is not None}
        self._world = world
        for name, each in self.named.items():
            _check(name, each)
        self.modules = {n: each for n, each in self.named.items() if isinstance(each, nn.Module)}
        # Under torch.compile's wrapper the weights would have other names.
        self._plain = {n: getattr(each, "_orig_mod", each) for n, each in self.modules.items()}
        held = nn.Module()
        held._modules.update(self.modules)
        if not (devices := {parameter.device for parameter in held.parameters()}):
            raise InputError("ray_ddp.start needs the model: ray_ddp.start(model=model, ...).")
        if any(map(is_gpu, devices)) and not is_gpu(world.device):
            raise InputError("the script has put its model on a GPU. Add --use-gpu.")
        self.moves_batches = not any(map(is_gpu, devices)) and is_gpu(world.device)
        optimizers = _Optimizers({n: o for n, o in self.named.items() if isinstance(o, Optimizer)})
        # It sums nothing, since the script's own backward passes do.
        settings = dataclasses.replace(config, shard="none", sync="none", precision="native")
        kind = Replicated if config.shard == "none" else ShardedOptimizer
        self.strategy = kind(held, None, lambda _: optimizers, settings, False, world)
        self.strategy.check()
        self.trained, self.optimizers = self.strategy.trained, optimizers
        self.updates = Updates(self.strategy, world)
        tensors = (each for each in self.named.values() if isinstance(each, Tensor))
        self.trained.adopt(dict.fromkeys([*optimizers.parameters(), *tensors]), world.device)
        if self.moves_batches:
            self.updates.move_states()
        # A wrapper saves what it holds, but a scheduler does not save its optimizer.
        self._covered = {
            id(each)
            for root in self.named.values()
            for each in walk([root], into_libraries=True, into_code=False)
            if not (isinstance(each, Optimizer) and "Scheduler" in str(type(root).__mro__))
        }

    @functools.cached_property
    def model(self) -> nn.Module:
        """What becomes model.pt: the module of that name, or the only one, or else all of them."""
        if "model" in self._plain or len(self._plain) == 1:
            return self._plain.get("model", next(iter(self._plain.values())))
        return _together(self._plain)

    @functools.cached_property
    def _others(self) -> nn.Module:
        inside = set(self.model.modules())
        return _together({name: each for name, each in self._plain.items() if each not in inside})

    def describe(self) -> Document:
        """Returns the sections of config.json that a resume compares."""
        schedules = {
            f"{name} {key}": repr(value)
            for name, each in self.named.items()
            if isinstance(each, SCHEDULERS)
            for key, value in vars(each).items()
            if type(value) in (int, float, str) and not key.startswith("_")
        }
        optimizers = describe_optimizers(self.optimizers.named) | schedules
        names = dict.fromkeys(self.named, "registered")
        return describe_model(_together(self._plain)) | {"optimizer": optimizers | names}

    def parts(self) -> dict[str, Stateful]:
        """Returns them in the order in which they are restored."""
        parts: dict[str, Stateful] = {
            "model": _Weights(self.model, self.strategy),
            "modules": _Weights(self._others),
            "extras": Extras(self.trained),
            "freezing": _Freezing(self.strategy),
            "optimizer": self.updates,
            "wrapped_optimizers": Wrapped(self.optimizers),
            "buffers": self.strategy.buffers,
            "gradients": _Gradients(self.trained),
        }
        for name, each in self.named.items():
            if not isinstance(each, nn.Module | Optimizer | Tensor):
                parts[f"the script's {name}"] = OnDevices(each, self._world.device)  # type: ignore[arg-type]
        return parts

    def refuse_unregistered(self, name: str, value: object) -> None:
        """Raises InputError if this is a module, an optimizer or a scheduler that it lacks."""
        if isinstance(value, DistributedDataParallel | DistributedSampler):
            raise InputError(f"{name} is a {type(value).__name__}. {WITHOUT_DDP}")
        if isinstance(value, nn.Module):
            is_missing = not set(value.parameters()) <= set(self.trained.parameters())
        else:
            is_missing = (
                isinstance(value, (Optimizer, *SCHEDULERS)) and id(value) not in self._covered
            )
        if is_missing:
            word = name.rpartition(".")[2]
            word = word if word.isidentifier() else "other"
            raise InputError(
                f"the loop uses {name} ({type(value).__name__}), which is not registered, and so "
                f"would not be saved. Make it before the run starts, and add it: "
                f"ray_ddp.start(..., {word}={word})."
            )

    def hooks(self) -> set[int]:
        """Returns a number for each hook of the user's or of torch's that the objects have now."""
        holders = *self.trained.modules(), *self.optimizers.named.values()
        tables = [
            t for each in holders for name, t in vars(each).items() if name.endswith("_hooks")
        ]
        for parameter in self.trained.parameters():
            tables += [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
        held = (
            pair for table in tables if table and isinstance(table, dict) for pair in table.items()
        )
        return {number for number, hook in held if not _is_librarys(hook)}

    def fits(self, states: States) -> bool:
        """Is false while the script has yet to add a group or a mask that the states have."""
        names: dict[Tensor, str] = {p: name for name, p in self.trained.named_parameters()}
        own = self.model.state_dict().keys(), self._others.state_dict().keys()
        has_weights = own == (states["model"].keys(), states.get("modules", {}).keys())
        return has_weights and states["freezing"]["groups"] == self.optimizers.grouping(names)

    def marks_of_training(self) -> list[object]:
        """Returns what differs after a backward pass or an update."""
        parameters = self.trained.parameters()
        return [(p._version, p.grad is None or (id(p.grad), p.grad._version)) for p in parameters]

    def require_same_weights(self, step: int) -> None:
        """Evens out rounding. Raises TrainingError if the ranks' weights differ by more."""
        world, parameters = self._world, list(self.trained.parameters())
        self.strategy.buffers.share()
        if not (ranks := differing_ranks(parameters, world)):
            return
        norms = torch.stack([p.detach().norm().double() for p in parameters])
        first, *others = world.all_gather(norms.cpu())
        is_alike = all(torch.allclose(first, each, rtol=DRIFT) for each in others)
        if not (is_alike and (is_gpu(world.device) or not world.local)):
            raise TrainingError(
                f"at step {step:,} the weights of rank {ranks[0]} differ from rank 0's. Each "
                "worker runs the same loop, so no update may depend on the rank or the clock."
            )
        world.broadcast_tensors(parameters)


class OnDevices:
    """A part whose tensors come back to the kind of device that they were on."""

    def __init__(self, part: Stateful, device: torch.device) -> None:
        self._part, self._device = part, device

    def state_dict(self) -> StateDict:
        state = self._part.state_dict()
        return {"state": state, "on_cpu": [each.is_cpu for _, each in nested.tensors(state)]}

    def load_state_dict(self, state: StateDict) -> None:
        on_cpu, own = iter(state["on_cpu"]), state["state"]
        if not all(state["on_cpu"]):
            own = nested.map_tensors(lambda t: t if next(on_cpu) else t.to(self._device), own)
        if own:
            self._part.load_state_dict(own)


class _Optimizers(Optimizers):
    def state_dict(self) -> StateDict:
        """Is this rank's share, also where the script's own call would gather."""
        return {name: type(each).state_dict(each) for name, each in self.named.items()}

    def hold(self, unfrozen: Mapping[str, Tensor]) -> None:
        """The script alone says what its optimizers hold."""


class _Freezing(Freezing):
    def state_dict(self) -> StateDict:
        return self._now()


class _Weights:
    def __init__(self, module: nn.Module, sharing: Replicated | None = None) -> None:
        self._module, self._sharing = module, sharing

    def state_dict(self) -> StateDict:
        if self._sharing and self._sharing.is_sharded:
            return self._sharing.weights_of(self._module)
        state = self._module.state_dict(keep_vars=True)
        plain = {id(each): each.detach() for each in state.values() if isinstance(each, Tensor)}
        state.update({name: plain.get(id(each), each) for name, each in state.items()})
        return state

    def load_state_dict(self, state: StateDict) -> None:
        make_room_for(self._module, state := fetched(state))
        self._module.load_state_dict(state)


class _Gradients:
    """A loop that accumulates may be saved between two updates."""

    def __init__(self, trained: nn.Module) -> None:
        self._trained = trained

    def state_dict(self) -> StateDict:
        named = self._trained.named_parameters()
        return {"held": {name: p.grad.detach() for name, p in named if p.grad is not None}}

    def load_state_dict(self, state: StateDict) -> None:
        for name, parameter in self._trained.named_parameters():
            held = state["held"].get(name)
            if held is None or held.is_sparse:
                parameter.grad = held if held is None else held.to(parameter.device)
            else:
                parameter.grad = torch.empty_like(parameter).copy_(held)


def _is_librarys(hook: object) -> bool:
    """Such a hook is made again as it is needed."""
    home = str(getattr(getattr(hook, "func", hook), "__module__", ""))
    file = getattr(sys.modules.get(home), "__file__", None) or ""
    return not (is_users_file(file) or home.partition(".")[0] == "torch")


def _together(modules: Mapping[str, nn.Module]) -> nn.Module:
    holder = nn.Module()
    holder._modules.update(modules)
    return holder


def _check(name: str, value: object) -> None:
    if isinstance(value, nn.Module):
        if any(isinstance(each, DistributedDataParallel) for each in value.modules()):
            raise InputError(f"{name} is a DistributedDataParallel. {WITHOUT_DDP}")
        if any(map(nn.parameter.is_lazy, value.parameters())):
            raise InputError(f"{name} has lazy layers. Call it on a sample before ray_ddp.start.")
    methods = (getattr(value, method, None) for method in ("state_dict", "load_state_dict"))
    if not (isinstance(value, Tensor) or all(map(callable, methods))):
        raise InputError(
            f"ray_ddp.start takes tensors and objects with a state_dict, and {name} is a "
            f"{type(value).__name__}. Leave it out: the loop's variables are saved anyway. The "
            "run's settings are flags of `python -m ray_ddp.train --script`."
        )
