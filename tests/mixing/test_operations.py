"""Each operation on shards, against a plain loop over whole documents."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_seqpar import plan_layout
from lightning_seqpar.mixing.convolution import convolve
from lightning_seqpar.mixing.held import HeldDocuments
from lightning_seqpar.mixing.picking import key_groups, pick_keys
from lightning_seqpar.mixing.recurrence import Scan, recur
from lightning_seqpar.mixing.sparse import SparseCall, attend_to_picks
from tests import ranks, tiny

ROWS = [[[61]], [[3]], [[1, 2, 3, 4, 5, 6, 7, 8, 9, 70, 11], [90, 4]], [[4, 4, 4]], [[2], [33]]]
KINDS = ["balanced", "zigzag", "varlen", "contiguous"]


def compare(case, *arguments):
    """On every layout. A case gives its per-token features, its parameters, the reference and ours."""
    group, rank, device = dist.group.WORLD, dist.get_rank(), ranks.device()
    for number, (rows, kind) in enumerate((rows, kind) for rows in ROWS for kind in KINDS):
        torch.manual_seed(number)
        layout = plan_layout(rows, group.size(), kind=kind, remove_padding=number % 3 == 0)
        features, shapes, reference, ours = case(*arguments)
        whole = [torch.randn(len(rows), layout.length, *shape, requires_grad=True) for shape in features]
        parameters = [torch.randn(shape, requires_grad=True) for shape in shapes]
        by_row = []
        for row, lengths in enumerate(rows):
            documents = zip(*(x[row, : sum(lengths)].split(lengths) for x in whole), strict=True)
            by_row.append(torch.cat([reference(*document, *parameters) for document in documents]))
        expected = torch.nn.utils.rnn.pad_sequence(by_row, batch_first=True)
        weights = torch.nn.utils.rnn.pad_sequence([torch.randn_like(x) for x in by_row], batch_first=True)
        wanted = torch.autograd.grad(expected, whole + parameters, weights)

        local = [layout.shard(x.detach(), rank).to(device).requires_grad_() for x in whole]
        own = [x.detach().to(device).requires_grad_() for x in parameters]
        result = ours(layout, group, *local, *own)
        gradients = torch.autograd.grad(result, local + own, layout.shard(weights, rank).to(device))
        is_real, where = layout.documents(rank) >= 0, f"{rows}, {kind}"
        tiny.assert_close(result.cpu()[is_real], layout.shard(expected, rank)[is_real], where=where)
        for at, (gradient, theirs) in enumerate(zip(gradients, wanted, strict=True)):
            if at >= len(whole):
                dist.all_reduce(gradient := gradient.contiguous())
            tiny.assert_close(gradient, theirs if at >= len(whole) else layout.shard(theirs, rank), where=where)


def convolution(width, dilation):
    reach = (width - 1) * dilation

    def function(x, weight):
        # The offset makes zeros differ from a document's start.
        return F.conv1d(F.pad(x.mT + 1, (reach, 0)), weight, dilation=dilation, groups=5).mT.tanh()

    def ours(layout, group, x, weight):
        return convolve(lambda x: function(x, weight), x, reach, layout, group)

    return [(5,)], [(5, 1, width)], lambda x, weight: function(x[None], weight)[0], ours


@pytest.mark.parametrize(("world", "width", "dilation"), [(2, 4, 1), (3, 2, 1), (4, 4, 3), (1, 3, 1)])
def test_a_convolution_reaches_over_any_number_of_spans(world, width, dilation):
    ranks.run(world, compare, convolution, width, dilation)


def recurrence(heads, groups, takes_offsets):
    def reference(x, b, c, decay):
        states = [torch.zeros_like(x[0])]
        for x_t, b_t, c_t in zip(x, b.repeat_interleave(heads // groups, 1), c, strict=True):
            states.append(decay.sigmoid()[:, None] * states[-1] + x_t * b_t[:, None] + c_t)
        return torch.stack(states[1:])

    def kernel(per_token, per_head, batches):
        x, b, c = per_token.values()
        distance = (steps := torch.arange(x.shape[1], device=x.device))[:, None] - steps
        is_seen = distance >= 0 if batches is None else (distance >= 0) & (batches.numbers() == batches.numbers().T)
        decays = per_head["decay"].sigmoid()[:, None, None] ** distance.clamp(min=0) * is_seen
        return torch.einsum(
            "hts,bshd->bthd", decays, x * b.repeat_interleave(x.shape[2] // b.shape[2], 2)[..., None] + c
        )

    def ours(layout, group, x, b, c, decay):
        return recur(Scan(kernel, {"x": x, "b": b, "c": c}, {"decay": decay}, takes_offsets), layout, group)

    return [(heads, 3), (groups,), (1, 3)], [(heads,)], reference, ours


@pytest.mark.parametrize(
    ("world", "heads", "groups", "takes_offsets"),
    [(2, 4, 2, False), (3, 8, 2, True), (4, 6, 3, False), (4, 2, 1, True), (3, 1, 1, False), (1, 2, 1, False)],
)
def test_a_recurrence_takes_any_heads_and_groups(world, heads, groups, takes_offsets):
    ranks.run(world, compare, recurrence, heads, groups, takes_offsets)


def sparse_attention(group_size, is_latent):
    budget, heads = 6, 4

    def dense(q, k, v, index):
        length, index = len(q), index.detach()
        complete = length // group_size
        keys = index[: complete * group_size, 0].unflatten(0, (complete, group_size)).mean(1)
        scores = torch.einsum("thd,sd->ths", index[:, 1:].abs(), keys.abs()).mul(index[:, 1:, :1]).sum(1)
        seen = torch.zeros(length, length, dtype=torch.bool)
        for at in range(length):
            count = (at + 1) // group_size
            for best in scores[at, :count].topk(min(count, budget // group_size)).indices:
                seen[at, best * group_size : (best + 1) * group_size] = True
            seen[at, count * group_size : at + 1] = True
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
        weights = (0.7 * torch.einsum("thd,shd->hts", q, k)).masked_fill(~seen, -torch.inf).softmax(2)
        return torch.einsum("hts,shd->thd", weights, v)

    def reference(q, index, *others):
        if is_latent:
            latent, to_k, to_v = others
            k, v = (torch.einsum("tr,hrd->thd", latent[:, 0, :5], each) for each in (to_k, to_v))
            others = torch.cat([k, latent[:, :, 5:].expand(-1, heads, -1)], 2), v
        return dense(q, *others, index) + 0 * index.sum((1, 2), keepdim=True)

    def ours(layout, group, q, index, *others):
        held, count = HeldDocuments.of(layout, group, q.device), 2 - is_latent
        flat = index.detach().flatten(0, 1)
        keys = held.route(flat[:, 0])[key_groups(held, group_size, q.device)].mean(1).abs()
        picks = pick_keys(flat[:, 1:].abs(), flat[:, 1:, 0], keys, held, budget, group_size)
        keyed = [x.flatten(0, 1) for x in others[:count]]
        out = attend_to_picks(SparseCall(held, picks, 0.7), q.flatten(0, 1), keyed, others[count:])
        return out.unflatten(0, layout.local_shape) + 0 * index.sum((2, 3), keepdim=True)

    keyed, shapes = ([(1, 7)], [(heads, 5, 6), (heads, 5, 3)]) if is_latent else ([(2, 8), (2, 3)], [])
    return [(heads, 8), (4, 5), *keyed], shapes, reference, ours


def in_small_tiles(*arguments):
    with (
        mock.patch("lightning_seqpar.mixing.sparse.tile_entries", return_value=900),
        mock.patch("lightning_seqpar.mixing.picking.tile_entries", return_value=900),
    ):
        compare(sparse_attention, *arguments)


@pytest.mark.parametrize(
    ("world", "group_size", "is_latent"), [(2, 1, True), (3, 3, False), (4, 2, True), (1, 1, False)]
)
def test_attention_to_picked_keys(world, group_size, is_latent):
    ranks.run(world, in_small_tiles, group_size, is_latent)


def test_backward_repeats_the_dropout_of_sparse_attention():
    layout = plan_layout([[5, 60]], 1)
    held, generator = HeldDocuments.of(layout, None, torch.device("cpu")), torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(65, 2, 2, generator=generator, dtype=torch.float64).requires_grad_() for _ in "qkv")
    picks = pick_keys(q, q[..., 0], k[:, 0], held, 4, 1)

    def attend(q, k, v, dropout_p=0.3):
        return attend_to_picks(SparseCall(held, picks, 1.0, dropout_p, seed=1), q, [k, v])

    assert not torch.allclose(attend(q, k, v), attend(q, k, v, 0.0))
    assert torch.autograd.gradcheck(attend, (q, k, v), fast_mode=True)
