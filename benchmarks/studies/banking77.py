"""Teaches SmolLM2 Banking77's categories with `sft`, and scores the export by transformers."""

import csv
import json
import sys
from pathlib import Path

import torch

from benchmarks import harness
from benchmarks.workloads.chat import MODEL

SYSTEM = "Name the category of the customer's question."
FLAGS = "--lora-rank", 16, "--lr", 1e-3, "--steps", 250, "--eval-every", 250, "--val-fraction", 0.01
EVERY, BATCH = 4, 64  # of the test questions, which are sorted by category


def chats(file):
    with file.open(encoding="utf-8", newline="") as rows:
        for row in csv.DictReader(rows):
            contents = SYSTEM, row["text"], row["category"].replace("_", " ")
            turns = zip(("system", "user", "assistant"), contents, strict=True)
            yield [{"role": role, "content": content} for role, content in turns]


def exact_match(source, test):
    from transformers import AutoModelForCausalLM, AutoTokenizer  # once the network is closed

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer, right = AutoTokenizer.from_pretrained(source, padding_side="left"), 0
    test = sorted(test, key=lambda chat: len(chat[1]["content"]))
    for part in (test[start : start + BATCH] for start in range(0, len(test), BATCH)):
        asked = tokenizer.apply_chat_template(
            [chat[:-1] for chat in part],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        tokens = model.generate(**asked, max_new_tokens=14, do_sample=False)
        answers = tokenizer.batch_decode(
            tokens[:, asked["input_ids"].shape[1] :], skip_special_tokens=True
        )
        right += sum(
            a.strip() == chat[-1]["content"] for a, chat in zip(answers, part, strict=True)
        )
    return f"{right / len(test):.1%} of {len(test)}"


def measure(args):
    data = args.data / "banking77"
    rows = (json.dumps({"messages": chat}) + "\n" for chat in chats(data / "train.csv"))
    Path("chats.jsonl").write_text("".join(rows))
    flags = "--recipe", "sft", "--model", MODEL, "--data", "chats.jsonl", "--num-workers", 2
    print(harness.run(sys.executable, *harness.TRAIN, *flags, *FLAGS, "--name", "banking"))
    export = "runs/banking", "--format", "hf", "--merge", "--output", "merged"
    print(harness.run(sys.executable, "-m", "ray_ddp.export", *export))
    test = list(chats(data / "test.csv"))[::EVERY]
    rows = [("before", exact_match(MODEL, test)), ("after", exact_match("merged", test))]
    harness.print_table(("Banking77", "exact match"), rows)
