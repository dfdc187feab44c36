"""What --compile makes of a recipe: one graph for the step, or else a compiled forward pass."""

import contextlib
from collections.abc import Mapping

import numpy as np
import torch

from ray_ddp.data import nested
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.seeding import derive, preserved_generators, watch_draws
from ray_ddp.data.shards.dataset import probed_part
from ray_ddp.engine.graph import StepGraph, announce_fallback
from ray_ddp.engine.objective import Objective
from ray_ddp.errors import InputError
from ray_ddp.parallel.reducers.base import GradientReducer
from ray_ddp.parallel.reducers.buckets import BUCKET_BYTES, Buckets
from ray_ddp.parallel.reducers.ddp import Ddp
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.parallel.world import World
from ray_ddp.recipe import collate_of, functions_of
from ray_ddp.startup.plan import Plan
from ray_ddp.startup.workload import Workload
from ray_ddp.utils.device import CPU, is_gpu
from ray_ddp.utils.logs import warn_once
from ray_ddp.utils.snapshot import unchanged

COMPARED_BATCHES = 4


def compiled_phases(
    workload: Workload, plan: Plan, strategy: Strategy, world: World
) -> tuple[Mapping[str, Objective], StepGraph | None]:
    """Returns the phases with their forward passes compiled, and the graph to try first."""
    if next(strategy.model.parameters()).is_cpu:
        _require_compiler()
    roots = [strategy.trained, functions_of(workload.recipe)]
    if _draws_outside_torch(workload, plan, roots, world):
        warn_once(
            "Note: --compile has no effect, since forward draws from `random` or numpy, and "
            "compiling can change what it draws. Use torch.rand there."
        )
        return plan.ladder.objectives, None
    varies = plan.groups_by_length or _shapes_vary(workload, plan)
    cut = BUCKET_BYTES if _overlaps(strategy.reducer, world) else None
    phases = {name: each.compiled(varies, cut) for name, each in plan.ladder.objectives.items()}
    if cut:
        return phases, None
    traits, precision = plan.findings.traits, workload.config.precision
    obstacles = {
        "the batches' shapes vary": varies,
        "the step has phases": len(phases) > 1,
        "BatchNorm spans the workers": plan.synchronized,
        "forward uses collectives": traits.uses_collectives,
        "it has reentrant checkpoints": traits.is_reentrant,
        "forward sets a norm layer's momentum": traits.sets_momentum,
        "fp16 scales the loss": precision == "fp16",
    }
    if cause := next((text for text, applies in obstacles.items() if applies), None):
        announce_fallback(cause)
        return phases, None
    (objective,) = plan.ladder.objectives.values()
    return phases, StepGraph(objective, strategy, roots, plan.batching.size(0))


def _overlaps(reducer: GradientReducer, world: World) -> bool:
    """Tells whether much of the sum hides behind the backward pass. One host's cores do both."""
    is_by_bucket = isinstance(reducer, Buckets | Ddp) and reducer.gradient_bytes > BUCKET_BYTES
    return is_by_bucket and (is_gpu(world.device) or not world.local)


def _require_compiler() -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        raise InputError(
            "--compile needs a C++ compiler on CPUs. Install g++ on every node, or drop the flag."
        ) from None


def _draws_outside_torch(workload: Workload, plan: Plan, roots: list[object], world: World) -> bool:
    train, config = workload.train, workload.config
    micro = MicroBatch(0, -1, 0, np.arange(min(plan.batching.micro_batch_size, len(train))))
    collate = collate_of(workload.recipe, config.options, validation=False)
    with (
        preserved_generators(),
        unchanged(train, tensors=False),
        unchanged(roots),
        world.alone(),
        torch.compiler.set_stance("force_eager"),
    ):
        batch = next(iter(Loader(train, [micro], config.seed, world.device, collate)))[1]
        were_used = watch_draws("probe")
        for objective in plan.ladder.objectives.values():
            with contextlib.suppress(Exception):  # the loss may need a whole batch
                objective(workload.model, nested.map_tensors(torch.clone, batch))
        found = were_used()
    return world.broadcast(found)


def _shapes_vary(workload: Workload, plan: Plan) -> bool:
    train, config = probed_part(workload.train), workload.config
    size = COMPARED_BATCHES, plan.batching.micro_batch_size
    drawn = np.random.default_rng(derive("probe")).integers(len(train), size=size)
    micros = [MicroBatch(0, -1, slot, indices) for slot, indices in enumerate(drawn)]
    collate = collate_of(workload.recipe, config.options, validation=False)
    shapes: set[tuple[torch.Size, ...]] = set()
    left_to_the_run = contextlib.suppress(Exception)
    with preserved_generators(), unchanged(train, collate, tensors=False), left_to_the_run:
        for _, batch in Loader(train, micros, config.seed, CPU, collate):
            shapes.add(tuple(tensor.shape for _, tensor in nested.tensors(batch)))
    return len(shapes) > 1
