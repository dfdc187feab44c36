"""Scores the text that a recipe's `generate` gives for a validation set."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import nn

from ray_ddp.data import nested
from ray_ddp.data.describe import split_sample
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.errors import InputError
from ray_ddp.events import StopReason
from ray_ddp.loop.sync_point import agreed_stop
from ray_ddp.loop.whole_set import Part, WholeSet
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch

SHOWN_ANSWERS, SHOWN_CHARACTERS = 4, 1000
LISTS: nested.Layout = {(0,): nested.Rule.ITEMS, (1,): nested.Rule.ITEMS}


class Answer(NamedTuple):
    answer: object
    reference: object
    prompt: object = None


class Generated(NamedTuple):
    scores: dict[str, float]
    shown: str  # the first answers, on rank 0


@dataclass(frozen=True)
class Generation:
    """`scorer` holds the recipe's `score` and metric objects."""

    generate: Callable[[nn.Module, Batch], Batch]
    scorer: WholeSet
    autocast: Callable[[], contextlib.AbstractContextManager[object]]
    most: int | None = None  # samples, which are taken evenly from the set

    def answers(self, model: nn.Module, batch: Batch) -> list[Answer]:
        with self.autocast():
            return answers_of(self.generate(model, batch), batch)

    def run(
        self,
        model: nn.Module,
        micros: Sequence[MicroBatch],
        load: Callable[[Sequence[MicroBatch]], Loader],
        world: World,
        sharded: Strategy | None,
    ) -> Generated | StopReason:
        """Every rank must call it. A `sharded` model's ranks all take each batch together."""
        own = micros if sharded else micros[world.rank :: world.size]
        found, stop = dict[int, list[Answer]](), None
        with contextlib.closing(load(own)) as loader, world.monitor.extend_timeout():
            for micro, batch in loader:
                stop = world.monitor.stop_request
                if stop := world.combine(stop, agreed_stop) if sharded else stop:
                    break
                if batch is not None:
                    with sharded.in_callback() if sharded else world.alone():
                        found[micro.slot] = self.answers(model, batch)
                world.monitor.advance()
            if stop := world.combine(stop, agreed_stop):
                return stop
            ranks = world.gather({} if sharded and world.rank else found)
            by_slot = sorted(pair for each in ranks for pair in each.items())
            answers = [each for _, part in by_slot for each in part]
            with world.alone():
                scores = answer_scores(self.scorer, answers)
            return Generated(
                world.broadcast(scores), "\n\n".join(map(_shown, answers[:SHOWN_ANSWERS]))
            )


def answer_micro_batches(samples: int, most: int | None, size: int) -> list[MicroBatch]:
    """Takes up to `most` samples evenly from a set."""
    count = min(samples, most or samples)
    indices = np.arange(count) * samples // count
    starts = enumerate(range(0, count, size))
    return [MicroBatch.in_evaluation(indices[start : start + size], slot) for slot, start in starts]


def answer_scores(scorer: WholeSet, answers: Sequence[Answer]) -> dict[str, float]:
    if not answers:
        return {}
    pair = [each.answer for each in answers], [each.reference for each in answers]
    scorer.add(Part(0, 0, len(answers), pair), LISTS)
    return scorer.result(LISTS)


def answers_of(returned: Batch, batch: Batch) -> list[Answer]:
    if isinstance(returned, tuple) and len(returned) in (2, 3) and not isinstance(returned[0], str):
        columns = list(returned)
    else:
        columns = [returned, split_sample(batch)[1]]
    with contextlib.suppress(TypeError, ValueError):
        if not any(isinstance(each, str | Mapping) for each in columns):
            empty = [None] * len(columns[0])
            lists = (empty if each is None else nested.to_cpu(list(each)) for each in columns)
            return [Answer(*row) for row in zip(*lists, strict=True)]
    raise InputError(
        "the recipe's generate must return (answers, references), two lists with an item for each "
        "sample. It may add the prompts as a third, or return the answers alone."
    )


def _shown(each: Answer) -> str:
    parts = {"Prompt": each.prompt, "Answer": each.answer, "Reference": each.reference}
    return "\n".join(
        f"{title}: {text[-SHOWN_CHARACTERS:] if title == 'Prompt' else text[:SHOWN_CHARACTERS]}"
        for title, text in parts.items()
        if isinstance(text, str)
    )
