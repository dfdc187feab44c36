"""What the user is told of a plan before step 1."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from torch import nn

from ray_ddp.data.chats.tokenized import TokenizedSet
from ray_ddp.data.classes import class_conflict
from ray_ddp.data.sampler import default_micro_batch_size
from ray_ddp.errors import InputError
from ray_ddp.integrations.causal.losses import WithReference
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.recipe import Recipe
from ray_ddp.startup.dry_run import DryRun
from ray_ddp.startup.workload import Workload
from ray_ddp.utils.wording import count, some_of

if TYPE_CHECKING:
    from ray_ddp.startup.plan import Plan


def notes_on(plan: "Plan", workload: Workload, strategy: Strategy, dry: DryRun) -> list[str]:
    """Returns the dry run's notes and those on the plan, each once."""
    notes = [*dry.notes, *_notes(workload, plan, strategy), *_idle_workers(plan, dry.world.size)]
    if isinstance(workload.train, TokenizedSet):
        notes += workload.train.summary.split("\n")
    if needy := some_of(dry.fallback.needy):
        notes.append(
            f"Note: tensors are copied between the CPU and the GPU at each use in {needy}. It is "
            "faster to make them on the batch's device, or to keep them as a Module's buffers."
        )
    return list(dict.fromkeys(notes))


def check_classes(workload: Workload, scores: Mapping[str, float]) -> None:
    """Raises InputError if the sets give a label two meanings, and the loss is over classes.

    Other classes are no mistake in retrieval, whose outputs are not scores of classes.
    """
    classes = workload.info.classes
    conflict = class_conflict(classes, workload.train, "training")
    for val in workload.vals.values():
        conflict = conflict or class_conflict(classes, val, "validation")
    if conflict and uses_class_scores(workload.recipe, scores):
        raise InputError(conflict)


def uses_class_scores(recipe: Recipe, scores: Mapping[str, float]) -> bool:
    by_class = isinstance(recipe.loss, nn.CrossEntropyLoss | nn.NLLLoss)
    by_class |= recipe.loss in (nn.functional.cross_entropy, nn.functional.nll_loss)
    return by_class or (recipe.loss is None and (not recipe.step or "val_accuracy" in scores))


def _notes(workload: Workload, plan: "Plan", strategy: Strategy) -> list[str]:
    extras = sum(tensor.numel() for tensor in strategy.trained.extras if tensor.requires_grad)
    varying = [name for name, each in workload.fingerprints.items() if each and each.get("varies")]
    cut, subject = plan.batching, plan.ladder.subject
    parts = cut.micro_batches(cut.size(0))
    by_part = [each for each in subject.norms if each.training and each not in plan.synchronized]
    # peft puts each frozen linear layer into a new one, which starts in training mode.
    kept = [name for name in plan.modes.kept if not name.endswith(".base_layer")]
    kept = [] if isinstance(workload.model, WithReference) else kept
    cases = [
        (
            by_part and parts > 1,
            f"Note: with --micro-batch-size, BatchNorm normalises each of a batch's {parts} "
            "micro-batches by itself.",
        ),
        (
            cut.size(cut.steps_per_epoch - 1) > cut.batch_size,
            "Note: an epoch's last sample joins the batch before, and is no step by itself.",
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
            varying,
            f"Note: the {' and '.join(varying)} set draws from a generator that it makes afresh, "
            "so each run has other draws. Use a global one for a run that repeats.",
        ),
    ]
    return [text for applies, text in cases if applies]


def _idle_workers(plan: "Plan", workers: int) -> Iterator[str]:
    cut = plan.batching
    if (parts := cut.micro_batches(cut.size(0))) < workers:
        smaller = default_micro_batch_size(cut.size(0), workers)
        if -(-cut.size(0) // smaller) < workers:
            smaller = max(2, smaller - 1)
        can_be_cut = smaller < cut.micro_batch_size and cut.size(0) // 2 > parts
        fix = f"Add --micro-batch-size {smaller}" if can_be_cut else "Use fewer"
        yield (
            f"Note: a step has {count(parts, 'micro-batch')}, so {workers - parts} of the "
            f"{workers} workers will sit idle. {fix}."
        )


def listed(names: Iterable[str]) -> str:
    """Names some of the trained parameters, buffers or layers, as the user's model does."""
    return some_of(name.removeprefix("model.") for name in names)
