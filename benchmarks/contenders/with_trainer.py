"""`text` on Hugging Face's Trainer, and `chat` on TRL's. For torchrun; the argument is a variant.

Both have their defaults, but for float32 and no activation checkpointing, which would slow TRL.
"""

import sys

import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DistributedSampler

from benchmarks.contenders.ddp import process_group
from benchmarks.job import Job, Stopwatch
from benchmarks.workloads import chat, text

job = Job.given()
work, stopwatch = job.work(), Stopwatch(job)
SETTINGS = {
    "output_dir": "trainer",
    "use_cpu": True,
    "ddp_backend": "gloo",
    "per_device_train_batch_size": job.batch_size // 2,
    "max_steps": job.steps,
    "learning_rate": work.lr,
    "lr_scheduler_type": "constant",
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


class Timing(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        stopwatch.tick()


def classify(model, data, strategy):
    settings = transformers.TrainingArguments(
        **SETTINGS,
        ddp_find_unused_parameters=False,
        weight_decay=0.01,
        train_sampling_strategy=strategy,
        average_tokens_across_devices=False,  # or else it doubles the loss
    )
    rows = [{"input_ids": tokens.tolist(), "label": label} for tokens, label in data]
    tokenizer = transformers.AutoTokenizer.from_pretrained(text.ENCODER)
    pad = transformers.DataCollatorWithPadding(tokenizer)
    return transformers.Trainer(model.encoder, settings, pad, rows, callbacks=[Timing()])


def fine_tune(model, _data, variant):
    import datasets
    import trl

    settings = trl.SFTConfig(
        **SETTINGS,
        bf16=False,
        gradient_checkpointing=False,
        train_sampling_strategy="sequential",
        **({"padding_free": True, "max_length": None} if variant == "padding_free" else {}),
    )
    rows = chat.chats(job.data, "train")
    in_order = datasets.Dataset.from_list([rows[n] for n in DistributedSampler(rows, 1, 0)])
    return trl.SFTTrainer(model, settings, train_dataset=in_order, callbacks=[Timing()])


def main(variant):
    (data, val), model = work.data(), work.new_model()
    trainer = (fine_tune if job.workload == "chat" else classify)(model, data, variant)
    assert trainer.args.world_size == 2
    torch.set_num_threads(1)
    trainer.train()
    if dist.get_rank() == 0:
        trained = work.model()  # since TRL changes its model's forward
        trained.load_state_dict(model.state_dict())
        stopwatch.report(val_loss=work.val_loss(trained, val))


if __name__ == "__main__":
    with process_group(job):
        main(sys.argv[1])
