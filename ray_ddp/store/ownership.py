"""Whether a folder is ours to write in. It only reads."""

import re

from ray_ddp.errors import InputError
from ray_ddp.store.folder import PARTIAL, DiskFolder, Folder
from ray_ddp.store.run import (
    CHECKPOINTS,
    CONFIG,
    CONFIG_COPY,
    MANIFEST,
    RAY_LOG,
    check_format,
    parse_json,
)
from ray_ddp.utils.wording import some_of

LOCK = ".lock"  # names the holder
FLOCK = ".ray_ddp.flock"  # a file of its own, since on SMB others cannot read a locked one
PROBE = ".probe-"  # and a worker's host and process
LITTER = re.compile(
    r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|\.directory|\.gitkeep|\.keep|lost\+found|"
    r"\.nfs[0-9a-f]+|@eaDir"
)
OUR_LOG_LINE = re.compile(rb"^\d{4}-\d\d-\d\d [\d:,]+ [A-Z]+ ray(_ddp)?(\.[\w.]+)?: ", re.M)


def is_run(folder: Folder) -> bool:
    """Tells whether ray_ddp has begun a run here, however little is left of it."""
    for name in (CONFIG, CONFIG_COPY):
        config = parse_json(folder.read(name))
        versions, settings = config.get("versions"), config.get("settings")
        if (isinstance(versions, dict) and "ray_ddp" in versions) or (
            isinstance(settings, dict) and {"recipe", "timing_only"} <= settings.keys()
        ):
            return True
    steps = (name for name in folder.names(CHECKPOINTS) if name.startswith("step-"))
    manifests = (parse_json(folder.read(f"{CHECKPOINTS}/{name}/{MANIFEST}")) for name in steps)
    return any({"format_version", "position", "sha256"} <= each.keys() for each in manifests)


def holds_run(folder: Folder) -> bool:
    """Raises InputError unless the folder holds a run that this release can read, or nothing."""
    if isinstance(folder, DiskFolder):
        link = folder.root / CHECKPOINTS
        if link.is_symlink() and not link.exists():
            raise InputError(
                f"{link} is a link to {link.readlink()}, which is not there. Nothing was changed. "
                "Mount or restore it, or choose another --name."
            )
    if is_run(folder):
        if isinstance((config := parse_json(folder.read(CONFIG))).get("format_version"), int):
            check_format(config, folder.path(CONFIG))
        return True
    if foreign := [name for name in folder.names() if not is_nothing(folder, name)]:
        if is_run(folder):  # another launch has just begun it
            return True
        raise InputError(
            f"{folder} is not empty (it holds {some_of(foreign)}), and has no {CONFIG} or "
            "checkpoint that ray_ddp wrote. Nothing was changed. Choose another --name or "
            "--storage-path; if this is a run, restore its .json files."
        )
    return False


def is_nothing(folder: Folder, name: str) -> bool:
    """Is true of what file browsers leave, and a launch that ended before it began a run."""
    if name == LOCK:
        content = folder.read(LOCK)
        return content is None or {"token", "host", "pid"} <= parse_json(content).keys()
    if name == RAY_LOG:
        return not (content := folder.read(RAY_LOG)) or bool(OUR_LOG_LINE.search(content))
    if name == CHECKPOINTS and isinstance(folder, DiskFolder):  # a link to a scratch disk
        return (folder.root / name).is_dir() and not folder.names(name)
    if partial := PARTIAL.fullmatch(name):
        return partial[1] in (LOCK, CONFIG) or partial[1].startswith(PROBE)
    return name == FLOCK or name.startswith(PROBE) or bool(LITTER.fullmatch(name))
