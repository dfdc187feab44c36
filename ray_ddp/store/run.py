"""The JSON files of a run folder, and its format version."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from ray_ddp.errors import InputError
from ray_ddp.store.folder import Folder

FORMAT_VERSION = 1
CONFIG, SUMMARY, METRICS, WEIGHTS = "config.json", "summary.json", "metrics.jsonl", "model.pt"

Document: TypeAlias = dict[str, Any]  # a JSON object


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


def read_config(folder: Folder) -> Document | None:
    """Returns None if absent. Raises InputError if damaged or of a newer format."""
    content = folder.read(CONFIG)
    if content is None:
        return None
    try:
        config = dict(json.loads(content))
    except (ValueError, TypeError):
        raise InputError(
            f"{folder.path(CONFIG)} is damaged. Restore it, or choose another --name."
        ) from None
    check_format(config, folder.path(CONFIG))
    return config


def read_summary(folder: Folder) -> Document:
    """Is empty if absent or damaged: a resume rebuilds it from the checkpoints."""
    try:
        return dict(json.loads(folder.read(SUMMARY) or b"{}"))
    except (ValueError, TypeError):
        return {}
