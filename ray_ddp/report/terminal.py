"""What the user sees: a live bar on a terminal, plain lines anywhere else."""

import itertools
import shlex
import sys
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ray_ddp.report.tensorboard import EVENTS
from ray_ddp.store.folder import Folder, S3Folder

LINE_SECONDS = 5

Event = Mapping[str, Any]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("batch") else "s")


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}".removeprefix("0:")


def scores(values: Mapping[str, Any], prefix: str) -> str:
    shown = {
        name.removeprefix(prefix): value
        for name, value in values.items()
        if name.startswith(prefix) and name != "val_samples" and value is not None
    }
    return "  ".join(
        f"{name} {value:.2%}" if name == "accuracy" else f"{name} {value:.4f}"
        for name, value in shown.items()
    )


class Terminal:
    def __init__(self) -> None:
        # No markup or highlighting: paths and class names are the user's text.
        self.console = Console(
            file=sys.stdout, markup=False, highlight=False, emoji=False, soft_wrap=True,
            force_jupyter=False, force_terminal=sys.stdout.isatty(),
        )  # fmt: skip
        self._bar: Progress | None = None
        self._last_line = time.monotonic()
        self._plan: Event = {}

    @property
    def has_plan(self) -> bool:
        """Whether training has begun."""
        return bool(self._plan)

    def say(self, text: str, style: str | None = None) -> None:
        encoding = self.console.encoding
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        try:
            if self.console.is_terminal:
                self.console.print(text, style=style)
            else:
                print(text, file=self.console.file, flush=True)
        except OSError:  # a closed pipe or terminal is no reason to lose the run
            pass
        self._last_line = time.monotonic()

    def note(self, text: str) -> None:
        self.say(text, "yellow")

    def plan(self, plan: Event) -> None:
        """In full the first time; after a restart, only where the ranks are now."""
        first, self._plan = not self._plan, plan
        ranks = plan["ranks"]
        if first:
            frozen = plan["parameters"] - plan["trainable"]
            parts = count(plan["micro_batches"], "micro-batch")
            self._field("Run", plan["folder"])
            self._field(
                "Model",
                f"{plan['recipe']}, {count(plan['parameters'], 'parameter')}"
                + (f" ({frozen:,} frozen)" if frozen else "")
                + f", {plan['precision']}",
            )
            self._field(
                "Data", f"{plan['train_samples']:,} training, {plan['val_samples']:,} validation"
            )
            self._field(
                "Batch",
                f"{plan['batch_size']:,} a step, as {parts} of up to {plan['micro_batch_size']:,}; "
                f"{count(plan['epochs'], 'epoch')} of {count(plan['steps_per_epoch'], 'step')}",
            )
            self._field("Workers", f"{len(ranks)}, sync {plan['sync']}" if len(ranks) > 1 else "1")
        elif len({rank["host"] for rank in ranks}) == 1:
            return
        numbered = itertools.groupby(enumerate(ranks), lambda pair: pair[1])
        for place, group in numbered:
            numbers = [number for number, _ in group]
            who = f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {numbers[0]}-{numbers[-1]}"
            threads = count(place["threads"], "thread")
            self._field("", f"{who} on {place['host']}: {place['device']}, {threads}")

    def _field(self, name: str, text: str) -> None:
        self.say(f"{name:<12}{text}")

    def progress(self, event: Event) -> None:
        step, last = event["step"], self._plan["last_step"]
        left = duration((last - step) * event["step_seconds"])
        text = (
            f"step {step:,}/{last:,}  loss {event['loss']:.4f}  "
            f"{event['samples_per_second']:,.0f} samples/s  {left} left"
        )
        if not self.console.is_terminal:
            if time.monotonic() - self._last_line >= LINE_SECONDS:
                self.say(text)
            return
        if self._bar is None:
            columns = BarColumn(bar_width=14), TextColumn("{task.description}", markup=False)
            self._bar = Progress(
                *columns, console=self.console, transient=True, refresh_per_second=4,
                redirect_stderr=False, redirect_stdout=sys.stdout is self.console.file,
            )  # fmt: skip
            self._bar.add_task(text, total=last)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=step, description=text)

    def epoch(self, event: Event) -> None:
        epochs = self._plan["epochs"]
        whole = event["step"] % self._plan["steps_per_epoch"] == 0
        title = f"epoch {event['epoch']:>{len(str(epochs))}}/{epochs}"
        parts = [title if whole else f"step {event['step']:,}"]
        for prefix in ("train", "val"):
            if text := scores(event, f"{prefix}_"):
                parts.append(f"{prefix} {text}")
        self.say(" | ".join(parts))

    def results(self, summary: Mapping[str, Any], folder: Folder) -> None:
        self.close()
        rate = summary.get("samples_per_second")
        speed = f" at {rate:,.0f} samples/s" if rate else ""
        score = scores(summary, "val_")
        self.say(
            f"Finished {count(summary['steps'], 'step')}{speed}" + (score and f": val {score}"),
            "bold green",
        )
        if summary.get("diagnosis"):
            self._field("Diagnosis", summary["diagnosis"])
        self._field("Results", str(folder))
        command = f"tensorboard --logdir {shlex.quote(folder.path(EVENTS))}"
        if isinstance(folder, S3Folder) and folder.endpoint:
            command = f"S3_ENDPOINT={shlex.quote(folder.endpoint)} {command}"
        self._field("Watch", command)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
