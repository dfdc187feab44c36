"""Has a causal language model answer prompts."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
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
        with _greedy(pretrained, stops):
            generated = generate(
                input_ids=ids, attention_mask=mask, max_new_tokens=room, use_cache=True
            )
        for number, row in zip(numbers, generated[:, ids.shape[1] :].tolist(), strict=True):
            answers[number] = text_of(row, tokenizer, stops)
    return answers


@contextlib.contextmanager
def _greedy(pretrained: "PreTrainedModel", stops: list[int]) -> Iterator[None]:
    """Sets the model's own ways of decoding aside, which `generate` would mix into any others."""
    own = pretrained.generation_config
    pretrained.generation_config = type(own)(
        eos_token_id=stops or None, pad_token_id=min(stops, default=0)
    )
    try:
        yield
    finally:
        pretrained.generation_config = own


def text_of(tokens: list[int], tokenizer: "PreTrainedTokenizerBase", stops: list[int]) -> str:
    """Decodes an answer up to its end token."""
    end = next((place for place, token in enumerate(tokens) if token in stops), len(tokens))
    return cast(str, tokenizer.decode(tokens[:end], skip_special_tokens=True))


def stop_tokens(pretrained: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    listed = [tokenizer.eos_token_id, *own_stop_tokens(pretrained)]
    return list(dict.fromkeys(each for each in listed if each is not None))


def own_stop_tokens(model: nn.Module) -> list[int]:
    """Returns the tokens at which the model's `generate` stops, if it has one."""
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return [own] if isinstance(own, int) else list(own or ())


def context_of(config: "PreTrainedConfig") -> int:
    """Returns the most tokens that a model with this configuration takes."""
    most = getattr(config.get_text_config(), "max_position_embeddings", None)
    return most if isinstance(most, int) and most > 0 else 1 << 30
