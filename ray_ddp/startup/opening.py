"""Opens a run on every rank: builds the trainer, restores it, and readies the folder."""

import contextlib
import logging
import socket
from collections.abc import Mapping

import torch

from ray_ddp.checkpoint.code import Code
from ray_ddp.checkpoint.hyperparameters import InitialBuffers, take_new_hyperparameters
from ray_ddp.checkpoint.identity import describe_optimizers
from ray_ddp.checkpoint.manifest import Checkpoints, name_of
from ray_ddp.checkpoint.migrations import migrate_states
from ray_ddp.checkpoint.preparation import prepare_folder
from ray_ddp.checkpoint.reading import states_of
from ray_ddp.checkpoint.seen_images import write_seen_images
from ray_ddp.checkpoint.weights import initial_weights, load_matching
from ray_ddp.config import named_options
from ray_ddp.data.sampler import Batching, default_micro_batch_size
from ray_ddp.engine.kernels import precision_on
from ray_ddp.events import Placement, RunOutcome, RunStarted
from ray_ddp.loop.epochs import known
from ray_ddp.loop.run import Run
from ray_ddp.loop.streams.checks import batches_refused
from ray_ddp.loop.trainer import Trainer
from ray_ddp.parallel.batchnorm import batch_norms
from ray_ddp.parallel.sharding.checkpoints import shared_folder
from ray_ddp.parallel.sharding.reading import ShareReader
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.parallel.world import World
from ray_ddp.report.run_log import FolderLog
from ray_ddp.report.trackers.group import Trackers, report_finished_run
from ray_ddp.startup.build import build_strategy, build_trainer
from ray_ddp.startup.frozen_origin import origin_of, refuse_other_origin
from ray_ddp.startup.halving import halving
from ray_ddp.startup.plan import Findings, Plan, make_plan
from ray_ddp.startup.resume import ResumePlan, plan_resume, stored_run
from ray_ddp.startup.start import refuse_other_start, sketch_of, start_of
from ray_ddp.startup.workload import Workload
from ray_ddp.store.background import BackgroundWriter
from ray_ddp.store.folder import Folder, open_folder
from ray_ddp.store.run import BUNDLE, Document

logger = logging.getLogger(__name__)
HYPERPARAMETERS = (
    "recipe",
    "epochs",
    "steps",
    "batch_size",
    "lr",
    "schedule",
    "warmup_steps",
    "seed",
    "precision",
    "clip_grad_norm",
    "ema",
)


def open_run(
    workload: Workload,
    world: World,
    place: Folder,
    files: Mapping[str, bytes],
    writer: BackgroundWriter,
    trackers: Trackers,
) -> Trainer | RunOutcome:
    """Returns a trainer at the step to go on from, or the outcome of a run that is finished.

    `place` is the run folder. Unless the run is sharded, only rank 0 uses it.
    """
    folder = place if world.rank == 0 else None
    config, identity = workload.config, workload.identity(reads_files=folder is not None)
    code, sources = Code(config.recipe, files[BUNDLE]), workload.built.frozen_sources
    checkpoints = Checkpoints(folder, sources) if folder else None
    stored: Document | None = None
    frozen = origin_of(workload.model) if checkpoints else None
    start = start_of(workload.built) if checkpoints else None
    buffers = InitialBuffers(workload.model)
    strategy = build_strategy(workload, world)
    identity["optimizer"] = describe_optimizers(strategy.optimizers.named)
    own_resume, checkpoint, shares = None, None, None
    if strategy.is_sharded:
        shares = ShareReader(place := shared_folder(place, world), world)
    if checkpoints:
        stored = stored_run(checkpoints, identity)
        identity["frozen"] = stored["frozen"] if stored else frozen
        identity["start"] = stored["start"] if stored else start
        refuse_other_origin(str(folder), identity["frozen"], workload.built, frozen)
    has_schedule = config.schedule != "constant" or workload.recipe.scheduler is not None
    with shares.helping(checkpoints) if shares else contextlib.nullcontext():
        if checkpoints:
            own_resume, checkpoint = plan_resume(
                checkpoints, config, stored, code, identity, world.size, has_schedule
            )
    if own_resume and own_resume.finished and start:
        refuse_other_start(str(folder), identity["start"], start, workload.built, config.init_from)
    resume = world.broadcast(own_resume)
    if resume.finished:
        if folder:
            report_finished_run(config, folder, resume.finished["steps"])
        return RunOutcome(None, resume.finished, already_finished=True)

    strategy.broadcast_weights()
    plan = _plan(workload, resume, strategy, world, stored, identity)
    batching = plan.batching
    if stored and stored["groups_by_length"] != plan.groups_by_length:
        resume.notes.append(
            f"Note: samples are {'now' if plan.groups_by_length else 'no longer'} grouped by "
            "length. That changes dropout masks and rounding from here on."
        )
    if config.init_from and not resume.resumes:
        if world.rank == 0:
            weights = initial_weights(config.init_from, sources)
            identity["start"]["init_from"] = sketch_of(weights)
            origin = str(open_folder(config.init_from))
            resume.notes.append(load_matching(strategy.model, weights, origin))
        strategy.broadcast_weights()
    strategy.split()
    steps = resume.total_steps, resume.step
    trainer = build_trainer(workload, plan, *steps, strategy, world, code, writer, place)
    run = trainer.run
    identity["hyperparameters"] = own = trainer.engine.hyperparameters() | buffers.checksums
    options = {f"the option {name}": value for name, value in config.options.items()}
    trainer.tracking.state.initial.add_settings(own | options)
    if resume.resumes:
        states = states_of(checkpoint) if checkpoint else {}
        if states:
            migrate_states(states, strategy.optimizers.given, set(strategy.model.parameters()))
        if resume.fork:
            take_new_hyperparameters(states, resume.fork, own)
            buffers.hold(resume.fork)
            trainer.tracking.is_forking = True
        trainer.engine.restore(states, shares)
        buffers.put_back()
    if shares:
        shares.close()
    if resume.is_edited:
        plan.ladder.forget()

    own_place = Placement(socket.gethostname(), str(run.device), torch.get_num_threads())
    places = world.gather(own_place)
    if checkpoints:
        identity["settings"]["micro_batch_size"] = batching.micro_batch_size
        identity["steps_per_epoch"] = None if workload.is_streamed else batching.steps_per_epoch
        prepare_folder(checkpoints, identity, stored, code, run.step)
        write_seen_images(checkpoints.folder, workload.train, workload.vals.values())
        trainer.checkpoints.take_over(checkpoints.folder)
        _start_log(checkpoints.folder, run, workload, identity, writer, trackers)
        run.records.event(_started(run, workload, batching, checkpoints.folder, places))
        for note in (*resume.notes, *plan.notes):
            logger.info("%s", note)
    if not config.timing_only:
        trainer.checkpoints.store_frozen(strategy.model, checkpoints)
    return trainer


def _plan(
    workload: Workload,
    resume: ResumePlan,
    strategy: Strategy,
    world: World,
    stored: Document | None,
    identity: Document,
) -> Plan:
    """Makes the launch's plan, and adds to `identity` what later launches need of it."""
    config, size = workload.config, resume.micro_batch_size
    whole_batch_norms = bool(batch_norms(strategy.trained)) and not resume.has_micro_batch_size
    if whole_batch_norms and not config.reproducible:  # all samples must be in a pass at once
        size = default_micro_batch_size(config.batch_size, world.size)
    sizes = len(workload.train), config.batch_size, size
    batching = Batching(*sizes, workload.recipe.drop_last, consecutive=config.reproducible)
    known = world.broadcast(stored["findings"] if stored and not resume.is_edited else None)
    with (
        halving(size, workload, strategy.trained, world, None),
        strategy.on_trial(),
        batches_refused(workload.recipe, workload.train),
    ):
        found = known and Findings.from_stored(known)
        plan = make_plan(workload, batching, whole_batch_norms, strategy, world, found)
    # A run keeps the score by which its checkpoints are ranked.
    by_loss = world.broadcast(
        stored["ranks_by_loss"] if stored else not plan.findings.is_classifier
    )
    if by_loss and plan.best is None and plan.validations:
        plan.best, plan.direction = "min:loss", "min"
        plan.notes.append("Note: the outputs are no class scores, so the loss picks the best.")
    identity["ranks_by_loss"], identity["findings"] = by_loss, plan.findings.stored()
    identity["has_micro_batch_size"] = resume.has_micro_batch_size
    identity["halved_from"] = resume.halved_from
    identity["groups_by_length"] = plan.groups_by_length
    return plan


def _start_log(
    folder: Folder,
    run: Run,
    workload: Workload,
    identity: Document,
    writer: BackgroundWriter,
    trackers: Trackers,
) -> None:
    # A step that was saved before its evaluation gets its row once that is done.
    first_step = run.step if run.step == 0 or run.evaluation_due else run.step + 1
    run.records = FolderLog(folder, first_step, writer, run.world.monitor, trackers)
    trackers.start(folder, identity["settings"], first_step)
    run.records.summary({"status": "running", "steps": run.step})
    if run.step == 0 or identity["fork"]:
        settings = {name: identity["settings"][name] for name in HYPERPARAMETERS}
        options = named_options(identity["settings"]["options"])
        searched = dict(workload.config.trial.values) if workload.config.trial else {}
        run.records.hyperparameters(settings | options | searched)


def _started(
    run: Run, workload: Workload, batching: Batching, folder: Folder, places: list[Placement]
) -> RunStarted:
    return RunStarted(
        folder=str(folder),
        checkpoint=folder.path(name_of(run.step)),
        recipe=workload.config.recipe,
        parameters=sum(p.numel() for p in run.model.parameters()),
        trainable=sum(p.numel() for p in run.model.parameters() if p.requires_grad),
        precision=_types(run, workload),
        train_samples=None if workload.is_streamed else len(workload.train),
        val_samples=sum(map(len, workload.vals.values())),
        batch_size=batching.batch_size,
        micro_batch_size=batching.micro_batch_size,
        micro_batches=batching.micro_batches(min(batching.batch_size, batching.samples)),
        epochs=run.cadence.epochs,
        steps_per_epoch=run.cadence.steps_per_epoch,
        step=run.step,
        last_step=known(run.cadence.last_step),
        sync=run.strategy.reducer.name,
        ranks=places,
    )


def _types(run: Run, workload: Workload) -> str:
    """Names the types in which the weights are held, and that in which a step computes."""
    kinds = {(p.dtype, p.requires_grad) for p in run.model.parameters()}
    trained = {str(dtype) for dtype, is_trained in kinds if is_trained}
    frozen = {str(dtype) for dtype, _ in kinds} - trained
    text = " and ".join([*sorted(trained), *(f"frozen {each}" for each in sorted(frozen))])
    text += f" (widened from {workload.built.widened})" if workload.built.widened else ""
    precision = precision_on(run.device, workload.config.precision)
    if precision in ("tf32", "bf16", "fp16"):
        text += f", computing in {precision}"
    return text.replace("torch.", "")
