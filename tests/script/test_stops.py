"""What a stop and a resume do to the script around an own loop."""

import functools
import io
import re

import pytest
import torch
from tqdm import tqdm

import ray_ddp
from tests import runs
from tests.script import loops, plain


def test_a_run_that_the_script_has_stopped_stays_finished():
    def loop():
        model, optimizer, loader = loops.basics()
        run = ray_ddp.start(model=model, optimizer=optimizer)
        for epoch in run.epochs(9):
            for x, _ in run.batches(loader):
                loops.update(optimizer, model(x).square().mean())
            if epoch >= 1:
                run.stop()

    assert [ray_ddp.fit(loop, launcher="inline", name="run").steps for _ in range(2)] == [8, 8]


def by_a_bar(start):
    from transformers.modeling_outputs import SequenceClassifierOutput

    model, optimizer, loader = loops.basics()
    run, bar = start(model=model, optimizer=optimizer), tqdm(total=6, file=io.StringIO())
    previous = None
    for _ in run.epochs(9):
        for x, _ in run.batches(loader):
            with torch.no_grad():
                odds = torch.distributions.Categorical(logits=model(x))
            shift = 0 if previous is None else previous.logits.mean()
            loops.update(optimizer, (model(x) - shift - odds.probs).square().mean())
            previous = SequenceClassifierOutput(logits=odds.logits)
            bar.update()
        if bar.n >= bar.total:
            break
    return model.state_dict(), bar.n


def test_a_progress_bar_and_a_models_output_go_on_after_a_resume():
    for limit in (3, None):
        plain.fit(by_a_bar, "run", launcher="inline", max_steps=limit)
    plain.assert_same(plain.result(".", "run"), plain.plainly(by_a_bar))


def keeping_the_best(is_wrapped, start):
    model, optimizer, loader = loops.basics()
    run, best = start(model=model, optimizer=optimizer), 0
    for _ in run.epochs(3) if is_wrapped else range(3):
        for step, (x, _) in enumerate(run.batches(loader)):
            loops.update(optimizer, model(x).square().mean())
            score = 9 - step  # higher within an epoch than at its end
        if score > best:
            best = score
            torch.save(model.state_dict(), "best.pt")
    return torch.load("best.pt")


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_limit_inside_an_epoch_leaves_the_scripts_own_files_alone(is_wrapped):
    case = functools.partial(keeping_the_best, is_wrapped)
    for limit in (6, 6, None):
        plain.fit(case, "run", launcher="inline", max_steps=limit)
    plain.assert_same(plain.result(".", "run"), plain.plainly(case))


def test_a_phase_that_is_skipped_keeps_its_file_and_its_silence(capsys):
    def loop():
        model, optimizer, loader = loops.basics()
        run = ray_ddp.start(model=model, optimizer=optimizer)
        for phase in range(2):
            for x, _ in run.batches(loader):
                loops.update(optimizer, model(x).square().mean())
            print("after phase", phase)
            torch.save(model.state_dict(), f"phase-{phase}.pt")

    ray_ddp.fit(loop, launcher="inline", name="run", max_steps=6)
    before, _ = torch.load("phase-0.pt"), capsys.readouterr()
    ray_ddp.fit(loop, launcher="inline", name="run")
    assert re.findall(r"after phase \d", capsys.readouterr().out) == ["after phase 1"]
    torch.testing.assert_close(torch.load("phase-0.pt"), before, rtol=0, atol=0)
    torch.testing.assert_close(torch.load("phase-1.pt"), runs.weights("run"), rtol=0, atol=0)
