"""Ray's session folder: a local Ray's is private, and no run is stored in any."""

import os
import re
import tempfile
from pathlib import Path

from ray_ddp.errors import InputError
from ray_ddp.store.folder import DiskFolder, Folder
from ray_ddp.utils.sockets import socket_folder

PREFIX = "ray-"
LONGEST_SOCKET = (
    f"/{PREFIX}12345678/ray/session_2000-01-01_00-00-00_000000_0000000/sockets/plasma_store"
)
# The names that Ray gives to a session, and within one to what a job has uploaded.
RAYS_OWN = re.compile(
    r"session_(\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_\d+_\d+|latest)|(working_dir|py_modules)_files"
)


def private_temporary_folder() -> str:
    """Returns a new RAY_TMPDIR that only this user can enter. Ray opens its own folders to all."""
    parent = socket_folder(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), LONGEST_SOCKET)
    os.makedirs(parent, exist_ok=True)
    return tempfile.mkdtemp(prefix=PREFIX, dir=parent)


def is_temporary(path: Path) -> bool:
    """Tells whether it goes with Ray's session or a job's upload."""
    return any(map(RAYS_OWN.fullmatch, Path(os.path.realpath(path)).parts))


def refuse_temporary_storage(folder: Folder) -> None:
    """Raises InputError for a run folder that would go with Ray's session or a job's upload."""
    if not isinstance(folder, DiskFolder):
        return
    storage = Path(os.path.realpath(folder.root)).parent
    if is_temporary(storage):
        raise InputError(
            f"the run would be stored in {storage}, among Ray's temporary files, and be deleted "
            "with them. Give --storage-path (or RAY_DDP_STORAGE) an s3:// address, or the absolute "
            "path of a folder that lasts and that every node mounts."
        )
