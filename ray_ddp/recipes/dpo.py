"""Direct preference optimization: a causal language model learns to prefer the chosen answers."""

import copy
import dataclasses
import functools

from torch import nn

from ray_ddp.config import Option
from ray_ddp.errors import InputError
from ray_ddp.integrations.causal.losses import PreferenceStep, WithReference
from ray_ddp.recipe import DataInfo
from ray_ddp.recipes import language

LR, LORA_LR = 1e-6, 1e-5


def defaults(
    model: str | None,
    lora_rank: int,
    lora_alpha: int,
    val_fraction: float,
    dtype: str,
    lr: float | None,
    use_gpu: bool,
    init_from: str | None,
    beta: float,
) -> dict[str, Option]:
    if init_from:
        raise InputError(
            "DPO compares with --model, and --init-from would start from other weights. Export "
            "that run with --format hf --merge, and give the folder as --model."
        )
    if beta <= 0:
        raise InputError("--beta must be above 0.")
    shared = model, lora_rank, lora_alpha, val_fraction, dtype, lr, use_gpu
    return language.defaults((LR, LORA_LR), *shared)


@functools.wraps(language.network, assigned=())  # whose signature names the options
def network(info: DataInfo, **options: Option) -> nn.Module:
    """Has no dropout, which would set the model apart from its reference."""
    policy = language.network(info, **options)  # type: ignore[arg-type]
    for layer in policy.modules():
        rates = [name for name, value in vars(layer).items() if type(value) is float]
        for name in rates:
            if "dropout" in name or name == "layerdrop" or isinstance(layer, nn.Dropout):
                setattr(layer, name, 0.0)
    return policy if options["lora_rank"] else WithReference(policy, copy.deepcopy(policy))


recipe = dataclasses.replace(
    language.base_recipe,
    data=functools.partial(language.data, True),
    model=network,
    step=PreferenceStep(),
    generate=functools.partial(language.generate, 2),
    epochs=1,
    lr=None,
    defaults=defaults,
    options=language.OPTIONS | {"beta": 0.1},
)
