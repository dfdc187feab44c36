"""Reads where each run in a storage folder stands. It runs no recipe and writes nothing."""

import contextlib
import itertools
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from ray_ddp.checkpoint.manifest import Checkpoints, Manifest, best_first, up_to
from ray_ddp.checkpoint.run_config import read_config
from ray_ddp.config import named_options
from ray_ddp.errors import InputError, RayDDPError
from ray_ddp.store.folder import Folder, open_folder
from ray_ddp.store.lock import is_held
from ray_ddp.store.run import CONFIG, SWEEP, Document, read_summary

READERS = 16  # on S3 each run takes several requests, and a look at its lock takes seconds
ENDINGS = ("finished", "stopped", "failed")


@dataclass(frozen=True)
class ListedRun:
    name: str
    status: str
    steps: int | None = None  # that are saved
    best: tuple[str, float] | None = None  # the name and value of the best checkpoint's score
    settings: Document = field(default_factory=dict)  # with the recipe's options among them
    problem: str | None = None  # why it is unreadable


def list_runs(storage: str) -> list[ListedRun]:
    """Returns them by name, without foreign folders. Raises InputError if there is none."""
    root = open_folder(storage)
    with ThreadPoolExecutor(READERS) as readers:
        names = itertools.chain(*readers.map(lambda name: _with_trials(root, name), root.names()))
        found = readers.map(lambda name: _look_at(root.child(name), name), names)
        runs = list(filter(None, found))
    if runs:
        return runs
    if itself := _look_at(root, str(root).rpartition("/")[2]):
        return [itself]
    raise InputError(f"there are no runs in {root}. Give the --storage-path that they were given.")


def _with_trials(root: Folder, name: str) -> list[str]:
    """Returns the name, or for a sweep's folder those of its trials."""
    with contextlib.suppress(RayDDPError):
        if SWEEP in (inside := root.names(name)):
            return [f"{name}/{each}" for each in inside]
    return [name]


def _look_at(folder: Folder, name: str) -> ListedRun | None:
    try:
        return _read(folder, name) if _is_run(folder) else None
    except (RayDDPError, OSError) as error:
        return ListedRun(name, "unreadable", problem=str(error))
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        return ListedRun(name, "unreadable", problem=f"{folder} has a damaged JSON file.")


def _is_run(folder: Folder) -> bool:
    """Other programs write a config.json too."""
    try:
        config = json.loads(folder.read(CONFIG) or b"{}")
    except ValueError:
        config = None
    is_ours = isinstance(config, dict) and {"format_version", "settings"} <= config.keys()
    return is_ours or bool(Checkpoints(folder).steps())


def _read(folder: Folder, name: str) -> ListedRun:
    config = read_config(folder)
    if config is None:
        raise InputError(f"{folder.path(CONFIG)} is missing.")
    summary = read_summary(folder)
    status = summary.get("status")
    if status not in ENDINGS and is_held(folder):
        status = "running"
    elif status not in ENDINGS:
        summary = read_summary(folder)  # it may have ended just now
        status = summary.get("status")
        if status not in ENDINGS:
            status = "crashed" if status == "running" else "unknown"
    manifests = Checkpoints(folder).manifests()
    # While a run goes on, its summary has the step at which the launch began.
    steps = int(summary["steps"]) if status == "finished" else max(manifests, default=0)
    settings = dict(config["settings"])
    if settings.get("num_workers") is None:  # one, unless torchrun has decided
        settings["num_workers"] = (
            summary.get("workers") if settings["launcher"] == "torchrun" else 1
        )
    options = settings.pop("options")
    best = _best(up_to(manifests, steps), config.get("best"))
    return ListedRun(name, status, steps, best, settings | named_options(options))


def _best(manifests: Mapping[int, Manifest], rule: str | None) -> tuple[str, float] | None:
    """Goes by the stored value: older runs have no `rule`."""
    for manifest in best_first(manifests)[:1]:
        scores, ranked = manifest["position"]["scores"], (manifest["score"] or [])[0]
        named = (rule or "").partition(":")[2]
        for name in (f"val_{named}", named, "val_accuracy", "val_loss", *scores):
            if scores.get(name) in (ranked, -ranked):
                return name, float(scores[name])
    return None
