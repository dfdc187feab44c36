"""Runs a request with the launcher it calls for, and tells the user how it ended."""

import contextlib
import dataclasses
import gc
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from torch import nn

from ray_ddp.config import Config, Option, parse_value
from ray_ddp.config_file import over_file
from ray_ddp.data.seeding import preserved_generators
from ray_ddp.errors import InputError, OutOfMemory, RunStopped
from ray_ddp.events import Notice, RunOutcome, Summary
from ray_ddp.launch.capture import lines_sent_to
from ray_ddp.launch.ray import _compat
from ray_ddp.launch.ray.checkpoints import checkpoint_of, location_of
from ray_ddp.launch.signals import Signals
from ray_ddp.launch.spec import LaunchRequest
from ray_ddp.launch.torchrun import launch_as_rank
from ray_ddp.recipe import Recipe
from ray_ddp.report import text
from ray_ddp.report.terminal import Terminal
from ray_ddp.script.spec import Script
from ray_ddp.store.folder import Location, open_folder
from ray_ddp.utils import parsers
from ray_ddp.utils.wording import count

if TYPE_CHECKING:
    from ray.train import Checkpoint

HURRIED_SECONDS = 2.0  # for the last lines to be read, after a signal
_training_here = threading.RLock()  # runs in one process would share its random generators

Sync: TypeAlias = Literal[
    "auto", "buckets", "ddp", "all-reduce", "gather-scatter", "shared-memory", "fp16", "powersgd",
    "none",
]  # fmt: skip


class _Unset:
    def __repr__(self) -> str:
        return "..."


UNSET: Any = _Unset()  # leaves a setting to the file, the recipe or its default


@dataclass(frozen=True)
class Result:
    """A finished run. It can be passed wherever a run's folder is asked for.

    Attributes:
        path, name: The run folder, and its name.
        status, steps: "finished", and the steps taken in all launches.
        val_loss, val_accuracy: Those of the last evaluation, or None if there is no such score.
        samples_per_second: That of the last launch, without its first three steps.
        summary: All of summary.json, with the recipe's metrics as `val_NAME`.
        checkpoint: The run folder as Ray's `Checkpoint`.
    """

    path: str
    name: str
    status: str
    steps: int
    samples_per_second: float | None
    val_loss: float | None
    val_accuracy: float | None
    summary: Summary = dataclasses.field(repr=False)  # all of summary.json

    def __fspath__(self) -> str:
        return self.path

    @property
    def checkpoint(self) -> "Checkpoint":
        """The run folder, with its model.pt, as Ray's `Checkpoint`."""
        return checkpoint_of(open_folder(self.path))


def fit(
    recipe: Recipe | Location | Callable[[], object] | None = None,
    *,
    script: Location | None = UNSET,
    config: Location | None = UNSET,
    option: Mapping[str, Option | Location] | None = UNSET,
    data: Location | None = UNSET,
    init_from: "Location | Checkpoint | None" = UNSET,
    fork_from: "Location | Checkpoint | None" = UNSET,
    num_workers: int | Sequence[int] | str | None = UNSET,
    use_gpu: bool = UNSET,
    cpus_per_worker: float | None = UNSET,
    backend: Literal["gloo", "nccl"] | None = UNSET,
    address: str | None = UNSET,
    launcher: Literal["ray", "torchrun", "inline"] | None = UNSET,
    epochs: int | None = UNSET,
    steps: int | None = UNSET,
    eval_every: int | None = UNSET,
    batch_size: int | None = UNSET,
    micro_batch_size: int | None = UNSET,
    lr: float | None = UNSET,
    schedule: Literal["constant", "cosine", "linear", "step"] | None = UNSET,
    warmup_steps: float | None = UNSET,
    seed: int | None = UNSET,
    max_steps: int | None = UNSET,
    early_stop_patience: int | None = UNSET,
    clip_grad_norm: float | None = UNSET,
    ema: float | None = UNSET,
    generate_samples: int | None = UNSET,
    sync: Sync = UNSET,
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16", "mixed", "native"] | None = UNSET,
    compile: bool = UNSET,
    deterministic: bool = UNSET,
    reproducible: bool = UNSET,
    sync_batchnorm: bool = UNSET,
    allow_inexact: bool = UNSET,
    shard: Literal["none", "optimizer", "full"] = UNSET,
    cache_limit: float = UNSET,
    gpu_data_fraction: float = UNSET,
    loader_workers: int = UNSET,
    storage_path: Location | None = UNSET,
    name: str | None = UNSET,
    checkpoint_every: int | None = UNSET,
    checkpoint_minutes: float = UNSET,
    keep_checkpoints: int = UNSET,
    max_failures: int = UNSET,
    timeout: float = UNSET,
    start_timeout: float | None = UNSET,
    storage_timeout: float = UNSET,
    log_every: int | None = UNSET,
    report_to: str | Sequence[str] | None = UNSET,
    profile: bool = UNSET,
    verbose: bool = UNSET,
    report_to_tune: bool = True,
    **settings: Option | Location,
) -> Result:
    """Trains a recipe to its end, or goes on with the run of the same `name`.

    Each flag of `python -m ray_ddp.train` is a keyword, as in `num_workers=4`. The call uses the
    Ray that the process is connected to, or else `address` or RAY_ADDRESS, or else a local one.
    The caller's random generators, file descriptors and process group are left as they were.
    Calls from several threads that train in this process take turns.

    Args:
        recipe: A Recipe, a built-in recipe's name, "file.py[:attr]" or "module[:attr]". Or a
            function without arguments that runs your own loop, and calls `ray_ddp.start`.
        config: A YAML file of settings, over which the keywords win.
        init_from, fork_from: A path, a `Result` or Ray's `Checkpoint`.
        option: The recipe's own options by name, also those that have a setting's name.
        report_to_tune: Whether, in a trial of Ray Tune, to report each evaluation.
        settings: The recipe's other options.

    Raises:
        InputError: If the settings, the recipe or the data cannot be used.
        TrainingError: If the run fails. Diverged and StorageError are two kinds of it.
        RunStopped: If Ctrl-C, SIGTERM or SIGHUP stops the run.
    """
    given = {key: value for key, value in locals().items() if value is not UNSET}
    del given["recipe"], given["settings"], given["report_to_tune"]
    if isinstance(recipe, nn.Module) or (callable(recipe) and not _takes_nothing(recipe)):
        raise InputError(
            "fit takes a Recipe, or a function that needs no arguments and runs your own loop. "
            "Bind any with functools.partial."
        )
    given, trained = with_recipe(recipe, given | settings)
    request = LaunchRequest(Config.from_settings(given), trained)
    if report_to_tune and _compat.is_in_tune_trial():
        from ray_ddp.launch.ray.tune_trial import launch_in_trial

        return launch_in_trial(request, launch)
    return launch(request)


def with_recipe(
    recipe: Recipe | Location | Callable[..., object] | None, keywords: Mapping[str, object]
) -> tuple[dict[str, object], Recipe | Script | None]:
    """Returns the settings that the arguments of `fit` stand for, and the object to train."""
    given = {name: location_of(value) for name, value in keywords.items()}
    file = given.pop("config", None)
    given = over_file(parse_value("config", parsers.text, file) if file else None, given)
    if isinstance(recipe, Recipe):
        return given | {"recipe": "recipe"}, recipe
    if callable(recipe):
        name = getattr(getattr(recipe, "func", recipe), "__name__", "function")
        return given | {"script": name}, Script(function=recipe)
    script = given.get("script")
    own = None if script is None else Script.at(parse_value("script", parsers.text, script))
    return given | ({"recipe": recipe} if recipe else {}), own


def _takes_nothing(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True


def launch(request: LaunchRequest, given_signals: Signals | None = None) -> Result:
    """Is `fit` for parsed settings."""
    speaks = request.launcher != "torchrun" or os.environ.get("RANK") == "0"
    turn = contextlib.nullcontext() if request.launcher == "ray" else _training_here
    with (
        turn,
        contextlib.closing(request),
        _terminal(request) as terminal,
        contextlib.nullcontext(given_signals) if given_signals else Signals() as signals,
        preserved_generators(),
    ):
        while not isinstance(outcome := _attempt(request, terminal, signals), RunOutcome):
            if speaks:
                note = f"Note: out of memory. The run goes on with --micro-batch-size {outcome}."
                terminal.show(Notice(note))
            request.halve(outcome)
            gc.collect()  # the last model
        summary = outcome.summary
        if outcome.stop:
            message = f"stopped and saved at step {summary['steps']}.\n{request.how_to_resume()}"
            stopped = RunStopped(message, outcome.stop.signal_number)
            stopped.reported = not speaks
            raise stopped
        if speaks:
            _show_results(terminal, outcome, request)
    return Result(
        path=request.folder.location,
        name=request.name,
        status=summary["status"],
        steps=summary["steps"],
        samples_per_second=summary["samples_per_second"],
        val_loss=summary["val_loss"],
        val_accuracy=summary["val_accuracy"],
        summary=summary,
    )


def _attempt(request: LaunchRequest, terminal: Terminal, signals: Signals) -> RunOutcome | int:
    """Returns how the launch ended, or the micro-batch size with which to launch again."""
    try:
        if request.launcher != "ray":
            return launch_as_rank(request, terminal, signals)
        from ray_ddp.launch.ray.driver import launch_on_ray

        return launch_on_ray(request, terminal, signals)
    except OutOfMemory as error:
        if signals.received:
            raise
        signals.on_stop = lambda reason: False
        return error.smaller


@contextlib.contextmanager
def _terminal(request: LaunchRequest) -> Iterator[Terminal]:
    """Also takes what this process prints. It waits for the reader only once the run is over."""
    terminal, timeout = Terminal(request.steering.events.put if request.steering else None), None
    try:
        with contextlib.ExitStack() as stack:
            # A notebook's streams never block, and a debugger or a progress bar needs the terminal.
            debuggable = request.launcher == "inline" and sys.stdout.isatty()
            if sys.stdout is sys.__stdout__ and not debuggable:
                stack.enter_context(lines_sent_to(terminal.show))
            if not sys.stderr.isatty() and sys.stderr is sys.__stderr__:
                stack.enter_context(lines_sent_to(terminal.show, stderr=True))
            yield terminal
    except RunStopped:
        timeout = HURRIED_SECONDS
        raise
    finally:
        terminal.close(timeout)


def _show_results(terminal: Terminal, outcome: RunOutcome, request: LaunchRequest) -> None:
    summary, say = outcome.summary, terminal.show
    if outcome.already_finished:
        out_of_patience = summary["stopped_early"] and not summary.get("stopped_by_callback")
        flags = "--early-stop-patience" if out_of_patience else "--epochs, --steps or --max-steps"
        advice = f"A higher {flags} continues it."
        if request.config.script:
            advice = "Unless the script stopped it, a higher --max-steps or a longer loop goes on."
        say(Notice(f"Already finished. {advice}", None))
    elif summary.get("stopped_by_callback"):
        say(Notice("Stopped early by a callback.", None))
    elif summary["stopped_early"]:
        stale = count(summary["stale_epochs"], "evaluation")
        say(Notice(f"Stopped early: no better score in {stale}.", None))
    say(Notice(text.finished_line(summary), "bold green"))
    for line in text.result_lines(summary, request.folder):
        say(Notice(line, None))
