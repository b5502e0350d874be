"""LFM2, whose convolutions are found and get their halos, on packed rows: python -m examples.hybrid"""

import lightning as L
import torch

from examples import small
from lightning_seqpar import SequenceParallelMixin


class Hybrid(SequenceParallelMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = small.causal_lm("lfm2", layer_types=["conv", "full_attention"])

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def packed(*lengths):
    return small.tokens(sum(lengths)) | {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None]}


def build():
    L.seed_everything(0)
    return Hybrid(), [packed(37, 51, 40) for _ in range(3)]


def main():
    module, batches = build()
    small.trainer().fit(module, small.loader(batches))


if __name__ == "__main__":
    main()
