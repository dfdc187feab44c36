"""Operations that the stand-in needs and the CPU lacks, written from their definitions."""

import functools

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
NARROWED = ("linear", "conv2d", "matmul", "mm", "addmm", "bmm")
WIDENED = ("cross_entropy_loss", "mse_loss", "binary_cross_entropy_with_logits", "layer_norm")


def register_autocast(library, kind):
    """Is CUDA's autocast, for the operations that the tests' models use."""
    key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

    def cast(operation, narrows, *args, **kwargs):
        dtype = torch.get_autocast_dtype(kind) if narrows else torch.float32

        def convert(tensor):
            is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64
            return tensor.to(dtype) if is_cast else tensor

        with torch._C._ExcludeDispatchKeyGuard(key):
            return operation(*tree_map_only(torch.Tensor, convert, args), **kwargs)

    for name in (*NARROWED, *WIDENED):
        kernel = functools.partial(cast, getattr(aten, name).default, name in NARROWED)
        library.impl(name, kernel, "AutocastPrivateUse1")
    library.others = torch.library.Library("_", "IMPL")
    library.others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def register_recurrent_layers(library):
    """They go by way of the CPU, where autograd can follow them."""

    def detour(operation, *args):
        device = args[0].device
        result = operation(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), result)

    for name in ("gru", "lstm"):
        kernel = functools.partial(detour, getattr(aten, name).input)
        library.impl(f"{name}.input", kernel, "AutogradPrivateUse1")


def _others(tensor):
    return [axis for axis in range(tensor.ndim) if axis != 1]


def _by_channel(values, like):
    return values.view(1, -1, *[1] * (like.ndim - 2))


def _stats(inputs, eps):
    variance, mean = torch.var_mean(inputs, _others(inputs), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(inputs, means, inverses, running_mean, running_var, momentum, eps, counts):
    total, shares = counts.sum(), (counts / counts.sum())[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (inverses**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _normalize(inputs, weight, bias, mean, inverse, eps):
    weight, bias, mean, inverse = (_by_channel(t, inputs) for t in (weight, bias, mean, inverse))
    return (inputs - mean) * inverse * weight + bias


def _backward_sums(gradient, inputs, mean, inverse, weight, *_wanted):
    plain = gradient.sum(_others(inputs))
    centred = (gradient * (inputs - _by_channel(mean, inputs))).sum(_others(inputs))
    return plain, centred, centred * inverse, plain.clone()


def _backward(gradient, inputs, mean, inverse, weight, plain, centred, counts):
    rows = (mean, inverse, weight, plain / counts.sum(), centred / counts.sum())
    mean, inverse, weight, plain, centred = (_by_channel(row, inputs) for row in rows)
    return (gradient - plain - (inputs - mean) * inverse**2 * centred) * inverse * weight


def _convolution_backward(gradient, inputs, weight, *rest):
    return aten.convolution_backward(gradient, inputs, weight, [weight.shape[0]], *rest)


ON_CPU = {
    aten.convolution_overrideable.default: aten.convolution.default,
    aten.convolution_backward_overrideable.default: _convolution_backward,
    aten.batch_norm_stats.default: _stats,
    aten.batch_norm_gather_stats_with_counts.default: _gather_stats,
    aten.batch_norm_elemt.default: _normalize,
    aten.batch_norm_backward_reduce.default: _backward_sums,
    aten.batch_norm_backward_elemt.default: _backward,
}
