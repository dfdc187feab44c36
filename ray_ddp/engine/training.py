"""A launch from start to end, on one rank: open the run, set up, loop, and write the results."""

import dataclasses
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ray_ddp.checkpoint.manifest import Checkpoints, name_of
from ray_ddp.checkpoint.weights import initial_weights
from ray_ddp.data.arrays import is_batched
from ray_ddp.data.sampler import Batching
from ray_ddp.engine import saving
from ray_ddp.engine.group import Group
from ray_ddp.engine.identity import describe_optimizer, identify
from ray_ddp.engine.loop import Loop
from ray_ddp.engine.opening import Opening, open_run
from ray_ddp.engine.position import Position, last_step
from ray_ddp.engine.replica import describe_parameters, load_matching, make_equal, weights_of
from ray_ddp.engine.stepper import Stepper, repeatable_kernels
from ray_ddp.engine.workload import Workload, build_optimizer, place_model
from ray_ddp.errors import RunStopped
from ray_ddp.report.diagnosis import diagnose
from ray_ddp.report.recorder import Recorder
from ray_ddp.store.folder import Folder, open_folder
from ray_ddp.store.run import CONFIG, write_json

HYPERPARAMETERS = (
    "recipe", "epochs", "batch_size", "lr", "schedule", "warmup_steps", "seed", "precision",
    "clip_grad_norm",
)  # fmt: skip


class Ending(NamedTuple):
    stop: int  # 0 when the run is finished
    summary: dict[str, Any]
    trained: bool = True  # False when it was finished before this launch


def train(
    workload: Workload, group: Group, folder: Folder | None, files: Mapping[str, bytes]
) -> Ending:
    """Only rank 0 has the folder. `files` go into it as they are: the recipe's code."""
    config, link = workload.config, group.link
    with link.patient():
        identity = identify(config, workload)  # first: a layer's description may name its device
        model = place_model(workload, group.device)
        optimizer = build_optimizer(workload, model)
        checkpoints, opening = None, None
        if folder:
            checkpoints, identity["optimizer"] = Checkpoints(folder), describe_optimizer(optimizer)
            opening = open_run(checkpoints, config, identity, group.size)
        micro_batch_size, resumes, finished = group.from_first(
            opening and (opening.micro_batch_size, bool(opening.checkpoint), opening.finished)
        )
        if finished:
            return Ending(0, finished, trained=False)
        batching = Batching(len(workload.train), config.batch_size or 1, micro_batch_size)
        if opening and config.init_from and not resumes:
            origin = str(open_folder(config.init_from))
            opening.notes.append(load_matching(model, initial_weights(config.init_from), origin))
        make_equal(group, [*model.parameters(), *model.buffers()])
        stepper = Stepper(workload, model, optimizer, group)
        position = Position()
        if resumes:
            position = saving.restore(stepper, opening.checkpoint if opening else None)
        _extend_schedule(workload, batching, position, opening)
        places = group.gather(
            {
                "host": socket.gethostname(),
                "device": str(group.device),
                "threads": torch.get_num_threads(),
            }
        )
        recorder = None
        if checkpoints and opening:
            recorder = _begin(checkpoints, workload, identity, batching, position, files)
            link.emit(
                "plan", **_plan(workload, batching, stepper, position, places, checkpoints.folder)
            )
            for note in opening.notes:
                link.emit("note", text=note)
        del opening  # and with it the checkpoint's bytes
        loop = Loop(workload, batching, stepper, position, recorder)
    link.training = True
    try:
        with repeatable_kernels(config.deterministic):
            loop.run()
        with link.patient():
            summary = _finish(loop, places)
    except BaseException as error:
        # A save under way is finished, unless the user pressed Ctrl-C twice.
        if recorder and not isinstance(error, RunStopped):
            with link.patient():
                recorder.close()
        raise
    with link.patient():
        if recorder:
            recorder.close()
            recorder.check()
        # Also keeps every rank here until rank 0 has written all it has.
        return Ending(0 if loop.finished else loop.stop, group.from_first(summary))


def _extend_schedule(
    workload: Workload, batching: Batching, position: Position, opening: Opening | None
) -> None:
    """A higher --epochs stretches the schedule. A lower one only stops the run sooner."""
    horizon = (workload.config.epochs or 1) * batching.steps_per_epoch
    if opening and 0 < position.horizon < horizon and workload.config.schedule != "constant":
        opening.notes.append(
            f"Note: the schedule now spans {horizon:,} steps, not {position.horizon:,}."
        )
    position.horizon = max(position.horizon, horizon)


def _begin(
    checkpoints: Checkpoints,
    workload: Workload,
    identity: dict[str, Any],
    batching: Batching,
    position: Position,
    files: Mapping[str, bytes],
) -> Recorder:
    config, folder, step = workload.config, checkpoints.folder, position.step
    identity["settings"]["micro_batch_size"] = batching.micro_batch_size
    write_json(folder, CONFIG, identity | {"steps_per_epoch": batching.steps_per_epoch})
    for name, content in files.items():
        folder.write(name, content)
    checkpoints.discard_after(step)
    steps = batching.steps_per_epoch
    at_end = step % steps == 0 or step >= last_step(config, steps)
    # A step saved before its evaluation gets its row once that is done.
    redone = step == 0 or (at_end and position.evaluated_step < step)
    recorder = Recorder(checkpoints, step if redone else step + 1, config.keep_checkpoints)
    recorder.summary({"status": "running", "steps": step})
    if step == 0:
        settings = {name: getattr(config, name) for name in HYPERPARAMETERS}
        recorder.hyperparameters(settings | dict(config.options))
    return recorder


def _plan(
    workload: Workload,
    batching: Batching,
    stepper: Stepper,
    position: Position,
    places: list,
    folder: Folder,
) -> dict[str, Any]:
    config = workload.config
    return dataclasses.asdict(batching) | {
        "folder": str(folder),
        "checkpoint": folder.path(name_of(position.step)),
        "recipe": config.recipe,
        "parameters": sum(p.numel() for p in stepper.model.parameters()),
        "trainable": sum(p.numel() for p in stepper.parameters),
        "precision": config.precision,
        "train_samples": len(workload.train),
        "val_samples": 0 if workload.val is None else len(workload.val),
        "micro_batches": batching.micro_batches(min(batching.batch_size, batching.samples)),
        "epochs": config.epochs,
        "steps_per_epoch": batching.steps_per_epoch,
        "step": position.step,
        "last_step": last_step(config, batching.steps_per_epoch),
        "sync": stepper.strategy.name,
        "ranks": places,
    }


def _finish(loop: Loop, places: list) -> dict[str, Any]:
    """Queues the last files, and returns the summary on rank 0."""
    traces = loop.group.collect(loop.profiler.trace()) if loop.profiler else []
    recorder, position, strategy = loop.recorder, loop.position, loop.stepper.strategy
    if recorder is None:
        return {}
    for rank, trace in enumerate(traces):
        if trace:
            recorder.file(f"profile/rank-{rank}.json", trace)
    pace = loop.pace.overall()
    ranks = [c._asdict() | {"host": p["host"]} for c, p in zip(pace.ranks, places, strict=True)]
    summary = {
        "status": "finished" if loop.finished else "stopped",
        "steps": position.step if loop.finished else loop.saved_step,
        **dict.fromkeys(("samples_per_second", "val_loss", "val_accuracy")),
        "val_samples": 0,
        **pace.figures(),
        **(position.scores if position.evaluated_step == position.step else {}),
        "stale_epochs": position.stale_epochs,
        "stopped_early": loop.finished and position.step < loop.last_step,
        "workers": loop.group.size,
        "sync": strategy.name,
        "bytes_per_step": strategy.bytes_per_step(),
        "diagnosis": diagnose(
            ranks, strategy.name, loop.config.sync == "auto", is_batched(loop.workload.train)
        ),
        "parameters": describe_parameters(loop.model),
    }
    if loop.finished:
        recorder.final_weights(weights_of(loop.model))
    recorder.summary(summary)
    return summary
