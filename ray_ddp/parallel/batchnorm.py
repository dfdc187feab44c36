"""BatchNorm over all ranks' samples, on any device.

Each call sums a few numbers for each channel, in the forward pass and again in the backward pass.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ray_ddp.errors import InputError
from ray_ddp.parallel.patching import replaced_forwards
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch
from ray_ddp.utils.stopwatch import Part

BatchNorm = nn.modules.batchnorm._BatchNorm
# Takes the layer, and the arguments of `batch_norm` but for `training`.
Normalize = Callable[..., Tensor]
NOT_REPLACED = contextlib.nullcontext()


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, BatchNorm)]


class _Intercept(TorchFunctionMode):
    """Replaces `batch_norm` in one layer's call, so that a subclass keeps its own forward."""

    def __init__(self, normalize: Normalize) -> None:
        super().__init__()
        self._normalize = normalize

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Batch] = (),
        kwargs: Mapping[str, Batch] | None = None,
    ) -> object:
        named = dict(kwargs or {})
        if func is functional.batch_norm and named.pop("training"):
            return self._normalize(*args, **named)
        return func(*args, **(kwargs or {}))


def forwards_with(
    normalize: Normalize, layers: Iterable[nn.Module], world: World | None = None
) -> dict[nn.Module, Callable[..., Batch]]:
    """Returns for each layer a forward in which `normalize` takes the batch's statistics."""

    @torch.compiler.disable
    def forward(layer: Batch, *args: Batch, **kwargs: Batch) -> Batch:
        own = type(layer).forward
        # torch's would use collectives of its own, and so would a subclass's in a larger world.
        is_synchronized = world and isinstance(layer, nn.SyncBatchNorm)
        with (
            world.alone() if world and is_synchronized else NOT_REPLACED,
            _Intercept(functools.partial(normalize, layer)),
        ):
            return (BatchNorm.forward if own is nn.SyncBatchNorm.forward else own)(
                layer, *args, **kwargs
            )

    return {layer: functools.partial(forward, layer) for layer in layers}


class SyncBatchNorm:
    """Has some layers normalize over the passes that the ranks take at the same time."""

    def __init__(self, layers: Sequence[nn.Module], world: World) -> None:
        self.layers, self.world = layers, world
        self._numbers = {layer: number for number, layer in enumerate(layers)}
        self._forwards = forwards_with(self._normalize, layers, world) if layers else {}
        self.counts = True  # is false in a dummy pass
        self.is_whole = False  # whether every rank has the whole batch

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """Synchronizes the layers in the block, which must span the backward pass too."""
        return replaced_forwards(self._forwards) if self.layers else NOT_REPLACED

    @contextlib.contextmanager
    def seeing(self, counts: bool = True, is_whole: bool = False) -> Iterator[None]:
        """Says what the layers are given in the block."""
        before, self.counts, self.is_whole = (self.counts, self.is_whole), counts, is_whole
        try:
            yield
        finally:
            self.counts, self.is_whole = before

    def _normalize(
        self,
        layer: nn.Module,
        inputs: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        total = _Total(None if self.is_whole else self.world, self._numbers[layer], self.counts)
        with torch.no_grad():
            mean, variance, count = _moments(total(_sums(inputs)))
            if running_mean is not None and running_var is not None:
                # Through `data`, as torch's kernel raises no version either.
                running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
                unbiased = variance * count / (count - 1).clamp(min=1)
                running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)
        wide = torch.promote_types(inputs.dtype, torch.float32)
        scale = torch.ones_like(mean, dtype=wide) if weight is None else weight.to(wide)
        shift = torch.zeros_like(scale) if bias is None else bias.to(wide)
        moments = mean.to(wide), variance.to(wide), count.to(wide)
        return _Normalize.apply(inputs, scale, shift, *moments, eps, total)


class _Total:
    """Sums one layer's numbers over the ranks that count."""

    def __init__(self, world: World | None, layer: int, counts: bool) -> None:
        self._world, self._layer, self.counts = world, layer, counts

    def __call__(self, own: Tensor) -> Tensor:
        if self._world is None:
            return own
        self._world.stopwatch.mark(Part.COMPUTE)
        try:
            total = self._world.all_reduce(own if self.counts else own * 0, tag=self._layer)
        except LookupError:
            raise InputError(
                "the workers' samples take different ways through the BatchNorm layers, whose "
                "statistics are summed over the workers. Add --micro-batch-size, with which each "
                "micro-batch has its own."
            ) from None
        self._world.stopwatch.mark(Part.NORMS)
        return total


def _sums(inputs: Tensor) -> Tensor:
    """Returns each channel's sum, then its sum of squares, then the number of values in one."""
    channels, wide = inputs.shape[1], torch.promote_types(inputs.dtype, torch.float32)
    moments = inputs.new_zeros(2, channels, dtype=wide)
    if count := inputs.numel() // channels:
        moments = torch.stack(torch.batch_norm_update_stats(inputs, moments[0], moments[1], 0.0))
    mean, variance = moments.double()
    return torch.cat([mean, variance.addcmul(mean, mean), mean.new_ones(1)]) * count


def _moments(sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean, squares = (sums[:-1] / sums[-1]).chunk(2)
    return mean, (squares - mean * mean).clamp(min=0), sums[-1]


class _Normalize(torch.autograd.Function):
    """Normalizes by the whole batch's moments, and differentiates through them."""

    @staticmethod
    def forward(context: Batch, *arguments: Batch) -> Tensor:
        inputs, scale, shift, mean, variance, _, context.eps, context.total = arguments
        context.save_for_backward(*arguments[:6])
        return functional.batch_norm(inputs, mean, variance, scale, shift, eps=context.eps)

    @staticmethod
    def backward(context: Batch, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, scale, shift, mean, variance, count = context.saved_tensors
        eps, total, unused = context.eps, context.total, [None] * 5
        if not total.counts:
            gradient = gradient * 0
        if torch.is_grad_enabled():
            return *_differentiable_gradients(gradient, inputs, scale, eps, total), *unused
        inverse = (variance + eps).rsqrt()
        of_scale = of_shift = torch.zeros_like(shift)
        if inputs.numel():
            _, of_scale, of_shift = torch.ops.aten.native_batch_norm_backward(
                gradient, inputs, scale, None, None, mean, inverse, True, eps, [False, True, True]
            )
        slope = scale * inverse
        sums = total(torch.stack([of_scale, of_shift])) * (slope * -total.counts / count)
        of_inputs = functional.batch_norm(inputs, mean, variance, sums[0], sums[1], eps=eps)
        return of_inputs.addcmul_(gradient, _by_channel(slope, inputs)), of_scale, of_shift, *unused


class _Summed(torch.autograd.Function):
    """Is `_Total` with a gradient."""

    @staticmethod
    def forward(context: Batch, own: Tensor, total: _Total) -> Tensor:
        context.total = total
        return total(own.clone())

    @staticmethod
    def backward(context: Batch, gradient: Tensor) -> tuple[Tensor, None]:
        return _Summed.apply(gradient, context.total) * context.total.counts, None


def _differentiable_gradients(
    gradient: Tensor, inputs: Tensor, scale: Tensor, eps: float, total: _Total
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of inputs, scale and shift, for a loss that differentiates them."""
    axes, wide, given = [0, *range(2, inputs.ndim)], inputs.double(), gradient.double()
    values = wide.new_full((1,), inputs.numel() // inputs.shape[1])
    own = torch.cat([wide.sum(axes), wide.square().sum(axes), values])
    mean, variance, count = _moments(_Summed.apply(own, total))
    inverse = (variance + eps).rsqrt()
    normal = (wide - _by_channel(mean, inputs)) * _by_channel(inverse, inputs)
    of_scale, of_shift = (given * normal).sum(axes), given.sum(axes)
    along, level = _Summed.apply(torch.stack([of_scale, of_shift]), total) * total.counts / count
    centred = given - _by_channel(level, inputs) - normal * _by_channel(along, inputs)
    of_inputs = centred * _by_channel(scale * inverse, inputs)
    return of_inputs.to(inputs.dtype), of_scale.to(scale.dtype), of_shift.to(scale.dtype)


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))
