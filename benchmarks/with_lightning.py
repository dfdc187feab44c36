"""The workloads on Lightning's Trainer, with its default logger and progress bar. For torchrun."""

import lightning
import torch
from plain_ddp import WORKLOADS
from stopwatch import Stopwatch, parse_args
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self, model, sgd):
        super().__init__()
        self.model, self.sgd, self.stopwatch = model, sgd, Stopwatch()

    def training_step(self, batch, _index):
        loss = torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def on_train_batch_end(self, *_):
        self.stopwatch.tick()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), **self.sgd)


if __name__ == "__main__":
    args = parse_args()
    make_model, make_data, batch, sgd = WORKLOADS[args.workload]
    module = Classifier(make_model(), sgd)
    trainer = lightning.Trainer(
        accelerator=args.device, devices=2, strategy="ddp", max_steps=args.steps
    )
    trainer.fit(module, DataLoader(make_data(args.data, True), batch, shuffle=True))
    if trainer.is_global_zero:
        module.stopwatch.report(batch * trainer.world_size)
