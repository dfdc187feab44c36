"""The job's workload as recipes: `ported` as a user first writes it, `by_length` and `built_in`.

Importing this puts the stopwatch at the end of each step. A Callback would make a step cost more,
since a rescue must be able to undo what callbacks do.
"""

import dataclasses

from benchmarks.job import Job, Stopwatch
from benchmarks.workloads.chat import Chat
from ray_ddp import Recipe
from ray_ddp.engine.engine import Engine
from ray_ddp.packaging.resolve import find_recipe

job = Job.given()
work, stopwatch, end_step = job.work(), Stopwatch(job), Engine.end_step


def timed_end_step(engine):
    end_step(engine)
    stopwatch.tick()


if job.runner:
    Engine.end_step = timed_end_step

ported = Recipe(
    data=lambda path: work.data(),
    model=lambda info: work.model(),
    loss=None if isinstance(work, Chat) else work.criterion,
    collate=work.collate,
    optimizer=lambda parameters, lr: work.optimizer(parameters, lr),
    lr=work.lr,
    clip_grad_norm=work.clip,
)
by_length = dataclasses.replace(ported, length=lambda sample: len(sample[0]))


def __getattr__(name):
    if name != "built_in":
        raise AttributeError(name)
    return find_recipe("sft" if job.workload == "chat" else job.workload)[0]
