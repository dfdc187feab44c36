"""Fine-tunes a Hugging Face encoder to classify texts (`pip install ".[hf]"`).

python -m ray_ddp.train --recipe examples/text_classifier.py --data banking77 --num-workers 2

--data is a folder with train.csv and test.csv, whose columns are `text` and `category`. The test
set is scored after each epoch, but picks no weights. Add a validation.csv for that.
"""

import functools

import torch
from datasets import ClassLabel, DatasetDict
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from ray_ddp import Recipe

tokenizer_of = functools.cache(AutoTokenizer.from_pretrained)


def data(path, pretrained):
    names = ["train", "test"] + ["validation"] * (path / "validation.csv").exists()
    splits = DatasetDict.from_csv({name: str(path / f"{name}.csv") for name in names})
    label = ClassLabel(names=sorted(splits["train"].unique("category")))
    tokenizer = tokenizer_of(pretrained)
    return (
        splits.rename_column("category", "label")
        .cast_column("label", label)
        .map(lambda rows: tokenizer(rows["text"], truncation=True, max_length=128), batched=True)
    )


def model(info, pretrained):
    names = dict(enumerate(info.classes))
    return AutoModelForSequenceClassification.from_pretrained(pretrained, id2label=names)


recipe = Recipe(
    data=data,
    model=model,
    collate=lambda samples, pretrained: DataCollatorWithPadding(tokenizer_of(pretrained))(samples),
    length=lambda sample: len(sample["input_ids"]),
    optimizer=lambda params, lr: torch.optim.AdamW(params, lr),
    schedule="linear",
    warmup_steps=30,
    epochs=4,
    batch_size=64,
    lr=2e-4,
    options={"pretrained": "sentence-transformers/all-MiniLM-L6-v2"},
)
