"""A causal language model learns to answer. Only a chat's last answer counts in the loss."""

import csv
import functools
import json
import random
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.workloads.base import Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"train": 512, "validation": 16}
TURNS = 1, 1, 1, 2, 2, 4  # so that the chats differ in length, as real ones do
FILLS = {"input_ids": 0, "attention_mask": 0, "labels": -100}
CONFIG = "chat-model"


class Chat(Workload):
    def loss(self, model, batch):
        return model(**batch)["loss"]

    def tuned(self, model):
        return LabelledLogits(model)

    def labels(self, batch):
        return (batch["labels"] >= 0).sum()


class LabelledLogits(nn.Module):
    """Computes logits only where there is a label."""

    def __init__(self, causal):
        super().__init__()
        self.causal = causal

    def forward(self, labels, **inputs):
        states, labels = self.causal.model(**inputs).last_hidden_state[:, :-1], labels[:, 1:]
        logits = self.causal.lm_head(states[labels >= 0]).float()
        return {"loss": nn.functional.cross_entropy(logits, labels[labels >= 0])}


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


def sample(ids, asked):
    labels = [-100] * asked + ids[asked:]
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}


def padded(samples):
    return {
        name: pad_sequence([torch.tensor(each[name]) for each in samples], True, fill)
        for name, fill in FILLS.items()
    }


def _workload(data, model):
    optimizer = functools.partial(torch.optim.AdamW, weight_decay=0.0)
    return Chat(data, model, optimizer, 2e-5, 16, collate=padded, clip=1.0)


def smol(folder):
    """Trains all of SmolLM2 in float32, on what `write_chats` has written."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def tokenized(split):
        template = AutoTokenizer.from_pretrained(MODEL).apply_chat_template
        for row in chats(folder, split):
            asked = len(template(row["prompt"], add_generation_prompt=True)["input_ids"])
            yield sample(template(row["prompt"] + row["completion"])["input_ids"], asked)

    def model():
        settings = {"dtype": torch.float32, "use_cache": False}
        return AutoModelForCausalLM.from_pretrained(MODEL, **settings).train()

    return _workload(lambda: [list(tokenized(split)) for split in SIZES], model)


def write_config(root, **sizes):
    from transformers import LlamaConfig

    LlamaConfig(**sizes, tie_word_embeddings=True, use_cache=False).save_pretrained(root / CONFIG)


def from_config(root):
    """Trains a new model on made-up tokens. A turn is a sixteenth to a quarter of its context."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(Path(root, CONFIG))

    def made_up(count):
        draw, context = random.Random(count), config.max_position_embeddings
        for _ in range(count):
            turns = [draw.randint(context // 16, context // 4) for _ in range(draw.choice(TURNS))]
            ids = draw.choices(range(1, config.vocab_size), k=sum(turns))
            yield sample(ids, len(ids) - turns[-1] // 2)

    return _workload(
        lambda: [list(made_up(count)) for count in (2048, 16)],
        lambda: AutoModelForCausalLM.from_config(config),
    )
