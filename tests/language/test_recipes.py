"""`sft` and `dpo` against a plain loop and against TRL, and what can be done with their runs."""

import csv
import dataclasses
import importlib.util
import json
import math
from pathlib import Path

import cloudpickle
import pytest
import torch
import transformers as hf

import ray_ddp
from ray_ddp import InputError, evaluate, export, predict
from ray_ddp.config import Config
from ray_ddp.recipes import dpo, sft
from ray_ddp.startup.settings import resolve_config
from ray_ddp.utils.wording import escaped
from tests import runs
from tests.language import tiny
from tests.processes import run_ranks

pytestmark = pytest.mark.slow


def messages(count, seed=0):
    return [{"messages": each} for each in tiny.chats(count, seed)]


RECIPES = {"sft": (tiny.sft_loss, tiny.completions), "dpo": (tiny.dpo_loss, tiny.pairs)}


def fit(recipe, name="run", **settings):
    given = tiny.SETTINGS | {"model": "base", "data": recipe, "log_every": 1, "max_new_tokens": 3}
    return ray_ddp.fit(recipe, name=name, **given | settings)


def losses(run):
    return [*(row["train_loss"] for row in runs.metrics(run)), runs.summary(run)["val_loss"]]


@pytest.fixture(autouse=True)
def files(in_own_folder):
    tiny.save_model()
    for recipe, (_, make) in RECIPES.items():
        tiny.save_data(recipe, make)


def with_trl(recipe, lora_rank):
    import datasets
    import trl

    kinds = {"sft": (trl.SFTConfig, trl.SFTTrainer), "dpo": (trl.DPOConfig, trl.DPOTrainer)}
    config = kinds[recipe][0](
        "trl", use_cpu=True, bf16=False, per_device_train_batch_size=tiny.BATCH, num_train_epochs=1,
        learning_rate=tiny.LR, lr_scheduler_type="constant", train_sampling_strategy="sequential",
        save_strategy="no", logging_steps=1, report_to="none", disable_tqdm=True,
    )  # fmt: skip
    rows = [row for step in tiny.steps_of(RECIPES[recipe][1](12)) for row in step]
    trainer = kinds[recipe][1](
        tiny.start("base", lora_rank),
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
    )
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_losses_are_a_plain_loops_and_trls(recipe, lora_rank):
    fit(recipe, launcher="inline", lora_rank=lora_rank, micro_batch_size=2)
    expected = tiny.plain("base", *RECIPES[recipe], lora_rank)
    assert losses("run") == pytest.approx(expected, rel=1e-3)
    assert losses("run")[:-1] == pytest.approx(with_trl(recipe, lora_rank), rel=1e-3)
    copies = sum(
        name.endswith("embed_tokens.weight") for name in ray_ddp.load_model("runs/run").state_dict()
    )
    assert copies == (2 if (recipe, lora_rank) == ("dpo", 0) else 1)
    tags = runs.events("run").Tags()
    logged = {"sft": {"train/perplexity", "val/perplexity"}, "dpo": {"train/margin", "val/margin"}}
    assert {"speed/tokens_per_second", *logged[recipe]} <= set(tags["scalars"])
    assert "val/generated" in tags["tensors"]


CASES = {
    "turns": ("sft", {"data": "turns"}),
    "sft-sharded": ("sft", {"shard": "full", "activation_checkpointing": True}),
    "dpo-sharded": ("dpo", {"shard": "full"}),
    "dpo-lora": ("dpo", {"shard": "full", "lora_rank": 2}),
}


def _train_cases():
    from ray_ddp.integrations.causal import tokens

    tokens.CHUNK_LOGITS, tokens.LEAST_CHUNK_TOKENS = 0, 9  # so the ranks' chunks are not as many
    for name, (recipe, settings) in CASES.items():
        fit(recipe, name, **settings)
    fit("sft", "resumed", data="turns", max_steps=3)
    fit("sft", "resumed", data="turns", max_new_tokens=2)


def test_two_workers_sharding_and_a_resume_change_nothing():
    tiny.save_data("turns", messages)
    shown = run_ranks(2, target=_train_cases)
    for name, (recipe, settings) in CASES.items():
        loss, make = RECIPES[recipe]
        make = messages if name == "turns" else make
        expected = tiny.plain("base", loss, make, settings.get("lora_rank", 0))
        assert losses(name) == pytest.approx(expected, rel=1e-3), name
    runs.assert_same_bits("turns", "resumed")
    assert shown.count("The loss counts what is in") == len(CASES) + 2
    assert "whole batch" not in shown and "stay padded" not in shown
    summary = runs.summary("turns")
    assert summary["val_perplexity"] == pytest.approx(math.exp(summary["val_loss"]))


def test_a_run_is_exported_and_answers_as_transformers_does(capfd, monkeypatch, tmp_path):
    rows = [{"prompt": word, "completion": word.upper()} for word in ("red", "tan", "pink")]
    tiny.write("sft/train.jsonl", rows * 2)
    tiny.write("sft/validation.jsonl", rows * 2)
    settings = {"lora_rank": 16, "chat": True, "epochs": None, "steps": 100, "eval_every": 100}
    fit("sft", launcher="inline", **settings, max_new_tokens=9, generate_samples=6, lr=0.01)
    monkeypatch.chdir("sft")  # where --model does not lie
    run = str(tmp_path / "runs/run")
    export.main([run, "--format", "hf", "--merge", "--output", "merged"])
    assert not Path("merged/adapter_config.json").exists()
    model = hf.AutoModelForCausalLM.from_pretrained("merged")
    tokenizer, expected = hf.AutoTokenizer.from_pretrained("merged"), []
    for row in rows:
        asked = tokenizer.apply_chat_template(
            [tiny.user(row["prompt"])], add_generation_prompt=True, return_tensors="pt"
        )
        answer = model.generate(**asked, max_new_tokens=9)[0, asked["input_ids"].shape[1] :]
        expected.append(tokenizer.decode(answer, skip_special_tokens=True))
    right = sum(a == row["completion"] for a, row in zip(expected, rows, strict=True)) / 3
    assert runs.summary(run)["val_exact_match"] == pytest.approx(right) and right > 0.5

    Path("prompts.txt").write_text("red\ntan\n\npink\n")
    predict.main([run, "prompts.txt", "--max-new-tokens", "9", "--output", "answers.jsonl"])
    assert [
        json.loads(line)["answer"] for line in Path("answers.jsonl").read_text().splitlines()
    ] == expected
    capfd.readouterr()
    predict.main([run, "train.jsonl", "--max-new-tokens", "9"])
    printed = [row["answer"] for row in csv.DictReader(capfd.readouterr().out.splitlines())]
    assert printed == [escaped(each) for each in expected] * 2
    evaluate.main([run])
    assert f"exact_match {right:.4f}" in capfd.readouterr().out


def test_answers_are_greedy_and_follow_the_template_that_was_trained(capfd):
    Path("own.jinja").write_text(template := tiny.TEMPLATE.replace("\n", ": "))
    hf.GenerationConfig(no_repeat_ngram_size=1, eos_token_id=257).save_pretrained("base")
    derived = dataclasses.replace(sft.recipe, lr=0.003)
    fit(derived, launcher="inline", data="sft", lr=None, lora_rank=2, chat_template="own.jinja")
    assert runs.metrics("run")[0]["lr"] == 0.003
    Path("own.jinja").write_text(tiny.TEMPLATE)
    with pytest.raises(InputError, match="the chat template: was"):
        fit(
            derived, launcher="inline", data="sft", lr=None, lora_rank=2, epochs=3,
            chat_template="own.jinja",
        )  # fmt: skip
    Path("own.jinja").unlink()
    capfd.readouterr()
    evaluate.main(["runs/run", "--weights", "last"])
    assert f"loss {runs.summary('run')['val_loss']:.4f}" in capfd.readouterr().out
    Path("prompts.txt").write_text("red")
    predict.main(["runs/run", "prompts.txt", "--max-new-tokens", "40", "--output", "a.jsonl"])
    model, tokenizer = ray_ddp.load_model("runs/run"), tiny.tokenizer()
    asked = tokens = tokenizer.encode("<|start|>user: red<|end|>: <|start|>assistant: ")
    while len(tokens) < len(asked) + 40 and tokens[-1] not in (257, 259):
        tokens = [*tokens, model(torch.tensor([tokens])).logits[0, -1].argmax().item()]
    answer = tokens[len(asked) :]
    assert len(set(answer)) < len(answer)
    found = json.loads(Path("a.jsonl").read_text())["answer"]
    assert found == tokenizer.decode(answer, skip_special_tokens=True)
    export.main(["runs/run", "--format", "hf"])
    assert hf.AutoTokenizer.from_pretrained("runs/run/hf").chat_template == template
    loaded = importlib.import_module("peft").AutoPeftModelForCausalLM.from_pretrained("runs/run/hf")
    assert loaded.generation_config.eos_token_id == [259, 257]


@pytest.mark.parametrize(
    ("recipe", "full", "lora"), [(sft.recipe, 2e-5, 2e-4), (dpo.recipe, 1e-6, 1e-5)]
)
def test_lora_has_its_own_rate_unless_a_recipe_states_one(recipe, full, lora):
    stated = dataclasses.replace(recipe, lr=full)
    for each, rank, expected in [(recipe, 0, full), (recipe, 2, lora), (stated, 2, full)]:
        config = Config(launcher="inline", options={"model": "base", "lora_rank": rank})
        sent = cloudpickle.loads(cloudpickle.dumps(each))
        assert resolve_config(config, sent).lr == expected
    with pytest.raises(InputError, match="gives no `lr`"):
        resolve_config(config, dataclasses.replace(recipe, defaults=lambda: {}))


def test_a_prompt_that_ends_in_a_space_is_answered_as_it_was_trained():
    rows = [{"prompt": f"{n} is: ", "completion": word} for n, word in enumerate(["a", "4", "tan"])]
    tiny.tokenizer().train_new_from_iterator([" a tan"], 264).save_pretrained("base")
    tiny.model(vocab_size=264, pad_token_id=0, eos_token_id=1).save_pretrained("base")
    assert len(hf.AutoTokenizer.from_pretrained("base").encode(" tan")) == 1
    tiny.write("rows.jsonl", rows * 2)
    fit("sft", launcher="inline", data="rows.jsonl", val_fraction=0, epochs=80)
    predict.main(["runs/run", "rows.jsonl", "--output", "a.jsonl"])
    answers = [json.loads(line)["answer"] for line in Path("a.jsonl").read_text().splitlines()]
    assert answers == [row["completion"] for row in rows * 2]


def test_a_whole_dpo_run_exports_its_policy():
    fit("dpo", launcher="inline", epochs=1)
    export.main(["runs/run", "--format", "hf"])
    loaded = hf.AutoModelForCausalLM.from_pretrained("runs/run/hf").state_dict()
    trained = ray_ddp.load_model("runs/run")
    torch.testing.assert_close(loaded, trained.policy.state_dict())
    torch.testing.assert_close(trained.reference.state_dict(), tiny.model().state_dict())
    assert not loaded["lm_head.weight"].equal(tiny.model().lm_head.weight)


def test_mistakes_name_their_fix(monkeypatch):
    tiny.save_model("encoder", "bert")
    tiny.model().save_pretrained("bare")
    mistakes = [
        ("sft", {"model": None}, "give --model"),
        ("sft", {"model": "nobody/nothing"}, "cannot load a model from nobody/nothing"),
        ("sft", {"model": "bare"}, "tokenizer"),
        ("sft", {"model": "encoder"}, "sees later tokens"),
        ("sft", {"max_length": 9999}, "takes up to 2,048 tokens"),
        ("dpo", {"data": "sft"}, "line 1: it has values in completion, prompt"),
        ("dpo", {"init_from": "base"}, "--format hf --merge"),
    ]
    for recipe, settings, words in mistakes:
        with pytest.raises(InputError, match=words):
            fit(recipe, launcher="inline", **settings)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "peft")
    with pytest.raises(InputError, match="pip install peft"):
        fit("sft", launcher="inline", lora_rank=2)
