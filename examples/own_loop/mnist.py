"""The usual MNIST convnet, as a plain script. The lines that ray_ddp changes are marked.

python -m ray_ddp.train --script examples/own_loop/mnist.py --num-workers 2 -- --epochs 2
"""

import argparse

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import ray_ddp  # new

parser = argparse.ArgumentParser()
parser.add_argument("--data", default="data")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--dropout", type=float, default=0.25)
args = parser.parse_args()

torch.manual_seed(1)
device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.1307, 0.3081)])
train = datasets.MNIST(args.data, train=True, download=True, transform=transform)
test = datasets.MNIST(args.data, train=False, transform=transform)
train_loader, test_loader = DataLoader(train, args.batch_size, shuffle=True), DataLoader(test, 500)

model = nn.Sequential(
    nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2),
    nn.Dropout(args.dropout), nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10),
).to(device)  # fmt: skip
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)

run = ray_ddp.start(model=model, optimizer=optimizer, scheduler=scheduler)  # new
for epoch in run.epochs(args.epochs):  # was range(args.epochs)
    model.train()
    for images, labels in run.batches(train_loader):  # was train_loader
        optimizer.zero_grad()
        functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()
    scheduler.step()

    model.eval()
    right = 0
    with torch.no_grad():
        for images, labels in run.batches(test_loader):  # was test_loader
            right += (model(images.to(device)).argmax(1).cpu() == labels).sum().item()
    print(f"epoch {epoch + 1}: {right / len(test):.2%} right")
    run.log("val_accuracy", right / len(test))  # new
