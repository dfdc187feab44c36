"""Fine-tunes a causal language model on chats, completions or texts."""

import dataclasses
import functools

from ray_ddp.recipes import language

LR, LORA_LR = 2e-5, 2e-4

recipe = dataclasses.replace(
    language.base_recipe,
    epochs=3,
    lr=None,
    defaults=functools.partial(language.defaults, (LR, LORA_LR)),
)
