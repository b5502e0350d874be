"""A Fabric loop, as litgpt's recipes write it."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_seqpar.fabric import SequenceParallelStrategy
from tests import fitting, ranks, tiny
from tests.models import outside
from tests.models.test_outside import watch


def launched(options, **more):
    strategy = SequenceParallelStrategy(**options)
    fabric = L.Fabric(accelerator=ranks.DEVICE_TYPE, devices=dist.get_world_size(), strategy=strategy, **more)
    fabric.launch()
    return fabric


def batches(case):
    """Two optimizer steps of two micro-batches."""
    return [{key: x.roll(shift, 0)[:, : x.shape[1] - shift] for key, x in case.batch.items()} for shift in range(4)]


def loop(name, options, path, together):
    fabric, case = launched(options), outside.build(name)
    lengths = watch(case.model, case.inside)

    def set_up(model):
        def optimizer_for(model):
            return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], tiny.LEARNING_RATE, momentum=0.5)

        if together:
            return fabric.setup(model, optimizer_for(model))
        model = fabric.setup(model)
        return model, fabric.setup_optimizers(optimizer_for(model))

    model, optimizer = set_up(case.model)
    each, losses = 2 // fabric.strategy.data_size, []
    for index, batch in enumerate(fabric.setup_dataloaders(DataLoader(batches(case), None)), 1):
        with fabric.no_backward_sync(model, enabled=index % each > 0):
            loss = case.step(model, batch)
            fabric.backward(loss / each)
        losses.append(fabric.all_reduce(loss.detach().clone(), reduce_op="sum").cpu())
        if index % each == 0:
            fabric.clip_gradients(model, optimizer, max_norm=1e9)
            optimizer.step(), optimizer.zero_grad()
        if index == each:
            fabric.save(path, {"model": model, "optimizer": optimizer})
            model, optimizer = set_up(outside.build(name).model)
            fabric.load(path, {"model": model, "optimizer": optimizer})
    return sum(losses) / 2, {key: fitting.whole(p) for key, p in model.module.named_parameters()}, lengths


@pytest.mark.parametrize(
    ("name", "world", "options", "together"),
    [
        ("litgpt mistral", 2, {}, False),
        ("litgpt mistral", 2, {"activation_checkpointing": "lean", "tile_size": 16, "fsdp": True}, True),
        ("litgpt lora", 3, {"fsdp": True}, False),
        ("litgpt gemma2", 4, {"context_parallel_size": 2, "fsdp": True}, True),
        ("left_padded_opt", 4, {"context_parallel_size": 2}, True),
        ("gemma4", 2, {"attention": "ulysses"}, True),
    ],
)
def test_it_trains_saves_and_resumes_as_one_process_does(tmp_path, name, world, options, together):
    case = outside.build(name)
    steps, trained = batches(case), [p for p in case.model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trained, tiny.LEARNING_RATE, momentum=0.5)
    expected = tiny.train(
        case.model,
        [steps[:2], steps[2:]],
        lambda model, two: sum(case.step(model, each) for each in two) / 2,
        optimizer,
    )
    for total, weights, lengths in ranks.run(world, loop, name, options, tmp_path / "state.pt", together):
        tiny.assert_close(total, sum(expected["losses"]))
        tiny.assert_close(weights, expected["weights"])
        assert max(lengths) <= 19


def with_tensor_parallelism():
    fabric = launched({"tensor_parallel_size": 2, "tensor_sequence_parallel": True})
    model = fabric.setup(tiny.model())
    fitting.enable_checkpointing(model.module)
    fabric.backward(model(**fabric.to_device(tiny.collate(tiny.rows([9, 22])))).loss)
    return {name: fitting.whole(p.grad) for name, p in model.module.named_parameters()}


def test_tensor_parallelism_and_checkpointing():
    expected = tiny.train(tiny.model(), [[tiny.rows([9, 22])]])["gradients"]
    tiny.assert_close(ranks.run(4, with_tensor_parallelism), expected * 4)


def with_a_batch_for_each_rank():
    fabric = launched({})
    fabric.setup(tiny.model())(fabric.to_device(tiny.collate(tiny.rows([16], seed=fabric.global_rank))["input_ids"]))


def test_peers_with_different_batches_stop_with_the_fix():
    assert all("loaded different batches" in each for each in ranks.errors(2, with_a_batch_for_each_rank))
