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
        # transformers 5.17 knows only the older name.
        getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)()

    def log_ratio(self, batch):
        """[rows]: how much likelier the policy finds each answer than the reference does."""
        with torch.no_grad():
            reference = self.token_log_probs(self.reference, batch)
        return self.sequence_sum(self.token_log_probs(self.model, batch) - reference, layout=batch.layout)

    def training_step(self, batch, batch_idx):
        margin = self.log_ratio(batch["chosen"]) - self.log_ratio(batch["rejected"])
        return -F.logsigmoid(self.beta * margin).mean()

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
