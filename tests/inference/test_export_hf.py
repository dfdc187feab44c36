"""What `export` writes as hf and safetensors is loaded by those libraries alone."""

import dataclasses
import functools
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import ray_ddp
from ray_ddp import export
from ray_ddp.errors import InputError, TrainingError
from tests import runs
from tests.store import small

pytestmark = pytest.mark.slow
TOKENS = torch.arange(1, 13).view(2, 6)
same_bits = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(16)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


def gpt(kind="GPT2LMHeadModel", **more):
    import transformers

    sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return getattr(transformers, kind)(transformers.GPT2Config(**sizes, **tokens, **more))


def pretrained():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("base")


def lora(model, name="default", **more):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True, **more)
    return peft.get_peft_model(model, config, name)


def fit(model, **fields):
    recipe = ray_ddp.Recipe(
        data=lambda _: (list(torch.randint(1, 16, (8, 6))), None),
        model=lambda _: model(),
        step=lambda model, batch: model(input_ids=batch, labels=batch).loss,
        epochs=1,
        batch_size=4,
        lr=0.5,
    )
    small.fit_quickly("run", dataclasses.replace(recipe, **fields))


def hf(*flags):
    export.main(["runs/run", "--format", "hf", *flags])


def assert_is_the_runs(loaded):
    same_bits(loaded(TOKENS).logits, ray_ddp.load_model("runs/run")(TOKENS).logits)


@pytest.mark.parametrize("is_resized", [False, True])
def test_the_names_tokenizer_is_refused_only_for_a_resized_model(is_resized):
    base = gpt()
    base.resize_token_embeddings(20)  # spare rows, as many published models have
    base.save_pretrained("base")
    tokenizer().save_pretrained("base")

    def model():
        (made := pretrained()).resize_token_embeddings(20 + is_resized)
        return made

    fit(model)
    if is_resized:
        with pytest.raises(InputError, match="has 16 tokens, and the model 21"):
            hf()
    hf(*["--allow-inexact"] * is_resized)
    assert Path("runs/run/hf/tokenizer.json").exists()


def test_a_model_comes_with_the_tokenizer_of_its_collate():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    words = tokenizer()
    words.add_tokens(["added"])

    def model():
        network = gpt()
        network.resize_token_embeddings(17, mean_resizing=False)
        return network

    fit(
        model,
        data=lambda _: (["w1 w2 added"] * 8, None),
        collate=lambda texts: words(texts, return_tensors="pt").input_ids,
    )
    hf()
    loaded = AutoModelForCausalLM.from_pretrained("runs/run/hf")
    same_bits(dict(loaded.state_dict()), dict(runs.weights("run")))
    assert AutoTokenizer.from_pretrained("runs/run/hf")("w3 added").input_ids == [3, 16]


@pytest.mark.parametrize("name", ["default", "mine"])
def test_an_adapter_names_its_base_and_has_its_tokenizer(name):
    from peft import PeftModel
    from transformers import AutoTokenizer

    gpt().save_pretrained("base")
    tokenizer().save_pretrained("base")
    fit(lambda: lora(pretrained(), name))
    hf("--output", "deep/out")
    assert not Path("deep/out/base").exists()
    assert_is_the_runs(PeftModel.from_pretrained(pretrained(), "deep/out"))
    assert AutoTokenizer.from_pretrained("deep/out")("w3").input_ids == [3]
    with pytest.raises(InputError, match="base model"):
        hf("--output", "base")


def resized():
    model = pretrained()
    model.resize_token_embeddings(20, mean_resizing=False)
    return lora(model)


def redrawn():
    model = pretrained()
    nn.init.normal_(model.transformer.wpe.weight)
    return lora(model, init_lora_weights="pissa")


@pytest.mark.parametrize("model", [lambda: lora(gpt()), resized, redrawn])
def test_a_base_that_cannot_be_loaded_by_name_is_written_too(model):
    from peft import AutoPeftModelForCausalLM

    gpt().save_pretrained("base")
    fit(model)
    hf()
    assert not Path("runs/run/hf/tokenizer_config.json").exists()
    assert_is_the_runs(AutoPeftModelForCausalLM.from_pretrained("runs/run/hf"))


class Wrapper(nn.Module):
    def __init__(self, inner, head=None):
        super().__init__()
        self.inner, self.head = inner, head or nn.Identity()

    def forward(self, tokens):
        return self.head(self.inner(input_ids=tokens).logits)


def labelled(_):
    data = torch.utils.data.TensorDataset(torch.randint(1, 16, (9, 6)), torch.arange(9) % 3)
    data.classes = ["ant", "bee", "cat"]
    return data, None


def classifier():
    return gpt("GPT2ForSequenceClassification", num_labels=3)


def lora_classifier():
    import peft
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", fan_in_fan_out=True))


@pytest.mark.parametrize("inner", [classifier, lora_classifier])
def test_a_wrapped_classifier_gets_the_class_names(inner, capsys):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    gpt().save_pretrained("base")
    fit(lambda: Wrapper(inner()), data=labelled, step=None)
    hf()
    assert "no tokenizer" in capsys.readouterr().out
    with pytest.raises(InputError, match="--tokenizer base has no"):
        hf("--tokenizer", "base")
    tokenizer().save_pretrained("words")
    hf("--tokenizer", "words")
    loaded = AutoModelForSequenceClassification.from_pretrained("runs/run/hf")
    assert loaded.config.id2label == {0: "ant", 1: "bee", 2: "cat"}
    same_bits(loaded(TOKENS).logits, ray_ddp.load_model("runs/run")(TOKENS))
    assert len(AutoTokenizer.from_pretrained("runs/run/hf")) == 16


def with_another_layer():
    model = classifier()
    model.score = nn.Linear(8, 3)  # with a bias, which the class does not make
    return Wrapper(model)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (lambda: Wrapper(classifier(), nn.Linear(3, 3)), InputError, "outside inner.*head.bias"),
        (lambda: nn.EmbeddingBag(16, 3), InputError, "holds none"),
        (with_another_layer, TrainingError, "other weights.*score.bias"),
    ],
)
def test_what_would_load_as_another_model_is_refused(model, error, message):
    fit(model, data=labelled, step=None)
    with pytest.raises(error, match=message):
        hf()
    assert not Path("runs/run/hf").exists()


def test_only_an_earlier_exports_files_are_replaced():
    fit(gpt)
    tokenizer().save_pretrained("words")
    hf("--output", "out", "--tokenizer", "words")
    Path("out/notes.txt").write_text("mine")
    hf("--output", "out")
    assert Path("out/notes.txt").exists() and not Path("out/tokenizer.json").exists()
    Path("out/config.json").write_text("edited")
    for place in ("out", "words", "runs/run", "out/notes.txt"):
        before = runs.contents(Path.cwd())
        with pytest.raises(InputError, match="--output"):
            hf("--output", place)
        assert runs.contents(Path.cwd()) == before


def test_to_s3(s3):
    from transformers import AutoModelForCausalLM

    fit(gpt)
    hf("--output", s3[2])
    export.main(["runs/run", "--format", "safetensors", "--output", s3[2].replace("?", "/w?")])
    Path("got").mkdir()
    for name in ("config.json", "model.safetensors", "w"):
        s3[0].download_file(s3[1], f"runs/{name}", f"got/{name}")
    assert_is_the_runs(AutoModelForCausalLM.from_pretrained("got"))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 2, 2, padding=1).to(memory_format=torch.channels_last)
        self.one, self.tied, self.turned = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.tied.weight = self.one.weight
        self.turned.weight = nn.Parameter(torch.randn(4, 3).t())
        self.norm = nn.BatchNorm1d(4)

    def forward(self, inputs):
        extra = self.convolution(inputs.view(-1, 2, 2, 1)).mean((1, 2, 3))[:, None]
        return self.turned(self.norm(self.tied(self.one(inputs)) + extra))


def test_safetensors_loads_into_a_fresh_model():
    from safetensors import safe_open
    from safetensors.torch import load_model

    small.fit_quickly("run", dataclasses.replace(small.recipe, model=lambda _: Awkward()), epochs=1)
    export.main(["runs/run", "--format", "safetensors"])
    load_model(fresh := Awkward(), "runs/run/model.safetensors")
    same_bits(fresh.state_dict(), runs.weights("run"))
    with safe_open("runs/run/model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["input_shape"]) == [4]


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, both = nn.Linear(4, 3), torch.randn(6)
        self.register_buffer("scale", both[:3])
        self.register_buffer("shift", both[3:])

    def forward(self, inputs):
        return self.linear(inputs) * self.scale + self.shift


def test_safetensors_has_every_name_of_a_model_that_load_model_refuses():
    from safetensors.torch import load_file

    small.fit_quickly("run", dataclasses.replace(small.recipe, model=lambda _: Halves()), epochs=1)
    export.main(["runs/run", "--format", "safetensors", "--output", "w.safetensors"])
    same_bits(load_file("w.safetensors"), dict(runs.weights("run")))
