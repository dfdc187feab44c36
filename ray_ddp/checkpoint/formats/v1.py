"""The files of every checkpoint. A change to a stored name needs a migration."""

from collections.abc import Mapping
from typing import Any

from ray_ddp.callback import StateDict
from ray_ddp.config import SETTINGS, Config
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
        OPTIMIZER: {"optimizer": rest.pop("optimizer", {}), "scaler": rest.pop("scaler", {})},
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
        "chat_template": info.chat_template,
    }


def stored_settings(config: Config) -> Document:
    """Returns `settings` of config.json."""
    settings = {name: getattr(config, name) for name in (*SETTINGS, "timing_only")}
    return settings | {"options": dict(config.options)}
