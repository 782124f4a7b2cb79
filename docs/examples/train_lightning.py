"""An ordinary LightningModule on hal, with logging, validation and a checkpoint to resume from."""

import tempfile

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hal


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 2))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def fit(strategy, epochs, folder, checkpoint=None):
    torch.manual_seed(0)
    x = torch.randn(512, 16)
    data = DataLoader(TensorDataset(x, (x[:, 0] > x[:, 1]).long()), batch_size=32)
    trainer = lightning.Trainer(strategy=strategy, max_epochs=epochs, default_root_dir=folder, log_every_n_steps=8)
    trainer.fit(Classifier(), data, data, ckpt_path=checkpoint)
    return trainer


with tempfile.TemporaryDirectory() as folder:
    stopped = fit(hal.lightning.HalStrategy(backend="mhlo"), 2, folder)
    resumed = fit(hal.lightning.HalStrategy(backend="mhlo"), 4, folder, stopped.checkpoint_callback.best_model_path)
    eager = fit("auto", 4, folder)

print(resumed.strategy.reports["layers"])
assert resumed.callback_metrics["accuracy"] > 0.95
torch.testing.assert_close(resumed.model.state_dict(), eager.model.state_dict(), rtol=1e-3, atol=1e-3)
