import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_seqpar import chunked_cross_entropy, plan_layout
from tests import ranks, tiny
from tests.memory import LiveBytes


def inputs(device=None):
    generator = torch.Generator().manual_seed(0)
    hidden, weight, bias = (torch.randn(*shape, generator=generator) for shape in ((3, 20, 16), (53, 16), (53,)))
    targets = torch.randint(53, (3, 20), generator=generator)
    targets[0, 5:], targets[1] = -100, -100
    return [
        x.to(device or ranks.device()).requires_grad_(x.is_floating_point()) for x in (hidden, weight, bias, targets)
    ]


def reference(hidden, weight, bias, targets, reduction, logit_scale=1.0, softcap=None, label_smoothing=0.0, z_loss=0.0):
    logits = F.linear(hidden, weight, bias) * logit_scale
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    counted = targets != -100
    losses = F.cross_entropy(logits.mT, targets, reduction="none", label_smoothing=label_smoothing)
    losses = losses + z_loss * logits.logsumexp(-1).square() * counted
    rows = counted.any(1)
    means = {"sum": losses.sum(), "none": losses, "sample": (losses.sum(1)[rows] / counted.sum(1)[rows]).mean()}
    return means.get(reduction, losses.sum() / counted.sum())


def with_gradients(loss, leaves):
    upstream = torch.linspace(0.5, 2, loss.numel(), device=loss.device).view_as(loss)
    return [loss, *torch.autograd.grad(loss, leaves, upstream, retain_graph=True)]


HEADS = [
    {},
    {"logit_scale": 0.0625},
    {"softcap": 3.0, "logit_scale": 0.5},
    {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 30.0},
]


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("reduction", ["batch", "token", "sample", "sum", "none"])
@pytest.mark.parametrize("chunks", [{"chunk_size": 7}, {"token_budget": 10}, {}])
def test_value_and_gradients(reduction, head, chunks):
    hidden, weight, bias, targets = tensors = inputs()
    loss = chunked_cross_entropy(hidden, weight, targets, bias=bias, reduction=reduction, **head, **chunks)
    expected = with_gradients(reference(*tensors, reduction, **head), tensors[:3])
    for _ in range(2):
        tiny.assert_close(with_gradients(loss, tensors[:3]), expected)


def test_a_callers_count_and_ignore_index():
    hidden, weight, _, targets = inputs()
    loss = chunked_cross_entropy(
        hidden, weight, targets.where(targets >= 0, 99), ignore_index=99, num_items_in_batch=torch.tensor(80)
    )
    tiny.assert_close(loss, reference(hidden, weight, None, targets, "sum") / 80)


@pytest.mark.parametrize("reduction", ["batch", "sample", "sum"])
def test_no_targets_give_zero_and_zero_gradients(reduction):
    hidden, weight, _, targets = inputs()
    loss = chunked_cross_entropy(hidden, weight, torch.full_like(targets, -100), reduction=reduction)
    assert not any(x.any() for x in with_gradients(loss, [hidden, weight]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    hidden, weight, bias, targets = tensors = inputs()
    with torch.autocast(ranks.DEVICE_TYPE, dtype):
        loss = chunked_cross_entropy(hidden, weight, targets, bias=bias, chunk_size=7)
    assert loss.dtype == torch.float32
    tiny.assert_close(
        with_gradients(loss, tensors[:3]), with_gradients(reference(*tensors, "batch"), tensors[:3]), 2e-2
    )


def matmul_flops(targets, *, frozen=False):
    from torch.utils.flop_counter import FlopCounterMode

    hidden, weight, _, _ = inputs()
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        loss = chunked_cross_entropy(hidden, weight.requires_grad_(not frozen), targets, chunk_size=7)
        if loss.requires_grad:
            loss.backward()
    return counter.get_total_flops() / (2 * 16 * 53)


def test_only_the_needed_matmuls_run():
    targets = inputs()[3]
    assert matmul_flops(targets) == 3 * 25
    assert matmul_flops(targets, frozen=True) == 2 * 25
    with torch.no_grad():
        assert matmul_flops(targets) == 25


@pytest.mark.parametrize("reduction", ["batch", "none"])
def test_one_chunk_of_logits_lives_at_a_time(reduction):
    hidden, weight = (torch.randn(size, 4, requires_grad=True) for size in (2048, 32_000))
    with LiveBytes() as memory:
        chunked_cross_entropy(hidden, weight, torch.arange(2048), chunk_size=256, reduction=reduction).sum().backward()
    assert 1 <= memory.peak / (256 * 32_000 * 4) < 1.1


def on_shards(reduction):
    hidden, weight, bias, targets = inputs()
    layout, rank, size = plan_layout([[20]] * 3, dist.get_world_size()), dist.get_rank(), dist.get_world_size()
    local = layout.shard(hidden, rank), weight, layout.shard(targets, rank, fill=-100)
    loss = chunked_cross_entropy(*local, bias=bias, reduction=reduction, group=dist.group.WORLD)
    loss, *gradients = with_gradients(loss, [hidden, weight, bias])
    for gradient in gradients:
        dist.all_reduce(gradient.div_(size))
    return [x.detach().cpu() for x in (loss, *gradients)]


@pytest.mark.parametrize("reduction", ["batch", "sample", "sum"])
def test_over_a_context_group(reduction):
    tensors = inputs("cpu")
    for result in ranks.run(3, on_shards, reduction):
        tiny.assert_close(result, with_gradients(reference(*tensors, reduction), tensors[:3]))


def on_vocabulary_parts(head, reduction):
    hidden, weight, bias, targets = inputs()
    own_weight, own_bias = (x.chunk(dist.get_world_size())[dist.get_rank()] for x in (weight, bias))
    options = {"bias": own_bias, "vocab_group": dist.group.WORLD, "chunk_size": 7, "reduction": reduction}
    loss, *gradients = with_gradients(
        chunked_cross_entropy(hidden, own_weight, targets, **options, **head), [hidden, weight, bias]
    )
    for gradient in gradients[1:]:
        dist.all_reduce(gradient)
    return [x.detach().cpu() for x in (loss, *gradients)]


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("reduction", ["batch", "none"])
def test_over_a_split_vocabulary(head, reduction):
    tensors = inputs("cpu")
    for result in ranks.run(3, on_vocabulary_parts, head, reduction):
        tiny.assert_close(result, with_gradients(reference(*tensors, reduction, **head), tensors[:3]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduction": "mean"}, "'mean'"),
        ({"chunk_size": 0}, "chunk_size=0"),
        ({"ignore_index": -1}, "label -100 is outside"),
    ],
)
def test_bad_arguments_are_named(options, message):
    hidden, weight, _, targets = inputs()
    with pytest.raises(ValueError, match=message):
        chunked_cross_entropy(hidden, weight, targets, **options)
