"""Outputs and gradients on real ranks against dense fp64 attention."""

import pytest
import torch
import torch.distributed as dist

from lightning_seqpar import hybrid_attention, plan_layout, ring_attention, ulysses_attention
from lightning_seqpar.attention import schedule
from lightning_seqpar.distributed.transfer import traffic
from tests import ranks
from tests.attention import dense
from tests.memory import LiveBytes

KINDS = ["contiguous", "zigzag", "varlen", "balanced"]
# World size and Ulysses size.
MESHES = [(2, 1), (2, 2), (3, 1), (3, 3), (4, 1), (4, 2), (4, 4)]
PLAIN, PACKED = [[47], [47]], [[5, 1, 19, 7, 15], [30, 17]]


def random(*shape, seed):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def errors(ulysses, rows, kind="balanced", heads=(4, 2), sizes=(16, 16), before=None, dtype=None, plan=None, **options):
    """This rank's errors in the output and in each gradient, relative to the reference's norm."""
    rank, size, device = dist.get_rank(), dist.get_world_size(), ranks.device()
    mask = {name: options[name] for name in ("is_causal", "window") if name in options}
    layout = plan_layout(rows, size, kind=kind, padding_before=before or 0, **mask, **(plan or {}))
    shapes = [(heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1]), (heads[0], sizes[1])]
    *inputs, upstream = (random(len(rows), h, layout.length, d, seed=i) for i, (h, d) in enumerate(shapes))
    visible = dense.visibility(rows, layout.length, before=before, chunk_size=options.get("chunk_size"), **mask)
    # Padding that is read by mistake shows at once.
    inputs[1:] = [x.masked_fill(~visible.any(1)[:, None, :, None], 1e4) for x in inputs[1:]]
    scoring = {name: options[name] for name in ("scale", "softcap", "attn_mask") if name in options}

    whole = [x.clone().requires_grad_() for x in inputs]
    local = [layout.shard(x, rank, 2, fill=1e4).to(device, dtype or torch.float32).requires_grad_() for x in inputs]
    if options.pop("sinks", False):
        scoring["sinks"] = random(heads[0], seed=9).requires_grad_()
        options["sinks"] = scoring["sinks"].detach().to(device, torch.float32).requires_grad_()
    expected = dense.attention(*whole, visible, **scoring)
    expected.backward(upstream)
    out = hybrid_attention(*local, layout=layout, group=dist.group.WORLD, ulysses_size=ulysses, **options)
    out.backward(layout.shard(upstream, rank, 2).to(out))

    pairs = zip([out, *(x.grad for x in local)], [expected, *(x.grad for x in whole)], strict=True)
    found = [(ours.cpu() - layout.shard(theirs, rank, 2)).norm() / theirs.norm().clamp(min=1) for ours, theirs in pairs]
    if "sinks" in options:
        dist.all_reduce(options["sinks"].grad)
        found.append((options["sinks"].grad.cpu() - scoring["sinks"].grad).norm() / scoring["sinks"].grad.norm())
    return torch.stack(found).detach()


def check(world, ulysses, rows, **options):
    found = torch.stack(ranks.run(world, errors, ulysses, rows, **options))
    assert found.max() < 1e-5, found


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("world", "ulysses"), MESHES)
def test_every_layout(world, ulysses, kind):
    for rows in (PLAIN, PACKED):
        for is_causal in (True, False):
            check(world, ulysses, rows, kind=kind, is_causal=is_causal)


VARIANTS = {
    "window": {"window": 5},
    "window of one": {"window": 1},
    "two-sided window": {"window": (6, 3), "is_causal": False},
    "chunks": {"chunk_size": 8},
    "softcap": {"softcap": 1.5},
    "sinks": {"sinks": True, "window": 9},
    "scale": {"scale": 0.7},
    "value size": {"sizes": (24, 8)},
    "[S,S] mask": {"attn_mask": random(47, 47, seed=5) > 0, "is_causal": False},
    "[B,S,S] mask with blind rows": {"attn_mask": random(2, 47, 47, seed=5) > 1},
    "[B,1,S,S] bias": {"attn_mask": random(2, 1, 47, 47, seed=5).float()},
    "[B,H,S,S] bias": {"attn_mask": random(2, 4, 47, 47, seed=5).float(), "is_causal": False},
    "bias with the lowest finite value": {
        "attn_mask": torch.where(random(47, 47, seed=5) > -1, 0, torch.finfo(torch.float32).min).fill_diagonal_(0)
    },
    "portable kernel": {"kernel": "portable"},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("world", "ulysses"), MESHES)
def test_variants(world, ulysses, variant):
    for rows, kind in ((PLAIN, "zigzag"), (PACKED, "balanced"), (PACKED, "varlen")):
        check(world, ulysses, rows, kind=kind, **VARIANTS[variant])


@pytest.mark.parametrize(
    ("heads", "world", "ulysses"),
    [
        ((8, 2), 4, 4),
        ((28, 7), 2, 2),
        ((14, 2), 4, 4),
        ((9, 3), 2, 2),
        ((9, 3), 4, 2),
        ((6, 1), 3, 3),
        ((6, 1), 3, 1),
        ((4, 4), 3, 3),
        ((2, 1), 4, 4),
        ((1, 1), 4, 2),
    ],
)
def test_any_head_counts(heads, world, ulysses):
    for head_groups in (1, 4):
        check(world, ulysses, PACKED, heads=heads, sinks=True, head_groups=head_groups)


@pytest.mark.parametrize(("world", "ulysses"), [(2, 1), (2, 2), (4, 2), (4, 4)])
def test_groups_of_heads_give_the_same_results_and_send_no_more(world, ulysses):
    options = {"heads": (16, 4), "sinks": True, "attn_mask": random(2, 16, 47, 47, seed=5).float()}
    sent = {count: ranks.run(world, errors_and_bytes, ulysses, head_groups=count, **options) for count in (1, 2, 16)}
    for each in sent.values():
        assert all(found.max() < 1e-5 for found, _ in each)
        assert [count for _, count in each] == [count for _, count in sent[1]]


def errors_and_bytes(ulysses, **options):
    before = traffic(dist.group.WORLD).bytes_sent
    return errors(ulysses, PACKED, **options), traffic(dist.group.WORLD).bytes_sent - before


@pytest.mark.parametrize("length", [1, 7, 698])
@pytest.mark.parametrize("is_causal", [True, False])
def test_lengths_that_do_not_divide(length, is_causal):
    for ulysses in (1, 2, 4):
        check(4, ulysses, [[length]], kind="zigzag", is_causal=is_causal)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("remove_padding", [False, True])
@pytest.mark.also_simulated
def test_padding_on_either_side(kind, remove_padding):
    for ulysses in (1, 3):
        plan = {"remove_padding": remove_padding}
        check(3, ulysses, [[9, 4], [20], [], [3]], before=[5, 0, 0, 17], kind=kind, plan=plan, is_causal=False)


@pytest.mark.parametrize("options", [{}, {"window": 700}, {"is_causal": False}])
@pytest.mark.also_simulated
def test_long_messages_travel_in_parts(options):
    check(2, 1, [[2500, 300]], heads=(1, 1), sizes=(8, 8), **options)


def errors_with_a_budget_of_one_round(rows):
    budget, schedule.BUDGET = schedule.BUDGET, 1
    try:
        return errors(1, rows, kind="varlen", is_causal=False)
    finally:
        schedule.BUDGET = budget


def test_rounds_beyond_the_budget_are_posted_later():
    assert torch.stack(ranks.run(4, errors_with_a_budget_of_one_round, PACKED)).max() < 1e-5


def bf16_errors():
    return errors(1, [[1024]], heads=(2, 2), sizes=(128, 128), dtype=torch.bfloat16)


def test_bf16_error_does_not_grow_with_the_ring():
    q, k, v, upstream = (random(1, 2, 1024, 128, seed=seed) for seed in range(4))
    results = []
    for dtype, device in ((torch.float64, "cpu"), (torch.bfloat16, ranks.device())):
        inputs = [x.to(device, dtype, copy=True).requires_grad_() for x in (q, k, v)]
        out = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
        out.backward(upstream.to(out))
        results.append(torch.stack([out, *(x.grad for x in inputs)]).detach().cpu().flatten(1))
    unsharded = (results[1] - results[0]).norm(dim=1) / results[0].norm(dim=1)
    for world in (2, 4, 8):
        assert (torch.stack(ranks.run(world, bf16_errors)).norm(dim=0) <= 2 * unsharded).all()


def dropout_results(ulysses):
    """With one-hot values the output is the dropped weights, from which the reference takes its mask."""
    rank, length = dist.get_rank(), 32
    layout = plan_layout([[20, 12]], dist.get_world_size())
    q, k, upstream = (random(1, 4, length, length, seed=seed) for seed in range(3))
    whole = [x.clone().requires_grad_() for x in (q, k, torch.eye(length).double().expand(1, 4, -1, -1))]
    local = [layout.shard(x.detach(), rank, 2).to(ranks.device(), torch.float32).requires_grad_() for x in whole]
    torch.manual_seed(0)
    out = hybrid_attention(*local, layout=layout, group=None, ulysses_size=ulysses, dropout_p=0.25)
    out.backward(layout.shard(upstream, rank, 2).to(out))
    return [x.detach().cpu() for x in (out, *(x.grad for x in local))], layout, whole, upstream


@pytest.mark.parametrize(("world", "ulysses"), MESHES)
def test_dropout_uses_one_mask_in_both_directions(world, ulysses):
    results = ranks.run(world, dropout_results, ulysses)
    _, layout, (q, k, v), upstream = results[0]
    out, *gradients = (layout.unshard(shards, 2) for shards in zip(*(result[0] for result in results), strict=True))
    visible, kept = dense.visibility([[20, 12]], 32), out != 0
    expected = (dense.attention(q, k, v.detach(), visible) * kept / 0.75) @ v
    expected.backward(upstream)
    assert 0.68 < kept.sum() / (4 * visible.sum()) < 0.82
    assert not torch.equal(kept[0, 0], kept[0, 3])
    for ours, theirs in zip([out, *gradients], [expected, q.grad, k.grad, v.grad], strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


def formats_agree():
    layout = plan_layout(PACKED, 2)
    bhsd = [
        layout.shard(random(2, heads, 47, 8, seed=seed), dist.get_rank(), 2).to(ranks.device(), torch.float32)
        for seed, heads in enumerate((4, 2, 2))
    ]
    forms = {
        "bshd": lambda x: x.transpose(1, 2),
        "sbhd": lambda x: x.permute(2, 0, 1, 3),
        "sbh": lambda x: x.permute(2, 0, 1, 3).flatten(2),
        "thd": lambda x: x.transpose(1, 2).flatten(0, 1),
        # A last dimension whose stride is not 1.
        "bhsd": lambda x: x.mT.contiguous().mT,
    }
    expected = ring_attention(*bhsd, layout=layout, group=None)
    for attend in (ring_attention, ulysses_attention):
        for name, form in forms.items():
            out = attend(*map(form, bhsd), layout=layout, group=None, tensor_format=name, num_heads=4)
            torch.testing.assert_close(out, form(expected))


def test_tensor_formats():
    ranks.run(2, formats_agree)


def largest_tensor(kernel, ulysses):
    layout = plan_layout([[2048]], 2)
    x = torch.ones(1, 2, 1024, 8, device=ranks.device(), requires_grad=True)
    with LiveBytes() as memory:
        hybrid_attention(
            x, x, x, layout=layout, group=None, ulysses_size=ulysses, kernel=kernel, window=900
        ).sum().backward()
    return memory.largest


@pytest.mark.skipif(ranks.DEVICE_TYPE != "cpu", reason="An accelerator's tiles are as large as these shards.")
@pytest.mark.parametrize("kernel", ["auto", "portable"])
@pytest.mark.parametrize("ulysses", [1, 2])
def test_no_tensor_grows_with_the_square_of_the_length(kernel, ulysses):
    assert max(ranks.run(2, largest_tensor, kernel, ulysses)) < 1024 * 1024


def tokens_sent(rows, **mask):
    layout = plan_layout(rows, 2, kind="contiguous")
    x = torch.zeros(1, 1, layout.local_length, 8, device=ranks.device())
    before = traffic(dist.group.WORLD).bytes_sent
    ring_attention(x, x, x, layout=layout, group=None, **mask)
    return (traffic(dist.group.WORLD).bytes_sent - before) // (2 * 8 * 4)


def test_only_the_keys_that_are_read_travel():
    assert ranks.run(2, tokens_sent, [[64]]) == [32, 0]
    assert ranks.run(2, tokens_sent, [[64]], window=5) == [4, 0]
    assert ranks.run(2, tokens_sent, [[29, 35]], is_causal=False) == [3, 32]
    assert ranks.run(2, tokens_sent, [[32, 32]]) == [0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": plan_layout([[8]], 2)}, "layout is for 2 ranks"),
        ({"layout": plan_layout([[9]], 1)}, "s=9 tokens"),
        ({"window": 0}, "window=0"),
        ({"attn_mask": torch.ones(4, 4)}, "cover the whole rows"),
        ({"attn_mask": torch.ones(8, 8, requires_grad=True)}, "needs a gradient"),
        ({"tensor_format": "sbh"}, "num_heads"),
        ({"sinks": torch.ones(3)}, "each of the 2 heads"),
        ({"kernel": "fast"}, "unknown"),
        ({"alibi_slopes": torch.ones(2)}, "alibi_slopes"),
    ],
)
def test_bad_arguments_are_named(options, message):
    x = torch.zeros(1, 2, 8, 4)
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        ring_attention(x, x, x, **{"layout": plan_layout([[8]], 1), "group": None, **options})
