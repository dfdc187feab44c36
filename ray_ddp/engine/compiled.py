"""--compile for a function that runs the model, whose backward pass is left to autograd."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ray_ddp.data import nested
from ray_ddp.data.cpu_fallback import is_helped
from ray_ddp.parallel.reducers.base import graph_of, storage_address
from ray_ddp.recipe import Batch
from ray_ddp.utils.logs import warn_once

# With eager's random numbers, dropout masks do not depend on --compile.
COMPILE_OPTIONS: dict[str, str | int | bool | Callable] = {"fallback_random": True}


def compiled(
    function: Callable[..., Batch], dynamic: bool | None, cut_bytes: int | None = None
) -> Callable[..., Batch]:
    """Returns the function under torch.compile, unless it needs CPU tensors copied for it.

    A graph gives all its gradients at once. With `cut_bytes` it is cut after so many bytes of
    parameters, as under stock DDP, so that their sum can begin during the backward pass.
    """
    if is_helped(function):
        warn_once("Note: --compile has no effect while the pass uses tensors on the CPU.")
        return function
    if cut_bytes is None:
        run = torch.compile(function, dynamic=dynamic, options=COMPILE_OPTIONS)
    else:
        run = torch.compile(function, dynamic=dynamic, backend=_in_pieces(cut_bytes))
    return functools.partial(_with_separate_gradients, run)


def _in_pieces(cut_bytes: int) -> Callable:
    from torch._dynamo.backends.distributed import DDPOptimizer
    from torch._inductor.compile_fx import compile_fx

    inductor = functools.partial(compile_fx, config_patches=COMPILE_OPTIONS)
    return DDPOptimizer(cut_bytes, inductor, first_bucket_cap=cut_bytes).compile_fn  # type: ignore[arg-type]


def _with_separate_gradients(run: Callable[..., Batch], /, *args: Batch, **kwargs: Batch) -> Batch:
    """A compiled graph may give two parameters one gradient's memory, which both then add to."""
    result = run(*args, **kwargs)
    # A split model's earlier calls have had their turn.
    earlier = {each.grad_fn for _, each in nested.tensors((args, kwargs))}
    for node in graph_of((each for _, each in nested.tensors(result)), until=earlier):
        if node.name() == "CompiledFunctionBackward":
            node.register_hook(_separated)
    return result


def _separated(gradients: Sequence[Tensor | None], _given: object) -> tuple[Tensor | None, ...]:
    own, seen = list(gradients), set()
    for number, gradient in enumerate(gradients):
        if gradient is not None and type(gradient) is Tensor and not gradient.is_sparse:
            if (memory := storage_address(gradient)) in seen:
                own[number] = gradient.clone()
            seen.add(memory)
    return tuple(own)
