"""Lightning, with gradient accumulation or two optimizers, validation and checkpoints."""

import importlib
import time

import parts
import torch
from parts import OPTIONS

callbacks = []
if "callback" in OPTIONS and "alone" not in OPTIONS:
    from mfu_agent.integrations.lightning import MFUCallback  # Before Lightning, as isort has it.
lightning = importlib.import_module(
    "pytorch_lightning" if "old_name" in OPTIONS else "lightning.pytorch"
)
if "callback" in OPTIONS and "alone" not in OPTIONS:
    callbacks = [MFUCallback(), MFUCallback()]


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.losses = parts.make_cnn(), []
        self.automatic_optimization = "manual" not in OPTIONS

    def training_step(self, batch, index):
        time.sleep(0.4 if "slowly" in OPTIONS else 0)
        loss = parts.loss_of(self.network, batch)
        self.losses.append(loss.item())
        if not self.automatic_optimization:
            self.manual_backward(loss)
            for optimizer in self.optimizers() if index % 2 else ():
                optimizer.step()
                optimizer.zero_grad()
        return loss

    def validation_step(self, batch):
        parts.loss_of(self.network, batch)

    def configure_optimizers(self):
        weights = list(self.parameters())
        groups = [weights] if self.automatic_optimization else [weights[:2], weights[2:]]
        return [torch.optim.SGD(group, lr=0.1) for group in groups]

    def on_train_end(self):
        def count():
            return parts.count_flops(lambda: parts.loss_of(parts.make_cnn(), parts.images(0)))

        parts.leave_result(self.losses, count, self.global_rank)


if __name__ == "__main__":
    parts.branch()
    torch.manual_seed(0)
    strategy = next((name for name in ("ddp", "ddp_spawn") if name in OPTIONS), "auto")
    devices = 1 if strategy == "auto" else 2
    batches = [parts.images(seed) for seed in range(2 * parts.STEPS * devices)]
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    lightning.Trainer(
        accelerator="cpu",
        strategy=strategy,
        devices=devices,
        max_epochs=1,
        accumulate_grad_batches=1 if "manual" in OPTIONS else 2,
        val_check_interval=4,
        log_every_n_steps=1,
        logger=lightning.loggers.CSVLogger("logs", version="-".join(sorted(OPTIONS))),
        callbacks=callbacks,
        enable_progress_bar=False,
    ).fit(Classifier(), loader, loader)
