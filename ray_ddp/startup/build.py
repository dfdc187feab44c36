"""Puts a Trainer together. A new source, callback or part of the state is added here."""

import contextlib
import functools
from collections.abc import Iterable

import torch

from ray_ddp.callback import StateDict, Stateful
from ray_ddp.checkpoint.code import Code
from ray_ddp.checkpoint.manager import CheckpointManager
from ray_ddp.data.array_feed import Room, is_read_only
from ray_ddp.data.arrays import is_batched
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import MicroBatch, StepSampler
from ray_ddp.data.shards.checks import check_alike, check_missing_values
from ray_ddp.data.source import MapSource
from ray_ddp.engine.engine import Engine
from ray_ddp.engine.modes import Freezing
from ray_ddp.engine.passes import Passes
from ray_ddp.engine.scored_weights import ScoredWeights
from ray_ddp.engine.state import Progress, Ranks, TrainState
from ray_ddp.engine.sum_wait import SumWait
from ray_ddp.loop.backlog import Backlog
from ray_ddp.loop.cadence import Cadence
from ray_ddp.loop.callbacks.classification import ClassificationPictures
from ray_ddp.loop.callbacks.early_stopping import EarlyStopping
from ray_ddp.loop.callbacks.nan_guard import NanGuard
from ray_ddp.loop.callbacks.profiler import Profiler
from ray_ddp.loop.callbacks.recheck import Recheck
from ray_ddp.loop.callbacks.replica_check import ReplicaCheck
from ray_ddp.loop.callbacks.stale_buffers import StaleBufferCheck
from ray_ddp.loop.callbacks.throughput import NoCheckpoints, Throughput
from ray_ddp.loop.callbacks.users import UsersCallbacks, overrides
from ray_ddp.loop.callbacks.weights import WeightStatistics
from ray_ddp.loop.evaluator import Evaluator
from ray_ddp.loop.resizing import follow_length
from ray_ddp.loop.rollback import Rollback
from ray_ddp.loop.run import BuiltInCallback, CallbackList, Run
from ray_ddp.loop.schedule import build_rates
from ray_ddp.loop.streams.source import StreamSource
from ray_ddp.loop.sync_point import SyncPoints
from ray_ddp.loop.tracking import Tracking
from ray_ddp.loop.trainer import Trainer
from ray_ddp.loop.validator import Validator
from ray_ddp.parallel.batchnorm import SyncBatchNorm
from ray_ddp.parallel.optimizers import Wrapped
from ray_ddp.parallel.running_stats import RunningStatistics, tracking_layers
from ray_ddp.parallel.sharding.checkpoints import ShardedCheckpoints
from ray_ddp.parallel.sharding.zero import ShardedOptimizer
from ray_ddp.parallel.strategy import Replicated, Strategy
from ray_ddp.parallel.trained import Extras, TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.recipe import MapDataset, collate_of, functions_of
from ray_ddp.startup.compiling import compiled_phases
from ray_ddp.startup.optimizer import build_optimizers
from ray_ddp.startup.padding import measure_lengths
from ray_ddp.startup.plan import Plan
from ray_ddp.startup.workload import Workload
from ray_ddp.store.background import BackgroundWriter
from ray_ddp.store.folder import Folder
from ray_ddp.utils import paging
from ray_ddp.utils.sharing import can_change

SPLIT_PARTS = ("model", "optimizer", "scored_weights")


def build_strategy(workload: Workload, world: World) -> Strategy:
    """Hands the workload's model to a strategy. Every rank must call it."""
    recipe, config = workload.recipe, workload.config
    build = functools.partial(build_optimizers, recipe, config.options, config.lr)
    kind: type[Replicated] = Replicated
    if config.shard == "optimizer":
        kind = ShardedOptimizer
    elif config.shard == "full":
        from ray_ddp.parallel.sharding.fsdp import FullySharded  # FSDP is slow to import

        kind = FullySharded
    held = workload.model, recipe.loss, build, config, recipe.channels_last, world
    with paging.building() if kind.requires_equal_passes else contextlib.nullcontext():
        strategy = kind(*held, holders=[functions_of(recipe), recipe.callbacks])
    strategy.check()
    return strategy


def build_callbacks(
    workload: Workload, plan: Plan, users: UsersCallbacks, trained: TrainedModules
) -> list[BuiltInCallback]:
    """Returns the run's callbacks in the order in which they are called."""
    config = workload.config
    callbacks: list[BuiltInCallback] = [
        ReplicaCheck(),
        StaleBufferCheck(trained.cpu_originals),
        NanGuard(overflows_are_skipped=config.precision == "fp16"),
        Throughput(config.sync == "auto", is_batched(workload.train), *plan.least_seconds),
        NoCheckpoints() if config.timing_only else WeightStatistics(),
    ]
    if config.profile:
        callbacks.append(Profiler())
    for name, val in workload.vals.items():
        callbacks.append(ClassificationPictures(name, val, workload.info.classes, config.seed))
    own = workload.recipe.callbacks
    # Before the recipe's callbacks, so that it sees the model as model() made it.
    callbacks.append(Recheck(bool(own), config.allow_inexact))
    if own:
        callbacks.append(users)
    # Last, so that it sees the scores that the others add.
    return [*callbacks, EarlyStopping(plan.best)]


def build_trainer(
    workload: Workload,
    plan: Plan,
    stored_total: int,
    first_step: int,
    strategy: Strategy,
    world: World,
    code: Code,
    writer: BackgroundWriter,
    folder: Folder,
) -> Trainer:
    """Returns a trainer at step 0, for a launch that will begin at `first_step`.

    A longer run stretches the stored schedule. A shorter one only stops sooner. If the run is
    sharded, `folder` is the one that all ranks share.
    """
    config, recipe = workload.config, workload.recipe
    rank, size, device = world.rank, world.size, world.device
    progress = Progress()
    steps_per_epoch = None if workload.is_streamed else plan.batching.steps_per_epoch
    cadence = Cadence.of(config, steps_per_epoch, progress.epoch_ends, progress.resizes)
    progress.total_steps = max(stored_total, cadence.total_steps)
    run = Run(strategy, world, cadence, progress)
    rates = build_rates(recipe, config, strategy.optimizers.named, cadence, progress.total_steps)
    rates.check(plan.direction)
    scored = ScoredWeights(strategy, plan.modes, config.ema)
    scaler = torch.amp.GradScaler(device.type, enabled=config.precision == "fp16")
    state, traits = TrainState(world), plan.findings.traits
    holds_all = size == 1 or not (strategy.is_sharded or config.sync in ("powersgd", "none"))
    sums_on_gpu = size > 1 and config.uses_nccl
    holds_all &= world.has_own_group or not sums_on_gpu  # or else no rank could be woken safely
    pools = size > 1 and holds_all and not sums_on_gpu
    passes = _passes(workload, plan, strategy, world, scaler, pools)
    passes.sum_wait = SumWait(world) if sums_on_gpu and holds_all else None
    compiled = compiled_phases(workload, plan, strategy, world) if config.compile else (None, None)
    engine = Engine(passes, plan.ladder, scored, state, config.clip_grad_norm, *compiled)

    room = Room.on(device, config.gpu_data_fraction)

    def loader(dataset: MapDataset, validation: bool, sampler: Iterable[MicroBatch]) -> Loader:
        collate = collate_of(recipe, config.options, validation)
        workers, seconds = config.loader_workers, config.storage_timeout
        if workers and can_change(recipe.callbacks, (dataset, collate)):
            workers = 0
            plan.notes.append("Note: a callback can change the data, so it is read in the workers.")
        # Callbacks and steps may edit the arrays during the run, by ways that cannot be foreseen.
        is_fixed = not (recipe.callbacks or recipe.step)
        is_live = not is_fixed and is_batched(dataset) and not is_read_only(dataset)
        own_room = None if is_live else room
        reading = workers, own_room, seconds, is_fixed, world.monitor
        return Loader(dataset, sampler, config.seed, device, collate, *reading)

    vals = workload.vals
    check_alike(workload.train, list(vals.values()))
    for dataset, validation in ((workload.train, False), *((val, True) for val in vals.values())):
        check_missing_values(dataset, collate_of(recipe, config.options, validation))
    order = recipe.shuffle, workload.sample_weights
    sampler = StepSampler(plan.batching, rank, size, config.seed, *order, workload.train)
    stream = StreamSource(workload, plan, run) if workload.is_streamed else None
    if plan.groups_by_length and not stream:
        wanted = sampler.samples_between(first_step, cadence.last_step)
        sampler.lengths = measure_lengths(workload, workload.train, wanted, world)
    # Before the evaluator's loader, to get the room.
    follow = functools.partial(follow_length, workload, sampler, run)
    source = stream or MapSource(sampler, loader(workload.train, False, sampler), follow)
    evaluators = {
        name: Evaluator(validation, functools.partial(loader, vals[name], True), world)
        for name, validation in plan.validations.items()
    }

    users = UsersCallbacks(recipe.callbacks, plan.modes, config.seed)
    callbacks = build_callbacks(workload, plan, users, strategy.trained)
    parts: dict[str, Stateful] = {
        "model": scored.view(strategy),
        "extras": scored.view(Extras(strategy.trained)),
        "freezing": Freezing(strategy),
        "optimizer": strategy.optimizer_state(),
        "wrapped_optimizers": Wrapped(strategy.optimizers),
        "scored_weights": scored,
        "rates": rates,
        "scaler": scaler,
        "ladder": plan.ladder,
        "buffers": strategy.buffers,
        "progress": progress,
        **({"stream": stream.position} if stream else {}),  # after the progress, which it needs
        "next_row": run.next_row,
        **{each.state_key: each for each in callbacks if overrides(each, "state_dict")},
        **users.parts,
    }
    for name, part in parts.items():
        state.add(name, part, Ranks.SPLIT if name in SPLIT_PARTS else Ranks.FIRST)
    state.add("compression", _Compression(strategy), Ranks.EACH_OR_NONE)
    tracking = Tracking(recipe, config, workload.sets, run)
    state.add("extra_state", tracking.state)
    written = traits.written
    saving = state, code, writer, world, config.keep_checkpoints, 60 * config.checkpoint_minutes
    saves = (
        ShardedCheckpoints(*saving, folder) if strategy.is_sharded else CheckpointManager(*saving)
    )

    def can_rescue() -> bool:
        return holds_all and (world.awaits_sums or not sums_on_gpu)

    noted = written, tracking.state.watch, scored.averages, (rates, scaler)
    return Trainer(
        run=run,
        source=source,
        engine=engine,
        rates=rates,
        sync_points=SyncPoints(world, cadence, engine),
        validator=Validator(evaluators) if evaluators else None,
        checkpoints=saves,
        callbacks=CallbackList(callbacks, run),
        tracking=tracking,
        rollback=Rollback(run, engine, users, *noted, can_rescue),
        backlog=Backlog(saves, run, is_kept=holds_all and rank > 0),
        can_rescue=can_rescue,
        micro_batch_size=plan.batching.micro_batch_size,
        best=plan.best,
        is_trial=config.trial is not None,
    )


def _passes(
    workload: Workload,
    plan: Plan,
    strategy: Strategy,
    world: World,
    scaler: torch.amp.GradScaler,
    pools: bool,
) -> Passes:
    config, traits = workload.config, plan.findings.traits
    norms = tracking_layers(strategy.trained) if strategy.reducer.communicates else []
    by_micro_batch = [layer for layer in norms if layer not in plan.synchronized]
    return Passes(
        strategy=strategy,
        world=world,
        scaler=scaler,
        seed=config.seed,
        traits=traits,
        norms=SyncBatchNorm(plan.synchronized, world),
        statistics=RunningStatistics(
            by_micro_batch, world, traits.sets_momentum, config.reproducible
        ),
        dummy=plan.dummy,
        pools_metrics=pools,
        micro_batch_size=plan.batching.micro_batch_size,
        least_rows=plan.ladder.subject.least_rows,
        same_bits=config.reproducible,
        compiles=config.compile,
    )


class _Compression:
    """The state of whichever reducer the strategy has at the time."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy

    def state_dict(self) -> StateDict:
        return self._strategy.reducer.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self._strategy.reducer.load_state_dict(state)
