"""An encoder, trained on masked tokens and on a label for each row: python -m examples.encoder"""

import lightning as L
import torch
import torch.nn.functional as F
import transformers

from examples import small
from lightning_seqpar import SequenceParallelMixin, current_shard

MASK = 1


class Encoder(SequenceParallelMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        config = small.config("modernbert", local_attention=16, cls_token_id=1, sep_token_id=2)
        self.model = transformers.AutoModelForMaskedLM.from_config(config)
        self.classifier = torch.nn.Linear(config.hidden_size, 3)

    def training_step(self, batch, batch_idx):
        output = self.model(batch["input_ids"], labels=batch["labels"], output_hidden_states=True)
        mean = self.sequence_sum(output.hidden_states[-1]) / self.sequence_sum(current_shard().valid)[:, None]
        return output.loss + F.cross_entropy(self.classifier(mean), batch["topic"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def masked(batch):
    hidden = (torch.rand(batch["labels"].shape) < 0.3) & (batch["labels"] != -100)
    changes = {"input_ids": batch["input_ids"].masked_fill(hidden, MASK), "labels": batch["labels"].where(hidden, -100)}
    return batch | changes | {"topic": torch.randint(3, (len(hidden),))}


def build():
    L.seed_everything(0)
    return Encoder(), [masked(small.tokens(61, 40)) for _ in range(3)]


def main():
    module, batches = build()
    small.trainer().fit(module, small.loader(batches))


if __name__ == "__main__":
    main()
