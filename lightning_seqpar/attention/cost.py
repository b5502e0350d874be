"""What one attention call costs each rank, worked out from the layout alone."""

from typing import NamedTuple

from lightning_seqpar.attention.head_exchange import head_shares, kv_head_order
from lightning_seqpar.attention.schedule import schedule
from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.ranges import Mask
from lightning_seqpar.layout.reach import Reach


class Heads(NamedTuple):
    queries: int
    keys: int
    key_size: int
    value_size: int


def pairs_computed(layout: Layout, reach: Mask, heads: int, ulysses_size: int, rank: int) -> int:
    """Query-key pairs, over all heads."""
    ring_rank, index = divmod(rank, ulysses_size)
    own = head_shares(heads, 1, ulysses_size)[index][0]
    return (own.stop - own.start) * schedule(layout.merged(ulysses_size), reach, ring_rank).pairs


def values_exchanged(layout: Layout, heads: Heads, ulysses_size: int, rank: int) -> int:
    """The tensor elements that Ulysses' all-to-alls send, in forward and backward together."""
    shares, index = head_shares(heads.queries, heads.keys, ulysses_size), rank % ulysses_size
    widths = [(q.stop - q.start + kv.stop - kv.start) * (heads.key_size + heads.value_size) for q, kv in shares]
    # q, k, v and the output each go one way, and their gradients the other.
    exchanged = sum(width + widths[index] for other, width in enumerate(widths) if other != index)
    return exchanged * layout.local_rows * layout.local_length


def values_sent(layout: Layout, reach: Reach, heads: Heads, ulysses_size: int, rank: int) -> int:
    """Those and the ring's."""
    ring_rank, index = divmod(rank, ulysses_size)
    shares, kv_size = head_shares(heads.queries, heads.keys, ulysses_size), heads.key_size + heads.value_size
    rounds = schedule(layout.merged(ulysses_size), reach, ring_rank).rounds
    # K/V go out in forward and again in backward, and the gradients of those that came in go back.
    tokens = sum(2 * step.sent_tokens + step.received_tokens for step in rounds)
    kv_heads = len(kv_head_order(shares[index][0], heads.queries // heads.keys))
    return values_exchanged(layout, heads, ulysses_size, rank) + tokens * kv_heads * kv_size
