"""Other libraries' models train unedited, with the mixin and the string alone, as they do in one process."""

import warnings
from fnmatch import fnmatchcase

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.demos import LightningTransformer
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

from lightning_seqpar import SequenceParallelMixin
from tests import fitting, ranks, tiny
from tests.models import outside


class Steps(fitting.Base):
    def training_step(self, batch, batch_idx):
        return self.step(self.model, batch)


def watch(model, pattern):
    """The lengths that a layer inside a block is given."""
    lengths = set()
    layer = next(module for name, module in model.named_modules() if fnmatchcase(name, pattern))
    layer.register_forward_pre_hook(lambda module, args: lengths.add(args[0].shape[1]))
    return lengths


def fit(name, strategy="seqpar_ring", **options):
    case = outside.build(name)
    lengths = watch(case.model, case.inside)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Some attention is sharded call by call")
        return fitting.fit(Steps(case.model, step=case.step), [case.batch], strategy, **options) | {"lengths": lengths}


@pytest.mark.parametrize("name", outside.CASES)
@pytest.mark.parametrize("world", [pytest.param(2, marks=pytest.mark.exhaustive), 3])
def test_it_matches_itself_and_its_blocks_get_shards(name, world):
    case = outside.build(name)
    expected = tiny.train(case.model, [case.batch], case.step)
    results = ranks.run(world, fit, name)
    tiny.assert_trained_alike(results, expected)
    assert all(-(-case.length // world) in result["lengths"] for result in results)
    assert all(case.length not in result["lengths"] for result in results)


@pytest.mark.parametrize("name", outside.CASES)
@pytest.mark.exhaustive
def test_no_false_alarm_in_bf16(name):
    precision = "bf16-mixed" if name.split()[0] in ("llama3", "diffusers", "wav2vec2") else "bf16-true"
    assert all(result["losses"][0].isfinite() for result in ranks.run(2, fit, name, precision=precision))


@pytest.mark.parametrize("name", ["esm absolute", "left_padded_opt", "litgpt mistral", "gemma3_with_images"])
def test_one_device_computes_what_the_model_does(name):
    case = outside.build(name)
    tiny.assert_trained_alike(ranks.run(1, fit, name, "auto"), tiny.train(case.model, [case.batch], case.step))


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["nanogpt", "litgpt mistral", "diffusers flux", "gemma4", "gemma3_with_images"])
def test_on_an_accelerator(name):
    case = outside.build(name)
    tiny.assert_trained_alike(ranks.run(2, fit, name), tiny.train(case.model, [case.batch], case.step))


def demo(kind):
    torch.manual_seed(0)
    module = kind(vocab_size=tiny.VOCABULARY)
    module.model.embedding.weight.data /= 4
    for each in module.modules():
        for name in ("p", "dropout"):
            if isinstance(getattr(each, name, None), float):
                setattr(each, name, 0.0)
    return module


class Demo(SequenceParallelMixin, LightningTransformer):
    def prepare_data(self):
        """Lightning's would download a corpus."""


TEXT = tuple(torch.randint(tiny.VOCABULARY, (2, 2, 35), generator=torch.Generator().manual_seed(0)))


def fit_demo():
    module = demo(Demo)
    lengths = [watch(module, f"model.transformer.{side}.layers.1.linear1") for side in ("encoder", "decoder")]
    return fitting.fit(module, [TEXT], "seqpar_ring") | {"lengths": lengths}


@pytest.mark.parametrize("world", [2, 3])
def test_lightnings_own_demo(world):
    module = demo(LightningTransformer)
    expected = tiny.train(
        module, [TEXT], lambda module, batch: module.training_step(batch, 0), module.configure_optimizers()
    )
    results = ranks.run(world, fit_demo)
    tiny.assert_trained_alike(results, tiny.without_prefix(expected))
    assert all(result["lengths"] == [{-(-35 // world)}] * 2 for result in results)


class ShardsItself(SequenceParallelMixin, L.LightningModule):
    """Written for ModelParallelStrategy, as in Lightning's tensor-parallel example."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def configure_model(self):
        data, tensor = self.device_mesh["data_parallel"], self.device_mesh["tensor_parallel"]
        for name, layer in self.model.layers.items():
            if tensor.size() > 1:
                styles = {
                    "q": ColwiseParallel(),
                    "k": ColwiseParallel(),
                    "v": ColwiseParallel(),
                    "out": RowwiseParallel(),
                }
                parallelize_module(layer, tensor, styles)
            self.model.layers[name] = fully_shard(checkpoint_wrapper(layer), mesh=data)
        fully_shard(self.model, mesh=data)

    def training_step(self, batch):
        with loss_parallel():
            return outside.next_token_loss(self.model, batch)

    def backward(self, *args, **kwargs):
        with loss_parallel():
            super().backward(*args, **kwargs)

    configure_optimizers = fitting.Base.configure_optimizers


def fit_own_fsdp(strategy):
    case = outside.build("llama3")
    lengths = watch(case.model, case.inside)
    return fitting.fit(ShardsItself(case.model), [case.batch] * 2, strategy) | {"lengths": lengths}


@pytest.mark.parametrize(
    ("world", "strategy", "local"), [(2, "seqpar_ring", 19), (3, "seqpar", 13), (4, {"tensor_parallel_size": 2}, 19)]
)
def test_a_module_written_for_model_parallel_strategy(world, strategy, local):
    case, results = outside.build("llama3"), ranks.run(world, fit_own_fsdp, strategy)
    tiny.assert_trained_alike(results, tiny.train(case.model, [case.batch] * 2, case.step))
    assert all(result["lengths"] == {local} for result in results)


class Preference(fitting.Base):
    def training_step(self, batch, batch_idx):
        return -self.token_log_probs(self.model, batch).sum() / 100


def fit_preference():
    case = outside.build("gemma3_with_images")
    return fitting.fit(Preference(case.model), [case.batch])


def test_token_log_probs_sees_the_images():
    def objective(model, batch):
        return F.cross_entropy(model(**batch).logits[:, :-1].mT, batch["labels"][:, 1:], reduction="sum") / 100

    case = outside.build("gemma3_with_images")
    tiny.assert_trained_alike(ranks.run(2, fit_preference), tiny.train(case.model, [case.batch], objective))


def fit_compiled():
    case, graphs = outside.build("nanogpt"), []

    def backend(graph, inputs):
        graphs.append([tuple(x.shape) for x in inputs if torch.is_tensor(x)])
        return graph

    torch.compiler.reset()
    model = torch.compile(case.model, backend=backend, dynamic=False)
    result = fitting.fit(Steps(model, step=case.step), [case.batch] * 2)
    return result | {"shapes": {shape for graph in graphs for shape in graph}}


def test_the_blocks_of_a_compiled_model_are_compiled_for_their_shard():
    case, results = outside.build("nanogpt"), ranks.run(2, fit_compiled)
    tiny.assert_trained_alike(results, tiny.train(case.model, [case.batch] * 2, case.step))
    assert all((2, 19, 32) in result["shapes"] for result in results)
