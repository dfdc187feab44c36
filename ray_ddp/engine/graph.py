"""--compile: a micro-batch's forward pass, loss, metrics and backward pass as one graph.

The graph has fixed shapes and reads nothing back from the device, so a CUDA graph could replay it.
torch's guards notice when the Python code would now do something else, and compile it again.
"""

import types
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ray_ddp.data import nested
from ray_ddp.data.seeding import bookmark
from ray_ddp.engine.objective import COMPILE_OPTIONS, Combine, Objective, StepOutput
from ray_ddp.errors import RayDDPError
from ray_ddp.recipe import Batch
from ray_ddp.utils.logs import warn_once
from ray_ddp.utils.snapshot import unchanged

# Of a gradient's norm. It finds a wrong graph, and lets a ReLU that rounding has tipped pass.
TOLERANCE, HALF_TOLERANCE = 0.02, 0.2

Gradients = Sequence[Tensor | None]


class Passed(NamedTuple):
    output: StepOutput
    gradients: Gradients | None = None  # None: the backward pass is still to come


class _Unlike(Exception):
    """The graph does not give what the plain pass gives."""


class StepGraph:
    """Compiles at its first call, and compares the result with a plain pass.

    `roots` are the recipe's functions and Modules, on which that comparison leaves no trace.
    Only steps of `batch_size` samples are worth a graph.
    """

    def __init__(
        self, objective: Objective, roots: Sequence[object], batch_size: int, is_half: bool
    ) -> None:
        self._objective, self._roots, self._batch_size = objective, roots, batch_size
        self._tolerance = HALF_TOLERANCE if is_half else TOLERANCE
        # torch counts recompilations by code object, and another run may have used up this one's.
        own = types.FunctionType(_pass.__code__.replace(), _pass.__globals__)
        options = COMPILE_OPTIONS | {"size_asserts": False}
        self._compiled = torch.compile(own, fullgraph=True, dynamic=False, options=options)
        self._checked: Sequence[Tensor] | None = None
        self._has_failed = False

    def __call__(
        self, model: nn.Module, batch: Batch, parameters: Sequence[Tensor], samples: int, total: int
    ) -> Passed | None:
        """Returns the gradients of the loss's share in a step of `total` samples.

        Returns None, having run nothing and said why, if the pass cannot be one graph.
        """
        if self._has_failed:
            return None
        if any(parameter._backward_hooks for parameter in parameters):
            announce_fallback("a parameter has a hook")
            return None
        if total != self._batch_size:
            return Passed(self._objective(model, batch))
        arguments = self._objective, model, batch, parameters, (samples, total)
        try:
            if self._checked is not parameters:
                self._check(*arguments)
                self._checked = parameters
            return self._run(*arguments)
        except (torch._dynamo.exc.TorchDynamoException, _Unlike) as error:
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            cause = "the pass keeps changing, by its shapes or by a Python value"
        self._has_failed = True
        announce_fallback(cause)
        return None

    def _run(self, *arguments: object) -> Passed:
        config = torch._dynamo.config
        before, config.trace_autograd_ops = config.trace_autograd_ops, True
        try:
            loss, weight, metrics, gradients = self._compiled(*arguments)
        finally:
            config.trace_autograd_ops = before
        return Passed(StepOutput(loss, weight, metrics), gradients)

    def _check(
        self,
        objective: Objective,
        model: nn.Module,
        batch: Batch,
        parameters: Sequence[Tensor],
        sizes: tuple[int, int],
    ) -> None:
        def tried(run: Callable[..., Sequence[Batch]]) -> list[Tensor | None]:
            rewind = bookmark(parameters[0].device)
            try:
                with unchanged(self._roots):
                    own = nested.map_tensors(torch.clone, batch)
                    return list(run(objective, model, own, parameters, sizes)[-1])
            finally:
                rewind()

        found = tried(self._run)
        try:
            expected = tried(_pass)
        except RayDDPError:
            raise
        except RuntimeError as error:
            raise _Unlike(error) from None
        if [each is None for each in found] != [each is None for each in expected]:
            raise _Unlike("its graph reaches other parameters than the plain pass")
        both = zip(found, expected, strict=True)
        pairs = [(own, plain) for own, plain in both if own is not None and plain is not None]
        if any(each.is_sparse for pair in pairs for each in pair):
            raise _Unlike("it has sparse gradients")
        floor = 0.01 * max((plain.norm() for _, plain in pairs), default=0)
        if any(
            (own - plain).norm() > self._tolerance * (plain.norm() + floor) for own, plain in pairs
        ):
            raise _Unlike("its graph gives other gradients than the plain pass")


def announce_fallback(cause: str) -> None:
    warn_once(
        f"Note: --compile cannot make the step one graph ({cause}), so it compiles only what it "
        "can of the forward pass."
    )


def _pass(
    objective: Objective,
    model: nn.Module,
    batch: Batch,
    parameters: Sequence[Tensor],
    sizes: tuple[int, int],
) -> tuple[Batch, ...]:
    loss, weight, metrics, _, _ = objective(model, batch)
    if loss is None or not loss.requires_grad:
        return loss, weight, metrics, [None] * len(parameters)
    samples, expected = sizes[0], objective.weighting.unit * sizes[1]
    if objective.weighting.combine is Combine.SUM:
        part = loss
    elif isinstance(weight, Tensor):
        part = loss * (weight.detach().double() / expected).to(loss.dtype)
    else:
        part = loss * (float(samples if weight is None else weight) / expected)
    gradients = torch.autograd.grad(part, parameters, allow_unused=True)
    return loss.detach(), weight, metrics, gradients


class _Given(torch.autograd.Function):
    @staticmethod
    def forward(context: Batch, gradients: Gradients, *parameters: Tensor) -> Tensor:
        context.gradients = gradients
        return parameters[0].new_zeros(()).real

    @staticmethod
    def backward(context: Batch, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient * factor for gradient in context.gradients)


def handed_over(
    gradients: Gradients, parameters: Sequence[Tensor], by_hooks: bool
) -> Tensor | None:
    """Adds the gradients to the parameters' own, or returns a loss whose backward pass does.

    The latter serves a reducer that works `by_hooks`, and the user's own hooks.
    """
    pairs = [(p, g) for p, g in zip(parameters, gradients, strict=True) if g is not None]
    if by_hooks or any(p._post_accumulate_grad_hooks for p, _ in pairs):
        return _Given.apply([g for _, g in pairs], *(p for p, _ in pairs)) if pairs else None
    seen: set[int] = set()
    for parameter, gradient in pairs:
        memory = gradient.untyped_storage().data_ptr()
        if parameter.grad is not None:
            parameter.grad.add_(gradient)
        # As autograd does: two parameters may get one tensor, or an expanded or transposed one.
        elif gradient.stride() != parameter.stride() or memory in seen:
            parameter.grad = torch.empty_like(parameter).copy_(gradient)
        else:
            parameter.grad = gradient
            seen.add(memory)
    return None
