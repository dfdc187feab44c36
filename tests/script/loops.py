"""Loops as people write them. Each takes `start`, and returns what it has ended with."""

import collections
import copy
import dataclasses
import io
import itertools
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.optim import LBFGS, SGD, Adam, SparseAdam, lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from tqdm import tqdm

import ray_ddp

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def rows(count=45):
    return TensorDataset(torch.randn(count, 6), torch.randint(3, (count,)))


def mlp(inputs=6, outputs=3, middle=nn.Identity):
    return nn.Sequential(nn.Linear(inputs, 8), middle(), nn.Tanh(), nn.Linear(8, outputs))


def basics(middle=nn.Identity, **loading):
    model = mlp(middle=middle)
    return model, SGD(model.parameters(), 0.1, 0.9), DataLoader(rows(), 13, True, **loading)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@case
def classifier(start):
    model, optimizer, loader = basics(lambda: nn.BatchNorm1d(8))
    val, scheduler = DataLoader(rows(20), 9), lr_scheduler.StepLR(optimizer, 1, 0.5)
    best, best_weights, history = 9.0, None, []
    run = start(model=model, optimizer=optimizer, scheduler=scheduler)
    for epoch in run.epochs(3):
        model.train()
        total = 0
        for x, y in run.batches(loader):
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            total += loss.item()
        model.eval()
        with torch.no_grad():
            score = sum(functional.cross_entropy(model(x), y).item() for x, y in run.batches(val))
        history.append((epoch, total, score, loss.item()))
        if score < best:
            best, best_weights = score, copy.deepcopy(model.state_dict())
        scheduler.step()
    return model.state_dict(), history, best_weights


@case
def accumulation(start):
    model, optimizer, loader = basics(generator=torch.Generator().manual_seed(1))
    step = 0
    run = start(model=model, optimizer=optimizer)
    for number, _ in enumerate(run.epochs(3), 5):
        for i, (x, y) in enumerate(tqdm(run.batches(loader), file=io.StringIO())):
            (functional.cross_entropy(model(x), y) / number).backward()
            if i % 3 == 2:
                step += 1
                optimizer.param_groups[0]["lr"] = 0.1 * step
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict(), step


@case
def gradient_penalty(start):
    maker, critic = mlp(4, 6, lambda: nn.BatchNorm1d(8)), mlp(6, 1)
    loader = DataLoader(rows(), 13, True)
    of_maker, of_critic = SGD(maker.parameters(), 0.1), SGD(critic.parameters(), 0.1, 0.5)
    run = start(model=maker, critic=critic, of_maker=of_maker, of_critic=of_critic)
    for _ in run.epochs(2):
        for real, _ in run.batches(loader):
            fake = maker(torch.randn(len(real), 4))
            mixed = real.lerp(fake.detach(), torch.rand(len(real), 1)).requires_grad_()
            (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
            penalty = (slope.norm(dim=1) - 1).square().mean()
            update(of_critic, critic(fake.detach()).mean() - critic(real).mean() + penalty)
            update(of_maker, -critic(fake).mean())
    return maker.state_dict(), critic.state_dict()


@case
def second_order(start):
    model, optimizer, loader = basics()
    run = start(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        for x, y in run.batches(loader):
            named = dict(model.named_parameters())
            inner = functional.cross_entropy(model(x), y)
            slopes = torch.autograd.grad(inner, list(named.values()), create_graph=True)
            fast = {n: p - 0.5 * g for (n, p), g in zip(named.items(), slopes, strict=True)}
            outer = functional.cross_entropy(torch.func.functional_call(model, fast, x.flip(1)), y)
            update(optimizer, outer + sum(each.square().sum() for each in slopes))
    return model.state_dict()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cell, self.head = nn.Embedding(9, 5), nn.LSTM(5, 5, 2), nn.Linear(5, 9)
        self.head.weight = self.words.weight

    def forward(self, tokens, hidden):
        outputs, hidden = self.cell(self.words(tokens), hidden)
        return self.head(outputs).flatten(0, 1), hidden


@case
def hidden_state(start):
    model, text = Recurrent(), torch.randint(9, (29, 12))
    optimizer = Adam(model.parameters(), 0.01)
    run = start(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        hidden = torch.zeros(2, 12, 5), torch.zeros(2, 12, 5)
        for i in run.batches(range(0, 28, 7)):
            scores, hidden = model(text[i : i + 7], tuple(each.detach() for each in hidden))
            update(optimizer, functional.cross_entropy(scores, text[i + 1 : i + 8].flatten()))
    return model.state_dict()


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(), mlp(6, 1)

    def forward(self, x):
        return torch.distributions.Categorical(logits=self.actor(x)), self.critic(x)[:, 0]


class Walk:
    def __init__(self):
        self.place, self.noise = np.zeros(6), np.random.default_rng(5)

    def step(self, action):
        self.place = 0.9 * self.place + self.noise.normal(size=6) + action - 1
        return self.place.sum()


def rollout(model, world):
    seen = []
    with torch.no_grad():
        for _ in range(26):
            x = torch.tensor(world.place)[None]
            action = (odds := model(x)[0]).sample()
            seen.append((x, action, odds.log_prob(action), torch.tensor([world.step(int(action))])))
    return [torch.cat(column) for column in zip(*seen, strict=True)]


def surrogate(model, x, action, old, reward):
    odds, value = model(x)
    gain = (reward - reward.mean()) / reward.std()
    ratio = (odds.log_prob(action) - old).exp()
    return (value - gain).square().mean() - (ratio * gain).min(ratio.clamp(0.9, 1.1) * gain).mean()


@case
def rollouts_as_steps(start):
    model, world = Policy(), Walk()
    optimizer = SGD(model.parameters(), 0.1)
    run = start(model=model, optimizer=optimizer)
    for _ in run.steps(7):
        loader = DataLoader(TensorDataset(*rollout(model, world)), 13, True)
        for _ in range(2):
            for batch in run.batches(loader):
                update(optimizer, surrogate(model, *batch))
    return model.state_dict(), torch.tensor(world.place)


@case
def rollouts_as_epochs(start):
    model, world = Policy(), Walk()
    optimizer = SGD(model.parameters(), 0.1)
    run = start(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        loader = DataLoader(TensorDataset(*rollout(model, world)), 13, True)
        for _ in range(2):
            for batch in run.batches(loader):
                update(optimizer, surrogate(model, *batch))
    return model.state_dict()


@case
def whole_set(start):
    model, (x, y) = mlp(), rows().tensors
    optimizer = LBFGS(model.parameters(), 0.3, max_iter=2)
    run = start(model=model, optimizer=optimizer)

    def closure():
        optimizer.zero_grad()
        (loss := functional.cross_entropy(model(x), y)).backward()
        return loss

    for _ in run.epochs(7):
        optimizer.step(closure)
    return model.state_dict()


@case
def two_phases(start):
    model, _, loader = basics()
    model[0].requires_grad_(False)
    optimizer, lines = SGD(model[3].parameters(), 0.1, 0.9), []
    run = start(model=model, optimizer=optimizer)
    for x, y in run.batches(loader):
        update(optimizer, first := functional.cross_entropy(model(x), y))
    lines.append(first.item())
    model[0].requires_grad_(True)
    optimizer.add_param_group({"params": list(model[0].parameters()), "lr": 0.05})
    for _ in range(2):
        losses, order = [], torch.randperm(45)
        for part in run.batches(order.split(13)):
            x, y = loader.dataset[part]
            update(optimizer, loss := functional.cross_entropy(model(x), y))
            losses.append(loss.item())
        lines.append(sum(losses) / len(losses))
    return model.state_dict(), lines


def labelled_by(model, run, loader):
    with torch.no_grad():
        pairs = [(x, model(x).softmax(1)) for x, _ in run.batches(loader)]
    return DataLoader(TensorDataset(*map(torch.cat, zip(*pairs, strict=True))), 13, True)


@case
def pseudo_labels_in_a_second_phase(start):
    model, optimizer, loader = basics()
    run = start(model=model, optimizer=optimizer)
    for _ in run.steps(1):
        update(
            optimizer, functional.cross_entropy(model(loader.dataset[:][0]), loader.dataset[:][1])
        )
    labelled = labelled_by(model, run, loader)
    for _ in run.epochs(2):
        for x, y in run.batches(labelled):
            update(optimizer, functional.cross_entropy(model(2 * x), y))
    return model.state_dict()


@case
def pseudo_labels_in_each_epoch(start):
    model, optimizer, loader = basics()
    run = start(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for x, y in run.batches(labelled_by(model, run, loader)):
            update(optimizer, functional.cross_entropy(model(2 * x), y))
    return model.state_dict()


@case
def until_enough(start):
    model, optimizer, loader = basics()
    average, step = copy.deepcopy(model), 0
    random.seed(1), np.random.seed(2)
    run = start(model=model, optimizer=optimizer, average=average)
    while step < 10:
        for x, y in run.batches(loader):
            noisy = x * np.random.beta(2, 2) + random.random() + 0.1 * torch.randn_like(x)
            update(optimizer, functional.cross_entropy(model(noisy), y))
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(weight.data, 0.3)
            if (step := step + 1) == 10:
                break
    return model.state_dict(), average.state_dict()


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))
        self.calls, self.is_on = 0, False

    def forward(self, x):
        self.calls += 1
        self.centre = 0.5 * self.centre + x.detach().mean(0) if self.is_on else self.centre
        return (x - x.mean(0) if self.is_on else x) - self.centre + 0.01 * self.calls


@case
def coupled_later(start):
    model, optimizer, loader = basics(Centred)
    scale = nn.Parameter(torch.ones(()))
    optimizer.add_param_group({"params": [scale]})
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    run = start(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        model[1].is_on = epoch > 0
        for x, _ in run.batches(loader):
            scores = scale * model(x) @ model(x.flip(1)).T
            penalty = model[3].weight.square().sum()
            update(optimizer, functional.cross_entropy(scores, torch.arange(len(x))) + penalty)
    return model.state_dict(), scale.detach(), model[1].calls


class Thresholds(nn.Module):
    def __init__(self):
        super().__init__()
        self.by_epoch, self.by_step, self.step = Late(), Late(), 0

    def forward(self, x, epoch):
        return self.by_epoch(x, epoch >= 2) + self.by_step(x, self.step >= 5)


class Late(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x, is_on):
        return super().forward(x - x.mean(0) if is_on else x)


@case
def numbers_that_pass_a_threshold(start):
    model, loader = Thresholds(), DataLoader(rows(), 13, True)
    optimizer = SGD(model.parameters(), 0.1)
    run, step = start(model=model, optimizer=optimizer), 0

    def loss_of(batch):
        scores = model.by_step(batch[0], False)
        spread = scores.softmax(1).mean(0).square().sum() if step >= 6 else 0
        return functional.cross_entropy(scores, batch[1]) + spread

    for epoch in run.epochs(1, 4):
        for x, y in run.batches(loader):
            optimizer.zero_grad()
            functional.cross_entropy(model(x, epoch), y).backward()
            run.backward(loss_of, (x, y))
            optimizer.step()
            model.step = step = step + 1
    return model.state_dict()


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cell = nn.Embedding(9, 4, max_norm=3.0), nn.GRU(4, 3, batch_first=True)
        self.words.weight.data *= 2.5 / self.words.weight.data.norm(dim=1, keepdim=True)

    def forward(self, tokens, lengths):
        rnn = nn.utils.rnn
        packed = rnn.pack_padded_sequence(self.words(tokens), lengths, True, enforce_sorted=False)
        return rnn.pad_packed_sequence(self.cell(packed)[0], batch_first=True)[0].mean(1)


@case
def longest_row_and_renormed_weights(start):
    model, tokens = Pooled(), torch.randint(9, (13, 4))
    optimizer = SGD(model.parameters(), 5.0)
    run = start(model=model, optimizer=optimizer)
    for step in run.steps(7):
        lengths = torch.tensor([4, 2, 4, 1, 4, 3, 4] + [2 if step else 4] * 6)
        update(optimizer, functional.cross_entropy(model(tokens, lengths), tokens[:, 0] % 3))
    return model.state_dict()


class Buckets:
    def __init__(self):
        self.batches = [list(range(first, first + 11)) for first in range(0, 44, 11)]

    def __iter__(self):
        random.shuffle(self.batches)
        for batch in self.batches:
            random.shuffle(batch)
        return iter(self.batches)


class Shuffling(IterableDataset):
    def __init__(self):
        self.samples = list(rows(39))

    def __iter__(self):
        random.shuffle(self.samples)
        yield from self.samples


@case
def shuffled_in_place(start):
    model, optimizer, _ = basics()
    loaders = DataLoader(rows(), batch_sampler=Buckets()), DataLoader(Shuffling(), 13)
    random.seed(0)
    run = start(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        for loader in loaders:
            for x, y in run.batches(loader):
                update(optimizer, functional.cross_entropy(model(x), y))
    return model.state_dict()


@case
def pruned_between_loops(start):
    model, optimizer, loader = basics()
    run = start(model=model, optimizer=optimizer)
    for _ in run.steps(1):
        update(optimizer, model(torch.ones(9, 6)).sum())
    prune.l1_unstructured(model[0], "weight", 0.3)
    for _ in run.epochs(2):
        for x, y in run.batches(loader):
            update(optimizer, functional.cross_entropy(model(x), y))
    return model.state_dict()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(mlp() for _ in range(3))
        self.words, self.unused = nn.Embedding(3, 3, sparse=True), nn.Linear(1, 1)

    def forward(self, x, y):
        scores, choice = self.words(y), (x[:, 0] > 0).long() + (x[:, 0] > 1.5)
        for number, expert in enumerate(self.experts):
            if (own := (choice == number).nonzero()[:, 0]).numel():
                scores = scores.index_add(0, own, checkpoint(expert, x[own], use_reentrant=False))
        return scores


@case
def rare_and_sparse_weights(start):
    model, loader = Experts(), DataLoader(rows(), 13, True)
    dense = SGD([*model.experts.parameters(), *model.unused.parameters()], 0.1, weight_decay=0.1)
    sparse = SparseAdam(model.words.parameters(), 0.1)
    run = start(model=model, dense=dense, sparse=sparse)
    for _ in run.epochs(2):
        for x, y in run.batches(loader):
            sparse.zero_grad()
            update(dense, functional.cross_entropy(model(x, y), y))
            sparse.step()
    return model.state_dict()


@case
def checkpoints_around_calls(start):
    first, optimizer, loader = basics()
    second, third = mlp(3), mlp(3, 3, lambda: nn.BatchNorm1d(8))
    optimizer.add_param_group({"params": [*second.parameters(), *third.parameters()]})
    run = start(first=first, second=second, third=third, optimizer=optimizer)
    for _ in run.epochs(2):
        for x, y in run.batches(loader):
            scores = checkpoint(second, first(x), use_reentrant=True)
            scores = checkpoint(third, scores, use_reentrant=False)
            update(optimizer, functional.cross_entropy(scores, y))
    return [each.state_dict() for each in (first, second, third)]


class Texts(Dataset):
    def __init__(self):
        self.rows = [torch.randint(1, 9, (3 + n % 5,)) for n in range(40)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        return {"tokens": self.rows[number], "name": f"row {number}"}


def padded(samples):
    tokens = nn.utils.rnn.pad_sequence([each["tokens"] for each in samples], batch_first=True)
    return {"tokens": tokens, "names": [each["name"] for each in samples]}


class Rotating:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter([(7 * n + self.epoch) % 40 for n in range(40)])

    def __len__(self):
        return 40


def language_model():
    return nn.Sequential(nn.Embedding(9, 6), mlp(6, 9))


@case
def loss_by_tokens(start):
    model, loader = language_model(), DataLoader(Texts(), 13, sampler=Rotating(), collate_fn=padded)
    optimizer, names, losses = SGD(model.parameters(), 0.3), collections.deque(maxlen=3), []

    def loss_of(batch):
        scores, following = model(batch["tokens"][:, :-1]), batch["tokens"][:, 1:]
        return functional.cross_entropy(scores.transpose(1, 2), following, ignore_index=0) / 2

    run = start(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        for i, batch in enumerate(run.batches(loader)):
            losses.append(run.backward(loss_of, batch).item())
            names.append(int(batch["names"][-1].split()[1]))
            if i % 2:
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict(), list(names), losses


@case
def backward_of_any_loss(start):
    model, optimizer, loader = basics(lambda: nn.BatchNorm1d(8))
    run = start(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        for batch in run.batches(loader):
            optimizer.zero_grad()
            run.backward(lambda b: functional.cross_entropy(model(b[0]), b[1]), batch)
            run.backward(lambda b: model(b[0]).std(0).sum(), batch)
            run.backward(lambda b: model(b[0]).square().sum() / 100, batch)
            optimizer.step()
    return model.state_dict()


@case
def large_batches(start):
    model, data = mlp(4000), TensorDataset(torch.randn(110, 4000) / 30, torch.randint(3, (110,)))
    optimizer, loader, seen = SGD(model.parameters(), 0.1), DataLoader(data, 37, True), 0
    run = start(model=model, optimizer=optimizer)
    for epoch in run.epochs(1, 4):
        for x, y in run.batches(tqdm(loader, file=io.StringIO())):
            x = x.to(torch.float32).to(torch.float64)
            if epoch == 3:
                x[0] += x.numpy().mean()
            optimizer.zero_grad()
            run.backward(
                lambda b: functional.cross_entropy(model(b["x"]), b["y"]), {"x": x, "y": y}
            )
            optimizer.step()
            seen += len(x)
    return model.state_dict(), seen


@case
def own_samples(start):
    """As GRPO does: it generates, rewards, and takes log-probabilities."""
    model, prompts = language_model(), torch.randint(1, 9, (40, 2))
    optimizer, scale = SGD(model.parameters(), 0.3), nn.Parameter(torch.ones(()))
    optimizer.add_param_group({"params": [scale]})

    @ray_ddp.per_sample
    def generate(tokens):
        for length in range(int(tokens[:, 0].max()) // 2 + 1):
            following = model(tokens[:, -1])[:, 1:].argmax(1) + 1
            tokens = torch.cat([tokens, (following * (tokens[:, 0] // 2 >= length))[:, None]], 1)
        return tokens, [row[row > 0].tolist() for row in tokens]

    @ray_ddp.per_sample
    def log_probabilities(model, tokens, scale):
        scores = (scale * model(tokens[:, :-1])).log_softmax(2).gather(2, tokens[:, 1:, None])
        own = [s[t > 0, 0] for s, t in zip(scores, tokens[:, 1:], strict=True)]
        return {"sum": (scores[..., 0] * (tokens[:, 1:] > 0)).sum(1), "each": own}

    reward = ray_ddp.per_sample(lambda answers: np.array([float(sum(a) % 4) for a in answers]))
    bonus = ray_ddp.per_sample(lambda places: torch.tensor([1 if n < 7 else 0.5 for n in places]))
    run = start(model=model, optimizer=optimizer)
    for _ in run.steps(7):
        with torch.no_grad():
            tokens, answers = generate(prompts[torch.randint(40, (13,))])
        gain = torch.tensor(reward(answers)) + bonus(list(range(13)))
        found = log_probabilities(model, tokens, scale)
        last = torch.stack([each[-1] for each in found["each"]])
        update(optimizer, -((gain - gain.mean()) * found["sum"] + last).mean())
    return model.state_dict(), scale.detach(), tokens


class Stream(IterableDataset):
    def __iter__(self):
        return ((torch.randn(6), n % 3) for n in range(40))


@dataclasses.dataclass
class Meter:
    total: float = 0.0


class Trainer:
    def __init__(self, start):
        self.model, self.optimizer, self.loader = basics(num_workers=1, persistent_workers=True)
        self.steps, self.means = 0, []
        self.run = start(model=self.model, optimizer=self.optimizer)

    def batches(self):
        for number, (x, y) in enumerate(self.run.batches(self.loader)):
            yield x + 0.1 * number, y

    def epoch(self):
        meter = Meter()
        for x, y in self.batches():
            update(self.optimizer, loss := functional.cross_entropy(self.model(x), y))
            meter.total, self.steps = meter.total + loss.item(), self.steps + 1
        return meter.total


@case
def in_a_class(start):
    trainer = Trainer(start)
    for _ in trainer.run.epochs(3):
        trainer.means.append(trainer.epoch())
    return trainer.model.state_dict(), trainer.steps, trainer.means


@case
def streams(start):
    model, optimizer, loader = basics()
    stream = DataLoader(Stream(), 13)
    run = start(model=model, optimizer=optimizer)
    seen = run.state.setdefault("seen", [])
    for _ in run.epochs(3):
        for (x, y), (u, v) in run.batches(itertools.islice(zip(loader, stream, strict=True), 3)):
            update(optimizer, functional.cross_entropy(model(torch.cat([x, u])), torch.cat([y, v])))
            seen.append(x[0, 0].item())
            run.state["last"] = u.mean()
    return model.state_dict(), run.state
