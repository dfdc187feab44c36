"""Puts an exported folder in its place, and replaces only what an earlier export wrote there."""

import hashlib
import re
from pathlib import Path

from ray_ddp.errors import InputError, StorageError
from ray_ddp.inference.output import copy_of
from ray_ddp.store.folder import DiskFolder, Folder
from ray_ddp.store.run import parse_json, write_json
from ray_ddp.utils.wording import some_of

LISTING = "ray_ddp-export.json"  # `files`: each name that an export wrote, with its checksums
# What from_pretrained would read in place of the export's files, or beside them.
MODEL_FILES = re.compile(
    r"(\w+_)?config\.json|(adapter_|pytorch_)?model([-.].*)?\.(safetensors|bin|index\.json)|"
    r"tokenizer\.(json|model)|(special_tokens_map|added_tokens)\.json|chat_template\.jinja"
)


def publish(staging: Path, folder: Folder) -> None:
    """Copies the files. Raises InputError, before any change, if a user's file is in the way."""
    paths = {each.relative_to(staging).as_posix(): each for each in staging.rglob("*")}
    new = {name: _sha256(path) for name, path in paths.items() if path.is_file()}
    try:
        old = _earlier_export(folder)
        parents = {name.rpartition("/")[0] for name in new}
        there = {f"{at}/{name}".lstrip("/") for at in parents for name in folder.names(at)}
        if theirs := [
            name
            for name in there - old.keys()
            if name in new or MODEL_FILES.fullmatch(name.rpartition("/")[2])
        ]:
            raise InputError(
                f"{folder} holds {some_of(theirs)}, which no export wrote or which changed since. "
                "Nothing was written. Move them, or choose another place with --output."
            )
        if isinstance(folder, DiskFolder):
            folder.root.mkdir(parents=True, exist_ok=True)
        # Listed first, so that the next export knows the files of one that was cut short.
        both = {name: [old.get(name), new.get(name)] for name in old | new}
        write_json(folder, LISTING, {"files": both})
        # What makes a folder loadable goes first and comes last, so that no mixture loads.
        for name in sorted(old, key=_order, reverse=True):
            folder.remove(name)
        for name in sorted(new, key=_order):
            folder.write(name, copy_of(paths[name]))
        write_json(folder, LISTING, {"files": {name: [each] for name, each in new.items()}})
    except (StorageError, OSError) as error:
        raise InputError(f"{str(error).rstrip('.')}. Choose another place with --output.") from None


def _order(name: str) -> bool:
    return name in ("config.json", "adapter_config.json")


def _earlier_export(folder: Folder) -> dict[str, str]:
    """Returns the checksum of each file that is as an export left it."""
    listed, intact = parse_json(folder.read(LISTING)).get("files"), {}
    for name, checksums in listed.items() if isinstance(listed, dict) else ():
        is_inside = not name.startswith("/") and ".." not in name.split("/")
        found = folder.sha256(name) if is_inside and isinstance(checksums, list) else None
        if found and found in checksums:
            intact[name] = found
    return intact


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
