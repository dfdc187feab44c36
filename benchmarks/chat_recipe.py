"""The chat script as a user first ports it, with its own tokenizing and padding."""

import chat_work as work

from ray_ddp import Recipe

recipe = Recipe(
    data=lambda path: [list(work.tokenized(work.chats(path, split))) for split in work.SIZES],
    model=lambda info: work.model(),
    collate=work.collator(),
    optimizer=work.optimizer,
    batch_size=work.BATCH,
    lr=work.LR,
    clip_grad_norm=1.0,
)
