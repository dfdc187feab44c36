"""What makes a run this run: written to config.json, and compared before a resume."""

import dataclasses
import importlib.metadata
import platform
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ray_ddp.config import EXACT_STRATEGIES, Config, flag
from ray_ddp.data.describe import same_data
from ray_ddp.engine.workload import Workload
from ray_ddp.errors import InputError
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import FORMAT_VERSION
from ray_ddp.version import VERSION

DEFINING_SETTINGS = (
    "batch_size", "micro_batch_size", "lr", "schedule", "warmup_steps", "seed", "precision",
    "clip_grad_norm", "sync_batchnorm", "sync",
)  # fmt: skip
# How an optimizer computes, not what.
KERNEL_CHOICES = ("params", "fused", "foreach", "capturable", "differentiable")
MAX_LISTED = 10


def versions() -> dict[str, str]:
    found = {
        "python": platform.python_version(),
        "ray_ddp": VERSION,
        "torch": str(torch.__version__),
    }
    for name in ("torchvision", "numpy", "ray"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def identify(config: Config, workload: Workload | None = None) -> dict[str, Any]:
    """As much as the caller knows: a driver on a cluster has only the settings."""
    identity: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "settings": dataclasses.asdict(config),
        "versions": versions(),
    }
    if workload:
        model, info = workload.model, dataclasses.asdict(workload.info)
        del info["restoring"]
        frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
        identity["info"] = info
        identity["data"] = workload.data_fingerprint
        identity["skipped_files"] = dict(getattr(workload.train, "skipped", {}))
        identity["tensors"] = {
            name: f"{list(value.shape)} {value.dtype}" + " frozen" * (name in frozen)
            for name, value in model.state_dict().items()
            if isinstance(value, torch.Tensor)
        }
        identity["layers"] = {
            name or "model": _without_addresses(repr(layer))
            for name, layer in model.named_modules()
            if not list(layer.children())
        }
    return identity


def describe_optimizer(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    return {"class": type(optimizer).__name__} | {
        f"group {number} {key}": _without_addresses(repr(value))
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key not in KERNEL_CHOICES
    }


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def refuse_changes(folder: Folder, stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    found = [f"{what}: was {was}, now {new}" for what, was, new in _differences(stored, now)]
    if found:
        more = [f"and {len(found) - MAX_LISTED} more"] * (len(found) > MAX_LISTED)
        raise InputError(
            f"{folder} holds a different run. Undo the change, or choose another --name "
            "(--init-from carries the weights over):"
            + "".join(f"\n  {line}" for line in found[:MAX_LISTED] + more)
        )


def _differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple]:
    was, new = stored["settings"], now["settings"]
    for name in DEFINING_SETTINGS:
        inherited = name == "micro_batch_size" and new[name] is None
        both_exact = name == "sync" and {was[name], new[name]} <= set(EXACT_STRATEGIES)
        if was[name] != new[name] and not (inherited or both_exact):
            yield flag(name), was[name], new[name]
    # Only options that both know, so that a recipe can gain one.
    for name in was["options"].keys() & new["options"].keys():
        if was["options"][name] != new["options"][name]:
            yield flag(name), was["options"][name], new["options"][name]
    if "data" in now:
        for part, title in (("train", "training data"), ("val", "validation data")):
            if not same_data(stored["data"][part], now["data"][part]):
                yield title, _shown(stored["data"][part]), _shown(now["data"][part])
        if list(now["info"]["classes"]) != stored["info"]["classes"]:
            yield "classes", stored["info"]["classes"][:20], list(now["info"]["classes"][:20])
    # Another torch may describe the same layer or optimizer in other words.
    releases = {each["versions"]["torch"].split("+")[0] for each in (stored, now)}
    sections = {"tensors": "model tensor", "layers": "model layer", "optimizer": "optimizer"}
    for section, title in sections.items():
        if section in now and (section == "tensors" or len(releases) == 1):
            for key in {**stored[section], **now[section]}:
                pair = stored[section].get(key, "absent"), now[section].get(key, "absent")
                if pair[0] != pair[1] and not (key.endswith(" lr") and was["lr"] != new["lr"]):
                    yield f"{title} {key}", *pair


def _shown(data: Mapping[str, Any] | None) -> str:
    if data is None:
        return "none"
    return f"{data['samples']:,} samples (fingerprint {data['digest']}/{data['level']:.7g})"
