"""Brings what earlier releases stored up to the newest format, as it is read.

The rest of the package knows only that format, and an earlier run goes on as a new one does.
"""

import logging
from collections.abc import Collection, Iterable

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ray_ddp.callback import StateDict
from ray_ddp.checkpoint.code import Code
from ray_ddp.checkpoint.partial import fetched
from ray_ddp.config import SETTINGS
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import FORMAT_VERSION, Document
from ray_ddp.utils.redaction import redacted_settings, redacted_values

logger = logging.getLogger(__name__)

# Where the names that pickled recipes refer to have gone.
RENAMED = {
    ("ray_ddp.launch.bundle", "_data_not_kept"): ("ray_ddp.packaging.captured", "data_left_out"),
    ("ray_ddp.packaging.bundle", "_data_not_kept"): ("ray_ddp.packaging.captured", "data_left_out"),
    ("ray_ddp.hooks", "Callback"): ("ray_ddp.callback", "Callback"),
    ("ray_ddp.engine.run", "Run"): ("ray_ddp.loop.run", "Run"),
}
# What a config.json means by the lack of a key. None stands for "not recorded".
ABSENT: Document = {
    "legacy_splits": True,  # images stay held out by position, or trained ones would be scored
    "val_is_test": False,
    "ranks_by_loss": False,
    "groups_by_length": False,
    "widened": False,
    "has_micro_batch_size": True,  # so that BatchNorm keeps its groups, and the run its memory
    "pinned_options": [],
    **dict.fromkeys(("halved_from", "fork", "hyperparameters")),
    **dict.fromkeys(("data_path", "data_files", "frozen", "start", "older_code", "findings")),
}
ABSENT_FROM_RECIPE: Document = {
    "shuffle": True,
    "drop_last": False,
    "sample_weights": None,
    "mix": None,
    "scheduler": False,
    "scheduler_interval": "step",
}


def migrate_config(stored: Document) -> Document:
    """Returns a config.json in the newest format."""
    config: Document = ABSENT | stored | {"format_version": FORMAT_VERSION}
    config["recipe"] = ABSENT_FROM_RECIPE | stored.get("recipe", {})
    defaults = {name: setting.default for name, setting in SETTINGS.items()}
    config["settings"] = defaults | stored["settings"]
    if stored["format_version"] < 4:
        config |= redacted_values({"data_path": config["data_path"]})
        config["settings"] = redacted_settings(config["settings"])
        _pin_options(config)
    return config


def _pin_options(config: Document) -> None:
    """Lists the options that a resume takes from the run, since its command cannot have set them.

    An option used to take the flag of a setting of its name. And the images recipe gave every
    torchvision model ImageNet's mean, on which the stored weights depend.
    """
    options = config["settings"]["options"]
    config["pinned_options"] = sorted(options.keys() & SETTINGS.keys())
    has_other_mean = options.get("model") == "efficientnet_v2_l" and options.get("pretrained")
    if has_other_mean and config["info"]["mean"][:1] == [0.485]:
        options["imagenet_statistics"] = True
        config["pinned_options"].append("imagenet_statistics")


def migrate_position(position: Document) -> Document:
    """Returns a manifest's `position` in the newest format."""
    first = position.get("first_horizon") or position["horizon"]
    return {"stopped_under": 0} | position | {"first_horizon": first}


def keep_older_code(
    folder: Folder, stored: Document, manifests: Iterable[Collection[str]], bundle: bytes | None
) -> None:
    """Keeps recipe.zip as `older_code`, for the checkpoints that do not name their code."""
    if bundle and not stored["older_code"] and any("code" not in each for each in manifests):
        older = Code(stored["settings"]["recipe"], bundle)
        older.keep(folder)
        stored["older_code"] = older.record


def migrate_states(states: StateDict, optimizer: object, of_model: Collection[Tensor]) -> None:
    """Brings a checkpoint's parts up to the newest format, in place."""
    migrate_attributes(states)
    migrate_buffers(states)
    if "schedulers" in (rates := states.get("rates", {})):
        members = {name: {"": state} for name, state in rates.pop("schedulers").items()}
        rates |= {"members": members, "intervals": rates.pop("steps"), "evaluations": 0}
    if isinstance(optimizer, Optimizer) and not states.keys() & {"extras", "freezing"}:
        _add_loss_weights(states["optimizer"], optimizer, of_model)


def migrate_attributes(states: StateDict) -> None:
    """Turns rank 0's attributes of layers into `extra_state`, in place."""
    objects: list[StateDict] = []

    def content(value: object) -> StateDict:
        if isinstance(value, Tensor):
            return {"tensor": value, "flags": (False, False, False)}
        if isinstance(value, dict):
            return {"keys": list(map(encoded, value)), "values": list(map(encoded, value.values()))}
        return {"items": list(map(encoded, value))} if isinstance(value, list) else {"array": value}

    def encoded(value: object) -> object:
        if isinstance(value, tuple):
            return "tuple", list(map(encoded, value)), "builtins:tuple"
        if not isinstance(value, Tensor | np.ndarray | dict | list):
            return value
        objects.append(content(value) | {"class": f"builtins:{type(value).__name__}"})
        return "new", len(objects) - 1

    changes: list[StateDict] = []
    for layer, attributes in (fetched(states.pop("attributes", None)) or [{}])[0].items():
        path = layer.replace(".", "._modules.").split(".")
        for key, value in attributes.items():
            if key.endswith("[:]"):  # it was changed in place
                changes.append({"path": [*path, key[:-3]], "content": content(value)})
            else:
                changes.append({"path": path, "key": key, "value": encoded(value)})
    if changes:
        states["extra_state"] = {"changes": changes, "objects": objects, "lost": []}


def migrate_buffers(states: StateDict) -> None:
    """Keeps rank 0's buffers, where each rank had its own."""
    if isinstance(ranks := states.get("buffers"), list):
        states["buffers"] = ranks[0]


def _add_loss_weights(
    stored: StateDict, optimizer: Optimizer, of_model: Collection[Tensor]
) -> None:
    """Adds the loss's own weights to the stored optimizer of a run that did not train them."""
    groups = [group["params"] for group in optimizer.param_groups]
    known = [sum(parameter in of_model for parameter in group) for group in groups]
    sizes = [len(group["params"]) for group in stored.get("param_groups", ())]
    if sizes != known or sizes == list(map(len, groups)):
        return
    places = [n for n, p in enumerate(p for group in groups for p in group) if p in of_model]
    stored["state"] = {places[number]: state for number, state in stored["state"].items()}
    first = 0
    for group, parameters in zip(stored["param_groups"], groups, strict=True):
        group["params"] = list(range(first, first := first + len(parameters)))
    logger.info("Note: the loss has weights of its own, which are trained from here on.")
