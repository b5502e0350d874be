"""What a steady step asks of an accelerator: waits of the host, communicators and links."""

import logging
import warnings
from datetime import timedelta
from unittest import mock

import lightning as L
import pytest
import transformers

from lightning_seqpar import SequenceParallelMonitor, TokenAccuracy
from lightning_seqpar.kernels import select
from tests import fitting, ranks, tiny
from tests.device import hccl
from tests.device.waits import Waits

pytestmark = pytest.mark.simulated
STEPS = [tiny.rows([40, (9, 4), 15], [(50, 20)], seed=seed) for seed in range(12)]
BATCHES = [tiny.collate(rows) for rows in STEPS]


class WithMetric(fitting.Base):
    def setup(self, stage):
        self.accuracy = TokenAccuracy()

    def training_step(self, batch, batch_idx):
        output = self.model(**batch)
        self.accuracy(output.logits, batch["shift_labels"])
        self.log_dict({"accuracy": self.accuracy, "loss": output.loss})
        return output.loss


class LateLabels(fitting.Base):
    def training_step(self, batch, batch_idx):
        return self.model(input_ids=batch["input_ids"], labels=batch["labels"].clone(), shift_labels=None).loss


class LogProbabilities(fitting.Base):
    def training_step(self, batch, batch_idx):
        return self.token_mean(-self.token_log_probs(self.model, batch))


class WithHook(fitting.LanguageModel):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch


TWO_BY_TWO = {"context_parallel_size": 2}
# The syncs that each should take, and the arguments of `fit_tiny`.
SETUPS = {
    "ring": (2, {"strategy": {"attention": "ring"}}),
    "hybrid, checkpointed": (2, {"strategy": {"attention": "hybrid"}, "checkpointing": "non-reentrant"}),
    "dropout": (2, {"model": {"attention_dropout": 0.1}, "callbacks": [SequenceParallelMonitor(100)]}),
    "data ranks, accumulation": (2, {"strategy": TWO_BY_TWO, "accumulate_grad_batches": 2}),
    "sample mean": (2, {"strategy": TWO_BY_TWO, "attributes": {"loss_reduction": "sample"}}),
    "FSDP, bf16, clipping": (2, {"strategy": {"fsdp": True}, "precision": "bf16-mixed", "gradient_clip_val": 1.0}),
    "tensor parallel": (2, {"strategy": {"tensor_parallel_size": 2, "tensor_sequence_parallel": True}}),
    "a metric": (2, {"module": WithMetric}),
    "token_log_probs": (2, {"module": LogProbabilities}),
    "labels made in the step": (3, {"module": LateLabels}),
    "a hook on the device's batch": (3, {"module": WithHook}),
}


class FourthBatch(L.Callback):
    def __init__(self):
        self.waits = Waits()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.waits.start() if batch_idx == 3 else self.waits.stop()


def waits_in_a_step(name):
    options, counter = dict(SETUPS[name][1]), FourthBatch()
    pinned = [{key: x.pin_memory() for key, x in batch.items()} for batch in BATCHES]
    fitting.fit_tiny(pinned, callbacks=[counter, *options.pop("callbacks", ())], records=False, **options)
    return counter.waits.syncs, counter.waits.pageable_uploads


@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.abridged
def test_the_host_waits_at_most_three_times(name):
    for syncs, pageable_uploads in ranks.run(4, waits_in_a_step, name):
        assert len(syncs) == SETUPS[name][0], syncs
        assert not pageable_uploads


def hide_prompts(batch):
    """In place, and without changing the tensor's version."""
    batch["labels"].data[:, :45] = -100


class ChangesInTransfer(fitting.LanguageModel):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        hide_prompts(batch)
        return batch


class ChangesAtStart(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        hide_prompts(batch)


class ChangesWhileMoving(transformers.BatchEncoding):
    def to(self, device):
        super().to(device)
        self["labels"][:, :45] = -100
        return self


@pytest.mark.parametrize(
    ("kind", "options"),
    [(dict, {"module": ChangesInTransfer}), (dict, {"callbacks": [ChangesAtStart()]}), (ChangesWhileMoving, {})],
)
def test_a_batch_that_changes_on_the_device_is_not_planned_from_the_hosts_copy(kind, options):
    rows = tiny.rows([64], [64])
    results = ranks.run(2, fitting.fit_tiny, [kind(tiny.collate(rows))], **options)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(), [[tiny.rows([(64, 19)], [(64, 19)])]]))


def traffic_of_a_run(strategy):
    seen = {}

    class Watching(L.Callback):
        def on_train_start(self, trainer, module):
            self.name = trainer.strategy.mesh.context.group_name
            seen["links"] = set(hccl.communicators[self.name].links)

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            for communicator in hccl.communicators.values() if batch_idx == 0 else ():
                communicator.traffic = dict.fromkeys(communicator.traffic, 0)

        def on_train_end(self, trainer, module):
            seen["traffic"] = dict(hccl.communicators[self.name].traffic)

    fitting.fit_tiny(BATCHES[:2], strategy, callbacks=[Watching()], records=False)
    return seen


@pytest.mark.parametrize("fsdp", [False, True])
def test_the_ring_has_its_own_communicator_with_every_link_open(fsdp):
    for rank, seen in enumerate(ranks.run(4, traffic_of_a_run, {"attention": "ring", "fsdp": fsdp})):
        assert seen["links"] == {(way, peer) for way in ("isend", "irecv") for peer in range(4) if peer != rank}
        # Beside K/V it carries the loss, and no gradient.
        assert seen["traffic"].pop("p2p") > 0 and sum(seen["traffic"].values()) < 100


def timeouts_of_new_groups():
    before = set(hccl.communicators)
    options = {"context_parallel_size": 2, "fsdp": True, "fsdp_shard_size": 2, "timeout": timedelta(seconds=77)}
    fitting.fit_tiny(BATCHES[:2], options)
    return [each.timeout.seconds for name, each in hccl.communicators.items() if name not in before]


def test_every_group_has_the_strategys_timeout():
    for seconds in ranks.run(4, timeouts_of_new_groups):
        assert len(seconds) >= 6 and set(seconds) == {77}


def start_up_line(model):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught, mock.patch.object(select, "_history", select._History()):
            warnings.simplefilter("always")
            fitting.fit_tiny(BATCHES[:2], model=model)
    finally:
        logger.removeHandler(handler)
    slow = [warning for warning in caught if "many times slower" in str(warning.message)]
    return [line for line in lines if line.startswith("seqpar:")], len(slow)


@pytest.mark.parametrize(
    ("model", "kernel", "expected"),
    [({"attention_dropout": 0.1}, "npu", 0), ({"family": "gemma2", "head_dim": 8}, "portable", 1)],
)
def test_the_start_up_line_names_the_kernel_that_runs(model, kernel, expected):
    (line,), count = ranks.run(2, start_up_line, model)[0]
    assert f"| kernel {kernel} |" in line and count == expected
