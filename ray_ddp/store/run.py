"""The JSON files of a run folder, and its format version."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from ray_ddp.errors import InputError
from ray_ddp.store.folder import Folder
from ray_ddp.utils.redaction import redacted_settings, redacted_values

FORMAT_VERSION = 4  # the newest that is read, and that of every config.json that is written
FIRST_FORMAT = 1  # a file states the oldest version that can read it
CONFIG, SUMMARY, METRICS, WEIGHTS = "config.json", "summary.json", "metrics.jsonl", "model.pt"
BUNDLE, RAY_LOG, CHECKPOINTS, MANIFEST = "recipe.zip", "ray.log", "checkpoints", "manifest.json"
BACKUP = "backup"  # what repairs a run, or brings back what it had
CONFIG_COPY = f"{BACKUP}/{CONFIG}"

Document: TypeAlias = dict[str, Any]  # a JSON object

# What every release has written, and readers rely on.
SETTINGS = (
    "recipe", "data", "init_from", "launcher", "epochs", "batch_size", "micro_batch_size", "lr",
    "schedule", "warmup_steps", "seed", "precision", "clip_grad_norm", "sync", "sync_batchnorm",
)  # fmt: skip
CONFIG_KEYS: Document = {
    "settings": dict.fromkeys(SETTINGS) | {"options": {}},
    "versions": {"torch": None},
    "info": dict.fromkeys(("classes", "input_shape", "input_dtype", "mean", "std")),
    "data": {"train": dict.fromkeys(("samples", "digest", "level")), "val": None},
    "tensors": {},
    "layers": {},
    "optimizer": {},
    "steps_per_epoch": None,
}
RESULT_KEYS = {"samples_per_second", "val_loss", "val_accuracy", "val_samples", "stopped_early"}


def check_format(document: Mapping[str, object], where: str) -> None:
    """Raises InputError unless this release can read the document."""
    version = document.get("format_version")
    if not isinstance(version, int):
        raise InputError(f"{where} was not written by ray_ddp. Choose another folder or --name.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{where} has format version {version}, and this ray_ddp reads up to "
            f"{FORMAT_VERSION}. Upgrade ray_ddp."
        )


def _finite(value: object) -> object:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(document: Mapping[str, object], indent: int | None = None) -> bytes:
    return json.dumps(_finite(document), indent=indent).encode() + b"\n"


def write_json(folder: Folder, name: str, document: Mapping[str, object]) -> None:
    folder.write(name, json_line(document, indent=2))


def parse_json(content: bytes | None) -> Document:
    """Is empty unless the content is a JSON object."""
    try:
        document = json.loads(content or b"{}")
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def missing_key(document: object, model: Document) -> str | None:
    """Returns the first key of `model`, at any depth, that the document lacks."""
    for key, inner in model.items():
        if not isinstance(document, dict) or key not in document:
            return key
        if isinstance(inner, dict):
            if not isinstance(document[key], dict):
                return key
            if found := missing_key(document[key], inner):
                return f"{key}.{found}"
    return None


def write_config(folder: Folder, config: Document) -> None:
    with folder.as_series():
        write_json(folder, CONFIG, config)
        write_json(folder, CONFIG_COPY, config)


def read_config(folder: Folder) -> Document | None:
    """Returns config.json, or its copy if it is missing or damaged. None if there is neither.

    Raises InputError if it is damaged beyond that, or of a newer format.
    """
    content = folder.read(CONFIG)
    config, copy = parse_json(content), parse_json(folder.read(CONFIG_COPY))
    if isinstance(config.get("format_version"), int):
        check_format(config, folder.path(CONFIG))
    if _is_more_whole(copy, config):
        config = copy
    elif content is None:
        return None
    if missing := missing_key(config, CONFIG_KEYS):
        fault = f"has no {missing!r}" if config else "is damaged"
        raise InputError(
            f"{folder.path(CONFIG)} {fault}, and was left as it is. Restore it, or choose another "
            "--name (--init-from carries the weights over)."
        )
    check_format(config, folder.path(CONFIG))
    return config if config["format_version"] >= 4 else _without_secrets(config)


def has_damaged_config(folder: Folder) -> bool:
    """Tells whether `read_config` takes the copy."""
    return _is_more_whole(parse_json(folder.read(CONFIG_COPY)), parse_json(folder.read(CONFIG)))


def _is_more_whole(copy: Document, config: Document) -> bool:
    return not missing_key(copy, CONFIG_KEYS) and bool(missing_key(config, copy))


def _without_secrets(config: Document) -> Document:
    """Returns a config.json of format 1 to 3, which held secrets, as format 4 has it."""
    texts = redacted_values({key: config[key] for key in ["data_path"] if key in config})
    return config | texts | {"settings": redacted_settings(config["settings"])}


def read_summary(folder: Folder) -> Document:
    """Is empty if absent or damaged: a resume rebuilds it from the checkpoints."""
    return parse_json(folder.read(SUMMARY))


def is_result(summary: Document) -> bool:
    """Tells whether this is the whole summary of a finished run."""
    counts = ["steps", "stale_epochs"]
    if summary.get("stopped_by_callback"):
        counts.append("planned_steps")
    return (
        summary.get("status") == "finished"
        and summary.keys() >= RESULT_KEYS
        and all(isinstance(summary.get(key), int) for key in counts)
    )
