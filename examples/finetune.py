"""A causal language model, with token-weighted metrics and the monitor: python -m examples.finetune"""

import lightning as L
import torch

from examples import small
from lightning_seqpar import SequenceParallelMixin, SequenceParallelMonitor, TokenLoss


class Finetune(SequenceParallelMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = small.causal_lm()
        self.train_loss = TokenLoss()

    def training_step(self, batch, batch_idx):
        output = self.model(**batch)
        self.train_loss(output.logits, batch["shift_labels"])
        self.log("loss", self.train_loss, prog_bar=True)
        return output.loss

    def predict_step(self, batch, batch_idx):
        # Each rank scores its own tokens, and the result comes back as whole rows.
        return self.token_log_probs(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def build():
    L.seed_everything(0)
    return Finetune(), [small.tokens(61, 40, prompt=8) for _ in range(3)]


def main():
    module, batches = build()
    trainer = small.trainer(callbacks=[SequenceParallelMonitor()])
    trainer.fit(module, small.loader(batches))
    predictions = trainer.predict(module, small.loader(batches))
    if trainer.is_global_zero:
        print("Log-probability of each row of the first batch:", predictions[0].sum(1).tolist())


if __name__ == "__main__":
    main()
