"""An "hccl" backend over gloo that holds callers to NCCL's and HCCL's rules at their strictest.

Every call blocks when it is issued, so ranks that issue calls in different orders, on one communicator or across
several, time out. Ranks must agree on each collective's kind and size. A receive lands only on `wait()`.
"""

import zlib
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup, ProcessGroup, _create_work_from_future

from tests.device.library import host_view

_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32),
}
_c10d = torch.library.Library("c10d", "IMPL")


@dataclass
class Communicator:
    transport: dist.ProcessGroupGloo
    # The timeout that its creator asked for.
    timeout: timedelta
    # The bytes of each kind of call so far.
    traffic: dict[str, int] = field(default_factory=dict)
    # The ("isend" or "irecv", peer) links so far. NCCL allocates each at its first use.
    links: set[tuple[str, int]] = field(default_factory=set)

    def count(self, kind, tensors):
        self.traffic[kind] = self.traffic.get(kind, 0) + sum(x.nbytes for x in tensors)


# By the name of the process group.
communicators = {}


def register():
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
    for collective in _COLLECTIVES:
        _c10d.impl(collective.__name__, collective, "PrivateUse1", allow_override=True)
    # torch_npu replaces this function too.
    dist.batch_isend_irecv = _batch_isend_irecv


def _create(group, _):
    transport = dist.ProcessGroupGloo(group.store, group.group_rank, group.group_size, group.timeout)
    communicators[group.group_id] = Communicator(transport, group.timeout)
    # Like HCCL, this cannot be split.
    return FakeProcessGroup._create_internal(group.group_rank, group.group_size, None)


def _enter(boxed_group, kind, tensors, *signature):
    """Check a collective's operands, and that every rank has entered the same one."""
    group = ProcessGroup.unbox(boxed_group)
    for x in tensors:
        assert x.device == torch.device("npu", torch.npu.current_device()), f"{kind} got a tensor on {x.device}."
        assert x.dtype in _DTYPES, f"{kind} got {x.dtype}, which HCCL cannot take."
        is_in_place = kind in ("all_reduce", "broadcast")
        assert x.is_contiguous() or (is_in_place and torch.ops.aten.is_non_overlapping_and_dense(x)), (
            f"{kind} got a tensor that is not contiguous."
        )
    communicator = communicators[group.group_name]
    communicator.count(kind, tensors)
    own = torch.tensor([zlib.crc32(repr((kind, signature, [x.itemsize for x in tensors])).encode())], device="cpu")
    everyone = own.new_empty(group.size())
    communicator.transport._allgather_base(everyone, own).wait()
    assert (everyone == own).all(), f"The ranks of {group.group_desc} disagree on {kind}{signature}."
    return communicator.transport


def _done(value):
    future = torch.futures.Future()
    future.set_result(value)
    return _create_work_from_future(future).boxed()


def _options(kind, **values):
    options = kind()
    for name, value in values.items():
        setattr(options, name, value)
    return options


def _reduce(transport, x, boxed_op):
    op = dist.ReduceOp.RedOpType(boxed_op.op())
    is_mean = op == dist.ReduceOp.AVG
    transport.allreduce([x], _options(dist.AllreduceOptions, reduceOp=dist.ReduceOp.SUM if is_mean else op)).wait()
    return x.div_(transport.size()) if is_mean else x


def _views(lists):
    return [[host_view(x) for x in tensors] for tensors in lists]


def allreduce_(tensors, group, op, *_):
    _reduce(_enter(group, "all_reduce", tensors, tensors[0].numel(), op.op()), host_view(tensors[0]), op)
    return tensors, _done(tensors)


def broadcast_(tensors, group, root, *_):
    transport = _enter(group, "broadcast", tensors, tensors[0].numel(), root)
    transport.broadcast([host_view(tensors[0])], _options(dist.BroadcastOptions, rootRank=root)).wait()
    return tensors, _done(tensors)


def allgather_(outputs, tensors, group, *_):
    _enter(group, "all_gather", tensors, tensors[0].numel()).allgather(_views(outputs), [host_view(tensors[0])]).wait()
    return outputs, _done(outputs[0])


def _allgather_base_(output, x, group, *_):
    transport = _enter(group, "all_gather", [output, x], x.numel())
    transport._allgather_base(host_view(output).view(-1), host_view(x).view(-1).clone()).wait()
    return output, _done([output])


def allgather_into_tensor_coalesced_(outputs, tensors, group, *_):
    for output, x in zip(outputs, tensors, strict=True):
        _allgather_base_(output, x, group)
    return _done(outputs)


def _reduce_scatter_base_(output, x, group, op, *_):
    transport = _enter(group, "reduce_scatter", [output, x], x.numel())
    parts = _reduce(transport, host_view(x).clone(), op).view(transport.size(), -1)
    host_view(output).view(-1).copy_(parts[transport.rank()])
    return output, _done([output])


def reduce_scatter_tensor_coalesced_(outputs, tensors, group, op, *_):
    for output, x in zip(outputs, tensors, strict=True):
        _reduce_scatter_base_(output, x, group, op)
    return _done(outputs)


def alltoall_base_(output, x, group, output_sizes, input_sizes, *_):
    transport = _enter(group, "all_to_all", [output, x])
    transport.alltoall_base(host_view(output), host_view(x), output_sizes, input_sizes, dist.AllToAllOptions()).wait()
    return _done([output])


def gather_(outputs, tensors, group, root, *_):
    options = _options(dist.GatherOptions, rootRank=root)
    _enter(group, "gather", tensors, root).gather(_views(outputs), [host_view(tensors[0])], options).wait()
    return _done(tensors)


def scatter_(outputs, tensors, group, root, *_):
    options = _options(dist.ScatterOptions, rootRank=root)
    _enter(group, "scatter", outputs, root).scatter([host_view(outputs[0])], _views(tensors), options).wait()
    return outputs, _done(outputs)


def barrier(x, group, *_):
    _enter(group, "barrier", [])
    return _done([x])


_COLLECTIVES = (
    *(allreduce_, broadcast_, allgather_, _allgather_base_, allgather_into_tensor_coalesced_, _reduce_scatter_base_),
    *(reduce_scatter_tensor_coalesced_, alltoall_base_, gather_, scatter_, barrier),
)


@dataclass
class _Batch:
    """Pairs of a caller's buffer and the copy that travelled."""

    sent: list
    received: list

    def wait(self):
        for buffer, copy in self.sent:
            assert torch.equal(buffer.view(torch.uint8), copy.view(torch.uint8)), "A send buffer changed before wait()."
        for buffer, copy in self.received:
            buffer.copy_(copy)
        self.sent, self.received = [], []


def _batch_isend_irecv(operations):
    """Tags are ignored, so messages match by their order."""
    communicator = communicators[operations[0].group.group_name]
    assert communicator.traffic, "A communicator's first call needs every rank, so it cannot be a batch of sends."
    communicator.count("p2p", [operation.tensor for operation in operations])
    batch, pending, sizes = _Batch([], []), [], []
    for operation in operations:
        x, is_send = operation.tensor, operation.op is dist.isend
        assert x.device.type == "npu" and x.is_contiguous() and x.numel(), "A message is a dense tensor on the device."
        communicator.links.add((operation.op.__name__, operation.group_peer))
        size, copy = torch.tensor([x.nbytes], device="cpu"), host_view(x).clone()
        move = communicator.transport.send if is_send else communicator.transport.recv
        pending += [move([message], operation.group_peer, 0) for message in (size, copy)]
        (batch.sent if is_send else batch.received).append((host_view(x), copy))
        sizes.append((size, x.nbytes))
    for work in pending:
        work.wait()
    assert all(size == expected for size, expected in sizes), "A send and its receive differ in size."
    return [batch]
