"""The function that Ray Train runs on each worker."""

import builtins
import contextlib
import io
import os
import socket
import sys
from dataclasses import dataclass

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.logging import patch_print

from ray_ddp.config import Config
from ray_ddp.errors import InputError
from ray_ddp.imports import collector_paused
from ray_ddp.launch.hub import Address
from ray_ddp.launch.rank_link import RankLink


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs


class OwnProcessGroup(BackendConfig):
    """In place of TorchConfig: ranks make their group themselves, after the preflight."""

    backend = "own"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


@dataclass
class Assignment:
    config: Config
    recipe: bytes
    stored_recipe: bytes
    folder: str
    lock_token: str
    hub: Address
    cpus: float
    data_is_ready: bool
    directory: str
    import_path: list[str]

    def run(self) -> None:
        rank = ray.train.get_context().get_world_rank()
        try:
            link = RankLink(self.hub, rank, self.config.timeout, abandon=lambda: os._exit(1))
        except OSError as error:
            raise InputError(
                f"host {socket.gethostname()} cannot reach the driver at {self.hub.host} "
                f"({error.strerror or error}). Allow TCP on all ports between the nodes."
            ) from None
        # Ray Train sends `print` to its logs; what a recipe prints is meant for the user.
        builtins.print = patch_print._original_print
        try:
            with contextlib.redirect_stdout(_Lines(link)):
                self._train(link)
        except BaseException as error:
            link.leave_with(error)

    def _train(self, link: RankLink) -> None:
        with contextlib.suppress(OSError):  # relative paths mean what they meant to the driver
            os.chdir(self.directory)
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        try:
            with collector_paused(for_good=True):
                import torch._dynamo  # noqa: F401  (every optimizer imports it)
                from ray.train.torch import get_device

                from ray_ddp.launch.job import Job
                from ray_ddp.launch.preflight import check_storage
                from ray_ddp.launch.rank import Seat, run_rank
                from ray_ddp.packaging.bundle import open_bundle
                from ray_ddp.store.folder import open_folder

            # Storage that fails at once is set up wrongly; later it may be away for a while.
            patience = self.config.storage_timeout if link.attempt > 1 else 0
            folder = open_folder(self.folder, patience=patience)
            if ray.train.get_context().get_local_rank() == 0:
                check_storage(folder, self.lock_token)
            job = Job(self.config, open_bundle(self.recipe), self.stored_recipe, is_object=False)
        except ModuleNotFoundError as error:
            raise InputError(
                f"host {socket.gethostname()} has no module {error.name!r}. Install it on every "
                "node, for example in the cluster file's setup_commands."
            ) from None
        scratch = ray._private.worker._global_node.get_session_dir_path()
        seat = Seat(
            ray.util.get_node_ip_address(),
            self.cpus,
            get_device,
            data_is_ready=self.data_is_ready,
            scratch=scratch,
        )
        run_rank(link, job, seat, folder if link.rank == 0 else None)


class _Lines(io.TextIOWrapper):
    """Standard output that sends each line to the driver's terminal."""

    def __init__(self, link: RankLink) -> None:
        super().__init__(open(os.devnull, "wb"), encoding="utf-8")  # noqa: SIM115
        self._link, self._rest = link, ""

    def write(self, text: str) -> int:
        *lines, rest = (self._rest + text).split("\n")
        self._rest = rest.rpartition("\r")[2]
        for line in lines:
            self._link.emit("output", text=line)
        return len(text)
