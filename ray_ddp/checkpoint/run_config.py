"""Reads and writes a run's config.json, and the copy that repairs it."""

from ray_ddp.checkpoint.migrations import migrate_config
from ray_ddp.errors import InputError
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import CONFIG, CONFIG_COPY, Document, check_format, parse_json, write_json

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


def _missing_key(document: object, model: Document) -> str | None:
    """Returns the first key of `model`, at any depth, that the document lacks."""
    for key, inner in model.items():
        if not isinstance(document, dict) or key not in document:
            return key
        if isinstance(inner, dict):
            if not isinstance(document[key], dict):
                return key
            if found := _missing_key(document[key], inner):
                return f"{key}.{found}"
    return None


def write_config(folder: Folder, config: Document) -> None:
    with folder.as_series():
        write_json(folder, CONFIG, config)
        write_json(folder, CONFIG_COPY, config)


def read_config(folder: Folder) -> Document | None:
    """Returns config.json in the newest format, or None if the folder has none.

    Its copy stands in if it is missing or damaged.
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
    if missing := _missing_key(config, CONFIG_KEYS):
        fault = f"has no {missing!r}" if config else "is damaged"
        raise InputError(
            f"{folder.path(CONFIG)} {fault}, and was left as it is. Restore it, or choose another "
            "--name (--init-from carries the weights over)."
        )
    check_format(config, folder.path(CONFIG))
    return migrate_config(config)


def has_damaged_config(folder: Folder) -> bool:
    """Tells whether `read_config` takes the copy."""
    return _is_more_whole(parse_json(folder.read(CONFIG_COPY)), parse_json(folder.read(CONFIG)))


def _is_more_whole(copy: Document, config: Document) -> bool:
    return not _missing_key(copy, CONFIG_KEYS) and bool(_missing_key(config, copy))
