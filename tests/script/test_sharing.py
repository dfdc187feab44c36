"""Each worker reads and computes only its share of an own loop's batch."""

import os
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ray_ddp
from tests.processes import run_ranks
from tests.script import plain


def note(what, number):
    with open(f"{what}-{os.environ['RANK']}", "a") as file:
        print(number, file=file)


def noted(what):
    return [list(map(int, Path(f"{what}-{rank}").read_text().split())) for rank in range(2)]


class Noting(nn.Linear):
    def forward(self, x):
        if not torch.utils._python_dispatch.is_in_torch_dispatch_mode():  # which the check is
            note("training" if self.training else "validation", len(x))
        return nn.functional.dropout(super().forward(x), 0.5, self.training)


class Augmented(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, number):
        if os.path.exists("begun"):
            note("read", number)
        return torch.rand(6)


def sharing():
    def loop():
        model, loader = Noting(6, 50), DataLoader(Augmented(), 16)
        run, seen = ray_ddp.start(model=model), []
        for _ in run.epochs(1):
            Path("begun").touch()
            for x in run.batches(loader):
                (outputs := model(x)).sum().backward()
                seen.append((x, outputs.detach() == 0))
            model.eval()
            with torch.no_grad():
                for x in run.batches([torch.ones(16, 6)]):
                    ray_ddp.per_sample(lambda rows: note("declared", len(rows)) or rows)(x)
                    model(x)
        torch.save(seen, f"seen-{run.rank}.pt")

    ray_ddp.fit(loop, micro_batch_size=4)


def test_each_worker_reads_and_computes_only_its_rows_with_draws_of_their_own():
    run_ranks(2, target=sharing)
    first, second = noted("read")
    assert first[-24:] == [n for n in range(48) if n % 16 < 8]
    assert second[-24:] == [n for n in range(48) if n % 16 >= 8]
    assert noted("training") == [[4] * 9] * 2  # one of two parts is computed again
    assert noted("validation") == noted("declared") == [[4, 4]] * 2
    seen = torch.load("seen-0.pt")
    plain.assert_same(seen, torch.load("seen-1.pt"))
    for column in zip(*seen, strict=True):
        assert len(torch.cat(column).unique(dim=0)) == 48


def handing_over():
    def loop():
        model, loader = nn.Linear(1 << 14, 1), DataLoader(torch.randn(128, 1 << 14), 32)
        run, world = ray_ddp.start(model=model), ray_ddp.script.session.sessions[-1].launch.world
        send = world.local._send
        world.local._send = lambda message: note("sent", len(message)) or send(message)
        for x in run.batches(loader):
            run.backward(lambda rows: model(rows).square().mean(), x)

    ray_ddp.fit(loop)


def test_a_large_batch_that_goes_only_to_run_backward_is_not_gathered():
    run_ranks(2, target=handing_over)
    first_batch = 16 * 4 << 14
    assert all(first_batch < sum(sent) < 1.1 * first_batch for sent in noted("sent"))
