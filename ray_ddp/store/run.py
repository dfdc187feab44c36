"""The JSON files of a run folder, and its format version."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from ray_ddp.errors import InputError
from ray_ddp.store.folder import Folder

FORMAT_VERSION = 4  # the newest that is read, and the only one that is written
CONFIG, SUMMARY, METRICS, WEIGHTS = "config.json", "summary.json", "metrics.jsonl", "model.pt"
BUNDLE, RAY_LOG, CHECKPOINTS, MANIFEST = "recipe.zip", "ray.log", "checkpoints", "manifest.json"
BACKUP = "backup"  # what repairs a run, or brings back what it had
SWEEP = "sweep.json"  # in a sweep's folder, beside its trials' run folders
CONFIG_COPY = f"{BACKUP}/{CONFIG}"

Document: TypeAlias = dict[str, Any]  # a JSON object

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
