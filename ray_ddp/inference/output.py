"""Where the commands that use a run compute, and where they put their files."""

import shutil
from pathlib import Path
from typing import IO

import torch

from ray_ddp.device import accelerator
from ray_ddp.errors import InputError, StorageError
from ray_ddp.launch.gpu import require_gpus, started_gpu
from ray_ddp.store.folder import Content, DiskFolder, Folder, open_folder


def choose_device(use_gpu: bool) -> torch.device:
    """Starts the first GPU if one is asked for. Raises InputError if it does not work."""
    if not use_gpu:
        return torch.device("cpu")
    require_gpus(1)
    with started_gpu(lambda: torch.device(accelerator().type, 0)) as device:
        return device


def copy_of(path: Path) -> Content:
    """Returns a file as what to write, without reading it into memory."""

    def copy(into: IO[bytes]) -> None:
        with path.open("rb") as file:
            shutil.copyfileobj(file, into, 1 << 20)

    return copy


def write_output(given: str | None, folder: Folder, name: str, content: Content) -> str:
    """To the path or address given, else as `name` in the run folder. Returns where it went."""
    if given and given.startswith("s3://"):
        address, mark, query = given.partition("?")
        parent, _, last = (address if address.count("/") > 2 else f"{address}/").rpartition("/")
        folder, name = open_folder(f"{parent}{mark}{query}"), last or name
    elif given:
        path = Path(given).expanduser().absolute()
        folder, name = (
            (DiskFolder(path), name) if path.is_dir() else (DiskFolder(path.parent), path.name)
        )
    try:
        folder.write(name, content)
    except StorageError as error:
        raise InputError(f"{error} Choose another place with --output.") from None
    return folder.path(name)
