"""Under default settings a run is right, or it is refused."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import ray_ddp
import ray_ddp.evaluate
from ray_ddp import InputError
from tests import runs
from tests.store.small import At, fit

X = torch.randn(96, 6, generator=torch.Generator().manual_seed(4))
Y = X[:, :3].argmax(1)


def network(_info=None):
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3))


def recipe(model=network, x=X, **fields):
    sets = TensorDataset(x[:64], Y[:64]), TensorDataset(x[64:], Y[64:])
    given = {"epochs": 2, "batch_size": 16, "shuffle": False, "lr": 0.3} | fields
    return ray_ddp.Recipe(lambda _: sets, model, **given)


def plain_loop(model, optimizer, x=X):
    for start in [*range(0, 64, 16)] * 2:
        optimizer.zero_grad()
        F.cross_entropy(model(x[start : start + 16]), Y[start : start + 16]).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_half_precision_weights_are_trained_in_float32(half, capsys):
    def model(_info):
        built = network().to(half)
        built[0].requires_grad_(False)
        return built

    fit(recipe=recipe(model, lr=1e-4))
    assert f"float32 (widened from {str(half)[6:]})" in capsys.readouterr().out
    torch.manual_seed(0)
    wide = model(None).float()
    expected = plain_loop(wide, torch.optim.SGD(wide[2].parameters(), 1e-4))
    for found in runs.weights("run"), ray_ddp.load_model("runs/run", "last").state_dict():
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-7)


def test_half_precision_stays_if_it_is_asked_for(capsys):
    given = recipe(lambda _: network().bfloat16(), X.bfloat16())
    with pytest.raises(InputError, match="--precision native"):
        fit(recipe=given)
    fit(recipe=given, precision="native", max_steps=3)
    fit(recipe=given)
    assert "93 parameters, bfloat16\n" in capsys.readouterr().out
    torch.manual_seed(0)
    model = network().bfloat16()
    expected = plain_loop(model, torch.optim.SGD(model.parameters(), 0.3), X.bfloat16())
    found = ray_ddp.load_model("runs/run", "last").state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0.02)


class Adapted(nn.Module):
    def __init__(self, _info):
        super().__init__()
        self.base, self.head = nn.Linear(6, 9).bfloat16().requires_grad_(False), nn.Linear(9, 3)

    def forward(self, inputs):
        return self.head(self.base(inputs.bfloat16()).float())


def test_a_cast_to_half_precision_is_told_of_the_widening():
    def forward(model, batch):
        return model(batch[0].bfloat16()).float(), batch[1]

    with pytest.raises(ray_ddp.RayDDPError, match="--precision native"):
        fit(recipe=recipe(lambda _: network().bfloat16(), forward=forward))


def test_evaluate_names_a_class_that_the_model_lacks():
    def data(path):
        classes = "abcd" if path else "abc"
        (dataset := TensorDataset(X, torch.arange(96) % len(classes))).classes = list(classes)
        return dataset, None

    fit(recipe=ray_ddp.Recipe(data, network, epochs=1))
    with pytest.raises(InputError, match="label 3 is 'd' in the scored set"):
        ray_ddp.evaluate.main(["runs/run", "--data", ".", "--split", "all"])


def test_a_frozen_base_keeps_its_type_and_is_not_trained_in_it(capsys):
    thaw = At(2, lambda run: run.model.requires_grad_(True))
    with pytest.raises(InputError, match="unfrozen in half precision"):
        fit(recipe=recipe(Adapted, callbacks=[thaw]))
    assert "float32 and frozen bfloat16" in capsys.readouterr().out


def test_the_best_checkpoint_outlasts_a_validation_loss_of_nan():
    spoilt = X.clone()
    spoilt[64, 0] = torch.nan
    ruin = At(24, lambda run: run.model[2].weight.data.neg_())
    fit(recipe=recipe(x=spoilt, epochs=6, callbacks=[ruin]), keep_checkpoints=1)
    scores = [row["val_accuracy"] for row in runs.metrics("run") if "val_accuracy" in row]
    right = ray_ddp.load_model("runs/run")(spoilt[64:]).argmax(1) == Y[64:]
    assert right.double().mean() == max(scores) > scores[-1]


def test_the_loss_picks_the_best_of_an_embedding_also_after_a_resume():
    def loss(outputs, labels):
        scores, same = F.normalize(outputs) @ F.normalize(outputs).T * 5, labels[:, None] == labels
        return -((scores.log_softmax(1) * same).sum(1) / same.sum(1)).mean()

    for steps in (8, None):
        fit(recipe=recipe(loss=loss, epochs=6), max_steps=steps)
    rows = [row for row in runs.metrics("run") if "val_loss" in row]
    by_loss = min(rows, key=lambda row: row["val_loss"])
    assert by_loss["val_accuracy"] < max(row["val_accuracy"] for row in rows)
    assert f"step-{by_loss['step']:08d}" in ray_ddp.load_run("runs/run").weights_file


def test_validation_is_not_mixed_up():
    def mixup(samples):
        (x, y), share = default_collate(samples), torch.rand(())
        return share * x + (1 - share) * x.flip(0), y

    with pytest.raises(InputError, match="val_collate"):
        fit(recipe=recipe(collate=mixup))
    result = fit(recipe=recipe(collate=mixup, val_collate=default_collate))
    true = F.cross_entropy(ray_ddp.load_model(result, "last")(X[64:]), Y[64:])
    assert math.isclose(result.val_loss, true.item(), rel_tol=1e-5)


class LightningModule(nn.Linear):
    """Has the name and the counter of Lightning's."""

    current_epoch = property(lambda self: 0)


class Lit(LightningModule):
    def training_step(self, batch, _number):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)

    def on_train_epoch_end(self):
        print(self.current_epoch)


class Annealed(Lit):
    def training_step(self, batch, number):
        return super().training_step(batch, number) / (1 + self.current_epoch)


def test_a_lightning_module_trains_as_its_refusal_says():
    bare = recipe(lambda _: Lit(6, 3))
    with pytest.raises(InputError, match="LightningModule") as caught:
        fit(recipe=bare)
    fields = eval(f"dict({''.join(str(caught.value).splitlines()[1:3])})")
    fit(recipe=dataclasses.replace(bare, **fields))
    torch.manual_seed(0)
    model = Lit(6, 3)
    torch.testing.assert_close(runs.weights("run"), plain_loop(model, model.configure_optimizers()))
    with pytest.raises(InputError, match="current_epoch, which would stay 0"):
        fit("other", recipe(lambda _: Annealed(6, 3), **fields))
