"""A tiny chat model with a token for each byte, data for it, and plain loops that train it."""

import copy
import json
import random
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": 260, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2,
    "pad_token_id": 256, "eos_token_id": 257, "bos_token_id": None,
}  # fmt: skip
BATCH, LR = 6, 0.01
SETTINGS = {"batch_size": BATCH, "lr": LR, "epochs": 2, "schedule": "constant", "warmup_steps": 0}
WORDS = ["red", "green", "a blue one", "pink", "very very dark", "é", "tan"]


def tokenizer(template=TEMPLATE):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_special_tokens(["<pad>", "<eos>", "<|start|>", "<|end|>"])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, pad_token="<pad>", eos_token="<eos>", chat_template=template
    )


def model(kind="llama", **more):
    torch.manual_seed(1)
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **SIZES | more))


def save_model(folder="base", kind="llama", **more):
    model(kind, **more).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def chats(count, seed=0):
    draw = random.Random(seed)
    turns = [[draw.sample(WORDS, 2) for _ in range(draw.choice([1, 1, 3]))] for _ in range(count)]
    return [
        [message for a, b in each for message in (user(f"{a} {n}"), assistant(b))]
        for n, each in enumerate(turns)
    ]


def completions(count, seed=0):
    return [{"prompt": each[:-1], "completion": each[-1:]} for each in chats(count, seed)]


def pairs(count, seed=0):
    rows = completions(count, seed)
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": [assistant("no" * n)]}
        for n, row in enumerate(rows, 1)
    ]


def write(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def save_data(folder, make):
    write(f"{folder}/train.jsonl", make(12))
    write(f"{folder}/validation.jsonl", make(5, seed=1))
    return folder


def batch_of(conversations, last_only):
    """Writes the template out by hand."""
    encode, ids, labels = tokenizer().encode, [], []
    for messages in conversations:
        ids.append([])
        labels.append([])
        for message in messages:
            head, rest = (
                encode(f"<|start|>{message['role']}\n"),
                encode(f"{message['content']}<|end|>\n"),
            )
            counts = message is messages[-1] if last_only else message["role"] == "assistant"
            ids[-1] += head + rest
            labels[-1] += [-100] * len(head) + (rest if counts else [-100] * len(rest))
    masks = [[1] * len(each) for each in ids]
    columns = {"input_ids": (ids, 0), "attention_mask": (masks, 0), "labels": (labels, -100)}
    return {
        name: pad_sequence(list(map(torch.tensor, rows)), True, filler)
        for name, (rows, filler) in columns.items()
    }


def sft_loss(model, rows, _reference=None):
    conversations = [row.get("messages") or row["prompt"] + row["completion"] for row in rows]
    return model(**batch_of(conversations, "prompt" in rows[0])).loss


def dpo_loss(model, rows, reference):
    def log_probabilities(network, side):
        batch = batch_of([row["prompt"] + row[side] for row in rows], last_only=True)
        labels = batch.pop("labels")[:, 1:]
        scores = network(**batch).logits[:, :-1].log_softmax(2)
        return (scores.gather(2, labels.clamp(0)[..., None])[..., 0] * (labels >= 0)).sum(1)

    chosen, rejected = (
        log_probabilities(model, side) - log_probabilities(reference, side).detach()
        for side in ("chosen", "rejected")
    )
    return -logsigmoid(0.1 * (chosen - rejected)).mean()


def steps_of(rows):
    for epoch in range(SETTINGS["epochs"]):
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(epoch))
        yield from ([rows[n] for n in part] for part in order.split(BATCH))


def start(base, lora_rank):
    torch.manual_seed(0)
    network = hf.AutoModelForCausalLM.from_pretrained(base)
    if not lora_rank:
        return network
    import peft

    settings = {"r": lora_rank, "lora_alpha": 2 * lora_rank, "target_modules": "all-linear"}
    return peft.get_peft_model(network, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def plain(base, loss, make, lora_rank=0):
    """Returns each step's loss, and then that of the validation set."""
    network = start(base, lora_rank)
    reference, losses = copy.deepcopy(network), []
    optimizer = torch.optim.AdamW(network.parameters(), LR, weight_decay=0)
    for rows in steps_of(make(12)):
        optimizer.zero_grad()
        (value := loss(network, rows, reference)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        losses.append(value.item())
    return [*losses, loss(network, make(5, seed=1), reference).item()]
