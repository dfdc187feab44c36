"""The recipe `troubled.exposed` as a user's own loop. Its arguments are the orders and epochs."""

import sys
from pathlib import Path

import torch
import troubled

import ray_ddp

train, validation = troubled.data(Path(sys.argv[1]))
model = troubled.exposed_model(ray_ddp.DataInfo(classes=troubled.Noisy.classes), 6)
optimizer = troubled.exposed_optimizer(model.parameters(), 1e-3)
loader = torch.utils.data.DataLoader(train, 12, shuffle=True)
run = ray_ddp.start(model=model, optimizer=optimizer)
for _ in run.epochs(int(sys.argv[2])):
    model.train()
    for inputs, labels in run.batches(loader):
        optimizer.param_groups[0]["lr"] = 1e-3 * troubled.exposed_schedule(run.step, None)
        optimizer.zero_grad()
        loss = troubled.loss(model(inputs), labels)
        loss.backward()
        optimizer.step()
        run.log("train_loss", loss)
    model.eval()
    with torch.no_grad():
        run.log("val_loss", troubled.loss(model(validation.images), validation.labels))
