"""The text workload on Hugging Face's Trainer, with its default optimizer. For torchrun."""

import argparse
import json
import tempfile

import real_work as work
import torch
import transformers
from stopwatch import Stopwatch


class Timing(transformers.TrainerCallback):
    def __init__(self):
        self.stopwatch = Stopwatch()

    def on_step_end(self, *_, **__):
        self.stopwatch.tick()


def train(args, folder):
    data, val = (
        [{"input_ids": tokens.tolist(), "label": label} for tokens, label in part]
        for part in work.text_data(args.data)
    )
    settings = transformers.TrainingArguments(
        folder, use_cpu=True, ddp_backend="gloo", ddp_find_unused_parameters=False,
        per_device_train_batch_size=32, max_steps=args.steps, learning_rate=2e-4,
        lr_scheduler_type="constant", weight_decay=0.01, max_grad_norm=1.0,
        train_sampling_strategy="group_by_length" if args.group_by_length else "random",
        save_strategy="no", logging_strategy="no", report_to="none", disable_tqdm=True,
        average_tokens_across_devices=False,  # or else it reports twice the loss
    )  # fmt: skip
    assert settings.world_size == 2
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, timing = work.Text().encoder, Timing()
    pad = transformers.DataCollatorWithPadding(
        transformers.AutoTokenizer.from_pretrained(work.ENCODER)
    )
    trainer = transformers.Trainer(model, settings, pad, data, val, callbacks=[timing])
    trainer.train()
    figures = timing.stopwatch.figures(64) | {"val_loss": trainer.evaluate()["eval_loss"]}
    return figures if trainer.is_world_process_zero() else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--group-by-length", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        if result := train(parser.parse_args(), scratch):
            print("\n" + json.dumps(result), flush=True)
