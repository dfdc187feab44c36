"""Where the commands that use a run compute, and where they put their files."""

from pathlib import Path

import torch

from ray_ddp.device import accelerator
from ray_ddp.errors import InputError, StorageError
from ray_ddp.launch.gpu import require_gpus, started_gpu
from ray_ddp.store.folder import DiskFolder, Folder


def choose_device(use_gpu: bool) -> torch.device:
    """Starts the first GPU if one is asked for. Raises InputError if it does not work."""
    if not use_gpu:
        return torch.device("cpu")
    require_gpus(1)
    with started_gpu(lambda: torch.device(accelerator().type, 0)) as device:
        return device


def write_output(given: str | None, folder: Folder, name: str, content: bytes) -> str:
    """To the path given, else as `name` in the run folder. Returns where it went."""
    if given:
        path = Path(given).expanduser().absolute()
        folder, name = (
            (DiskFolder(path), name) if path.is_dir() else (DiskFolder(path.parent), path.name)
        )
    try:
        folder.write(name, content)
    except StorageError as error:
        raise InputError(f"{error} Choose another place with --output.") from None
    return folder.path(name)
