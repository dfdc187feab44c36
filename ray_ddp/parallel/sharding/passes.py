"""The forward and backward passes of a model under FSDP2, as a reducer."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from ray_ddp.data import nested
from ray_ddp.errors import InputError
from ray_ddp.parallel.dtensors import is_dtensor, local
from ray_ddp.parallel.patching import EngineHook
from ray_ddp.parallel.reducers.base import GradientReducer
from ray_ddp.parallel.sharding.collectives import Agreement, AllGather, ReduceScatter
from ray_ddp.parallel.sharding.gathering import Gathering
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch
from ray_ddp.utils.device import storage_address

Value = TypeVar("Value")


class _Root(nn.Module):
    """Its call spans a whole pass, so a recipe may use the model's parts in any way."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], Value]) -> Value:
        result = run()
        # FSDP is about to free its whole weights, and a pass may have returned one.
        freed = {storage_address(p) for p in self.model.parameters() if not is_dtensor(p)}

        def is_freed(tensor: Tensor) -> bool:
            return tensor.layout is torch.strided and storage_address(tensor) in freed

        if not any(is_freed(tensor) for _, tensor in nested.tensors(result)):
            return result
        return nested.map_tensors(lambda t: t.clone() if is_freed(t) else t, result)


class ShardedModel:
    """Applies FSDP2 to the model, in place. Every rank must make the same calls."""

    def __init__(
        self,
        model: nn.Module,
        units: Sequence[str],
        rounded: Collection[str],
        kept_whole: Collection[Tensor],
        world: World,
    ) -> None:
        """Under autocast, the `rounded` units are gathered in its type."""
        self._rounded, self.rounded_bytes = rounded, 0
        group, self._root = dist.group.WORLD, _Root(model)
        assert group is not None
        mesh = DeviceMesh.from_group(group, world.device.type)
        self._agreement = Agreement(world, group)
        self._end = self._agreement.code_for("ends a pass")
        self._idle = self._agreement.code_for("does not run the model")
        self._reads = self._agreement.code_for("reads a weight")
        self._depth, self._units = 0, list[FSDPModule]()
        self._gathered: dict[Tensor, Tensor] = {}  # FSDP's whole copy of each split parameter
        self._names: dict[Tensor, str] = {}
        self._versions: dict[Tensor, int] = {}
        self.on_gradient: Callable[[Tensor], None] = lambda parameter: None
        for name in [*units, ""]:
            self._split(model.get_submodule(name) if name else self._root, name, mesh, kept_whole)
        # By this mark transformers turns LayerDrop off. Its generate() needs it, to stay in step.
        for layer in (each for each in model.modules() if not hasattr(each, "generate")):
            vars(layer).pop("_is_fsdp_managed_module", None)
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        inside = {layer for name in units for layer in model.get_submodule(name).modules()}
        for layer in (each for each in model.modules() if each not in inside):
            if not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_pre_hook(self._enter, prepend=True)
                layer.register_forward_hook(self._leave, always_call=True)
        with self.micro_batch() as run:
            run(list)  # FSDP takes the first module that is called for the root

    @contextlib.contextmanager
    def micro_batch(self) -> Iterator[Callable[..., Batch]]:
        """Is `Strategy.micro_batch`."""
        depth, self._depth = self._depth, self._depth + 1
        try:
            yield lambda function, *arguments: self._root(functools.partial(function, *arguments))
        except Exception:  # which the check survives
            self._units[-1].reset_iter_state()
            self._gathered.clear()
            raise
        finally:
            self._depth = depth
        self._agreement.require(self._end)
        for unit in self._units:
            unit.reshard()
        for whole, own in self._gathered.items():
            whole.grad = None  # which a validation step may have left, where FSDP sums nothing
            if whole._version != self._versions[whole]:
                self._refuse(own, "changed")
            if own.requires_grad != whole.requires_grad:
                self._refuse(own, "froze or unfroze")
        self._gathered.clear()

    @contextlib.contextmanager
    def in_callback(self) -> Iterator[None]:
        with Gathering(functools.partial(self._agreement.require, self._reads)):
            yield
        self._agreement.require(self._idle)
        for parameter in filter(is_dtensor, self._names):
            if parameter._backward_hooks:
                raise InputError(
                    f"a callback has given {self._names[parameter]} a hook, which FSDP would "
                    "ignore. Add it in model()."
                )

    def _refuse(self, parameter: Tensor, verb: str) -> None:
        raise InputError(
            f"forward {verb} {self._names[parameter]}, of which it has only a copy under --shard "
            "full. Do that in a callback, or use --shard optimizer."
        )

    def _split(
        self, layer: nn.Module, name: str, mesh: DeviceMesh, kept_whole: Collection[Tensor]
    ) -> None:
        places = [
            (owner, key)
            for owner in layer.modules()
            for key, parameter in owner.named_parameters(recurse=False)
            if not is_dtensor(parameter) and parameter not in kept_whole
        ]
        for owner, key in places:
            owner.get_parameter(key).data = owner.get_parameter(key).data.contiguous()
        if name:
            layer.register_forward_hook(_own_outputs)
        unit = fully_shard(layer, mesh=mesh, ignored_params=set(kept_whole))  # type: ignore[arg-type]
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        shown = name or "the model"
        gather = AllGather(self._agreement, f"runs {shown}")
        unit.set_custom_all_gather(gather)  # type: ignore[arg-type]
        if name in self._rounded:
            follow = functools.partial(gather.follow_autocast, mesh.device_type)
            layer.register_forward_pre_hook(functools.partial(_before, follow), prepend=True)
            self.rounded_bytes += sum(4 * owner.get_parameter(key).numel() for owner, key in places)
        unit.set_custom_reduce_scatter(ReduceScatter(self._agreement, f"sums {shown}"))  # type: ignore[arg-type]
        split = [(owner, key, owner.get_parameter(key)) for owner, key in places]
        layer.register_forward_pre_hook(functools.partial(self._watch, split))
        self._units.append(unit)

    def _watch(self, places: Sequence[tuple[nn.Module, str, Tensor]], *_call: object) -> None:
        for owner, key, own in places if self._depth else ():
            if (whole := owner.get_parameter(key)) not in self._gathered:
                self._gathered[whole], self._versions[whole] = own, whole._version
            if whole.requires_grad and not whole._post_accumulate_grad_hooks:
                noting = functools.partial(_note, weakref.ref(self), weakref.ref(own))
                whole.register_post_accumulate_grad_hook(noting)

    def _enter(self, *_call: object) -> None:
        """Lets a callback call the model, which it does outside any pass."""
        if not self._depth:
            self._units[-1].unshard()
        self._depth += 1

    def _leave(self, *_call: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._gathered.clear()
            self._units[-1].reshard()


def _before(action: Callable[[], None], *_call: object) -> None:
    action()


def _note(
    model: Callable[[], ShardedModel | None], own: Callable[[], Tensor | None], _whole: Tensor
) -> None:
    """Takes weak references, since the garbage collector finds no cycle through such a hook."""
    if (sharded := model()) and (parameter := own()) is not None:
        sharded.on_gradient(parameter)


def _own_outputs(_layer: nn.Module, _inputs: object, outputs: Batch) -> Batch:
    """A view would lose FSDP's hook at its first change in place, as by ReLU(inplace=True)."""
    torch.clear_autocast_cache()  # which would keep every unit's weights, in half precision
    if not any(_is_view(tensor) for _, tensor in nested.tensors(outputs)):
        return None
    return nested.map_tensors(
        lambda tensor: tensor.clone() if _is_view(tensor) else tensor, outputs
    )


def _is_view(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor._base is not None


class Fsdp(GradientReducer):
    """FSDP sums the split parameters' gradients in each backward pass, and `finish` the others'."""

    name = "fsdp"
    adds_passes_in_place = False

    def __init__(self, trained: nn.Module, model: ShardedModel, world: World) -> None:
        super().__init__(trained, world)
        self._model, self._used, self._reached = model, set[Tensor](), set[Tensor]()
        model.on_gradient = self._reached.add
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(
                EngineHook(functools.partial(_note, weakref.ref(model), weakref.ref(parameter)))
            )
            for parameter in self.parameters
            if not is_dtensor(parameter)
        ]

    def backward(self, loss: Tensor | None, last: bool, slot: int | None) -> None:
        if loss is not None:
            self._reached.clear()
            loss.backward()
            self._used |= self._reached

    def backward_without_effect(self, loss: Tensor) -> None:
        loss.backward()  # FSDP's sums hang on the parameters' hooks

    def finish(self, flag: bool) -> bool:
        own = [parameter in self._used for parameter in self.parameters]
        ranks, flags = zip(*self.world.all_gather_small((own, flag)), strict=True)
        self._used = set()
        for parameter, *used in zip(self.parameters, *ranks, strict=True):
            if not any(used):
                parameter.grad = None  # in place of FSDP's zeros, so that it gets no update
            elif not is_dtensor(parameter):
                self._sum_whole(parameter)
        return any(flags)

    def _sum_whole(self, parameter: Tensor) -> None:
        own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad = torch.empty_like(parameter).copy_(self.world.all_reduce(own))

    def scale(self, factor: float | Tensor) -> None:
        if gradients := [local(p.grad) for p in self.parameters if p.grad is not None]:
            torch._foreach_mul_(gradients, factor)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def bytes_per_step(self) -> int:
        """Of one pass: two all-gathers and a reduce-scatter."""
        size, saved = self.world.size, min(self._model.rounded_bytes, self.gradient_bytes)
        return round((3 * self.gradient_bytes - saved) * (size - 1) / size)
