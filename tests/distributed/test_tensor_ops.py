import pytest
import torch
import torch.distributed as dist

import lightning_seqpar as seqpar
from lightning_seqpar.distributed.collectives import all_gather, all_reduce
from tests import ranks


def random(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(ranks.device())


def part(x, dim, rank):
    size = -(-x.shape[dim] // dist.get_world_size())
    return x.movedim(dim, 0)[rank * size : (rank + 1) * size].movedim(0, dim)


def expect(operation, inputs, output, upstream, gradients):
    inputs = [x.clone().requires_grad_() for x in inputs]
    result = operation(*inputs)
    result.backward(upstream)
    torch.testing.assert_close([result, *(x.grad for x in inputs)], [output, *gradients])


def check_operations(length):
    group, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    x, dy = random(length, 2, length, seed=0), random(length, 2, length, seed=1)
    xs, dys = (random(size, length, 2, length, seed=seed) for seed in (2, 3))
    for fp32 in (False, True):
        expect(lambda t: seqpar.copy_to_tensor_group(t, group, fp32=fp32), [x], x, dys[rank], [dys.sum(0)])  # noqa: B023
        expect(lambda t: seqpar.reduce_from_tensor_group(t, group, fp32=fp32), [xs[rank]], xs.sum(0), dy, [dy])  # noqa: B023
    own, own_dy = part(x, -1, rank), part(dy, -1, rank)
    expect(lambda t: seqpar.scatter_to_tensor_group(t, group), [x], own, own_dy, [dy])
    expect(lambda t: seqpar.gather_from_tensor_group(t, group), [own], x, dy, [own_dy])

    own, own_dy = part(x, 0, rank), part(dy, 0, rank)
    expect(lambda t: seqpar.scatter_to_sequence_group(t, group, 0), [x], own, own_dy, [dy])
    expect(lambda t: seqpar.gather_from_sequence_group(t, group, 0), [own], x, dys[rank], [part(dys.sum(0), 0, rank)])
    expect(
        lambda t: seqpar.reduce_scatter_to_sequence_group(t, group, 0),
        [xs[rank]],
        part(xs.sum(0), 0, rank),
        own_dy,
        [dy],
    )

    weights = random(size, length, length, seed=4)
    gradients = [part((dys @ weights[:, None]).sum(0), 0, rank), dys[rank].flatten(0, 1).T @ x.flatten(0, 1)]
    expect(
        lambda t, w: seqpar.gather_matmul(t, w, group, 0),
        [own, weights[rank]],
        x @ weights[rank].T,
        dys[rank],
        gradients,
    )
    output = part((xs @ weights.mT[:, None]).sum(0), 0, rank)
    gradients = [dy @ weights[rank], dy.flatten(0, 1).T @ xs[rank].flatten(0, 1)]
    expect(
        lambda t, w: seqpar.matmul_reduce_scatter(t, w, group, 0), [xs[rank], weights[rank]], output, own_dy, gradients
    )

    # The context-parallel ones have their true adjoints.
    expect(lambda t: all_reduce(t, group), [xs[rank]], xs.sum(0), dys[rank], [dys.sum(0)])
    expect(
        lambda t: all_gather(t[None], 0, group), [xs[rank]], xs, dys * (rank + 1), [dys[rank] * size * (size + 1) / 2]
    )


@pytest.mark.parametrize(("world", "length"), [(1, 5), (2, 6), (3, 7), (4, 5)])
def test_values_and_gradients_at_any_length(world, length):
    ranks.run(world, check_operations, length)


def sum_in_fp32():
    x = torch.tensor([256.0 if dist.get_rank() == 0 else 1.0] * 4, dtype=torch.bfloat16, device=ranks.device())
    sums = [seqpar.reduce_from_tensor_group(x, dist.group.WORLD, fp32=True)]
    sums.append(seqpar.reduce_scatter_to_sequence_group(x, dist.group.WORLD, 0, fp32=True))
    return [(float(total[0]), total.dtype) for total in sums]


def test_reductions_in_fp32_round_once():
    assert ranks.run(4, sum_in_fp32) == [[(260.0, torch.bfloat16)] * 2] * 4


def test_no_group_is_the_identity():
    x = torch.ones(2, 3)
    names = [name for name in seqpar.__all__ if name.endswith("_group") and name != "sum_over_tensor_group"]
    assert len(names) == 7 and all(getattr(seqpar, name)(x, None) is x for name in names)
