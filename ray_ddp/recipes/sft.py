"""Fine-tunes a causal language model on chats, completions or texts."""

import dataclasses

from ray_ddp.config import Option
from ray_ddp.recipes import language

LORA_LR = 2e-4


def defaults(
    model: str | None, lora_rank: int, val_fraction: float, dtype: str, use_gpu: bool
) -> dict[str, Option]:
    shared = language.defaults(model, lora_rank, val_fraction, dtype, use_gpu)
    return shared | ({"lr": LORA_LR} if lora_rank else {})


recipe = dataclasses.replace(language.base_recipe, epochs=3, lr=2e-5, defaults=defaults)
