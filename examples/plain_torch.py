"""Lightning's own demo Transformer, unedited, on (inputs, targets) tuples: python -m examples.plain_torch"""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.demos import Transformer

from examples import small
from lightning_seqpar import Attention, Field, Gather, SequenceParallelMixin


class PlainTorch(SequenceParallelMixin, L.LightningModule):
    # The model embeds its targets too, so their added slots need a real token.
    batch_spec = {0: Field(), 1: Field(fill=0)}

    def __init__(self):
        super().__init__()
        self.model = Transformer(small.VOCABULARY, ninp=32, nhead=2, nhid=64, dropout=0.0)

    def context_parallel_plan(self):
        return {
            # The model builds its causal mask for the length that it sees, which is now a shard's.
            "model.transformer.decoder.*.self_attn": Attention(is_causal=True),
            # It also counts positions from 0, so that layer gets the whole sequence.
            "model.pos_encoder": Gather(),
        }

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        return self.token_mean(F.nll_loss(self.model(inputs, targets), targets.flatten(), reduction="none"))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def build():
    L.seed_everything(0)
    texts = [torch.randint(small.VOCABULARY, (2, 46)) for _ in range(3)]
    return PlainTorch(), [(text[:, :-1].clone(), text[:, 1:].clone()) for text in texts]


def main():
    module, batches = build()
    small.trainer().fit(module, small.loader(batches))


if __name__ == "__main__":
    main()
