"""Small float64 models with the habits that FSDP is known to trip over."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import ray_ddp
from tests.engine import parts

VOCABULARY, WIDTH = 11, 8


def adamw(parameters, lr):
    return torch.optim.AdamW(parameters, lr, eps=1e-4, weight_decay=0.1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2, dropout=0.1, batch_first=True)
        # Such a Linear returns a view, and the change in place would drop FSDP's hook.
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(inplace=True), nn.Linear(32, WIDTH))

    def forward(self, features):
        features = features + self.attention(features, features, features)[0]
        return features + F.dropout(self.mlp(features), 0.1, self.training)


class Gpt(nn.Module):
    """Has tied, frozen and scalar weights, one with a single row, and a recomputed block."""

    def __init__(self):
        super().__init__()
        self.tokens, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList()
        self.blocks.extend([Block().requires_grad_(False), Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        self.scale, self.shift = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.ones(1, WIDTH))

    def forward(self, tokens):
        features = self.blocks[1](self.blocks[0](self.tokens(tokens) + self.shift))
        return self.scale * self.head(checkpoint(self.blocks[2], features, use_reentrant=False)).mT


def sentences(count):
    tokens = torch.randint(VOCABULARY, (count, 6), generator=torch.Generator().manual_seed(count))
    return TensorDataset(tokens, tokens.roll(1, 1).where(tokens > 2, -100))


def gpt(dtype=torch.float64, **fields):
    usual = {"model": lambda info: Gpt().to(dtype), "optimizer": adamw, "lr": 0.01}
    return parts.recipe(data=lambda path: (sentences(51), sentences(9)), **usual | fields)


def convnet():
    def images(count):
        return TensorDataset(torch.randn(count, 1, 4, 4).double(), torch.arange(count) % 3)

    def model(info):
        first = [nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
        second = [nn.Dropout(0.3), nn.Conv2d(4, 4, 3), nn.Dropout(0.3)]
        return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(16, 3)).double()

    return parts.recipe(data=lambda path: (images(51), images(5)), model=model, channels_last=True)


class Experts(nn.Module):
    """Keeps a loss aside, and runs only the experts that a micro-batch needs."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, features):
        chosen, outputs = self.router(features).argmax(1), features.clone()
        for number in chosen.unique().tolist():
            outputs[chosen == number] += self.experts[number](features[chosen == number])
        self.aside = self.router(outputs).square().mean()
        return outputs


def experts():
    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + model[2].aside

    def model(info):
        layers = [nn.Linear(5, 8), nn.Tanh(), Experts(), nn.Linear(8, 64), nn.Tanh()]
        return nn.Sequential(*layers, nn.Linear(64, 3)).double()

    return parts.recipe(model=model, step=step, optimizer=adamw)


class Aliased(nn.Sequential):
    def __init__(self):
        super().__init__(*parts.mlp())
        self.again = [self[0].weight]

    def forward(self, inputs):
        return super().forward(inputs) + inputs @ self.again[0][:3].T + self[2].weight.sum(1)


def gan():
    def generator(model, batch):
        return -model["critic"](model["generator"](torch.randn_like(batch[0]))).mean()

    def critic(model, batch):
        real = batch[0].clone().requires_grad_()
        scores = model["critic"](real)
        (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        return slope.square().mean() - scores.mean() - generator(model, batch)

    def model(info):
        halves = {"generator": nn.Linear(5, 5).double(), "critic": parts.mlp()}
        return nn.ModuleDict(halves)

    return parts.recipe(
        data=lambda path: (parts.data(path)[0], None),
        model=model,
        step={"critic": critic, "generator": generator},
        optimizer=lambda _, lr, model: {n: adamw(m.parameters(), lr) for n, m in model.items()},
    )


class Large(nn.Sequential):
    """Its weights are large enough to go through files, and one of them is frozen."""

    def __init__(self):
        wide = nn.Linear(400, 401), nn.Tanh(), nn.Linear(401, 400).requires_grad_(False)
        super().__init__(nn.Linear(5, 400), *wide, nn.Linear(400, 3))
        self.double()


class Sampling(ray_ddp.Callback):
    """Calls the model, and reads and changes weights in the ways that people do."""

    def __init__(self, ranks=None):
        self.ranks = ranks

    def after_step(self, run):
        first, second = (run.model.blocks[1].mlp[n].weight for n in (0, 2))
        run.log("norms", first.norm().item() + float(first.grad.sum()))
        run.model.head.weight.data.clamp_(-1, 1)
        first.data = 0.99 * first.data + 0.01 * torch.randn_like(first)
        with torch.no_grad():
            second.T[3].mul_(0.9)
            second.view(-1)[::5] = 0.1

    def after_evaluation(self, run):
        if self.ranks is None:
            run.model.blocks[2].load_state_dict(copy.deepcopy(run.model.blocks[2].state_dict()))
        if self.ranks is None or run.rank in self.ranks:
            with torch.no_grad():
                run.scores["sample"] = run.model(torch.arange(6)[None]).mean()


class Skipping(nn.Sequential):
    """From some step on, each micro-batch runs another of two layers of one size."""

    def __init__(self):
        super().__init__(nn.Linear(5, 8), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
        self.append(nn.Linear(8, 3)).double()
        self.skips = False

    def forward(self, inputs):
        middle = self[1][torch.distributed.get_rank() % 2] if self.skips else self[1]
        return self[2](middle(self[0](inputs)))


class StartSkipping(ray_ddp.Callback):
    def after_step(self, run):
        run.model.skips = True
