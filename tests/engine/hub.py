"""Tiny Hugging Face models and data for each task, and a plain loop that trains them."""

import dataclasses
import functools

import torch
import transformers as hf
from datasets import ClassLabel, Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader

from ray_ddp import Recipe
from tests.engine.plain import batches

WORDS = ["[PAD]", "[UNK]", "[MASK]", "[EOS]", *(f"w{n}" for n in range(26))]
CLASSES = ["cat", "dog", "eel"]
SMALL = {
    "vocab_size": len(WORDS), "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1,
    "num_attention_heads": 2, "pad_token_id": 0, "initializer_range": 0.3,
}  # fmt: skip
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

tokenizer = hf.PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, "[UNK]")),
    pad_token="[PAD]",
    unk_token="[UNK]",
    mask_token="[MASK]",
)
tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
padding = hf.DataCollatorWithPadding(tokenizer)


@functools.cache
def sets(columns, length=None):
    """`columns(ids, n)` gives what sample n has beside its tokens and two leftover columns."""
    generator, rows = torch.Generator().manual_seed(1), []
    for n in range(31):
        ids = torch.randint(4, len(WORDS), (length or 3 + n * 5 % 7,), generator=generator).tolist()
        leftovers = {"text": " ".join(WORDS[each] for each in ids), "offsets": [*range(n % 4 + 1)]}
        rows.append(leftovers | {"input_ids": ids, "attention_mask": [1] * len(ids)})
        rows[-1] |= columns(ids, n)
    return Dataset.from_list(rows[:22]), Dataset.from_list(rows[22:])


@functools.cache
def named_classes(path):
    found = sets(lambda ids, n: {"label": ids[0] % 3})
    return [each.cast_column("label", ClassLabel(names=CLASSES)) for each in found]


def answers(ids, n):
    """Two samples in three are all prompt, so that some micro-batches have no token that counts."""
    prompt = len(ids) if n % 3 else n % 2 * 2
    return {"labels": [-100] * prompt + ids[prompt:]}


def spans(ids, n):
    start = 99 if n % 5 == 0 else n % 2
    return {"start_positions": start, "end_positions": start + 1}


def bert(kind, **more):
    return lambda info: kind(hf.BertConfig(**SMALL | NO_DROPOUT | more))


def llama(info):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL))


def checkpointed(info):
    model = llama(info)
    model.activation_checkpointing_enable()
    return model


def adapted(config):
    def model(info):
        import peft

        return peft.get_peft_model(llama(info), config(peft))

    return model


def bart(info):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    both = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    config = hf.BartConfig(vocab_size=len(WORDS), d_model=8, dropout=0.0, pad_token_id=0, **both)
    return hf.BartForConditionalGeneration(config)


def vit(info):
    return hf.ViTForImageClassification(
        hf.ViTConfig(**SMALL, image_size=4, patch_size=2, num_labels=3)
    )


def pictures(path):
    def pixels(rows):
        images = [torch.arange(48.0).mul(ids[0]).sin().view(3, 4, 4) for ids in rows["input_ids"]]
        return {"pixel_values": images, "label": rows["label"]}

    return [each.with_transform(pixels) for each in named_classes(path)]


def wav2vec(info):
    quiet = ("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout")
    config = hf.Wav2Vec2Config(
        **SMALL | dict.fromkeys((*quiet, "layerdrop", "mask_time_prob"), 0.0),
        conv_dim=[4], conv_kernel=[2], conv_stride=[2], num_conv_pos_embeddings=2,
        num_conv_pos_embedding_groups=1, ctc_loss_reduction="sum",
    )  # fmt: skip
    return hf.Wav2Vec2ForCTC(config)


def sounds(ids, n):
    return {"input_values": torch.arange(40.0).mul(ids[0]).sin().tolist(), "labels": ids[:3]}


class Tagger(nn.Module):
    """No library's. It weighs its classes, and leaves out by a mask what the labels do not."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(len(WORDS), 3)

    def forward(self, input_ids, attention_mask, labels=None):
        logits = self.table(input_ids)
        if labels is None:
            return {"logits": logits}
        labels = labels.masked_fill(input_ids == 7, -100)
        weights = torch.tensor([1.0, 2.0, 5.0])
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), labels, weights)
        return {"loss": loss, "logits": logits}


def recipe(data, model, collate=padding, **more):
    data = data if data in (named_classes, pictures) else functools.partial(_data, data)
    defaults = {"epochs": 2, "batch_size": 8, "lr": 0.1}
    return Recipe(data=data, model=model, collate=collate, **defaults | more)


def _data(columns, path):
    return sets(*columns) if isinstance(columns, tuple) else sets(columns)


def tasks():
    classifier = hf.BertForSequenceClassification
    tagged = hf.DataCollatorForTokenClassification(tokenizer)
    labelled = hf.DataCollatorForSeq2Seq(tokenizer)
    lora = adapted(lambda peft: peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    prompt = adapted(lambda p: p.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))

    def tags(ids, n):
        return {"labels": [each % 3 if each % 4 else -100 for each in ids]}

    return {
        "classes": recipe(named_classes, bert(classifier, num_labels=3)),
        "several_labels": recipe(
            lambda ids, n: {"labels": [float(each % 2) for each in ids[:3]]},
            bert(classifier, num_labels=3),
        ),
        "regression": recipe(
            (lambda ids, n: {"label": ids[0] / 30}, 5), bert(classifier, num_labels=1), None
        ),
        "tokens": recipe(tags, bert(hf.BertForTokenClassification, num_labels=3), tagged),
        "causal": recipe(answers, llama, labelled),
        "collated_labels": recipe(
            named_classes, checkpointed, hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        ),
        "lora": recipe(answers, lora, labelled),
        "prompt_tuning": recipe(answers, prompt, labelled),
        "seq2seq": recipe(lambda ids, n: {"labels": ids[: 1 + n % 4]}, bart, labelled),
        "spans": recipe((spans, 6), bert(hf.BertForQuestionAnswering)),
        "images": recipe(pictures, vit, None),
        "ctc_sum": recipe((sounds, 40), wav2vec, None, lr=0.001),
        "no_library": recipe(tags, lambda info: Tagger(), tagged),
    }  # fmt: skip


def by_hand(recipe):
    """Returns the glue that a plain loop needs: samples -> the model's keywords."""
    unwanted = {"text", "offsets"}
    if recipe.model is wav2vec:
        unwanted.add("input_ids")
    if isinstance(recipe.collate, hf.DataCollatorForLanguageModeling):
        unwanted.add("label")
    collate = recipe.collate or hf.default_data_collator
    return lambda rows: collate([{k: v for k, v in r.items() if k not in unwanted} for r in rows])


def plain(recipe, loss=lambda model, batch: model(**batch)["loss"]):
    """Returns the trained model, and its whole validation set as one batch."""
    recipe = dataclasses.replace(recipe, collate=by_hand(recipe))
    train, val = recipe.data(None)
    torch.manual_seed(0)
    model = recipe.model(None).train()
    optimizer = torch.optim.SGD(model.parameters(), recipe.lr)
    steps = recipe.epochs * len(DataLoader(train, recipe.batch_size))
    for _, batch in zip(range(steps), batches(recipe, train), strict=False):
        optimizer.zero_grad()
        if (value := loss(model, batch)).isfinite():
            value.backward()
            optimizer.step()
    return model.eval(), recipe.collate(list(val))
