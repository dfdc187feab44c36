"""Finds out whether a causal language model gives its own gradient without the padding."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence

from ray_ddp.check.draws import Draws
from ray_ddp.check.measures import (
    Measure,
    differing_gradients,
    has_same_loss,
    sketches,
    tolerance_of,
)
from ray_ddp.data.labels import NO_LABEL
from ray_ddp.integrations.causal.tokens import (
    Packing,
    causal_model,
    is_text_batch,
    longest_joinable_row,
    settings_of,
    token_losses,
)
from ray_ddp.parallel.reducers.base import gradients_of
from ray_ddp.recipe import Batch
from ray_ddp.utils.reachable import is_users_class

TRIED_LENGTHS = 13, 9, 5
COMPARED_SIZE = 1 << 18  # of a parameter, since all gradients at once need not fit on a device
SLACK = 5  # over the usual tolerance, since the layers round otherwise; a fault is far larger
SAME_LOSS = 2e-6


def find_packing(model: nn.Module, batch: Batch) -> Packing | None:
    """Tries the short cuts on a few tokens of the batch. Undo what the passes do to the model."""
    pretrained = causal_model(model)
    if pretrained is None or not is_text_batch(batch) or _depends_on_words(model):
        return None
    limit = most if (most := longest_joinable_row(pretrained)) > 3 else 0
    tried, draws = _short_batch(batch, limit), Draws(batch["labels"].device)
    trainable = sorted((p for p in model.parameters() if p.requires_grad), key=Tensor.numel)
    compared = [p for p in trainable if p.numel() <= COMPARED_SIZE] or trainable[:1]
    sizes = torch.tensor([p.numel() for p in compared], dtype=torch.float64, device="cpu")
    tolerance = SLACK * tolerance_of([torch.float32, *(p.dtype for p in model.parameters())])

    def measure(take: Callable[[], Tensor]) -> Measure:
        with draws, torch.enable_grad():
            loss = take()
            gradients = gradients_of(loss, compared)
        draws.replay(0)
        return Measure(loss.item(), sketches(gradients))

    with draws, torch.no_grad():
        output = model(**tried, use_cache=False)
    draws.replay(0)
    # On the same logits, so that even a small further term shows, such as an experts' loss.
    labels = pad(tried["labels"][:, 1:], (0, 1), value=NO_LABEL).flatten()
    own = cross_entropy(output.logits.float().flatten(0, 1), labels)
    if not math.isclose(output.loss, own, rel_tol=SAME_LOSS):
        return None
    expected = measure(lambda: model(**tried, use_cache=False).loss)
    names = {layer: name for name, layer in pretrained.named_modules() if name}
    parts = dict.fromkeys([pretrained.base_model, pretrained.get_decoder()])
    backbones, settings = [names[each] for each in parts if each in names], settings_of(model)
    ways = (
        Packing(each, most, settings) for most in dict.fromkeys([limit, 0]) for each in backbones
    )
    for way in ways:
        if not way.applies_to(model, tried) or _has_users_loss(model, way):
            continue
        with contextlib.suppress(Exception):  # as from a model that computes with the mask
            found = measure(lambda: token_losses(model, tried, way).values.mean())  # noqa: B023
            differing = differing_gradients(found, expected, sizes, tolerance, None)
            if has_same_loss(found, expected, tolerance, None) and not differing:
                return way
        draws.replay(0)
    return None


def _short_batch(batch: Mapping[str, Tensor], limit: float) -> dict[str, Tensor]:
    """Returns rows of unequal lengths in the batch's layout. Two of them begin alike."""
    ids = batch["input_ids"].cpu()
    is_token = batch["attention_mask"].cpu() != 0 if "attention_mask" in batch else ids == ids
    words, generator = ids[is_token].unique(), torch.Generator().manual_seed(0)
    lengths = [int(min(each, limit or each)) for each in TRIED_LENGTHS]
    rows = [
        words[torch.randint(len(words), (n,), generator=generator, device="cpu")] for n in lengths
    ]
    rows[1][:2] = rows[0][:2]
    labels = [torch.cat([torch.full_like(row[:2], NO_LABEL), row[2:]]) for row in rows]

    def padded(each: Sequence[Tensor], filler: int) -> Tensor:
        if "position_ids" in batch:
            return torch.cat(list(each))[None].to(batch["labels"].device)
        return pad_sequence(list(each), True, filler).to(batch["labels"].device)

    made = {"input_ids": padded(rows, int(words[0])), "labels": padded(labels, NO_LABEL)}
    if "position_ids" in batch:
        return made | {"position_ids": padded([torch.arange(n, device="cpu") for n in lengths], 0)}
    return made | {"attention_mask": padded(list(map(torch.ones_like, rows)), 0)}


def _has_users_loss(model: nn.Module, way: Packing) -> bool:
    """Tells whether the user's code ends the pass. It may add a term that is 0 at first."""
    kinds = {kind for layer in way.reused_layers(model) for kind in type(layer).__mro__}
    has_forward = any("forward" in vars(kind) and is_users_class(kind) for kind in kinds)
    return has_forward or bool(way.settings["has own loss"])


def _depends_on_words(model: nn.Module) -> bool:
    """Tells whether an adapter begins at certain tokens of each row, which the trial would lack."""
    adapters = (
        each for layer in model.modules() for each in vars(layer).get("peft_config", {}).values()
    )
    return any(getattr(each, "alora_invocation_tokens", None) for each in adapters)
