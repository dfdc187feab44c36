"""A recipe trained by a plain PyTorch loop: one process, whole batches, nothing of ray_ddp's."""

import copy
import inspect
import itertools
import types

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler


def batches(recipe, dataset):
    for epoch in itertools.count():
        sampler = DistributedSampler(dataset, 1, 0, shuffle=recipe.shuffle)
        sampler.set_epoch(epoch)
        if recipe.sample_weights:
            generator = torch.Generator().manual_seed(epoch)
            weights = recipe.sample_weights(dataset)
            sampler = WeightedRandomSampler(weights, len(dataset), generator=generator)
        loader = DataLoader(
            dataset,
            recipe.batch_size,
            sampler=sampler,
            collate_fn=recipe.collate,
            drop_last=recipe.drop_last,
        )
        yield from loader


def loss_of(returned):
    return returned[0] if isinstance(returned, tuple) else returned


class Plain:
    """After `fit`, `model` has the scored weights, `losses` each step's, `scores` the last."""

    def __init__(self, recipe, clip=None):
        self.recipe, self.clip = recipe, clip
        self.train, self.val = recipe.data(None)[:2]
        torch.manual_seed(0)
        self.model = recipe.model(None)
        self.criterion = copy.deepcopy(recipe.loss) or cross_entropy
        self.parameters = list(self.model.parameters())
        self.parameters += getattr(self.criterion, "parameters", list)()
        build = recipe.optimizer or torch.optim.SGD
        offered = {"model": self.model, "all_parameters": self.parameters}
        asked = {k: v for k, v in offered.items() if k in inspect.signature(build).parameters}
        given = build(self.parameters, recipe.lr, **asked)
        self.optimizers = given if isinstance(given, dict) else {"": given}
        self.losses, self.scores = [], {}

    def forward(self, batch):
        if self.recipe.forward:
            return self.recipe.forward(self.model, batch)
        return self.model(batch[0]), batch[1]

    def loss(self, batch):
        if not self.recipe.step:
            return self.criterion(*self.forward(batch))
        steps = self.recipe.step if isinstance(self.recipe.step, dict) else {"": self.recipe.step}
        return sum(loss_of(step(self.model, batch)) for step in steps.values())

    def phases(self, batch):
        for name, step in self.recipe.step.items():
            self.model.zero_grad()
            loss_of(step(self.model, batch)).backward()
            self.optimizers[name].step()

    def step(self, batch):
        if isinstance(self.recipe.step, dict):
            return self.phases(batch)
        found = []

        def closure():
            for parameter in self.parameters:
                parameter.grad = None
            found.append(self.loss(batch))
            found[-1].backward()
            if self.clip:
                nn.utils.clip_grad_norm_(self.parameters, self.clip)
            return found[-1]

        if isinstance(self.optimizers.get(""), torch.optim.LBFGS):
            self.optimizers[""].step(closure)
        else:
            for optimizer in () if closure().isnan() else self.optimizers.values():
                optimizer.step()
        self.losses.append(found[0].item())

    def switch(self, mode):
        for optimizer in self.optimizers.values():
            getattr(optimizer, mode, list)()

    def fit(self):
        recipe = self.recipe
        per_epoch = len(DataLoader(self.train, recipe.batch_size, drop_last=recipe.drop_last))
        total = recipe.steps or recipe.epochs * per_epoch
        each = self.optimizers.values() if recipe.scheduler else ()
        schedulers = [recipe.scheduler(optimizer, total) for optimizer in each]
        averages = [parameter.detach().clone() for parameter in self.parameters]
        self.switch("train")
        for step, batch in zip(range(1, total + 1), batches(recipe, self.train), strict=False):
            for callback in recipe.callbacks:
                callback.before_step(types.SimpleNamespace(model=self.model, step=step - 1))
            self.step(batch)
            for scheduler in schedulers:
                if not isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step()
            for average, now in zip(averages, self.parameters, strict=True):
                average.copy_((recipe.ema or 0) * average + (1 - (recipe.ema or 0)) * now.detach())
            if step % (recipe.eval_every or per_epoch) and step < total:
                continue
            trained = [parameter.detach().clone() for parameter in self.parameters]
            self.switch("eval")
            if recipe.ema:
                self.put(averages)
            self.scores = self.evaluate(self.val) if self.val is not None else {}
            if step < total:
                self.switch("train")
                self.put(trained)
                for scheduler in schedulers:
                    if isinstance(scheduler, ReduceLROnPlateau):
                        scheduler.step(self.scores[f"val_{recipe.best[4:]}"])
        return self

    @torch.no_grad()
    def put(self, values):
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.copy_(value)

    @torch.no_grad()
    def evaluate(self, dataset):
        """Takes the whole set as one batch."""
        modes = {layer: layer.training for layer in self.model.modules()}
        self.model.eval()
        collate = self.recipe.val_collate or self.recipe.collate
        (batch,) = DataLoader(dataset, len(dataset), collate_fn=collate)
        scores = {} if self.recipe.step and self.recipe.forward else {"loss": self.loss(batch)}
        for name, metric in self.recipe.metrics.items():
            value = copy.deepcopy(metric)(*self.forward(batch))
            scores[name] = value[name] if isinstance(value, dict) else value
        if self.recipe.score:
            scores |= self.recipe.score(*self.forward(batch))
        for layer, training in modes.items():
            layer.training = training
        return {f"val_{name}": float(value) for name, value in scores.items()}
