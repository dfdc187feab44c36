"""Turns Ray's `Checkpoint` into a place that ray_ddp can read, and a run folder into one."""

from __future__ import annotations

import json
import sys
import tempfile
import urllib.parse
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ray_ddp.checkpoint.manifest import name_of
from ray_ddp.errors import InputError
from ray_ddp.store.folder import Folder, open_folder

if TYPE_CHECKING:
    from ray.train import Checkpoint

REFERENCE = "ray_ddp-run.json"


class Reference(NamedTuple):
    """What a trial reports in place of a second copy of its run's checkpoint."""

    run: str
    step: int
    trial: str
    call: int  # of `fit` in the trial's function, from 0

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Reference | None:
        """Returns None for a checkpoint that the user's own code has reported."""
        try:
            with checkpoint.filesystem.open_input_stream(f"{checkpoint.path}/{REFERENCE}") as file:
                return cls(**json.loads(file.read()))
        except FileNotFoundError:
            return None

    @property
    def location(self) -> str:
        return open_folder(self.run, name_of(self.step)).location

    def report(self, metrics: dict[str, object]) -> None:
        """Reports to Tune, and returns once Tune has decided that the trial goes on."""
        from ray import tune

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, REFERENCE).write_text(json.dumps(self._asdict()))
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def location_of(given: object) -> object:
    """Returns the path or the address of a `Checkpoint`, and any other value as it is."""
    train = sys.modules.get("ray.train")
    if not (train and isinstance(given, train.Checkpoint)):
        return given
    if reference := Reference.read(given):
        return reference.location
    files = given.filesystem
    if files.type_name == "local":
        return given.path
    if files.type_name != "s3":
        raise InputError(
            f"the Checkpoint is on a {files.type_name} file system, which is not supported. Pass "
            "checkpoint.to_directory() instead."
        )
    options = files.__reduce__()[1][0]  # pyarrow has no other way to tell its server
    server = {key: options[key] for key in ("scheme", "endpoint_override") if options[key]}
    query = urllib.parse.urlencode(server, safe=":/") if "endpoint_override" in server else ""
    return f"s3://{given.path}?{query}".removesuffix("?")


def checkpoint_of(folder: Folder) -> Checkpoint:
    """Returns a `Checkpoint` whose files are the run folder's."""
    from pyarrow.fs import S3FileSystem
    from ray.train import Checkpoint

    if folder.endpoint:
        files = S3FileSystem(endpoint_override=folder.endpoint)
        return Checkpoint(str(folder).removeprefix("s3://"), files)
    return Checkpoint(str(folder))
