"""The manual: its code runs, its references are fresh, and its links lead somewhere."""

import csv
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest
import torch

from ray_ddp.packaging.resolve import find_recipe
from ray_ddp.recipes import OPTIONS_HELP
from tests import pictures, runs
from tests.processes import PATIENCE, ROOT, Process, is_listening, wait_for

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
PLAIN = """
import torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
train_set = val_set = TensorDataset(torch.randn(16, 4), torch.arange(16) % 2)
MyNet = lambda: torch.nn.Linear(4, 2)
model, criterion, loader = MyNet(), torch.nn.CrossEntropyLoss(), DataLoader(train_set, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""


def blocks(page, language):
    return [code for kind, code in BLOCK.findall((ROOT / page).read_text()) if kind == language]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_leads_to_a_file_and_a_heading_and_every_page_is_listed():
    listed = set()
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)]+)\)", BLOCK.sub("", page.read_text())):
            file, _, anchor = link.partition("#")
            target = (page.parent / file).resolve() if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, link)
            listed |= {target} if page == PAGES[0] else set()
    assert set(PAGES[1:]) <= listed


def test_the_generated_references_are_fresh():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert path.read_text() == text, "Run `make docs`."


def test_every_option_of_a_built_in_recipe_has_its_help():
    for recipes, helps in OPTIONS_HELP.items():
        assert helps.keys() == find_recipe(recipes[-1])[0].options.keys() - {"launch_folder"}


@pytest.mark.ray
def test_the_tutorial_runs_as_printed():
    (recipe,) = blocks("docs/start/tutorial.md", "python")
    Path("my_recipe.py").write_text(recipe)
    script = "".join(blocks("docs/start/tutorial.md", "sh"))
    with Path("log").open("w") as log:
        given = {"stdout": log, "stderr": log, "start_new_session": True}
        shell = subprocess.Popen(["bash", "-ec", script], **given)
    try:
        assert shell.wait(PATIENCE) == 0, Path("log").read_text()
        wait_for(lambda: is_listening(6006))
        address = "http://127.0.0.1:6006/data/runs"
        wait_for(lambda: len(json.load(urllib.request.urlopen(address))) == 2)
    finally:
        os.killpg(shell.pid, signal.SIGKILL)
    output = Path("log").read_text()
    assert "Resuming at step" in output
    assert "The same bits: True" in output
    assert re.search(r"^stroke\.png,1,", output, re.M), output
    assert runs.summary("first")["val_accuracy"] == pytest.approx(0.97, abs=0.015)


def readme_commands(module):
    lines = "".join(blocks("README.md", "sh")).replace("\\\n", "").splitlines()
    commands = (shlex.split(line, comments=True) for line in lines)
    return [words[3:] for words in commands if words[:3] == ["python", "-m", module]]


@pytest.mark.slow
def test_the_readmes_training_runs_in_one_process_on_small_data():
    from tests.language import tiny

    pictures.class_folders(Path("photos"))
    pictures.class_folders(Path("new-photos"), each=1, first_seed=100)
    tiny.save_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny.write(Path("chats.jsonl"), [{"messages": each} for each in tiny.chats(40)])
    (diff,) = blocks("README.md", "diff")
    before, after = (re.sub(r"^.", "", re.sub(rf"^{sign}.*\n", "", diff, flags=re.M), flags=re.M)
                     for sign in (r"\+", "-"))  # fmt: skip
    Path("train.py").write_text(PLAIN + after)
    for words in readme_commands("ray_ddp.train"):
        small = ["--no-pretrained", "--image-size=32", "--epochs=1"] * ("images" in words)
        Process("ray_ddp.train", *words, *small, "--launcher=inline", "--num-workers=1").wait()
    assert len(list(Path("runs").glob("*/model.pt"))) == 4
    exec(PLAIN + before, plain := {})
    torch.testing.assert_close(runs.weights("mine"), plain["model"].state_dict())

    Process("ray_ddp.predict", *readme_commands("ray_ddp.predict")[0]).wait()
    with open("labels.csv", encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == len(pictures.COLOURS)
    (python,) = blocks("README.md", "python")
    python = python.replace("num_workers=4", "launcher='inline'")
    Path("fit.py").write_text(f"{PLAIN}{python}print('Steps:', result.steps)")
    assert "Steps: 10" in Process("fit.py").wait()


@pytest.mark.ray
def test_the_readmes_sweep_runs_with_few_short_trials(ray_address):
    (words,) = readme_commands("ray_ddp.sweep")
    short = "--trials=2", "--epochs=1", "--launcher=inline", "--max-concurrent-trials=1"
    assert "Best " in Process("ray_ddp.sweep", *words, *short, RAY_ADDRESS=ray_address).wait()
