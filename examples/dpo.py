"""Direct preference optimisation, with two batches of different lengths in one step: python -m examples.dpo"""

import copy

import lightning as L
import torch
import torch.nn.functional as F

from examples import small
from lightning_seqpar import SequenceParallelMixin


class DPO(SequenceParallelMixin, L.LightningModule):
    beta = 0.1

    def __init__(self):
        super().__init__()
        self.model = small.causal_lm()
        self.reference = copy.deepcopy(self.model).requires_grad_(False).eval()

    def log_likelihoods(self, model, batch):
        """[rows] for the chosen answers, and for the rejected. Run together, they compute their prompt once."""
        return [x.sum(1) for x in self.token_log_probs(model, batch["chosen"], batch["rejected"])]

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            chosen_before, rejected_before = self.log_likelihoods(self.reference, batch)
        chosen, rejected = self.log_likelihoods(self.model, batch)
        return -F.logsigmoid(self.beta * (chosen - chosen_before - rejected + rejected_before)).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.05)


def build():
    L.seed_everything(0)
    pairs = [{"chosen": small.tokens(23, 17, prompt=4), "rejected": small.tokens(9, 8, prompt=4)} for _ in range(3)]
    return DPO(), pairs


def main():
    module, batches = build()
    small.trainer().fit(module, small.loader(batches))


if __name__ == "__main__":
    main()
