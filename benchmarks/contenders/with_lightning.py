"""A workload on Lightning's Trainer, with its default logger and progress bar. For torchrun."""

import lightning
from torch.utils.data import DataLoader

from benchmarks.job import Job, Stopwatch

job = Job.given()
work, stopwatch = job.work(), Stopwatch(job)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = work.new_model()

    def training_step(self, batch, _index):
        self.log("train_loss", loss := work.loss(self.model, batch))
        return loss

    def on_train_batch_end(self, *_):
        stopwatch.tick()

    def configure_optimizers(self):
        return work.optimizer(self.parameters(), work.lr)


if __name__ == "__main__":
    (data, val), module = work.data(), Module()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=job.steps,
        gradient_clip_val=work.clip,
    )
    trainer.fit(module, DataLoader(data, job.batch_size // trainer.world_size, shuffle=True))
    if trainer.is_global_zero:
        stopwatch.report(val_loss=work.val_loss(module.model, val))
