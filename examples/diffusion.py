"""A diffusion transformer whose sharding starts after the patch embedding: python -m examples.diffusion"""

import lightning as L
import torch
from torch import nn

from examples import small
from lightning_seqpar import Gather, SequenceParallelMixin, Split

PATCHES, PATCH_SIZE, WIDTH = 3 * 5 * 7, 12, 32


class Patches(nn.Linear):
    def __init__(self):
        super().__init__(PATCH_SIZE, WIDTH)
        self.positions = nn.Parameter(torch.randn(PATCHES, WIDTH))

    def forward(self, video):
        return super().forward(video) + self.positions


class DiffusionTransformer(nn.Module):
    """Plain torch. Each block attends to the video, and to a caption."""

    def __init__(self):
        super().__init__()
        self.patches, self.time = Patches(), nn.Linear(1, WIDTH)
        self.blocks = nn.ModuleList(nn.TransformerDecoderLayer(WIDTH, 4, 64, 0.0, batch_first=True) for _ in range(2))
        self.out = nn.Linear(WIDTH, PATCH_SIZE)

    def forward(self, video, time, caption):
        x = self.patches(video) + self.time(time)
        for block in self.blocks:
            x = block(x, caption)
        return self.out(x)


class Diffusion(SequenceParallelMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = DiffusionTransformer()

    def context_parallel_plan(self):
        return {"model.patches": Split(), "model.out": Gather(at="output")}

    def training_step(self, batch, batch_idx):
        video, caption = batch
        # The ambient stream is the same on the ranks that share a video, so they agree on its time and its noise.
        # Noise for a tensor that is already a shard would be drawn inside `with self.shard_rng():`.
        time, noise = torch.rand(len(video), 1, 1, device=self.device), torch.randn_like(video)
        velocity = self.model(video.lerp(noise, time), time, caption)
        return nn.functional.mse_loss(velocity, noise - video)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def build():
    L.seed_everything(0)
    return Diffusion(), [(torch.randn(2, PATCHES, PATCH_SIZE), torch.randn(2, 6, WIDTH)) for _ in range(3)]


def main():
    module, batches = build()
    small.trainer().fit(module, small.loader(batches))


if __name__ == "__main__":
    main()
