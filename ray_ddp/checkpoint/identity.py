"""What makes a run this run: written to config.json, and compared before a resume."""

import importlib.metadata
import platform
import re
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from ray_ddp.checkpoint.formats.v1 import stored_settings
from ray_ddp.config import EXACT_STRATEGIES, FULL_PRECISIONS, Config, Option, flag, option_name
from ray_ddp.data.fingerprint import Fingerprint, changed_columns, changed_shards, same_data
from ray_ddp.data.sets import title_of
from ray_ddp.errors import InputError
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import FORMAT_VERSION, Document
from ray_ddp.utils.parsers import real
from ray_ddp.utils.redaction import REDACTED, redacted, redacted_settings
from ray_ddp.utils.wording import some_of
from ray_ddp.version import VERSION

DEFINING_SETTINGS = (
    "batch_size", "lr", "schedule", "warmup_steps", "seed", "precision",
    "clip_grad_norm", "sync_batchnorm", "sync", "ema",
)  # fmt: skip
FORK_SETTINGS = ("lr", "schedule", "warmup_steps", "seed", "clip_grad_norm", "options")
SAME_TO_ROUNDING = {"sync": EXACT_STRATEGIES, "precision": (*FULL_PRECISIONS, "native")}
# How an optimizer computes, not what.
KERNEL_CHOICES = ("params", "fused", "foreach", "capturable", "differentiable")
# The options of built-in recipes that change no step.
FREE_OPTIONS = {name: {"activation_checkpointing", "max_new_tokens"} for name in ("sft", "dpo")}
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


def describe_settings(config: Config) -> Document:
    """Returns the sections that need no data, which is all that a driver on a cluster has."""
    return {
        "format_version": FORMAT_VERSION,
        "settings": redacted_settings(stored_settings(config)),
        "versions": versions(),
    }


def describe_model(model: nn.Module) -> Document:
    """Call before the model is placed or wrapped: a layer's description may name its device."""
    frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
    tensors = {
        name: f"{list(value.shape)} {value.dtype}" + (" frozen" if name in frozen else "")
        for name, value in model.state_dict().items()
        if isinstance(value, torch.Tensor)
    }
    layers = {
        name or "model": _without_addresses(repr(layer))
        for name, layer in model.named_modules()
        if not list(layer.children())
    }
    return {"tensors": tensors, "layers": layers}


def describe_optimizers(optimizers: Mapping[str, torch.optim.Optimizer]) -> dict[str, str]:
    return {
        f"{name} {key}".lstrip(): value
        for name, optimizer in optimizers.items()
        for key, value in _describe_optimizer(optimizer).items()
    }


def _describe_optimizer(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    return {"class": type(optimizer).__name__} | {
        f"group {number} {key}": _without_addresses(repr(value))
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key not in KERNEL_CHOICES
    }


def _without_addresses(text: str) -> str:
    return redacted(re.sub(r" at 0x[0-9a-f]+", "", text))


def refuse_changes(folder: Folder, stored: Document, now: Document) -> None:
    """Raises InputError, with the differences, if the sections of `now` are of another run."""
    message = (
        f"{folder} holds a different run. Undo the change, or choose another --name "
        "(--init-from carries the weights over):"
    )
    if stored["fork"] and stored["fork"]["is_new"]:
        stored = _forked(stored, now)
        message = "a fork cannot change the following. Undo that, or use --init-from:"
    found = [f"{what}: was {was}, now {new}" for what, was, new in _differences(stored, now)]
    if found:
        if len(found) > MAX_LISTED:
            found[MAX_LISTED:] = [f"and {len(found) - MAX_LISTED} more"]
        raise InputError(message + "".join(f"\n  {line}" for line in found))


def _forked(parent: Document, now: Document) -> Document:
    """Returns the parent's config.json, with all that a fork may change taken from `now`."""
    was, new = parent["settings"], now["settings"]
    free = [*FORK_SETTINGS, *["ema"] * bool(was["ema"] and new["ema"])]
    optimizer = {
        key: value if key.endswith("class") else now.get("optimizer", {}).get(key, value)
        for key, value in parent["optimizer"].items()
    }
    settings = was | {name: new[name] for name in free}
    return parent | {"settings": settings, "optimizer": optimizer, "layers": now.get("layers")}


def changed_streams(stored: Document, now: Document) -> list[str]:
    """Names the streams that give other samples from the same --data, as a queue does."""
    if "data" not in now or stored["data_path"] != now["data_path"]:
        return []
    pairs = _paired_sets(stored, now)
    streams = (t for t, pair in pairs.items() if all(each and "stream" in each for each in pair))
    return [title for title in streams if not same_data(*pairs[title])]


def _paired_sets(stored: Document, now: Document) -> dict[str, list[Fingerprint | None]]:
    parts = stored["data"] | now["data"]
    return {title_of(p, "data"): [each["data"].get(p) for each in (stored, now)] for p in parts}


def _differences(stored: Document, now: Document) -> Iterator[tuple[str, object, object]]:
    was, new = stored["settings"], now["settings"]
    if bool(was["script"]) != bool(new["script"]):
        kinds = ["a script" if each["script"] else "a recipe" for each in (was, new)]
        yield "what is trained", kinds[0], kinds[1]
        return
    for name in DEFINING_SETTINGS:
        both = {was[name], new[name]}
        if len(both) > 1 and not both <= set(SAME_TO_ROUNDING.get(name, ())):
            yield flag(name), was[name], new[name]
    if new["reproducible"] and not was["reproducible"]:  # a resume without the flag keeps it
        yield flag("reproducible"), "off", "on"
    for name, value in now.get("recipe", {}).items():
        if (before := stored["recipe"][name]) != value:
            yield f"the recipe's {name}", before, value
    free = FREE_OPTIONS.get(new["recipe"], set())
    # Only options that both know, so that a recipe can gain one.
    for name in (was["options"].keys() & new["options"].keys()) - free:
        values = was["options"][name], new["options"][name]
        if not _same_option(*values):
            show = str if type(values[0]) is type(values[1]) else repr
            yield flag(option_name(name)), show(values[0]), show(values[1])
    if "data" in now:
        if stored["info"].get("chat_template", "") != now["info"].get("chat_template", ""):
            yield "the chat template", "the one under `info` in config.json", "another"
        streams = changed_streams(stored, now)
        for title, sets in _paired_sets(stored, now).items():
            if not (same_data(*sets) or title in streams):
                columns = some_of(changed_columns(*sets))
                where = f" (other values in {columns})" if columns else changed_shards(*sets)
                yield title, _shown(sets[0]), _shown(sets[1]) + where
        roles = ["test set" if each["val_is_test"] else "validation set" for each in (stored, now)]
        if roles[0] != roles[1]:
            yield "the set that is scored", roles[0], roles[1]
        if stored["info"]["classes"] not in ([], list(now["info"]["classes"])):
            yield "classes", stored["info"]["classes"][:20], list(now["info"]["classes"][:20])
    if now.get("widened") and was["precision"] != "native":  # the stored ones may be half
        wide = {k: re.sub(r"b?float16", "float32", v) for k, v in stored["tensors"].items()}
        stored = stored | {"tensors": wide}
    # Another torch may describe the same layer or optimizer in other words.
    releases = {each["versions"]["torch"].split("+")[0] for each in (stored, now)}
    sections = {"tensors": "model tensor", "layers": "model layer", "optimizer": "optimizer"}
    for section, title in sections.items():
        if section in now and (section == "tensors" or len(releases) == 1):
            for key in {**stored[section], **now[section]}:
                pair = stored[section].get(key, "absent"), now[section].get(key, "absent")
                if pair[0] != pair[1] and not (key.endswith(" lr") and was["lr"] != new["lr"]):
                    yield f"{title} {key}", *pair


def _same_option(one: Option, other: Option) -> bool:
    """An option without a default is text from a flag, and may be a number from `fit`."""
    if REDACTED in (one, other):
        return True
    if isinstance(one, str) == isinstance(other, str):
        return one == other
    try:
        return real(one) == real(other)
    except ValueError:
        return False


def _shown(data: Fingerprint | None) -> str:
    if data is None:
        return "none"
    size = "a stream" if "stream" in data else f"{data['samples']:,} samples"
    return f"{size} (fingerprint {data['digest']}/{data['level']:.7g})"
