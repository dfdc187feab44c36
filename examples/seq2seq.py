"""Teaches T5 to write the category of a question, and scores the text that it generates.

python -m ray_ddp.train --recipe examples/seq2seq.py --data banking77 --num-workers 2

--data is a folder with train.csv and test.csv, of `text` and `category` (`pip install ".[hf]"`).
"""

import csv
import functools
import random

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from ray_ddp import Recipe

tokenizer_of = functools.cache(AutoTokenizer.from_pretrained)


def data(path):
    def rows(name):
        with (path / name).open(encoding="utf-8-sig", newline="") as file:
            return [(r["text"], r["category"].replace("_", " ")) for r in csv.DictReader(file)]

    train = rows("train.csv")
    random.Random(0).shuffle(train)
    held_out = len(train) // 20
    return train[held_out:], train[:held_out], rows("test.csv")


def collate(samples, pretrained):
    tokenizer, (texts, targets) = tokenizer_of(pretrained), zip(*samples, strict=True)
    batch = tokenizer(list(texts), text_target=list(targets), padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return dict(batch)


def generate(model, batch, pretrained):
    tokenizer = tokenizer_of(pretrained)
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    answers = model.generate(**inputs, max_new_tokens=16)
    references = batch["labels"].masked_fill(batch["labels"] < 0, tokenizer.pad_token_id)
    columns = answers, references, batch["input_ids"]  # the prompts are only for TensorBoard
    return tuple(tokenizer.batch_decode(each, skip_special_tokens=True) for each in columns)


def score(answers, references):
    right = [answer == reference for answer, reference in zip(answers, references, strict=True)]
    return {"exact_match": sum(right) / len(right)}


recipe = Recipe(
    data=data,
    model=lambda info, pretrained: AutoModelForSeq2SeqLM.from_pretrained(pretrained),
    collate=collate,
    generate=generate,
    score=score,
    best="max:exact_match",
    length=lambda sample: len(sample[0]),
    optimizer=lambda params, lr: torch.optim.AdamW(params, lr),
    epochs=2,
    batch_size=32,
    lr=1e-3,
    schedule="linear",
    warmup_steps=0.05,
    clip_grad_norm=1.0,
    options={"pretrained": "google-t5/t5-small"},
)
