"""What the user is told of a plan before step 1."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from torch import nn

from ray_ddp.check.dry_run import DryRun
from ray_ddp.data.classes import class_conflict
from ray_ddp.data.sampler import default_micro_batch_size
from ray_ddp.errors import InputError
from ray_ddp.loop.callbacks.users import HOOKS, unknown_hooks
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.recipe import Recipe
from ray_ddp.startup.workload import Workload
from ray_ddp.utils.wording import count, some_of

if TYPE_CHECKING:
    from ray_ddp.startup.plan import Plan


def notes_on(
    plan: "Plan", workload: Workload, strategy: Strategy, dry: DryRun, scores: Mapping[str, float]
) -> list[str]:
    """Returns the dry run's notes and warnings and those on the plan, each once.

    Raises InputError if the sets give a label two meanings, and the loss is over classes.
    """
    notes = [*dry.notes, *_class_notes(workload, scores), *_notes(workload, plan, strategy)]
    if needy := some_of(dry.strays.needy):
        notes.append(
            f"Note: tensors are copied between the CPU and the GPU at each use in {needy}. It is "
            "faster to make them on the batch's device, or to keep them as a Module's buffers."
        )
    notes += _worker_notes(workload.config.reproducible, plan, dry.world.size)
    return list(dict.fromkeys(notes))


def _class_notes(workload: Workload, scores: Mapping[str, float]) -> list[str]:
    """Other classes are no mistake in retrieval, whose outputs are not scores of classes."""
    classes = workload.info.classes
    conflict = class_conflict(classes, workload.train, "training")
    conflict = conflict or class_conflict(classes, workload.val, "validation")
    if conflict and uses_class_scores(workload.recipe, scores):
        raise InputError(conflict)
    return [f"Warning: {conflict}"] if conflict else []


def uses_class_scores(recipe: Recipe, scores: Mapping[str, float]) -> bool:
    by_class = isinstance(recipe.loss, nn.CrossEntropyLoss | nn.NLLLoss)
    by_class |= recipe.loss in (nn.functional.cross_entropy, nn.functional.nll_loss)
    return by_class or (recipe.loss is None and (not recipe.step or "val_accuracy" in scores))


def _notes(workload: Workload, plan: "Plan", strategy: Strategy) -> list[str]:
    habits = plan.habits
    extras = sum(tensor.numel() for tensor in strategy.trained.extras if tensor.requires_grad)
    groups = [g for each in strategy.optimizers.named.values() for g in each.param_groups]
    varying = [name for name, each in workload.fingerprints.items() if each and each.get("varies")]
    recipe, cut = workload.recipe, plan.batching
    parts = cut.micro_batches(cut.size(0))
    norms = [m for m in strategy.model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    normalises = not workload.config.sync_batchnorm and any(m.training for m in norms)
    unknown = [name for callback in recipe.callbacks for name in unknown_hooks(callback)]
    # peft puts each frozen linear layer into a new one, which starts in training mode.
    kept = [name for name in plan.modes.kept if not name.endswith(".base_layer")]
    cases = [
        (
            unknown,
            f"Warning: a callback's {some_of(unknown)} is never called. The hooks are "
            f"{', '.join(HOOKS)}.",
        ),
        (
            recipe.best and workload.val is None and plan.direction is None,
            "Warning: there is no validation set for `best` to score, so the last weights count.",
        ),
        (
            normalises and plan.groups_by_length,
            "Warning: with `length`, BatchNorm normalises samples of like length together, which "
            "changes what the model learns. Drop `length`, or use LayerNorm or GroupNorm.",
        ),
        (
            normalises and parts > 1 and not plan.groups_by_length,
            f"Note: BatchNorm normalises each of a batch's {parts} micro-batches by itself.",
        ),
        (
            cut.size(cut.steps_per_epoch - 1) > cut.batch_size,
            "Note: an epoch's last sample joins the batch before, and is no step by itself.",
        ),
        (
            plan.whole_batch_loss,
            "Note: the loss is no mean over samples, so it is taken on each whole batch's outputs.",
        ),
        (
            extras,
            f"Note: {count(extras, 'weight')} outside the model will be trained and saved too.",
        ),
        (
            kept,
            f"Note: these layers stay in evaluation mode, as model() left them: {listed(kept)}.",
        ),
        (
            habits.own_buffers,
            f"Note: forward updates {listed(habits.own_buffers)} from its samples, once for each "
            "micro-batch and on each worker, so the run depends on how a batch is cut. Rank 0's "
            "values are scored and go into model.pt.",
        ),
        (
            habits.lockstep,
            "Note: forward uses collectives, so the workers take their passes in step. Samples "
            "that cannot be shared out evenly are computed by each worker alone, in one pass.",
        ),
        (
            varying,
            f"Warning: the {' and '.join(varying)} set draws from a generator that it makes "
            "afresh. Its samples, and so the run, will not repeat; use a global one.",
        ),
        (
            any("initial_lr" in group for group in groups),
            "Warning: optimizer() makes a scheduler, whose state is not saved, so a resume would "
            "start it again. Move it to scheduler=lambda optimizer, total_steps: ...",
        ),
    ]
    return [text for applies, text in cases if applies]


def _worker_notes(reproducible: bool, plan: "Plan", workers: int) -> Iterator[str]:
    cut, habits = plan.batching, plan.habits
    parts = cut.micro_batches(cut.size(0))
    if parts < workers and not habits.lockstep:
        smaller = default_micro_batch_size(cut.size(0), workers)
        if -(-cut.size(0) // smaller) < workers:
            smaller = max(2, smaller - 1)
        can_be_cut = smaller < cut.micro_batch_size and cut.size(0) // 2 > parts
        fix = f"Add --micro-batch-size {smaller}" if can_be_cut else "Use fewer"
        yield (
            f"Warning: a step has {count(parts, 'micro-batch')}, so {workers - parts} of the "
            f"{workers} workers will sit idle. {fix}."
        )
    if reproducible and (habits.own_buffers or habits.lockstep):
        cause = "uses collectives" if habits.lockstep else f"updates {listed(habits.own_buffers)}"
        yield (
            f"Warning: forward {cause} on each worker, so even with --reproducible the run "
            "depends on their number."
        )


def listed(names: Iterable[str]) -> str:
    """Names some of the trained parameters, buffers or layers, as the user's model does."""
    return some_of(name.removeprefix("model.") for name in names)
