"""The two losses of fine-tuning: the next token's cross-entropy, and DPO's of preference pairs."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import SupportsFloat

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from ray_ddp.engine.metrics import LOG_PERPLEXITY, TOKENS
from ray_ddp.engine.objective import StepOutput, Weight
from ray_ddp.integrations.causal.joining import to_tensor
from ray_ddp.integrations.causal.tokens import Packing, count_tokens, token_losses
from ray_ddp.integrations.huggingface import OwnLoss, OwnLossForward
from ray_ddp.recipe import Batch, Recipe, StepResult


@dataclass(frozen=True)
class CausalForward(OwnLossForward):
    """That of a model whose own loss is the mean cross-entropy of the next tokens."""

    packing: Packing | None = None


class CausalLoss(OwnLoss):
    """Also counts the tokens. With a `packing` it gives no logits."""

    adapter: CausalForward

    def __call__(self, model: nn.Module, batch: Batch, watch: bool = False) -> StepOutput:
        if (packing := self.adapter.packing) and packing.applies_to(model, batch):
            with self.autocast():
                losses = token_losses(model, batch, packing).values
            count = self.adapter.count_labels(batch["labels"])
            output = StepOutput(losses.sum() / count, None, {}, denominators=[count])
        else:
            output = super().__call__(model, batch, watch)
        assert output.loss is not None
        own: dict[str, tuple[SupportsFloat, Weight]] = {}
        own[LOG_PERPLEXITY] = output.loss.detach(), output.denominators[0]
        if "input_ids" in batch:
            own[TOKENS] = count_tokens(batch), 1
        return output._replace(metrics={**own, **output.metrics})


class WithReference(nn.Module):
    """A model beside the frozen copy that DPO compares it with. It is called as the model is."""

    def __init__(self, policy: nn.Module, reference: nn.Module) -> None:
        super().__init__()
        self.policy, self.reference = policy, reference.requires_grad_(False).eval()

    def forward(self, *args: object, **kwargs: object) -> Batch:
        return self.policy(*args, **kwargs)

    def generate(self, *args: object, **kwargs: object) -> Batch:
        return self.policy.generate(*args, **kwargs)  # type: ignore[operator]


@dataclass(frozen=True)
class PreferenceStep:
    """DPO's step, on a batch with each pair's chosen row and then its rejected one.

    The model is a `WithReference`, or has peft's adapters, without which it is its own reference.
    """

    packing: Packing | None = None

    def __call__(self, model: nn.Module, batch: Mapping[str, Tensor], beta: float) -> StepResult:
        has_copy = isinstance(model, WithReference)
        base = contextlib.nullcontext() if has_copy else model.disable_adapter()  # type: ignore[operator]
        with torch.no_grad(), base:
            before = self._log_probabilities(model.reference if has_copy else model, batch)  # type: ignore[arg-type]
        rewards = beta * (self._log_probabilities(model, batch) - before)
        chosen, rejected = rewards.view(-1, 2).unbind(1)
        metrics = {
            "margin": (chosen - rejected).mean(),
            "reward_accuracy": (chosen > rejected).float().mean(),
            "chosen_reward": chosen.mean(),
            "rejected_reward": rejected.mean(),
            TOKENS: count_tokens(batch) / len(chosen),
        }
        return -logsigmoid(chosen - rejected).mean(), len(chosen), metrics

    def _log_probabilities(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
        losses, rows = token_losses(model, batch, self.packing)
        # In float64, since the margin is a small difference between long sums.
        sums = losses.new_zeros(len(batch["labels"]), dtype=torch.float64)
        return -sums.index_add(0, to_tensor(rows, losses.device), losses.double())


def packing_of(recipe: Recipe) -> Packing | None:
    """Returns the short cuts that the recipe's training passes take."""
    if isinstance(recipe.step, PreferenceStep):
        return recipe.step.packing
    return recipe.forward.packing if isinstance(recipe.forward, CausalForward) else None
