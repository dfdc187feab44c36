"""Gives each epoch of a map-style set the length that the set has when the epoch begins."""

import dataclasses

import numpy as np

from ray_ddp.data.sampler import StepSampler
from ray_ddp.errors import InputError
from ray_ddp.loop.run import Run
from ray_ddp.loop.streams.checks import needing_total
from ray_ddp.startup.padding import measure_lengths
from ray_ddp.startup.workload import Workload
from ray_ddp.utils.wording import count


def follow_length(workload: Workload, sampler: StepSampler, run: Run, step: int) -> None:
    """Readies the sampler and the cadence for the step that follows `step`. It is a collective."""
    progress, cadence = run.progress, run.cadence
    if step == 0 or cadence.ends_epoch(step):
        samples = len(workload.train)
        if workload.recipe.callbacks and not run.world.is_same(samples):
            raise InputError(
                f"after step {step:,} the training set's length differs between the workers. "
                "A callback must change it alike on every rank."
            )
        before = progress.resizes[-1][1] if progress.resizes else sampler.batching.samples
        if samples != before:
            steps = dataclasses.replace(sampler.batching, samples=samples).steps_per_epoch
            _check(workload, before, samples, steps != cadence.steps_per_epoch)
            progress.resizes.append([step, samples, steps])
    if not progress.resizes:
        return
    if not cadence.asked_steps:
        progress.total_steps = progress.first_total_steps = cadence.total_steps
    start, samples, _ = progress.resizes[-1]
    if sampler.origin[0] != start or sampler.batching.samples != samples:
        sampler.resize(samples, start, cadence.epochs_at.ended_by(start))
        if sampler.lengths:
            wanted = np.arange(min(samples, len(workload.train)))
            sampler.lengths = measure_lengths(workload, workload.train, wanted, run.world)


def _check(workload: Workload, before: int, samples: int, changes_steps: bool) -> None:
    recipe, config = workload.recipe, workload.config
    change = f"the training set went from {before:,} to {count(samples, 'sample')}"
    if samples < (config.batch_size if recipe.drop_last else 1):
        raise InputError(f"{change}, which leaves no step. Keep at least a batch in it.")
    if recipe.sample_weights:
        raise InputError(
            f"{change}, and sample_weights has a weight for each of the first. Keep its length "
            "and draw in __getitem__, or drop sample_weights."
        )
    if changes_steps and (what := needing_total(recipe, config)):
        raise InputError(
            f"{change}, so the run's length is not known before its end, and {what} needs it. "
            "Give it as --steps."
        )
