"""Format 1. Every stored name is written out here or in a `state_dict`, and must never change."""

from collections.abc import Mapping
from typing import Any

from ray_ddp.callback import StateDict
from ray_ddp.config import Config, Option
from ray_ddp.recipe import DataInfo
from ray_ddp.store.run import WEIGHTS, Document

OPTIMIZER, SYNC = "optimizer.pt", "sync.pt"
OTHER_PARTS = "parts-"  # and the last evaluated step: an evaluation may change them
EARLY_STOPPING_FIELDS = ("best_epoch_score", "stale_epochs")

States = dict[str, Any]  # part -> its state_dict, or a list of each rank's


def encode(states: States) -> tuple[dict[str, object], StateDict]:
    """Returns the files of a checkpoint, each as what to save, and its manifest's `position`."""
    rest = dict(states)
    position = rest.pop("progress") | rest.pop("early_stopping")
    files = {
        WEIGHTS: rest.pop("model"),
        OPTIMIZER: {"optimizer": rest.pop("optimizer"), "scaler": rest.pop("scaler", {})},
        SYNC: rest.pop("compression", []),
    }
    if rest:
        files[f"{OTHER_PARTS}{position['evaluated_step']}.pt"] = rest
    return files, position


def decode(files: Mapping[str, Any], position: StateDict) -> States:
    """Is the inverse of `encode`."""
    progress = dict(position)
    states = {
        "model": files[WEIGHTS],
        "optimizer": files[OPTIMIZER]["optimizer"],
        "scaler": files[OPTIMIZER]["scaler"],
        "compression": files[SYNC],
        "early_stopping": {name: progress.pop(name) for name in EARLY_STOPPING_FIELDS},
        "progress": progress,
    }
    for name, parts in files.items():
        if name.startswith(OTHER_PARTS):
            states |= parts
    return states


def stored_info(info: DataInfo) -> Document:
    """Returns `info` of config.json. `DataInfo.from_saved` reads it."""
    return {
        "classes": list(info.classes),
        "input_shape": list(info.input_shape),
        "input_dtype": info.input_dtype,
        "mean": list(info.mean),
        "std": list(info.std),
        "pixel_range": list(info.pixel_range),
    }


def implied_options(stored: Document) -> dict[str, Option]:
    """Returns the options that a run needs to go on as it began, given its config.json.

    Earlier runs of the images recipe gave every torchvision model ImageNet's mean.
    """
    options, mean = stored["settings"]["options"], stored["info"].get("mean", [])
    has_other_mean = options.get("model") == "efficientnet_v2_l" and options.get("pretrained")
    return {"imagenet_statistics": True} if has_other_mean and mean[:1] == [0.485] else {}


def stored_settings(config: Config) -> Document:
    """Returns `settings` of config.json."""
    return {
        "recipe": config.recipe,
        "data": config.data,
        "init_from": config.init_from,
        "num_workers": config.num_workers,
        "use_gpu": config.use_gpu,
        "cpus_per_worker": config.cpus_per_worker,
        "backend": config.backend,
        "address": config.address,
        "launcher": config.launcher,
        "epochs": config.epochs,
        "steps": config.steps,
        "eval_every": config.eval_every,
        "batch_size": config.batch_size,
        "micro_batch_size": config.micro_batch_size,
        "lr": config.lr,
        "schedule": config.schedule,
        "warmup_steps": config.warmup_steps,
        "seed": config.seed,
        "max_steps": config.max_steps,
        "early_stop_patience": config.early_stop_patience,
        "clip_grad_norm": config.clip_grad_norm,
        "ema": config.ema,
        "sync": config.sync,
        "precision": config.precision,
        "compile": config.compile,
        "deterministic": config.deterministic,
        "reproducible": config.reproducible,
        "sync_batchnorm": config.sync_batchnorm,
        "allow_inexact": config.allow_inexact,
        "shard": config.shard,
        "cache_limit": config.cache_limit,
        "gpu_data_fraction": config.gpu_data_fraction,
        "loader_workers": config.loader_workers,
        "storage_path": config.storage_path,
        "name": config.name,
        "checkpoint_every": config.checkpoint_every,
        "checkpoint_minutes": config.checkpoint_minutes,
        "keep_checkpoints": config.keep_checkpoints,
        "max_failures": config.max_failures,
        "timeout": config.timeout,
        "start_timeout": config.start_timeout,
        "storage_timeout": config.storage_timeout,
        "log_every": config.log_every,
        "report_to": config.report_to,
        "profile": config.profile,
        "verbose": config.verbose,
        "options": dict(config.options),
        "timing_only": config.timing_only,
    }
