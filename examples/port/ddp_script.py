"""Before: a hand-written DDP script.

torchrun --standalone --nproc-per-node 2 examples/port/ddp_script.py weights.pt
"""

import sys

import torch
import torch.distributed as dist
from house_prices import houses, price_model
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
model = DistributedDataParallel(price_model())
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
dataset = houses()
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=64 // dist.get_world_size(), sampler=sampler)

for epoch in range(5):
    sampler.set_epoch(epoch)
    for features, prices in loader:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(features), prices)
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch + 1}: loss {loss.item():.4f}")

if dist.get_rank() == 0:
    torch.save(model.module.state_dict(), sys.argv[1])
dist.destroy_process_group()
