"""A rank's schedule, with the keys of each step traced back to the slots that they were sent from."""

import torch

from lightning_seqpar.attention.schedule import schedule


def steps_of(layout, mask, rank):
    """Each step's blocks, and its keys' slots counted through all ranks."""
    own, slots = schedule(layout, mask, rank), layout.local_rows * layout.local_length
    steps = [(blocks, torch.arange(slots) + rank * slots) for blocks in own.local_halves]
    # Between two ranks, messages arrive in the order in which they are sent.
    messages = {
        source: iter([step for step in schedule(layout, mask, source).rounds if step.sent and step.to == rank])
        for source in range(layout.size)
    }
    for step in own.rounds:
        assert step.sent or step.received
        if step.received:
            sent = next(messages[step.source])
            assert sent.sent_tokens == step.received_tokens
            keys = torch.arange(slots)[sent.sent_slots(torch.device("cpu")).index]
            steps.append((step.blocks, keys + step.source * slots))
    assert not any(next(left, None) for left in messages.values())
    return steps
