"""all-MiniLM-L6-v2 learns Banking77's categories. Each batch is padded to its longest text."""

import csv
import functools
from pathlib import Path

import torch
from torch import nn

from benchmarks.workloads.base import Workload

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SCORED_EVERY = 20  # of the test questions, since scoring is not what is timed


def questions(root):
    from transformers import AutoTokenizer

    tokenizer, parts = AutoTokenizer.from_pretrained(ENCODER), []
    for split in "train", "test":
        with Path(root, f"banking77/{split}.csv").open(encoding="utf-8", newline="") as file:
            parts.append(list(csv.DictReader(file)))
    parts[1] = parts[1][::SCORED_EVERY]
    names = sorted({row["category"] for row in parts[0]})
    return tuple(
        [
            (torch.tensor(tokenizer(row["text"]).input_ids), names.index(row["category"]))
            for row in rows
        ]
        for rows in parts
    )


def padded(samples):
    tokens, labels = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.tensor(labels)


class Classifier(nn.Module):
    def __init__(self, dropout):
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.encoder = AutoModelForSequenceClassification.from_pretrained(
            ENCODER,
            num_labels=77,
            hidden_dropout_prob=dropout,
            attention_probs_dropout_prob=dropout,
        ).train()

    def forward(self, tokens):
        return self.encoder(input_ids=tokens, attention_mask=tokens != 0).logits


def banking(root, dropout=0.1):
    data, model = functools.partial(questions, root), functools.partial(Classifier, dropout)
    return Workload(data, model, torch.optim.AdamW, 2e-4, 64, collate=padded, clip=1.0)
