"""Has a causal language model answer prompts."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ray_ddp.integrations.causal.tokens import causal_model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


def answer(
    model: nn.Module, tokenizer: "PreTrainedTokenizerBase", prompts: Sequence[Tensor], most: int
) -> list[str]:
    """Returns the likeliest continuation of each row of tokens, in up to `most` more."""
    pretrained = cast("PreTrainedModel", causal_model(model))
    generate: Callable[..., Tensor] = getattr(model, "generate", None) or pretrained.generate  # type: ignore[assignment]
    # Rows with less room than the others would cut those short, so they go by themselves.
    rooms = [max(1, min(most, context_of(pretrained.config) - len(each))) for each in prompts]
    stops, answers = stop_tokens(pretrained, tokenizer), [""] * len(prompts)
    for room in sorted(set(rooms)):
        numbers = [number for number, each in enumerate(rooms) if each == room]
        rows = [prompts[number].cpu() for number in numbers]
        ids, mask = (
            pad_sequence(each, batch_first=True, padding_side="left").to(pretrained.device)
            for each in (rows, list(map(torch.ones_like, rows)))
        )
        generated = generate(
            input_ids=ids, attention_mask=mask, max_new_tokens=room, do_sample=False, num_beams=1,
            repetition_penalty=1.0, eos_token_id=stops, pad_token_id=stops[0], use_cache=True,
        )  # fmt: skip
        for number, row in zip(numbers, generated[:, ids.shape[1] :].tolist(), strict=True):
            end = next((place for place, token in enumerate(row) if token in stops), len(row))
            answers[number] = cast(str, tokenizer.decode(row[:end], skip_special_tokens=True))
    return answers


def stop_tokens(pretrained: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    own = pretrained.generation_config.eos_token_id
    listed = [tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
    return list(dict.fromkeys(each for each in listed if each is not None))


def context_of(config: "PreTrainedConfig") -> int:
    """Returns the most tokens that a model with this configuration takes."""
    most = getattr(config.get_text_config(), "max_position_embeddings", None)
    return most if isinstance(most, int) and most > 0 else 1 << 30
