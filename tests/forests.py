"""Random documents that start like each other, to any depth. Nothing here uses the library."""

import numpy as np
import torch

from tests import tiny


def documents(seed, count=6, longest=96):
    """Each continues a part of an earlier one, or all of it, or none. Some are short, and some are copies."""
    random, made = np.random.default_rng(seed), []
    for number in range(count):
        earlier = made[random.integers(number)] if number and (number == 1 or random.random() < 0.85) else []
        kept = len(earlier) if random.random() < 0.3 else random.integers(len(earlier) * 2 // 3, len(earlier) + 1)
        added = random.integers(2 * (kept == 0), 30) if number else 40
        made.append([*earlier[:kept], *random.integers(3, tiny.VOCABULARY, added).tolist()][:longest])
    return made


def rows(seed, in_row=1, count=6):
    """As `tiny.rows` gives them. Every other document has targets only in its second half."""
    pairs = []
    for number, ids in enumerate(map(torch.tensor, documents(seed, count))):
        pairs.append((ids, ids.masked_fill(torch.arange(len(ids)) < number % 2 * len(ids) // 2, -100)))
    return [pairs[at : at + in_row] for at in range(0, count, in_row)]


def answers(prompt, lengths, seed=0):
    """Rows with one prompt, and targets in their answers only."""
    first, _ = tiny.document(prompt, seed)
    wholes = [torch.cat([first, tiny.document(length, seed + 1 + at)[0]]) for at, length in enumerate(lengths)]
    return [[(ids, ids.masked_fill(torch.arange(len(ids)) < prompt, -100))] for ids in wholes]
