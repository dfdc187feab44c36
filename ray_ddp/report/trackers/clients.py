"""What a tracker's client must do, and what can be known of it without importing it."""

import importlib.util
import os
import re
import socket
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, Protocol, TypeAlias, TypedDict

from ray_ddp.config import Option
from ray_ddp.errors import InputError
from ray_ddp.store.run import Document

TITLES = {"mlflow": "MLflow", "wandb": "W&B"}
# These would tie every run of a shell to one tracked run, or to the caller's own W&B service.
IGNORED_VARIABLES = ("MLFLOW_RUN_ID", "WANDB_RUN_ID", "WANDB_SERVICE")

Status: TypeAlias = Literal["finished", "stopped", "failed"]
Row: TypeAlias = Mapping[str, float]


class Opening(TypedDict):
    """The first message to a client's process."""

    name: str
    parameters: dict[str, Option]
    first_step: int  # steps from here on are taken, perhaps for the second time
    link: Document  # with what the client last added to it, if the tracked run is not new


class Client(Protocol):
    """One tracked run. It is made from an Opening, and any call may raise or hang."""

    link: Document  # what to add to the run folder's link, to find the tracked run again
    where: str  # for the user

    def log_rows(self, rows: Sequence[Row]) -> None:
        """Gets every row of metrics.jsonl in order, and leaves out what the tracker has."""

    def log_picture(self, step: int, tag: str, png: bytes) -> None: ...

    def log_text(self, step: int, tag: str, text: str) -> None: ...

    def end(self, status: Status) -> None:
        """Returns once the tracker has everything."""


def require_clients(names: Iterable[str] | None) -> None:
    """Raises InputError unless each is installed."""
    for name in names or ():
        found = importlib.util.find_spec(name)
        if not (found and found.origin):  # W&B's own output folder passes for a package
            raise InputError(
                f"--report-to {name} needs its client, which host {socket.gethostname()} lacks. "
                f"Install ray_ddp's extra on every node: pip install '.[{name}]'"
            )


def client_variables(names: Iterable[str] | None) -> dict[str, str]:
    """Returns the variables that configure these clients. Each node has its own credentials."""
    prefixes = tuple(f"{name.upper()}_" for name in names or ())
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(prefixes) and not re.search("KEY|TOKEN|PASSWORD|SECRET", name)
    }
