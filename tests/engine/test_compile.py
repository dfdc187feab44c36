"""--compile takes a plain loop's steps, as one graph where it can."""

import dataclasses
import random

import pytest
import torch
from torch import nn

import ray_ddp
from ray_ddp import Recipe
from ray_ddp.engine.compiled import compiled
from ray_ddp.startup import compiling
from tests import runs
from tests.engine.groups import train_on_two_workers
from tests.engine.plain import Plain
from tests.engine.workloads import awkward, plain_loop, points

pytestmark = pytest.mark.slow
FALLBACK = "cannot make the step one graph"


class Scaled(nn.Module):
    """Two biases get the same gradient tensor, and one gets none."""

    def __init__(self):
        super().__init__()
        self.layer, self.factor = nn.Linear(5, 3).double(), 1
        self.twin, self.unused = (nn.Parameter(torch.zeros(3).double()) for _ in range(2))

    def forward(self, inputs):
        return (inputs @ self.layer.weight.T + (self.layer.bias + self.twin)) * self.factor


class Doubling(ray_ddp.Callback):
    def before_step(self, run):
        run.model.factor = 2 if run.step >= 4 else 1


def hooked(_info):
    model = Scaled()
    model.twin.register_hook(lambda gradient: gradient * 3)
    return model


def partly_labelled(count):
    samples = points(count, dtype=torch.float64)
    return [(x, y if n % 3 else torch.tensor(-100)) for n, (x, y) in enumerate(samples)]


base = Recipe(
    data=lambda path: (partly_labelled(42), None),
    model=lambda info: Scaled(),
    optimizer=lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9),
    epochs=2,
    batch_size=16,
    lr=0.1,
)


def cases():
    settings = {"compile": True, "micro_batch_size": 4, "clip_grad_norm": 0.4}
    return {
        "changing": (dataclasses.replace(base, callbacks=[Doubling()]), settings),
        "ddp": (base, settings | {"sync": "ddp"}),
        "hooked": (dataclasses.replace(base, model=hooked), settings),
    }


def test_one_graph_gives_a_plain_loops_weights_and_resumes_to_the_bit(tmp_path):
    trained = train_on_two_workers(tmp_path, cases)
    for name, (recipe, _) in cases().items():
        assert FALLBACK not in trained.output(name)
        trained.assert_gives(name, Plain(recipe, clip=0.4).fit().model)
        assert runs.summary(trained.run(name))["compile_seconds"] > 0


def test_dropout_and_batch_norm_are_those_of_a_run_that_is_not_compiled(capsys):
    layers = lambda: (nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))  # noqa: E731
    recipe = dataclasses.replace(
        awkward, data=lambda path: (points(35), None), model=lambda info: nn.Sequential(*layers())
    )
    eager, compiled = (ray_ddp.fit(recipe, launcher="inline", compile=on) for on in (False, True))
    torch.testing.assert_close(runs.weights(compiled.path), runs.weights(eager.path))
    assert FALLBACK not in "".join(capsys.readouterr())


class LateHook(ray_ddp.Callback):
    def before_step(self, run):
        if run.step == 3:
            run.model.register_forward_hook(lambda layer, inputs, outputs: outputs * 2)


def test_a_graph_that_is_cut_gives_the_last_layers_gradients_before_the_first_are_computed():
    def order_with(cut_bytes):
        torch.compiler.reset()
        model.zero_grad()
        loss = compiled(lambda model, inputs: model(inputs).square().sum(), False, cut_bytes)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loss(model, inputs).backward()
        torch.testing.assert_close([p.grad for p in model.parameters()], list(right))
        names = {"CompiledFunctionBackward": "pass", "torch::autograd::AccumulateGrad": "gradient"}
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return [names[event.name] for event in events if event.name in names]

    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Linear(8, 8, bias=False))
    inputs = torch.randn(4, 8)
    right = torch.autograd.grad(model(inputs).square().sum(), list(model.parameters()))
    assert order_with(None) == ["pass", "gradient", "gradient"]
    assert order_with(256) == ["pass", "gradient", "pass", "gradient"]


def test_two_parameters_with_one_gradient_each_add_up_their_own():
    model, inputs = Scaled(), torch.randn(4, 5).double()
    (right,) = torch.autograd.grad(model(inputs).square().sum(), model.twin)
    for forward in [compiled(lambda model, inputs: model(inputs), False)] * 2:
        forward(model, inputs).square().sum().backward()
    torch.testing.assert_close([model.twin.grad, model.layer.bias.grad], [2 * right] * 2)


layered = dataclasses.replace(
    base, model=lambda info: nn.Sequential(nn.Linear(5, 5).double(), nn.Tanh(), Scaled())
)


def in_pieces():
    compiling.BUCKET_BYTES, compiling.is_gpu = 64, lambda device: True
    return {sync: (layered, {"compile": True, "sync": sync}) for sync in ("buckets", "ddp")}


def test_a_pass_in_pieces_gives_a_plain_loops_weights_with_both_bucketed_sums(tmp_path):
    trained = train_on_two_workers(tmp_path, in_pieces)
    for sync in "buckets", "ddp":
        trained.assert_gives(sync, Plain(layered).fit().model)


def weighted_step(model, batch):
    counted = (batch[1] >= 0).sum()
    return nn.functional.cross_entropy(model(batch[0]), batch[1]), counted, {"counted": counted}


def test_a_step_with_a_weight_is_one_graph_that_follows_a_late_hook(capsys):
    recipe = dataclasses.replace(base, step=weighted_step, callbacks=[LateHook()])
    result = ray_ddp.fit(recipe, launcher="inline", compile=True, micro_batch_size=8)
    torch.testing.assert_close(runs.weights(result.path), Plain(recipe).fit().model.state_dict())
    assert FALLBACK not in "".join(capsys.readouterr())


def test_a_model_that_draws_from_random_is_not_compiled(capsys):
    def forward(model, batch):
        return model(batch[0]) * (2 if random.random() < 0.3 else 1), batch[1]

    recipe = dataclasses.replace(base, forward=forward)
    eager, compiled = (ray_ddp.fit(recipe, launcher="inline", compile=on) for on in (False, True))
    runs.assert_same_bits(eager.path, compiled.path)
    assert "--compile has no effect" in "".join(capsys.readouterr())


def test_a_model_that_branches_on_its_data_falls_back_and_says_so(capsys):
    recipe = dataclasses.replace(awkward, data=lambda path: (points(32), None), epochs=1)
    result = ray_ddp.fit(recipe, launcher="inline", compile=True)
    torch.testing.assert_close(runs.weights(result.path), plain_loop(recipe).state_dict())
    assert FALLBACK in "".join(capsys.readouterr())
