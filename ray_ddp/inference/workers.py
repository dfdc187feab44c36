"""Has pieces of data computed, by this process or by Ray's workers, and returns them in order."""

import collections
import contextlib
import functools
import logging
import pickle
import socket
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import cloudpickle
import torch

from ray_ddp.config import Config
from ray_ddp.engine.advice import is_out_of_memory
from ray_ddp.engine.kernels import kernels_for
from ray_ddp.errors import InputError, RayDDPError, RunStopped, users_traceback
from ray_ddp.events import StopReason
from ray_ddp.inference.packed import PackedRun
from ray_ddp.inference.pieces import Absent, Piece
from ray_ddp.inference.progress import progress
from ray_ddp.inference.saved import SavedRun
from ray_ddp.launch import machine
from ray_ddp.launch.gpu import require_gpus, started_gpu
from ray_ddp.launch.ray import hosting
from ray_ddp.launch.ray.driver_process import DriverProcess
from ray_ddp.launch.signals import Signals
from ray_ddp.utils.device import CPU, accelerator
from ray_ddp.utils.logs import notes_sent_to, warn_once
from ray_ddp.utils.wording import count

if TYPE_CHECKING:
    from ray_ddp.launch.ray.pool import Pool

logger = logging.getLogger(__name__)

# A task is so many pieces as take this long. Long jobs take longer ones, since Ray Data keeps a
# record of each.
TASK_SECONDS, LONGEST_TASK_SECONDS, SHARE_OF_JOB = 0.5, 20.0, 0.01
TASK_BYTES, TASK_SAMPLES = 4 << 20, 8192  # at most, each way, unless one piece has more
TASKS_AHEAD = 3  # for each worker


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Job = TypeVar("Job")  # what a worker holds: the model, and what it knows of the data
Value = TypeVar("Value")
Result = TypeVar("Result", bound=Sized)
Fill: TypeAlias = Callable[[Piece], Piece]  # adds the samples


@dataclass(frozen=True)
class WorkerSettings:
    """Where a command computes. Without workers or an address, that is in its own process."""

    num_workers: int | None = None
    use_gpu: bool = False
    address: str | None = None

    @property
    def workers(self) -> int:
        return self.num_workers or int(bool(self.address))

    def device(self) -> torch.device:
        """Returns this process's. Raises InputError if a GPU is asked of it, and none works."""
        return CPU if self.workers else choose_device(self.use_gpu)


def choose_device(use_gpu: bool) -> torch.device:
    """Starts the first GPU if one is asked for. Raises InputError if it does not work."""
    if not use_gpu:
        return torch.device("cpu")
    require_gpus(1)
    with started_gpu(lambda: torch.device(accelerator().type, 0)) as device:
        return device


class _Reply(NamedTuple):
    value: object  # an Absent or a RayDDPError if that was raised
    seconds: float
    notes: Sequence[str] = ()


class Workers(Generic[Job]):
    """Calls functions on a job. What a worker raises is raised here."""

    def __init__(
        self,
        submit: Callable[[Callable[[Job], object]], Callable[[], _Reply]],
        count: int,
        device: torch.device,
    ) -> None:
        self._submit, self._count = submit, count
        self.device = device  # of this process
        self.sends_samples = False  # whether the driver reads for the workers

    @property
    def are_remote(self) -> bool:
        return bool(self._count)

    def call(self, function: Callable[[Job], Value]) -> Value:
        """Has any one worker call it."""
        return _value_of(self._submit(function)())  # type: ignore[return-value]

    def map(
        self,
        work: Callable[[Job, Sequence[Piece]], Result],
        pieces: Iterable[Piece],
        verb: str,
        total: int | None,
        fill: Fill = lambda piece: piece,
    ) -> Iterator[Result]:
        """Yields a result for each few pieces, in their order, and shows the progress."""
        rest, pace = iter(pieces), _Pace()
        under_way = collections.deque[tuple[list[Piece], Callable[[], _Reply]]]()

        def submit(task: list[Piece]) -> Callable[[], _Reply]:
            return self._submit(functools.partial(_on_pieces, work, task))

        with progress(verb, total, always=self.are_remote) as advance:
            while True:
                while len(under_way) < max(1, TASKS_AHEAD * self._count) and (
                    task := pace.take(map(fill, rest) if self.sends_samples else rest)
                ):
                    under_way.append((task, submit(task)))
                if not under_way:
                    return
                task, wait = under_way.popleft()
                if isinstance((reply := wait()).value, Absent):
                    warn_once("Note: a worker does not have the data, so this process reads it.")
                    self.sends_samples = True
                    reply = submit(list(map(fill, task)))()
                result: Result = _value_of(reply)  # type: ignore[assignment]
                pace.learn(len(task), reply.seconds, result.nbytes)
                yield result
                advance(sum(len(piece.micro.indices) for piece in task))


class _Pace:
    """Groups pieces into tasks. A piece gives the same result in any task."""

    def __init__(self) -> None:
        self._pieces, self._began = 1, time.monotonic()

    def take(self, pieces: Iterator[Piece]) -> list[Piece]:
        task, size, samples = [], 0, 0
        for piece in pieces:
            task.append(piece)
            size, samples = size + piece.nbytes, samples + len(piece.micro.indices)
            if len(task) >= self._pieces or size >= TASK_BYTES or samples >= TASK_SAMPLES:
                break
        return task

    def learn(self, pieces: int, seconds: float, size: int) -> None:
        wanted = max(TASK_SECONDS, SHARE_OF_JOB * (time.monotonic() - self._began))
        factor = min(min(wanted, LONGEST_TASK_SECONDS) / (seconds or 1), TASK_BYTES / (size or 1))
        self._pieces = max(1, int(pieces * min(factor, 8)))


def _on_pieces(
    work: Callable[[Job, Sequence[Piece]], Result], pieces: Sequence[Piece], job: Job
) -> Result:
    return work(job, pieces)


def _value_of(reply: _Reply) -> object:
    for note in reply.notes:
        warn_once(note)
    if isinstance(reply.value, Exception):
        raise reply.value
    return reply.value


def _timed(function: Callable[[Job], object], job: Job, run: SavedRun, on: torch.device) -> _Reply:
    began = time.monotonic()
    try:
        with torch.no_grad(), kernels_for(on, run.settings["precision"]):
            return _Reply(function(job), time.monotonic() - began)
    except Exception as error:
        if is_out_of_memory(error):
            size = run.settings["micro_batch_size"]
            raise RayDDPError(f"out of memory at --batch-size {size}. Lower that.") from None
        raise


class Session:
    """Holds Ray and the workers for a command, and ends them however it ends."""

    def __init__(
        self, placement: WorkerSettings, stack: contextlib.ExitStack, signals: Signals
    ) -> None:
        self._placement, self._signals, self.stack = placement, signals, stack
        self._process = DriverProcess.capture() if placement.workers else None
        self._packed: PackedRun | None = None
        self.device = placement.device()

    def begin(self, run: SavedRun) -> None:
        """Call before the recipe's `data`, which may use the cluster too."""
        if self._placement.workers:
            self._packed = PackedRun.of(run)
            address = Config(address=self._placement.address).cluster_address
            self._enter_whole(hosting.joined(address))

    def workers(
        self,
        run: SavedRun,
        make_job: Callable[[SavedRun, torch.device], Job],
        beside_ray_data: bool = False,
    ) -> Workers[Job]:
        """Starts them. With `beside_ray_data` they leave CPUs to the data's own tasks."""
        placement, device = self._placement, self.device
        if not (self._packed and self._process):
            job = make_job(run, device)
            return Workers(lambda f: functools.partial(_timed, f, job, run, device), 0, device)
        from ray_ddp.launch.ray.pool import running_pool

        logger.warning("Starting %s", count(placement.workers, "worker"))
        config = Config(num_workers=(placement.workers,) * 2, use_gpu=placement.use_gpu)
        need = self._enter_whole(hosting.with_room(config, beside_ray_data))
        process, job_bytes = self._process.with_current_import_path(), cloudpickle.dumps(make_job)
        start = functools.partial(
            _Server, process, self._packed, job_bytes, placement.use_gpu, need["CPU"]
        )
        pool = self._enter_whole(running_pool(start, placement.workers, need))
        self._packed = None
        return Workers(functools.partial(_submit_to, pool), placement.workers, device)

    def _enter_whole(self, context: contextlib.AbstractContextManager[Value]) -> Value:
        """Holds a signal back meanwhile, since Ray's start cannot be interrupted cleanly."""
        signals = self._signals
        interrupt, signals.on_stop = signals.on_stop, lambda _: True
        value = self.stack.enter_context(context)
        signals.on_stop = interrupt
        signals.install()  # Ray has put in its own
        if signals.received:
            interrupt(signals.received)
        return value


@contextlib.contextmanager
def session(placement: WorkerSettings) -> Iterator[Session]:
    """Raises RunStopped, once all is ended, for Ctrl-C, SIGTERM or a hang-up in the block."""

    def interrupt(_: StopReason) -> bool:
        raise KeyboardInterrupt  # which no trial of the user's code takes for that code's failure

    with Signals() as signals:
        signals.on_stop = interrupt
        try:
            with contextlib.ExitStack() as stack:
                yield Session(placement, stack, signals)
        except (KeyboardInterrupt, RunStopped):
            reason = signals.received or StopReason.SIGINT
            raise RunStopped("stopped before the end.", reason.signal_number) from None


def _submit_to(pool: "Pool", function: Callable[[Job], object]) -> Callable[[], _Reply]:
    number = pool.submit(cloudpickle.dumps(function))
    return lambda: pickle.loads(pool.result(number))


class _Server:
    """A worker's end: it opens the run, and answers each task with a value or an error."""

    def __init__(
        self, process: DriverProcess, packed: PackedRun, job: bytes, use_gpu: bool, cpus: float
    ) -> None:
        self._threads, self._notes = machine.threads_for(cpus), list[str]()
        self._failure: Exception | None = None
        try:
            process.imitate()
            with self._as_driver():
                self._device = choose_device(use_gpu)
                self._run = packed.open()
                self._job = pickle.loads(job)(self._run, self._device)
        except BaseException as error:  # also sys.exit in a recipe
            self._failure = _for_driver(error)

    def __call__(self, task: bytes) -> bytes:
        try:
            if self._failure:
                raise self._failure
            with self._as_driver():
                reply = _timed(pickle.loads(task), self._job, self._run, self._device)
            notes, self._notes = self._notes, []
            return cloudpickle.dumps(reply._replace(notes=notes))
        except BaseException as error:
            return cloudpickle.dumps(_Reply(_for_driver(error), 0.0))

    @contextlib.contextmanager
    def _as_driver(self) -> Iterator[None]:
        """Keeps notes and warnings for the driver. Ray may call on any of its threads."""
        torch.set_num_threads(self._threads)
        with warnings.catch_warnings(record=True) as raised, notes_sent_to(self._notes.append):
            yield
        self._notes += [f"{each.category.__name__}: {each.message}" for each in raised]


def _for_driver(error: BaseException) -> Exception:
    host = socket.gethostname()
    if isinstance(error, Absent | RayDDPError):
        return error
    if isinstance(error, ModuleNotFoundError):
        return InputError(f"host {host} has no module {error.name!r}. Install it on every node.")
    return RayDDPError(f"a worker on host {host} failed:\n{users_traceback(error)}")
