"""After: the same training as ddp_script.py, with the same weights at the end.

python -m ray_ddp.train --recipe examples/port/recipe.py --num-workers 2
"""

import torch
from house_prices import houses, price_model

from ray_ddp import Recipe

recipe = Recipe(
    data=lambda path: (houses(), None),
    model=lambda info, width: price_model(width),
    optimizer=lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9),
    loss=torch.nn.functional.mse_loss,
    metrics={"mae": torch.nn.functional.l1_loss},
    epochs=5,
    batch_size=64,
    lr=0.02,
    options={"width": 32},  # becomes --width
)
