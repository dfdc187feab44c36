"""Every use of a private Ray name. Each is here because Ray publishes no way to do it.

tests/launch/test_compat.py and the Ray tests run all of it on the oldest and the newest Ray. Ray is
imported inside the functions, since a local cluster sets its variables first.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
import re
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ray_ddp.errors import InputError

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from ray.util.placement_group import PlacementGroup

OLDEST, NEWEST_TESTED, FIRST_UNSUPPORTED = (2, 55), (2, 61), (3, 0)
WAY_OUT = "Install a Ray from 2.55 to 2.61, or use --launcher torchrun."
CONTROLLER = "TrainController"
RECOUNT_SECONDS = 5
AVOID_SECONDS = 70  # more than a stock health check takes

logger = logging.getLogger(__name__)


class Reservation(NamedTuple):
    """A placement group that is not removed."""

    group: PlacementGroup
    creator: str  # an actor's id
    is_placed: bool


class _NodeCounter(Protocol):
    _get_cluster_nodes: Callable[[], list[dict[str, object]]]

    def _tick(self) -> None: ...


def check_supported() -> None:
    """Raises InputError for a Ray that is absent, too old or too new, and for Ray Client."""
    try:
        import ray
    except ImportError:
        raise InputError(f"Ray is not installed. {WAY_OUT}") from None
    version = tuple(map(int, re.findall(r"\d+", ray.__version__)[:2]))
    if not OLDEST <= version < FIRST_UNSUPPORTED:
        raise InputError(f"Ray {ray.__version__} is not supported. {WAY_OUT}")
    if _find("ray.util.client", "ray").is_connected():
        raise InputError(
            "Ray Client (ray://) is not supported. Run the program on the cluster, with "
            "`ray job submit`."
        )
    if not _find("ray._private.ray_constants", "env_bool")("RAY_TRAIN_V2_ENABLED", True):
        raise InputError("Ray Train V1 is not supported. Unset RAY_TRAIN_V2_ENABLED.")
    if version > NEWEST_TESTED:
        logger.info("Note: ray_ddp has not been tested with Ray %s.", ray.__version__)


def _find(module: str, *names: str):  # type: ignore[no-untyped-def]
    """Returns a private object, or raises InputError if this Ray no longer has it."""
    try:
        return functools.reduce(getattr, names, importlib.import_module(module))
    except (ImportError, AttributeError):
        missing, version = ".".join([module, *names]), sys.modules["ray"].__version__
        raise InputError(
            f"Ray {version} is not supported: it has no {missing}. {WAY_OUT}"
        ) from None


@contextlib.contextmanager
def _replaced(module: str, path: str, value: object) -> Iterator[None]:
    *owners, name = path.split(".")
    before, owner = _find(module, *owners, name), _find(module, *owners)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def loopback_only() -> contextlib.AbstractContextManager[None]:
    """Has the effect of RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 on a Ray that is already imported."""
    return _replaced("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False)


def without_auto_init() -> contextlib.AbstractContextManager[None]:
    """Keeps a thread that outlives ray.shutdown() from starting a stock Ray with its next call."""
    return _replaced("ray._private.auto_init_hook", "enable_auto_connect", False)


def reset_auto_init() -> None:
    """Has Ray read RAY_ENABLE_AUTO_CONNECT anew."""
    is_on = os.environ.get("RAY_ENABLE_AUTO_CONNECT") != "0"
    _find("ray._private.auto_init_hook").enable_auto_connect = is_on


def cluster_messages_logged() -> contextlib.AbstractContextManager[None]:
    """Logs what Ray prints in any driver whatever the settings, such as that a worker died."""

    def log(data: Mapping[str, list[str]], ignore_prefix: bool = False) -> None:
        logger.debug("(%s) %s", data["pid"], "\n".join(data["lines"]))

    return _replaced("ray._private.worker", "print_to_stdstream", log)


def start_trimmed_ray(cpus: int, object_store_bytes: int | None, show_logs: bool) -> None:
    """Starts a local Ray without the API server, the autoscaler's monitor or metrics.

    The API server is what asks cloud metadata addresses, whatever the settings.
    """
    import ray

    skipped = ["start_api_server", "start_monitor", *([] if show_logs else ["start_log_monitor"])]
    # Sessions of their own, so that a signal to our process group leaves the ranks time to save.
    popen = functools.partial(subprocess.Popen, start_new_session=True)
    with contextlib.ExitStack() as stack:
        for module, path, value in [
            *(("node", f"Node.{name}", lambda *_, **__: None) for name in skipped),
            ("services", "ConsolePopen", popen),
            # The node's agent then starts without its metrics and HTTP modules.
            ("utils", "get_dashboard_dependency_error", ImportError),
            ("utils", "set_sigterm_handler", lambda handler: None),
            ("ray_constants", "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        ]:
            stack.enter_context(_replaced(f"ray._private.{module}", path, value))
        ray.init(
            "local",
            num_cpus=cpus,
            object_store_memory=object_store_bytes,
            include_dashboard=False,
            log_to_driver=show_logs,
            # Ray Train's actors have a runtime environment, so no prestarted process serves them.
            _system_config={
                "enable_metrics_collection": False,
                "enable_worker_prestart": False,
                "prestart_worker_first_driver": False,
                # Reports for a dashboard and for other nodes, which would interrupt the ranks.
                "task_events_report_interval_ms": 0,
                "raylet_report_resources_period_milliseconds": 500,
            },
        )


def reload_authentication() -> None:
    """Has Ray read RAY_AUTH_MODE and its token anew. It must not be running."""
    _find("ray._raylet", "Config").initialize("")
    _find("ray._raylet", "AuthenticationTokenLoader").instance().reset_cache()


def daemons() -> dict[str, subprocess.Popen[bytes]]:
    """Returns the processes that this one started for a local Ray, by their kind."""
    node = _find("ray._private.worker", "_global_node")
    return {kind: each[0].process for kind, each in (node.all_processes if node else {}).items()}


def is_driver() -> bool:
    """Is false inside a task or an actor, such as a Tune trial."""
    import ray

    return bool(_find("ray._private.worker", "global_worker", "mode") == ray.SCRIPT_MODE)


def is_in_tune_trial() -> bool:
    """Tells whether this process runs the function of a Tune trial. It imports nothing."""
    module = "ray.tune.trainable.trainable_fn_utils"
    return module in sys.modules and bool(_find(module, "_in_tune_session")())


@contextlib.contextmanager
def trial_kept_alive(seconds: float) -> Iterator[None]:
    """Has Tune wait that long for the block before it ends a trial's process.

    Tune would end it at once, and so cut short the save of a run that it stops or pauses.
    """
    thread = _find("ray.train._internal.session", "get_session")().training_thread
    ended = threading.Event()
    join = thread.join

    def patient_join(timeout: float | None = None) -> object:
        ended.wait(seconds)
        return join(timeout)

    thread.join = patient_join
    try:
        yield
    finally:
        thread.join = join
        ended.set()


def draining_nodes() -> set[str]:
    return set(_find("ray._private.state", "state", "get_draining_nodes")())


def free_resources_by_node() -> Mapping[str, Mapping[str, float]]:
    return dict(_find("ray._private.state", "available_resources_per_node")())


def start_node_counter() -> ActorHandle:
    """Returns the actor that counts nodes for Ray Train, without waiting for it to start.

    Left to the controller, it starts only after that has, and the workers wait for both.
    """
    module = "ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator"
    return _find(module, "get_or_create_autoscaling_coordinator")()


def give_up_on(worker_group: object, ranks: Sequence[int]) -> None:
    """Declares those workers dead, so that Ray Train's teardown does not wait for their answer."""
    import ray

    for rank in ranks:
        ray.kill(worker_group.get_workers()[rank].actor)  # type: ignore[attr-defined]


def recount_nodes(without: Sequence[str] = ()) -> None:
    """Refreshes the count by which Ray Train sizes an elastic run, without the draining nodes.

    Ray's own count is up to 20 s old, and includes them although no worker can be placed there.
    The nodes named in `without` are left out until Ray has had time to find out about them.
    """
    import ray

    def recount(counter: _NodeCounter) -> None:  # nested, so that it travels by value
        avoided = vars(counter).setdefault("_ray_ddp_avoided", {})
        avoided |= dict.fromkeys(without, time.monotonic() + AVOID_SECONDS)

        def staying_nodes() -> list[dict[str, object]]:
            leaving = {*importlib.import_module("ray._private.state").state.get_draining_nodes()}
            leaving |= {node for node, until in avoided.items() if time.monotonic() < until}
            return [node for node in ray.nodes() if node["NodeID"] not in leaving]

        counter._get_cluster_nodes = staying_nodes
        counter._tick()

    with contextlib.suppress(ray.exceptions.RayError):
        ray.get(start_node_counter().__ray_call__.remote(recount), timeout=RECOUNT_SECONDS)


def is_startup_failure(error: BaseException) -> bool:
    """Tells whether `fit` raised because a worker died before its function began."""
    kind = _find("ray.train.v2._internal.exceptions", "WorkerGroupStartupFailedError")
    return isinstance(getattr(error, "controller_failure", None), kind)


def controller_in(thread: threading.Thread) -> ActorHandle | None:
    """Returns the controller of the `fit` that the thread is in, once there is one.

    Ending that actor is the only way to end a `fit` that still waits for resources.
    """
    frame = sys._current_frames().get(thread.ident or 0)
    for each, _ in traceback.walk_stack(frame) if frame else ():
        if each.f_code.co_name == "_initialize_and_run_controller":
            return each.f_locals.get("controller")
    return None


def is_placed(controller: ActorHandle) -> bool:
    """Tells whether the controller holds the resources for a set of workers."""
    own = controller._actor_id.hex()
    return any(each.creator == own and each.is_placed for each in _reservations())


def release_orphaned_resources() -> None:
    """Removes the placement groups whose Ray Train controller has died.

    They would last as long as the job. Ray's own cleaner needs the dashboard, and does not know a
    group that is still waiting for resources.
    """
    import ray

    describe_actor = _find("ray._private.state", "actors")
    for each in _reservations():
        creator = describe_actor(each.creator) if each.creator else {}
        if creator.get("ActorClassName") == CONTROLLER and creator["State"] == "DEAD":
            ray.util.remove_placement_group(each.group)


def _reservations() -> Iterator[Reservation]:
    import ray
    from ray.util.placement_group import PlacementGroup

    record = _find("ray.core.generated.gcs_pb2", "PlacementGroupTableData")
    accessor = _find("ray._private.state", "state", "_connect_and_get_accessor")()
    for each in map(record.FromString, accessor.get_placement_group_table()):
        if each.state != record.REMOVED:
            group = PlacementGroup(ray.PlacementGroupID(each.placement_group_id))
            yield Reservation(group, each.creator_actor_id.hex(), each.state == record.CREATED)
