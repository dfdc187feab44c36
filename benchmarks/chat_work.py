"""The chat workload: SmolLM2 learns to answer Banking77's questions with their category.

All weights are trained, in float32, and only a chat's last answer counts in the loss.
"""

import csv
import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

MODEL, BATCH, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 2e-5
SIZES = {"train": 512, "validation": 16}
TURNS = 1, 1, 1, 2, 2, 4  # so that the chats differ in length, as real ones do


def write_chats(data, folder):
    with Path(data, "banking77/train.csv").open(encoding="utf-8", newline="") as file:
        questions, draw = list(csv.DictReader(file)), random.Random(0)
    folder.mkdir()
    for split, size in SIZES.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for _ in range(size):
                messages = [
                    {"role": role, "content": content}
                    for row in draw.sample(questions, draw.choice(TURNS))
                    for role, content in (
                        ("user", row["text"]),
                        ("assistant", row["category"].replace("_", " ")),
                    )
                ]
                print(json.dumps({"prompt": messages[:-1], "completion": messages[-1:]}), file=file)
    return folder


def chats(folder, split):
    return list(map(json.loads, Path(folder, f"{split}.jsonl").read_text().splitlines()))


def in_order(rows):
    """Returns the first epoch's order of a DistributedSampler, which every contender takes."""
    return [rows[n] for n in torch.utils.data.DistributedSampler(rows, 1, 0)]


def tokenized(rows):
    template = AutoTokenizer.from_pretrained(MODEL).apply_chat_template
    for row in rows:
        asked = len(template(row["prompt"], add_generation_prompt=True)["input_ids"])
        ids = template(row["prompt"] + row["completion"])["input_ids"]
        yield {"input_ids": ids, "labels": [-100] * asked + ids[asked:]}


def collator():
    return DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(MODEL, padding_side="right"))


def model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False).train()


def optimizer(parameters, lr):
    return torch.optim.AdamW(parameters, lr, weight_decay=0.0)
