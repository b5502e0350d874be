"""Memory on each rank, from the sizes of live tensors."""

import functools

import lightning as L
import torch
from torch.distributed.tensor import DTensor

from tests import fitting, ranks, tiny
from tests.benchmarks.harness import show
from tests.benchmarks.loss import peak_bytes
from tests.benchmarks.training import SMALL, quiet
from tests.memory import saved_activations

MODEL = {**SMALL, "hidden_size": 128, "intermediate_size": 344}
CAP = 48 * 2**20


class Measures(fitting.LanguageModel):
    def training_step(self, batch, batch_idx):
        with saved_activations(self) as saved:
            loss = super().training_step(batch, batch_idx)
        self.saved = sum(saved.values())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def stored(strategy, length):
    quiet()
    module, trainer = Measures(tiny.model(**MODEL)), fitting.trainer({**strategy, "verify": False})
    trainer.fit(module, iter([tiny.collate(tiny.rows([length]))]))
    state = [x for each in trainer.optimizers[0].state.values() for x in each.values()]
    parts = (x._local_tensor if isinstance(x, DTensor) else x for x in (*module.parameters(), *state))
    return sum(x.untyped_storage().nbytes() for x in parts), module.saved


class Peak(L.Callback):
    """The peak of the second step's forward and backward, over what was allocated before it."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 1:
            self.peak = peak_bytes(lambda: trainer.strategy.training_step(batch, batch_idx).backward())
            self.peak -= sum(parameter.nbytes for parameter in module.parameters() if parameter.grad is None)
            raise TimeoutError


def peak(length):
    quiet()
    model, callback = tiny.model(**MODEL), Peak()
    fitting.enable_checkpointing(model)
    trainer = fitting.trainer({"verify": False}, callbacks=[callback])
    try:
        trainer.fit(
            fitting.LanguageModel(model, loss_token_budget=256),
            iter([tiny.collate(tiny.rows([n])) for n in (64, length)]),
        )
    except TimeoutError:
        return callback.peak


@functools.cache
def longest(size):
    """The peak is linear in the length, so two lengths give the one at which it meets the cap."""
    lengths = [1024 * size, 2048 * size]
    low, high = (max(ranks.run(size, peak, length, timeout=900)) for length in lengths)
    return lengths[0] + (CAP - low) * (lengths[1] - lengths[0]) / (high - low)


def main():
    whole, saved = ranks.run(1, stored, {}, 4096)[0]
    for size in (2, 4, 8):
        print(f"\nMemory on {size} ranks")
        sharded = max(each for each, _ in ranks.run(size, stored, {"fsdp": True}, 64))
        show("parameters and optimizer under FSDP / (1/N of one rank's)", sharded * size / whole, at_most=1.15)
        activations = max(each for _, each in ranks.run(size, stored, {}, 4096))
        show("saved activations / (1/cp of one rank's)", activations * size / saved, at_most=1.15)
        show("longest sequence in 48 MiB / (cp x one rank's)", longest(size) / size / longest(1), at_least=0.9)
        ranks.stop_all()
