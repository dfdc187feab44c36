"""The yardsticks for chat_work.py, for torchrun. Rank 0 prints one JSON line.

TRL has its defaults, but for float32 and no activation checkpointing, which would slow it down.
"""

import argparse
import json
import tempfile

import chat_work as work
import torch
import torch.distributed as dist
import transformers
from stopwatch import Stopwatch
from torch import nn


def plain(model, rows, args, stopwatch):
    samples, collate = list(work.tokenized(rows)), work.collator()
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = work.optimizer(model.parameters(), work.LR)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for step in range(args.steps):
        batch = samples[step * work.BATCH : (step + 1) * work.BATCH]
        labels = sum(label >= 0 for sample in batch for label in sample["labels"])
        optimizer.zero_grad()
        (ranks * wrapped(**collate(batch[rank::ranks]), num_items_in_batch=labels).loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        stopwatch.tick()


def with_trl(model, rows, args, stopwatch):
    import datasets
    import trl

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            stopwatch.tick()

    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder, use_cpu=True, ddp_backend="gloo", bf16=False, gradient_checkpointing=False,
            per_device_train_batch_size=work.BATCH // dist.get_world_size(), max_steps=args.steps,
            learning_rate=work.LR, lr_scheduler_type="constant", save_strategy="no",
            train_sampling_strategy="sequential", report_to="none", disable_tqdm=True,
            **({"padding_free": True, "max_length": None} if args.way == "padding-free" else {}),
        )  # fmt: skip
        chats = datasets.Dataset.from_list(rows)
        trl.SFTTrainer(model, settings, train_dataset=chats, callbacks=[Timing()]).train()


def main(args):
    model, stopwatch = work.model(), Stopwatch()
    rows = work.in_order(work.chats(args.data, "train"))
    (plain if args.way == "plain" else with_trl)(model, rows, args, stopwatch)
    if dist.get_rank() == 0:
        trained = work.model().eval()  # TRL changes its model's forward
        trained.load_state_dict(model.state_dict())
        batch = work.collator()(list(work.tokenized(work.chats(args.data, "validation"))))
        parts = [
            {name: each[n : n + 1] for name, each in batch.items()}
            for n in range(len(batch["labels"]))
        ]
        with torch.no_grad():
            count = (batch["labels"] >= 0).sum()
            loss = sum(trained(**part, num_items_in_batch=count).loss.item() for part in parts)
        print("\n" + json.dumps(stopwatch.figures(work.BATCH) | {"val_loss": loss}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=["plain", "trl", "padding-free"])
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, required=True)
    dist.init_process_group("gloo")
    main(parser.parse_args())
    dist.destroy_process_group()
