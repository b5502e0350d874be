"""One LightningModule, trained by plain Lightning in one process and by the strategy on several."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_seqpar import SequenceParallelMixin
from tests import fitting, ranks, tiny

WIDTH, BATCH = 8, 2
CP2, DP2 = (2, {}), (2, {"context_parallel_size": 1})
DP2_CP2, DP2_CP2_FSDP = (4, {"context_parallel_size": 2}), (4, {"context_parallel_size": 2, "fsdp": True})
FSDP, TP2 = (2, {"fsdp": True}), (2, {"tensor_parallel_size": 2})


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def forward(self, x):
        x = x + F.scaled_dot_product_attention(3 * self.mix(x), x, x, is_causal=True)
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(tiny.VOCABULARY, WIDTH), nn.ModuleList([block(), block()])
        self.head = nn.Linear(WIDTH, tiny.VOCABULARY)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Plain(L.LightningModule):
    lr = 0.1

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.model = self.build()
        self.seen = []

    def build(self):
        return Net()

    def tensor_parallel_plan(self):
        return {"*.up": "colwise", "*.down": "rowwise"}

    def loss(self, batch):
        ids = batch["input_ids"]
        return F.cross_entropy(self.model(ids).flatten(0, 1), ids.flip(1).flatten())

    def training_step(self, batch, batch_idx):
        self.seen += batch["number"].tolist()
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD([x for x in self.parameters() if x.requires_grad], self.lr, momentum=0.5)


def samples(count):
    ids = torch.randint(3, tiny.VOCABULARY, (count, 13), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "number": number} for number, row in enumerate(ids)]


def make(kind, strategy, **options):
    """A module and its Trainer. Without a strategy, neither has anything of the library's."""
    if strategy is None:
        return kind(), fitting.trainer("auto", **{"accelerator": "cpu", "devices": 1, **options})
    mixed = type(kind.__name__, (SequenceParallelMixin, kind), {"tensor_parallel_plan": kind.tensor_parallel_plan})
    return mixed(), fitting.trainer(strategy, **options)


def loader(trainer, count=8, kind=DataLoader, **options):
    """All data ranks together take `BATCH` samples at a time."""
    return kind(samples(count), batch_size=BATCH // getattr(trainer.strategy, "data_size", 1), **options)


def weights(module):
    return {name: fitting.whole(x) for name, x in module.state_dict().items()}


def fit(strategy, kind=Plain, callbacks=list, validates=False, **options):
    module, trainer = make(kind, strategy, callbacks=callbacks(), **{"max_epochs": 2, **options})
    trainer.fit(module, loader(trainer), loader(trainer, 4) if validates else None)
    return weights(module)


def assert_alike(mesh, function, *args, tolerance=1e-5, **kwargs):
    """`function` takes the strategy's options, or None, first."""
    expected = function(None, *args, **kwargs)
    tiny.assert_close(ranks.run(mesh[0], function, mesh[1], *args, **kwargs), [expected] * mesh[0], tolerance)
    return expected


def assert_refused(mesh, message, function, *args, **kwargs):
    for each in ranks.errors(mesh[0], function, mesh[1], *args, **kwargs):
        assert message in each, each
