"""Trains LoRA adapters of a causal language model on a text file (`pip install ".[hf]"`).

python -m ray_ddp.train --recipe examples/lora.py --data book.txt --num-workers 2
"""

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from ray_ddp import Recipe

CONTEXT = 128
VALIDATION_BLOCKS = 64  # at most


def data(path, pretrained):
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    tokens = tokenizer(path.read_text(encoding="utf-8-sig"), verbose=False)["input_ids"]
    blocks = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT).tolist()
    cut = len(blocks) - min(len(blocks) // 10, VALIDATION_BLOCKS)
    # The model shifts the labels by itself.
    parts = blocks[:cut], blocks[cut:]
    return [Dataset.from_dict({"input_ids": part, "labels": part}) for part in parts]


def model(info, pretrained, lora_rank):
    config = LoraConfig(task_type="CAUSAL_LM", r=lora_rank, lora_alpha=2 * lora_rank)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(pretrained), config)


recipe = Recipe(
    data=data,
    model=model,
    optimizer=lambda params, lr: torch.optim.AdamW(params, lr),
    schedule="linear",
    warmup_steps=10,
    steps=200,
    eval_every=50,
    batch_size=8,
    lr=1e-3,
    options={"pretrained": "distilbert/distilgpt2", "lora_rank": 8},
)
