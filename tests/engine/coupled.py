"""Float64 recipes whose samples are coupled, or whose step changes state, as a script has them."""

import copy
import functools

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_fn
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from ray_ddp import Callback
from tests.engine import parts
from tests.engine.parts import mlp, recipe

WORDS = 12


def around(middle):
    return lambda info: mlp(nn.Sequential(nn.Linear(5, 8), middle()))


def two_towers(model, batch):
    one, other = F.normalize(model(batch[0])), F.normalize(model(batch[0].flip(1)))
    return F.cross_entropy(one @ other.T / 0.3, torch.arange(len(one), device=one.device))


def mixing(samples):
    inputs, labels = default_collate(samples)
    return tuple(
        0.7 * each + 0.3 * each.roll(1, 0) for each in (inputs, F.one_hot(labels, 3).double())
    )


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(4, 8))

    def forward(self, features):
        nearest = F.one_hot(torch.cdist(features, self.codes).argmin(1), 4).double()
        if self.training:
            self.codes = 0.9 * self.codes + 0.02 * nearest.T @ features.detach()
        return features + 0.5 * (nearest @ self.codes - features).detach()


class Queued(nn.Module):
    """MoCo: a key encoder that follows the weights, and a queue of its outputs."""

    def __init__(self):
        super().__init__()
        self.query = mlp()
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", torch.randn(20, 3, dtype=torch.float64))

    def forward(self, inputs):
        for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
            key.data.lerp_(query.data, 0.3 * self.training)
        keys, queries = self.key(inputs.flip(1)).detach(), self.query(inputs)
        scores = torch.cat([(queries * keys).sum(1, True), queries @ self.queue.T], 1)
        if self.training:
            self.queue = torch.cat([keys, self.queue])[:20]
        return scores.view(-1, 3, 7).logsumexp(2)


class Counter(nn.Module):
    calls = 0

    def forward(self, features):
        self.calls += self.training
        return features * min(1, (1 + self.calls) / 6)


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, features):
        if not self.training:
            return features
        return features + torch.randn(features.shape, generator=self.generator).to(features)


class HiddenCoupling(nn.Module):
    """The layer that sees the other samples starts at 0."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 8, bias=False)
        nn.init.zeros_(self.gate.weight)

    def forward(self, features):
        return features + self.gate(features - self.training * features.mean(0))


class ClampsItsGradient(nn.Linear):
    def forward(self, features):
        outputs = super().forward(features)
        if outputs.requires_grad:
            outputs.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))
        return outputs


def with_clamping_hooks(info):
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))

    def normalize(parameter):
        parameter.grad.div_(parameter.grad.norm())

    model[2].weight.register_post_accumulate_grad_hook(normalize)
    return model


def ppo(model, batch):
    """Its policy term is 0 on any cut, and only its gradient tells them apart."""
    chosen = model(batch[0]).log_softmax(1).gather(1, batch[1][:, None])[:, 0]
    advantage = (batch[0][:, 4] - batch[0][:, 4].mean()) / batch[0][:, 4].std()
    return -((chosen - chosen.detach()).exp() * advantage).mean()


@torch.enable_grad()
def gradient_penalty(model, batch):
    inputs = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).sum(1).square().sum(), inputs, create_graph=True)
    return slope.square().mean().sqrt()


@torch.enable_grad()
def adaptive_weight(model, batch):
    """As VQGAN's, from the gradients of the last layer."""
    outputs = model(batch[0])
    terms = F.cross_entropy(outputs, batch[1]), outputs.square().mean()
    one, other = (
        torch.autograd.grad(t, model[2].weight, retain_graph=True)[0].norm() for t in terms
    )
    return terms[0] + one / other * terms[1]


@torch.enable_grad()
def adversarial(model, batch):
    inputs = batch[0].clone().requires_grad_()
    F.cross_entropy(model(inputs), batch[1]).backward()
    model.zero_grad()
    return F.cross_entropy(model(batch[0] + 0.1 * inputs.grad.sign()), batch[1])


class Recurrent(nn.Module):
    """Has its samples on the second axis, and a first state that all of them share."""

    def __init__(self):
        super().__init__()
        self.cells, self.head = nn.GRU(1, 4), nn.Linear(4, 3)
        self.first = nn.Parameter(torch.randn(1, 1, 4))

    def forward(self, inputs):
        last = self.cells(inputs.T[:, :, None], self.first.repeat(1, len(inputs), 1))[1][0]
        return self.head(last - self.training * last.mean(0))


class Conditioned(nn.Linear):
    def forward(self, features, condition):
        return super().forward(features * condition).tanh()


class SharedInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 8), Conditioned(8, 3)

    def forward(self, inputs):
        features = self.first(inputs)
        return self.last(features, features.mean(0) if self.training else features.new_ones(8))


class Recomputed(nn.Sequential):
    def forward(self, inputs):
        return checkpoint(super().forward, inputs, use_reentrant=False)


def gathering_itself(model, batch):
    """Is written for DDP."""
    outputs = model(batch[0])
    if dist.is_initialized() and dist.get_world_size() > 1:
        outputs = torch.cat(dist_fn.all_gather(outputs))
    return (outputs @ outputs.T).logsumexp(1).mean()


def passing_on():
    def first(model, batch):
        outputs = model(batch[0])
        model.kept = outputs.detach()
        return F.cross_entropy(outputs, batch[1])

    def optimizers(parameters, lr, model):
        return {
            "a": parts.sgd(model[0].parameters(), lr),
            "b": parts.sgd(model[2].parameters(), lr),
        }

    steps = {"a": first, "b": lambda model, batch: F.mse_loss(model(batch[0]), -model.kept)}
    return recipe(step=steps, optimizer=optimizers)


def counting_classes():
    seen = np.ones(3)

    def loss(outputs, labels):
        if outputs.requires_grad:
            np.add.at(seen, labels.cpu().numpy(), 1)
        return F.cross_entropy(outputs + torch.tensor(np.log(seen)).to(outputs), labels)

    return recipe(loss=loss)


class Starts(Callback):
    def __init__(self, step):
        self.step = step

    def before_step(self, run):
        run.model.has_started = run.step >= self.step


def late_term(model, batch):
    extra = two_towers(model, batch) if getattr(model, "has_started", False) else 0
    return F.cross_entropy(model(batch[0]), batch[1]) + extra


def texts(path, length=None):
    generator = torch.Generator().manual_seed(3)
    lengths = [length or 3 + n * 5 % 7 for n in range(60)]
    rows = [torch.randint(1, WORDS, (each,), generator=generator) for each in lengths]
    return rows[:51], rows[51:]


def tokens(loss, model=None, data=texts, **fields):
    def forward(model, ids):
        return model(ids[:, :-1]), ids[:, 1:]

    def table(info):
        return nn.Sequential(nn.Embedding(WORDS, 4), nn.Linear(4, WORDS)).double()

    collate = functools.partial(pad_sequence, batch_first=True)
    return recipe(
        data=data, model=model or table, collate=collate, forward=forward, loss=loss, **fields
    )


def distilled(logits, labels):
    student, known = logits[labels > 0], labels[labels > 0]
    taught = (3.0 * F.one_hot(known, WORDS).double()).roll(1, 1).softmax(1)
    return F.cross_entropy(student, known) + F.kl_div(
        student.log_softmax(1), taught, reduction="batchmean"
    )


def two_quotients(logits, labels):
    mask, each = labels > 0, F.cross_entropy(logits.mT, labels, reduction="none")
    return (
        (each * mask).sum() / mask.sum() + (logits[..., 0] * mask).sum() / mask.sum().item()
    ) / 2


def by_nanmean(logits, labels):
    return (
        F.cross_entropy(logits.mT, labels, reduction="none").where(labels > 0, torch.nan).nanmean()
    )


def rarely_padded(path):
    train, val = texts(path, length=6)
    train[17][-2:] = 0
    return train, val


def with_z_loss(logits, labels):
    return F.cross_entropy(logits.mT, labels, ignore_index=0) + logits.logsumexp(2).square().mean()


class OverPadding(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(WORDS, 4), nn.BatchNorm1d(4), nn.Linear(4, WORDS))

    def forward(self, ids):
        return self[2](self[1](self[0](ids).mT).mT)


def by_frequency(info):
    return nn.Sequential(
        nn.Embedding(WORDS, 4, scale_grad_by_freq=True), nn.Linear(4, WORDS)
    ).double()


def own_backward(model, batch):
    if torch.is_grad_enabled():
        F.cross_entropy(model(batch[0]), batch[1]).backward()
    return model(batch[0].flip(1)).square().mean()


class Prototypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.prototypes = mlp(), nn.Parameter(torch.randn(3, 3).double())

    def forward(self, inputs):
        return self.features(inputs), self.prototypes


class SeesPadding(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(WORDS, 4), nn.Linear(4, WORDS))

    def forward(self, ids):
        return self[1](self[0](ids) + self[0](ids).mean(1, keepdim=True))


def mostly_truncated(path):
    train, val = texts(path, length=9)
    return [row[:4] if n % 3 == 0 else row for n, row in enumerate(train)], val


def switched_mixup():
    def forward(model, batch):
        mixes = model.training and getattr(model, "has_started", False)
        return model((batch[0] + batch[0].flip(0)) / 2 if mixes else batch[0]), batch[1]

    return recipe(forward=forward, callbacks=[Starts(5)])


def spectral(info):
    return mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(5, 8).double()))


# Their calls must be split, and hold all of the weights.
SHARED = {
    "contrastive": lambda: recipe(step=two_towers),
    "mixup": lambda: recipe(collate=mixing, val_collate=default_collate),
    "codebook": lambda: recipe(model=around(Codebook)),
    "queue": lambda: recipe(model=lambda info: Queued()),
    "counter": lambda: recipe(model=around(Counter)),
    "generator": lambda: recipe(model=around(Noise)),
    "behind-zeros": lambda: recipe(model=around(HiddenCoupling)),
    "ppo": lambda: recipe(step=ppo),
    "penalty": lambda: recipe(step=gradient_penalty),
    "shared-input": lambda: recipe(model=lambda info: SharedInput().double()),
    "recomputed": lambda: recipe(model=lambda info: Recomputed(*mlp()), step=two_towers),
    "spectral": lambda: recipe(model=spectral, step=two_towers),
    "collective": lambda: recipe(step=gathering_itself),
    "phases": passing_on,
    "late-term": lambda: recipe(step=late_term, callbacks=[Starts(2)]),
}
# These must stay on the first rung.
MEANS = {
    "hooks": lambda: recipe(model=with_clamping_hooks),
    "distilled": lambda: tokens(distilled),
    "two-quotients": lambda: tokens(two_quotients),
    "nanmean": lambda: tokens(by_nanmean),
}
OTHERS = {
    "hook-on-outputs": lambda: recipe(model=lambda info: mlp(ClampsItsGradient(5, 8))),
    "sequence-first": lambda: recipe(model=lambda info: Recurrent().double()),
    "adaptive-weight": lambda: recipe(step=adaptive_weight),
    "adversarial": lambda: recipe(step=adversarial),
    "own-backward": lambda: recipe(step=own_backward),
    "returned-weight": lambda: recipe(
        model=lambda info: Prototypes(), loss=lambda o, y: F.cross_entropy(o[0] @ o[1], y)
    ),
    "sees-padding": lambda: tokens(
        distilled, lambda info: SeesPadding().double(), mostly_truncated
    ),
    "switched-mixup": switched_mixup,
    "scripted": lambda: recipe(model=lambda info: torch.jit.script(mlp())),
    "traced": lambda: recipe(model=lambda info: torch.jit.trace(mlp(), torch.ones(2, 5).double())),
    "numpy-counts": counting_classes,
    "rare-padding": lambda: tokens(with_z_loss, data=rarely_padded),
    "by-frequency": lambda: tokens(distilled, by_frequency),
}
normed = around(lambda: nn.BatchNorm1d(8))
# Without --micro-batch-size.
NORMED = {
    "norm": lambda: recipe(model=normed),
    "norm-gathered": lambda: recipe(model=normed, loss=parts.dice),
    "norm-contrastive": lambda: recipe(model=normed, step=two_towers),
    "norm-penalty": lambda: recipe(model=normed, step=gradient_penalty),
    "norm-recomputed": lambda: recipe(model=lambda info: Recomputed(*normed(info))),
    "norm-unsplit": lambda: recipe(model=lambda info: Recomputed(*normed(info)), step=own_backward),
    "norm-over-padding": lambda: tokens(distilled, lambda info: OverPadding().double()),
    "norm-by-instance": lambda: recipe(
        model=around(
            lambda: nn.Sequential(
                nn.Unflatten(1, (2, 4)),
                nn.InstanceNorm1d(2, track_running_stats=True),
                nn.Flatten(),
            )
        )
    ),
}
ALL = SHARED | MEANS | OTHERS | NORMED
