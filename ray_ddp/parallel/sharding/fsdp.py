"""--shard full: each rank holds some rows of each weight, of its gradient and of its state."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ray_ddp.callback import StateDict
from ray_ddp.checkpoint.partial import LazyTensor, LocalShard, fetched
from ray_ddp.errors import InputError
from ray_ddp.parallel.buffers import differing_ranks
from ray_ddp.parallel.dtensors import as_stored, is_dtensor, local, own_rows
from ray_ddp.parallel.optimizers import parameters_of
from ray_ddp.parallel.reducers.base import GradientReducer, has_sparse_gradients
from ray_ddp.parallel.sharding.base import Sharded, holding, replace_parameters
from ray_ddp.parallel.sharding.casts import CastWatch, rounded_units
from ray_ddp.parallel.sharding.offload import offloading
from ray_ddp.parallel.sharding.passes import Fsdp, ShardedModel
from ray_ddp.parallel.sharding.separable import refuse_inseparable, watching
from ray_ddp.parallel.sharding.units import unfit_layers, units_of
from ray_ddp.parallel.sharding.whole import kept_whole
from ray_ddp.parallel.strategy import Trials
from ray_ddp.recipe import Batch
from ray_ddp.utils import paging
from ray_ddp.utils.device import is_gpu
from ray_ddp.utils.wording import some_of

NOTABLE_SHARE = 0.05  # of the weights, if they are not split
LARGE_UNIT_SHARE = 0.6
HAS_FSDP = torch.__version__ >= "2.14.dev0"  # 2.13 has the names, but has never been tried


class FullySharded(Sharded):
    """Until `split` the model is an ordinary one, on which the dry run works.

    Its large weights are then in files, and stay on the CPU.
    """

    requires_equal_passes = True
    _sharded: ShardedModel | None = None

    def check(self) -> None:
        if not HAS_FSDP:
            raise InputError(
                f"--shard full needs an FSDP that torch {torch.__version__} lacks. Install torch "
                "2.14, or use --shard optimizer."
            )
        if has_sparse_gradients(self.trained):
            raise InputError(
                "--shard full cannot split sparse gradients. Give the embeddings sparse=False, or "
                "use --shard optimizer."
            )
        refuse_inseparable(self.optimizers, by_rows=True)

    def _place(self, holders: Sequence[object]) -> None:
        self._whole = kept_whole(self.trained, holders)
        with self.on_trial():
            super()._place(holders)

    def on_trial(self) -> contextlib.AbstractContextManager[None]:
        device = self._world.device
        large = [p for p in self.model.parameters() if p not in self._whole and paging.is_large(p)]
        return offloading(self.model, large if is_gpu(device) else [], device)

    def choose_units(
        self,
        trials: Trials,
        written: Collection[str],
        reused: Collection[nn.Module],
        is_steered: bool,
    ) -> list[str]:
        for parameter, name in self._names.items():
            if name in written:
                self._whole[parameter] = "forward changes it"
        names = {self._names[parameter] for parameter in self._whole}
        whole = {p for name, p in self.trained.named_parameters() if name in names}
        casts = CastWatch(self.model)
        with self._world.alone():
            watched = ([functools.partial(_under, casts, run) for run in each] for each in trials)
            own = unfit_layers(self.model, whole, watched)
        own |= {name for name, layer in self.model.named_modules() if layer in reused}
        self._units = units_of(self.model, whole, set().union(*self._world.all_gather(own)))
        cast, exact = zip(*self._world.all_gather((casts.cast, casts.exact)), strict=True)
        self._cast = set() if is_steered else set[str]().union(*cast).difference(*exact)
        return list(self._notes())

    def _notes(self) -> Iterator[str]:
        sizes = {p: p.nbytes for p, name in self._names.items() if name.startswith("model.")}
        total, whole = sum(sizes.values()), [p for p in self._whole if p in sizes]
        if (share := sum(map(sizes.__getitem__, whole)) / total) > NOTABLE_SHARE:
            largest = max(whole, key=sizes.__getitem__)
            yield (
                f"Note: {share:.0%} of the weights stay whole on every worker. The largest is "
                f"{self._names[largest].removeprefix('model.')}, since {self._whole[largest]}."
            )
        inside = tuple(f"model.{unit}." for unit in self._units)
        rest = [p for p in sizes if p not in self._whole and not self._names[p].startswith(inside)]
        if (share := sum(map(sizes.__getitem__, rest)) / total) > LARGE_UNIT_SHARE:
            rest.sort(key=sizes.__getitem__, reverse=True)
            largest_names = some_of(self._names[p].removeprefix("model.") for p in rest)
            yield (
                f"Note: each pass gathers {share:.0%} of the weights at once ({largest_names}), "
                "since they are tied, used outside their own layer's call, or not in every pass."
            )

    def split(self) -> None:
        device = self._world.device
        for tensor in (*self._whole, *self.trained.buffers()):
            if tensor.is_cpu and paging.is_large(tensor):
                tensor.data = tensor.data.to(device, copy=True)  # out of its file
        if self._channels_last:
            for layer in self.model.modules():
                if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                    layer.register_forward_hook(_as_channels_last)
        rounded = dict(rounded_units(self.model, self._units, self._whole, self._cast))
        whole = {*self._whole, *(p for exact in rounded.values() for p in exact)}
        self._sharded = ShardedModel(self.model, self._units, rounded, whole, self._world)
        now = dict(self.trained.named_parameters())
        new: dict[Tensor, Tensor] = {old: now[name] for old, name in self._names.items()}
        for optimizer in self.optimizers.named.values():
            replace_parameters(optimizer, new)
            for parameter, state in optimizer.state.items():  # some make it at once
                state.update(self.share_of(parameter, state))
        self._frozen_at_start = [new[parameter] for parameter in self._frozen_at_start]
        self._names = {new[old]: name for old, name in self._names.items()}
        self._parameters, self.reducer = list(self._names), self._new_reducer()
        self._tables = set()

    def _new_reducer(self) -> GradientReducer:
        if self._sharded is None:
            return GradientReducer(self.trained, self._world)
        return Fsdp(self.trained, self._sharded, self._world)

    def micro_batch(self) -> contextlib.AbstractContextManager[Callable[..., Batch]]:
        return self._sharded.micro_batch() if self._sharded else super().micro_batch()

    def in_callback(self) -> contextlib.AbstractContextManager[None]:
        return self._sharded.in_callback() if self._sharded else contextlib.nullcontext()

    def clip_grad_norm(self, parameters: Sequence[Tensor], max_norm: float | None) -> Tensor:
        gradients = [p.grad for p in parameters if p.grad is not None]
        counted = [local(g) for g in gradients if is_dtensor(g) or self._world.rank == 0]
        squares = torch.zeros((), dtype=torch.float64, device=self._world.device)
        if counted:
            squares += torch.stack(torch._foreach_norm(counted)).double().square().sum()
        norm = self._world.all_reduce(squares).sqrt()
        if max_norm and gradients:
            factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            torch._foreach_mul_(list(map(local, gradients)), factor)
        return norm

    def unscale(self, scaler: torch.amp.GradScaler, optimizer: Optimizer) -> None:
        """An overflow in any rank's rows must make all ranks skip the step."""
        with self.updating([optimizer]):
            held = [p.grad for p in parameters_of(optimizer) if p.grad is not None]
            overflows = torch.stack([each.isfinite().all().logical_not() for each in held]).sum()
            witness = torch.zeros((), device=self._world.device)
            witness.grad = witness.masked_fill(self._world.all_reduce(overflows) > 0, torch.inf)
            optimizer.param_groups[-1]["params"].append(witness)
            scaler.unscale_(optimizer)
            optimizer.param_groups[-1]["params"].pop()

    @contextlib.contextmanager
    def updating(self, optimizers: Sequence[Optimizer], steps: bool = True) -> Iterator[None]:
        """The optimizers get plain tensors, so any kernel of theirs works, and as fast."""
        rows: dict[Tensor, Tensor] = {}
        for parameter in (p for each in optimizers for p in parameters_of(each) if is_dtensor(p)):
            own = rows[parameter] = nn.Parameter(local(parameter), parameter.requires_grad)
            own.grad = None if parameter.grad is None else local(parameter.grad)
        with contextlib.ExitStack() as stack:
            for optimizer in optimizers:
                stack.enter_context(holding(optimizer, rows))
            with watching(optimizers, set(rows.values()), True, self._world, self._allow_inexact):
                yield

    def differing_ranks(self) -> list[int]:
        whole = [parameter for parameter in self._parameters if not is_dtensor(parameter)]
        return differing_ranks(whole, self._world)

    def as_stored(self, own: Tensor, like: Tensor) -> Tensor | LocalShard:
        return as_stored(own, like)

    def stored(self, parameter: Tensor, state: StateDict) -> StateDict:
        if not is_dtensor(parameter):
            return state
        shape = local(parameter).shape
        for key, value in state.items():
            if _has_rows(value) and value.shape != shape:
                raise InputError(
                    f"--shard full cannot split the optimizer's {key!r}, which has not the shape "
                    f"of {self._names[parameter]}. Use --shard optimizer."
                )
        return {k: as_stored(v, parameter) if _has_rows(v) else v for k, v in state.items()}

    def share_of(self, parameter: Tensor, state: StateDict) -> StateDict:
        if not is_dtensor(parameter):
            return fetched(state)
        form = torch.contiguous_format
        return {
            key: own_rows(value, parameter).to(parameter.device, copy=True, memory_format=form)
            if _has_rows(value)
            else value
            for key, value in state.items()
        }


def _under(watch: CastWatch, run_pass: Callable[[], object]) -> object:
    with watch:
        return run_pass()


def _has_rows(value: object) -> bool:
    return isinstance(value, LazyTensor) or (isinstance(value, Tensor) and value.ndim > 0)


def _as_channels_last(_layer: nn.Module, _inputs: object, outputs: Tensor) -> Tensor:
    """Is what weights of that layout give, which FSDP cannot hold. Dropout's masks go by it."""
    return outputs.contiguous(memory_format=torch.channels_last) if outputs.ndim == 4 else outputs
