"""The wording of a run's plan, progress and results."""

import itertools
import shlex
from collections.abc import Iterator, Mapping

from ray_ddp.events import Evaluated, Placement, RunStarted, StepsTaken, Summary
from ray_ddp.report.tensorboard import EVENTS
from ray_ddp.store.folder import Folder
from ray_ddp.utils.wording import count, escaped


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}".removeprefix("0:")


def scores(values: Mapping[str, float | None], prefix: str, most: int | None = 8) -> str:
    """Lists the first values whose names start with `prefix`, and counts the others."""
    shown = {
        name.removeprefix(prefix): value
        for name, value in values.items()
        if name.startswith(prefix) and name != "val_samples" and value is not None
    }
    cells = [
        f"{escaped(name)} {value:{'.2%' if name == 'accuracy' else '.4f'}}"
        for name, value in shown.items()
    ][:most]
    if left := len(shown) - len(cells):
        cells.append(f"and {left} more")
    return "  ".join(cells)


def plan_lines(plan: RunStarted) -> Iterator[str]:
    parameters = count(plan.parameters, "parameter")
    if frozen := plan.parameters - plan.trainable:
        parameters += f" ({frozen:,} frozen)"
    parts, workers = count(plan.micro_batches, "micro-batch"), len(plan.ranks)
    length = _length(plan)
    train = "a stream for" if plan.train_samples is None else f"{plan.train_samples:,}"
    yield field_line("Run", plan.folder)
    yield field_line("Model", f"{plan.recipe}, {parameters}, {plan.precision}")
    if not plan.batch_size:
        yield field_line("Workers", str(workers))
        return
    yield field_line("Data", f"{train} training, {plan.val_samples:,} validation")
    yield field_line(
        "Batch",
        f"{plan.batch_size:,} a step, as {parts} of up to {plan.micro_batch_size:,}; {length}",
    )
    yield field_line("Workers", f"{workers}, sync {plan.sync}" if workers > 1 else "1")


def _length(plan: RunStarted) -> str:
    steps, each = count(plan.last_step or 0, "step"), plan.steps_per_epoch
    if not plan.epochs:
        return steps
    epochs = count(plan.epochs, "epoch")
    if each is None:
        return f"{epochs} to the stream's end" + (f", or {steps}" if plan.last_step else "")
    if (plan.last_step or 0) % each:
        return f"{steps}, {each:,} to an epoch"
    return f"{epochs} of {count(each, 'step')}"


def placement_lines(ranks: list[Placement]) -> Iterator[str]:
    for place, group in itertools.groupby(range(len(ranks)), ranks.__getitem__):
        numbers = list(group)
        who = f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {numbers[0]}-{numbers[-1]}"
        yield field_line(
            "", f"{who} on {place.host}: {place.device}, {count(place.threads, 'thread')}"
        )


def progress_line(event: StepsTaken) -> str:
    loss = "" if event.loss is None else f"loss {event.loss:.4f}  "
    figures = loss + _speed(event.samples_per_second, event.tokens_per_second)
    if event.last_step is None:
        return f"step {event.step:,}  {figures}".rstrip()
    left = duration((event.last_step - event.step) * event.step_seconds)
    return f"step {event.step:,}/{event.last_step:,}  {figures}  {left} left"


def _speed(samples: float, tokens: float) -> str:
    rates = {"samples/s": samples, "tokens/s": tokens}
    return ", ".join(f"{n:,.{int(n < 10)}f} {unit}" for unit, n in rates.items() if n)


def evaluation_line(event: Evaluated) -> str:
    epoch = f"epoch {event.epoch}, step {event.step:,}"
    if event.epochs:
        epoch = f"epoch {event.epoch:>{len(str(event.epochs))}}/{event.epochs}"
    parts = [epoch if event.ends_epoch else f"step {event.step:,}"]
    for prefix in ("train", "val"):
        if text := scores(event.scores, f"{prefix}_"):
            parts.append(f"{prefix} {text}")
    return " | ".join(parts)


def finished_line(summary: Summary) -> str:
    line = f"Finished {count(summary['steps'], 'step')}"
    if rate := summary.get("samples_per_second"):
        line += f" at {_speed(rate, summary.get('tokens_per_second', 0.0))}"
    if score := scores(summary, "val_"):
        line += f": val {score}"
    return line


def result_lines(summary: Summary, folder: Folder) -> Iterator[str]:
    if peak := summary.get("peak_memory_gb"):
        yield field_line("Memory", f"{peak:.2f} GB of tensors at most, on the fullest GPU")
    if share := summary.get("mfu"):
        yield field_line(
            "MFU", f"{share:.1%} of the GPUs' peak rate went into the model's products"
        )
    if seconds := summary.get("compile_seconds"):
        yield field_line("Compiling", f"{seconds:.1f} s, which the speed leaves out")
    if summary.get("diagnosis"):
        yield field_line("Diagnosis", summary["diagnosis"])
    yield field_line("Results", str(folder))
    yield watch_line(folder, EVENTS)


def watch_line(folder: Folder, name: str) -> str:
    command = f"tensorboard --logdir {shlex.quote(folder.path(name))}"
    if folder.endpoint:
        command = f"S3_ENDPOINT={shlex.quote(folder.endpoint)} {command}"
    return field_line("Watch", command)


def field_line(name: str, text: str) -> str:
    return f"{name:<12}{text}"
