"""Readies a run folder for a launch's first step, and keeps all that the run already had."""

from ray_ddp.checkpoint.code import Code, read_bundle
from ray_ddp.checkpoint.manifest import Checkpoints
from ray_ddp.checkpoint.migrations import keep_older_code
from ray_ddp.checkpoint.result import has_weights, keep_result, kept_step
from ray_ddp.checkpoint.run_config import write_config
from ray_ddp.store.folder import PARTIAL
from ray_ddp.store.run import (
    BUNDLE,
    CONFIG,
    METRICS,
    SUMMARY,
    WEIGHTS,
    Document,
    is_result,
    read_summary,
)


def prepare_folder(
    checkpoints: Checkpoints, config: Document, stored: Document | None, code: Code, step: int
) -> None:
    """Writes `config` over the `stored` one, which is None for a run that starts afresh."""
    folder = checkpoints.folder
    bundle = read_bundle(folder, None) if stored else None
    config["fork"] = stored and stored["fork"] and stored["fork"] | {"is_new": False}
    if stored:
        config["settings"] |= {key: stored["settings"][key] for key in ("init_from", "fork_from")}
        keep_older_code(folder, stored, checkpoints.known.values(), bundle)
        config |= {key: stored[key] for key in ("older_code", "pinned_options")}
        summary = read_summary(folder)
        # Only a finished run has a model.pt, whatever has become of its summary.
        if (is_result(summary) or kept_step(folder) is None) and has_weights(folder):
            summary = summary if is_result(summary) else {"steps": step}
            keep_result(folder, summary, stored["settings"])
    write_config(folder, config)  # a new run's first file, since it makes the folder ours
    code.keep(folder)
    if bundle is None:
        record = checkpoints.known[step].get("code", config["older_code"]) if stored else None
        folder.write(BUNDLE, (record and read_bundle(folder, record)) or code.bundle)
    checkpoints.sweep(step)
    for name in folder.names():
        partial = PARTIAL.fullmatch(name)
        if partial and partial[1] in (BUNDLE, CONFIG, METRICS, SUMMARY, WEIGHTS):
            folder.remove(name)
