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
from ray_ddp.engine.compiled import COMPILE_OPTIONS
from ray_ddp.engine.method import By, Weighting
from ray_ddp.engine.objective import Objective, StepOutput
from ray_ddp.errors import RayDDPError
from ray_ddp.parallel.strategy import Strategy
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
        self, objective: Objective, strategy: Strategy, roots: Sequence[object], batch_size: int
    ) -> None:
        self._objective, self._roots, self._batch_size = objective, roots, batch_size
        self._strategy = strategy
        self._tolerance = HALF_TOLERANCE if objective.half else TOLERANCE
        # torch counts recompilations by code object, and another run may have used up this one's.
        own = types.FunctionType(_pass.__code__.replace(), _pass.__globals__)
        options = COMPILE_OPTIONS | {"size_asserts": False}
        self._compiled = torch.compile(own, fullgraph=True, dynamic=False, options=options)
        self._checked: Sequence[Tensor] | None = None
        self._has_failed = False

    def __call__(
        self, weighting: Weighting, batch: Batch, samples: int, total: int
    ) -> Passed | None:
        """Returns the gradients of the loss's share in a step of `total` samples.

        Returns None, having run nothing and said why, if the pass cannot be one graph.
        """
        model, parameters = self._strategy.model, self._strategy.reducer.parameters
        if self._has_failed:
            return None
        if any(parameter._backward_hooks for parameter in parameters):
            announce_fallback("a parameter has a hook")
            return None
        if total != self._batch_size:
            return Passed(self._objective(model, batch, weighting.watches))
        arguments = self._objective, weighting, model, batch, parameters, (samples, total)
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
            *output, gradients = self._compiled(*arguments)
        finally:
            config.trace_autograd_ops = before
        return Passed(StepOutput(*output), gradients)

    def _check(
        self,
        objective: Objective,
        weighting: Weighting,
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
                    return list(run(objective, weighting, model, own, parameters, sizes)[-1])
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
    weighting: Weighting,
    model: nn.Module,
    batch: Batch,
    parameters: Sequence[Tensor],
    sizes: tuple[int, int],
) -> tuple[Batch, ...]:
    rows = nested.rows(batch) if weighting.by is By.ROWS else None
    output = objective(model, batch, weighting.watches)
    loss, kept = output.loss, (output.weight, output.metrics, None, None, output.denominators)
    if loss is None or not loss.requires_grad:
        return loss, *kept, [None] * len(parameters)
    samples, expected, weight = (
        sizes[0],
        weighting.unit * sizes[1],
        weighting.weight_of(output, rows),
    )
    if weighting.by is By.SUM:
        part = loss
    elif isinstance(weight, Tensor):
        part = loss * (weight.detach().double() / expected).to(loss.dtype)
    else:
        part = loss * (float(samples if weight is None else weight) / expected)
    return loss.detach(), *kept, torch.autograd.grad(part, parameters, allow_unused=True)
