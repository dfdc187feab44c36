"""What travels to Ray's workers, and on to their ranks. It imports neither torch nor Ray."""

from dataclasses import dataclass

from ray_ddp.config import ResolvedConfig
from ray_ddp.launch.control.messages import Assignment
from ray_ddp.launch.control.transport import Address
from ray_ddp.launch.ray.driver_process import DriverProcess

IN_RANK = "RAY_DDP_IN_RANK"  # is set in the ranks that Ray's workers start


@dataclass(frozen=True, kw_only=True)
class WorkerTask:
    """A launch. The recipe is still packed."""

    config: ResolvedConfig
    recipe: bytes
    stored_recipe: bytes
    folder: str
    lock_token: str
    coordinator: Address
    cpus: float
    data_is_ready: bool
    scratch: str
    driver: DriverProcess
    fork_server: str | None  # that the driver has started for the workers of its machine


@dataclass(frozen=True, kw_only=True)
class Site:
    """What a rank takes over from its worker."""

    node: str
    address: str
    gpu: int | None  # among the visible ones
    directory: str
    import_path: list[str]
    variables: dict[str, str]


@dataclass(frozen=True)
class Order:
    """Has a rank's process take part in an attempt."""

    attempt: int
    place: Assignment
