"""Puts a Trainer together. A new source, callback or part of the state is added here."""

from collections.abc import Iterable

from ray_ddp.checkpoint.manager import CheckpointManager
from ray_ddp.checkpoint.manifest import Checkpoints
from ray_ddp.data.arrays import is_batched
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import Batching, MicroBatch, StepSampler, evaluation_batches
from ray_ddp.data.source import MapSource
from ray_ddp.distributed.communicator import Communicator
from ray_ddp.distributed.strategy import Replicated, Strategy
from ray_ddp.engine.cadence import Cadence
from ray_ddp.engine.callbacks.classification import ClassificationPictures, accuracy_metrics
from ray_ddp.engine.callbacks.early_stopping import EarlyStopping
from ray_ddp.engine.callbacks.nan_guard import NanGuard
from ray_ddp.engine.callbacks.profiler import Profiler
from ray_ddp.engine.callbacks.replica_check import ReplicaCheck
from ray_ddp.engine.callbacks.throughput import NoCheckpoints, Throughput
from ray_ddp.engine.callbacks.weights import WeightStatistics
from ray_ddp.engine.evaluator import Evaluator
from ray_ddp.engine.loss import in_precision, make_loss_fn
from ray_ddp.engine.run import CallbackList, Run
from ray_ddp.engine.schedule import DECAYS, Decay, LRSchedule
from ray_ddp.engine.state import Progress, TrainState
from ray_ddp.engine.step import TrainStep
from ray_ddp.engine.sync_point import SyncPoints
from ray_ddp.engine.trainer import Trainer
from ray_ddp.engine.workload import Workload
from ray_ddp.hooks import Callback
from ray_ddp.recipe import MapDataset, with_options
from ray_ddp.store.background import BackgroundWriter


def build_strategy(workload: Workload, communicator: Communicator) -> Strategy:
    """Hands the workload's model to a strategy. Every rank must call it."""
    return Replicated(
        workload.model,
        workload.build_optimizer,
        workload.config,
        workload.recipe.channels_last,
        communicator,
    )


def build_callbacks(workload: Workload) -> list[Callback]:
    """Returns the run's callbacks in the order in which they are called."""
    config = workload.config
    callbacks: list[Callback] = [
        ReplicaCheck(),
        NanGuard(overflows_are_skipped=config.precision == "fp16"),
        Throughput(config.sync == "auto", is_batched(workload.train)),
        NoCheckpoints() if config.timing_only else WeightStatistics(),
    ]
    if config.profile:
        callbacks.append(Profiler())
    if workload.val is not None:
        callbacks.append(ClassificationPictures(workload.val, workload.info.classes, config.seed))
    # Last, so that it sees the scores that the others add.
    return [*callbacks, EarlyStopping(workload.recipe.best)]


def build_trainer(
    workload: Workload,
    batching: Batching,
    strategy: Strategy,
    communicator: Communicator,
    checkpoints: Checkpoints | None,
    writer: BackgroundWriter,
) -> Trainer:
    """Returns a trainer at step 0. Only rank 0 has `checkpoints`."""
    config, recipe = workload.config, workload.recipe
    rank, size, device = communicator.rank, communicator.size, communicator.device
    cadence, progress = Cadence.of(config, batching.steps_per_epoch), Progress()
    run = Run(strategy, communicator, cadence, progress)
    loss_fn = make_loss_fn(recipe, config.options, accuracy_metrics)
    loss_fn = in_precision(loss_fn, config.precision, device)
    schedule = LRSchedule(strategy.optimizer, _decay(workload), config.warmup_steps, progress)
    own_weights = recipe.step is not None
    train_step = TrainStep(loss_fn, own_weights, strategy, schedule, communicator, config)

    def loader(dataset: MapDataset, sampler: Iterable[MicroBatch]) -> Loader:
        collate = with_options(recipe.collate, config.options) if recipe.collate else None
        return Loader(dataset, sampler, config.seed, device, collate, config.loader_workers)

    sampler = StepSampler(batching, rank, size, config.seed, fill=strategy.lockstep)
    source = MapSource(sampler, loader(workload.train, sampler))
    evaluator = None
    if workload.val is not None:
        batches = evaluation_batches(len(workload.val), batching.micro_batch_size, rank, size)
        evaluator = Evaluator(loss_fn, loader(workload.val, batches), communicator)

    callbacks = build_callbacks(workload)
    state = TrainState(communicator)
    state.add("model", strategy)
    state.add("optimizer", strategy.optimizer)
    state.add("scaler", train_step.scaler)
    state.add("compression", strategy.reducer, per_rank=True)
    state.add("progress", progress)
    state.add("next_row", run.next_row)
    for callback in callbacks:
        if type(callback).state_dict != Callback.state_dict:
            state.add(callback.state_key, callback)
    keep = config.keep_checkpoints
    return Trainer(
        run=run,
        source=source,
        train_step=train_step,
        sync_points=SyncPoints(communicator, cadence, train_step),
        evaluator=evaluator,
        checkpoints=CheckpointManager(state, checkpoints, writer, communicator.monitor, keep),
        callbacks=CallbackList(callbacks, run),
        best=recipe.best,
    )


def _decay(workload: Workload) -> Decay:
    config, schedule = workload.config, workload.recipe.schedule
    if config.schedule is None and callable(schedule):
        return with_options(schedule, config.options)
    return DECAYS[config.schedule or "constant"]
