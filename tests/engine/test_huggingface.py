"""Hugging Face's models, data sets and collators with no glue, each against a plain loop."""

import dataclasses
from functools import partial

import pytest
import torch
import transformers as hf
from datasets import DatasetDict
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import ray_ddp
from ray_ddp import InputError, evaluate
from ray_ddp.data.classes import class_names
from ray_ddp.engine.denominators import Denominators
from tests import runs
from tests.engine import hub
from tests.processes import ROOT, run_ranks

pytestmark = pytest.mark.slow
TASKS = hub.tasks()
CLASSES, CAUSAL = TASKS["classes"], TASKS["causal"]


@pytest.fixture
def fit(capfd):
    def fit(recipe, **settings):
        if isinstance(recipe, ray_ddp.Recipe):  # a partial has no module whose files to pack
            recipe = changed(recipe, data=partial(recipe.data), model=partial(recipe.model))
        settings |= {"launcher": "inline", "micro_batch_size": 2, "cpus_per_worker": 1}
        ray_ddp.fit(recipe, name="run", **settings)
        return " ".join("".join(capfd.readouterr()).split())

    return fit


def assert_gives(run, model):
    torch.testing.assert_close(runs.weights(run), model.state_dict(), rtol=1e-4, atol=1e-5)


def changed(recipe, **fields):
    return dataclasses.replace(recipe, **fields)


@pytest.mark.parametrize("task", TASKS)
def test_a_task_gives_the_plain_loops_weights_loss_and_logits(fit, task):
    recipe = TASKS[task]
    shown = fit(recipe)
    model, val = hub.plain(recipe)
    assert_gives("run", model)
    assert "Warning" not in shown and "could not be checked" not in shown
    expected = model(**val)
    if task != "ctc_sum":  # whose logged value is a batch's sum
        assert runs.summary("run")["val_loss"] == pytest.approx(expected["loss"].item(), rel=1e-4)
    found = ray_ddp.load_run("runs/run", "last", recipe).predict(recipe.data(None)[1])
    found, wanted = (
        (found[0], expected["start_logits"]) if task == "spans" else (found, expected["logits"])
    )
    for own, row in zip(found, wanted, strict=True):  # the shortest samples have 1 label
        torch.testing.assert_close(own[:1], row[:1], rtol=1e-3, atol=1e-4)


def _train_causal():
    recipe = changed(CAUSAL, data=partial(CAUSAL.data), model=partial(CAUSAL.model))
    ray_ddp.fit(recipe, name="run", micro_batch_size=2)


def test_two_workers_change_nothing():
    run_ranks(2, target=_train_causal)
    model, val = hub.plain(CAUSAL)
    assert_gives("run", model)
    assert runs.summary("run")["val_loss"] == pytest.approx(model(**val).loss.item(), rel=1e-4)


def test_a_classifier_has_classes_scores_and_a_confusion_matrix(fit, capfd, tmp_path):
    file = tmp_path / "tiny.py"
    file.write_text(
        "import dataclasses\nfrom tests.engine import hub\n"
        "recipe = dataclasses.replace(\n"
        "    hub.tasks()['classes'],\n"
        "    metrics={'own': lambda logits, labels: logits[range(len(labels)), labels].mean()},\n"
        "    score=lambda logits, labels: {'top': logits.max() + labels.sum()},\n"
        ")"
    )
    assert "not given the samples' offsets" in fit(file).replace("text, ", "")
    model, val = hub.plain(CLASSES)
    logits, labels = model(**val).logits.detach(), val["labels"]
    expected = {
        "val_accuracy": (logits.argmax(1) == labels).double().mean().item(),
        "val_own": logits[range(9), labels].mean().item(),
        "val_top": logits.max().item() + labels.sum().item(),
    }
    assert {k: runs.summary("run")[k] for k in expected} == pytest.approx(expected, rel=1e-3)
    assert runs.events("run").Images("val/confusion")
    saved = ray_ddp.load_run("runs/run", "last")
    assert list(saved.info.classes) == hub.CLASSES
    unlabelled = hub.named_classes(None)[1].remove_columns("label")
    torch.testing.assert_close(saved.predict(unlabelled), logits, rtol=1e-3, atol=1e-4)
    evaluate.main(["runs/run", "--weights", "last"])
    shown = capfd.readouterr().out
    assert f"{expected['val_accuracy']:.2%}" in shown and "eel" in shown


def test_a_metric_over_tokens_is_weighted_by_tokens(fit):
    def surprise(logits, labels):
        return cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])

    recipe = changed(TASKS["collated_labels"], metrics={"surprise": surprise}, epochs=1)
    assert "Warning" not in fit(recipe)
    assert runs.summary("run")["val_surprise"] == pytest.approx(runs.summary("run")["val_loss"])


def test_a_masked_language_model_is_weighted_by_its_masks(fit):
    seen = []

    class Recorded(hf.BertForMaskedLM):
        def forward(self, input_ids, attention_mask, labels):
            if not is_in_torch_dispatch_mode():  # as in a trial
                seen.append((self.training, input_ids, attention_mask, labels))
            return super().forward(input_ids, attention_mask, labels=labels)

    collate = hf.DataCollatorForLanguageModeling(hub.tokenizer, mlm_probability=0.3)
    recipe = hub.recipe(lambda ids, n: {}, hub.bert(Recorded), collate)
    fit(recipe, steps=1)
    passes = list(seen)

    def joined(training):
        parts = [part[1:] for part in passes if part[0] == training]
        pad = nn.utils.rnn.pad_sequence
        rows = [[row for part in parts for row in part[n]] for n in range(3)]
        return [pad(each, True, fill) for each, fill in zip(rows, (0, 0, -100), strict=True)]

    torch.manual_seed(0)
    model = recipe.model(None)
    model(*joined(True)).loss.backward()
    torch.optim.SGD(model.parameters(), recipe.lr).step()
    assert_gives("run", model)
    assert runs.summary("run")["val_loss"] == pytest.approx(model(*joined(False)).loss.item())


WEIGHTS = torch.tensor([1.0, 2.0, 5.0])


@pytest.mark.parametrize(
    "fields",
    [
        {"loss": nn.CrossEntropyLoss(WEIGHTS)},
        {"loss": lambda logits, labels: cross_entropy(logits, labels, WEIGHTS)},
        {"loss": lambda output, labels: cross_entropy(output.logits, labels, WEIGHTS)},
    ],
)
def test_a_recipes_own_loss_gets_what_it_takes(fit, fields):
    fit(changed(CLASSES, **fields))
    model, _ = hub.plain(CLASSES, lambda m, b: cross_entropy(m(**b).logits, b["labels"], WEIGHTS))
    assert_gives("run", model)


def test_a_step_that_returns_the_models_loss_is_weighted_by_tokens(fit):
    fit(changed(CAUSAL, step=lambda model, batch: model(**batch).loss))
    assert_gives("run", hub.plain(CAUSAL)[0])


def test_a_model_that_gives_a_tensor_without_labels_is_not_given_them(fit):
    class Margin(nn.Linear):
        def forward(self, x, labels=None):
            logits = super().forward(x)
            return logits if labels is None else {"loss": logits.sum(), "logits": logits}

    samples = [{"x": torch.arange(4.0).mul(n).sin(), "labels": n % 3} for n in range(16)]
    recipe = hub.recipe(None, lambda info: Margin(4, 3), None)
    recipe = changed(recipe, data=lambda path: (samples, samples))
    fit(recipe)
    model, _ = hub.plain(
        recipe, lambda model, batch: cross_entropy(model(batch["x"]), batch["labels"])
    )
    assert_gives("run", model)


def test_the_steps_count_labels_without_watching_the_model_or_keeping_a_cache(fit):
    caches, hooks = [], []

    class Unwatched(ray_ddp.Callback):
        def before_step(self, run):
            if run.step == 1:  # between two checks
                monkeypatch.setattr(Denominators, "__init__", None)
                hooks.append(run.model.register_forward_hook(lambda *c: caches.append([*c[2]])))

        def after_step(self, run):
            monkeypatch.undo()
            while hooks:
                hooks.pop().remove()

    with pytest.MonkeyPatch.context() as monkeypatch:
        fit(changed(CAUSAL, callbacks=[Unwatched()], epochs=1), precision="bf16")
    assert caches and all(each == ["loss", "logits"] for each in caches)
    model, val = hub.plain(changed(CAUSAL, epochs=1))
    assert runs.summary("run")["val_loss"] == pytest.approx(model(**val).loss.item(), rel=0.02)


def experts(info):
    more = {"num_key_value_heads": 2, "num_local_experts": 4, "output_router_logits": True}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**hub.SMALL | more))


def clip(info):
    vision = hub.SMALL | {"image_size": 4, "patch_size": 2}
    text = hub.SMALL | {"bos_token_id": 1, "eos_token_id": 2}
    return hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=4))


def captioned(ids, n):
    return {"pixel_values": torch.arange(48.0).mul(ids[0]).sin().view(3, 4, 4).tolist()}


@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        (changed(TASKS["collated_labels"], model=experts), {}),
        (changed(TASKS["spans"], data=lambda path: hub.sets(hub.spans)), {}),
        (hub.recipe((captioned, 5), clip, None), {"return_loss": True}),
    ],
    ids=["load-balancing", "spans-over-padding", "clip"],
)
def test_a_loss_that_is_no_mean_gives_the_plain_loops_weights(fit, recipe, more):
    assert "100% of the weights" in fit(recipe)
    assert_gives("run", hub.plain(recipe, lambda model, batch: model(**batch, **more).loss)[0])


def test_a_loss_of_the_whole_output_trains_a_decoder_on_the_labels(fit):
    def smoothed(output, labels):
        return cross_entropy(output.logits.mT, labels, label_smoothing=0.1)

    fit(changed(TASKS["seq2seq"], loss=smoothed))
    model, _ = hub.plain(TASKS["seq2seq"], lambda m, batch: smoothed(m(**batch), batch["labels"]))
    assert_gives("run", model)


def test_integer_labels_give_the_number_of_classes():
    train, val = hub.sets(lambda ids, n: {"label": n % 4})
    assert class_names(train.select([0, 2]), val.select([2])) == ("0", "1", "2")


def test_a_dataset_dict_is_taken_by_its_names(fit):
    train, val = hub.named_classes(None)
    fit(changed(CLASSES, data=lambda path: DatasetDict(test=val, train=train)), steps=1)
    assert runs.summary("run")["val_samples"] == len(val)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (changed(CLASSES, collate=None), "unequal shapes.*DataCollatorWithPadding"),
        (hub.recipe(lambda ids, n: {}, hub.llama), "no loss for a batch of input_ids"),
        (hub.recipe(lambda ids, n: {"label": "cat"}, CLASSES.model), "`labels`, as numbers"),
        (changed(CLASSES, data=lambda path: DatasetDict(train=[], other=[])), "'validation' set"),
    ],
)
def test_a_mistake_is_named(fit, recipe, message):
    with pytest.raises(InputError, match=message):
        fit(recipe)


@pytest.mark.parametrize("name", ["text_classifier", "lora"])
def test_an_example_trains_a_local_model(fit, tmp_path, name):
    hub.tokenizer.save_pretrained("tiny")
    (hub.llama if name == "lora" else hub.bert(hf.BertModel))(None).save_pretrained("tiny")
    for file, dataset in zip(("train", "test"), hub.named_classes(None), strict=True):
        lines = [f"{row['text']},{hub.CLASSES[row['label']]}" for row in dataset]
        (tmp_path / f"{file}.csv").write_text("\n".join(["text,category", *lines]))
    (tmp_path / "book.txt").write_text(" ".join(hub.WORDS[4:] * 60))
    data = tmp_path / "book.txt" if name == "lora" else tmp_path
    settings = {"data": data, "pretrained": str(tmp_path / "tiny"), "steps": 2}
    assert "Warning:" not in fit(ROOT / f"examples/{name}.py", **settings)
    assert ("val_loss" if name == "lora" else "val_accuracy") in runs.summary("run")


def test_the_seq2seq_example_scores_what_its_model_generates(fit, tmp_path):
    hub.tokenizer.save_pretrained("tiny")
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=30, **sizes, eos_token_id=2, decoder_start_token_id=0)
    hf.T5ForConditionalGeneration(config).save_pretrained("tiny")
    for file in ("train", "test"):
        lines = [f"w{n % 2} w9,w{n % 2 + 5} [MASK]" for n in range(80)]  # which is the end token
        (tmp_path / f"{file}.csv").write_text("\n".join(["text,category", *lines]))
    settings = {"data": tmp_path, "pretrained": str(tmp_path / "tiny"), "lr": 0.01, "epochs": 6}
    fit(ROOT / "examples/seq2seq.py", **settings, batch_size=4)
    assert runs.summary("run")["val_exact_match"] == 1
