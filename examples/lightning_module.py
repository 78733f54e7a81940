"""Train a generator with PyTorch Lightning. Sigma follows a schedule, and is in the checkpoint."""

import argparse

import lightning
import torch
from matplotlib.figure import Figure
from sklearn.datasets import make_swiss_roll
from torch import nn
from torch.utils.data import DataLoader

from smooth_ot import SmoothWassersteinLoss

LATENT, BATCH = 4, 500


class Generator(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(
            nn.Linear(LATENT, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
        )
        self.criterion = SmoothWassersteinLoss(0.2)

    def forward(self, size):
        return self.network(torch.randn(size, LATENT, device=self.device))

    def training_step(self, real):
        self.criterion.sigma = 0.2 * 0.2 ** (self.global_step / self.trainer.max_steps)
        loss = self.criterion(self(len(real)), real)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        optimiser = torch.optim.Adam(self.parameters(), 5e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, self.trainer.max_steps)
        return [optimiser], [{"scheduler": schedule, "interval": "step"}]


def main(steps, output):
    torch.manual_seed(0)
    data = torch.tensor(make_swiss_roll(20_000, noise=0.3, random_state=0)[0][:, ::2] / 10).float()
    model = Generator()
    trainer = lightning.Trainer(
        max_steps=steps, devices=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, DataLoader(data, BATCH, shuffle=True))

    fake, figure = model(2000).detach(), Figure((4.5, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.scatter(*data[:4000].T, s=2, color="silver", label="data")
    axes.scatter(*fake.T, s=2, label="generated")
    axes.set(title=f"A generator after {steps} steps", aspect="equal")
    axes.legend(markerscale=4)
    figure.savefig(output, dpi=90)
    return model.criterion(fake, data).item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--output", default="lightning_module.png")
    main(**vars(parser.parse_args()))
