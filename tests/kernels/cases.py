"""Ring steps, each a list of blocks, that every kernel must get right."""

from itertools import accumulate

from lightning_seqpar.kernels.interface import Block, banded


def documents(lengths, lower=None, upper=0):
    starts = accumulate(lengths, initial=0)
    return [banded(start, n, start, n, lower, upper) for start, n in zip(starts, lengths, strict=False)]


STEPS = {
    "full": [[Block(0, 9, 0, 14)]],
    "causal": [documents([37])],
    "one token": [documents([1])],
    "one query each": [[Block(0, 1, 0, 5), Block(2, 1, 5, 3)]],
    "offset": [[Block(3, 6, 2, 17, upper=11)]],
    "tall causal": [[Block(0, 20, 0, 3, upper=0)]],
    "tall offset": [[Block(1, 19, 4, 6, upper=2)]],
    "window": [documents([41], lower=-6)],
    "window longer than a strip": [documents([300], lower=-140)],
    "window of one": [documents([7], lower=0)],
    "two-sided window": [documents([30, 4, 9], lower=-5, upper=3)],
    "tail of a window": [[Block(0, 5, 0, 8, lower=0)]],
    "tall tail of a window": [[Block(0, 20, 0, 3, lower=-17)]],
    "tall window": [[Block(0, 14, 0, 5, lower=-9, upper=1)]],
    "packed": [documents([5, 1, 33, 2, 12])],
    "packed windows": [documents([5, 1, 33, 2, 12], lower=-7)],
    "gaps": [[Block(2, 4, 20, 4, upper=0), Block(9, 5, 3, 5, upper=0), Block(20, 3, 11, 6)]],
    "shared queries": [[Block(0, 8, 0, 5), Block(4, 9, 7, 6), Block(0, 13, 14, 13, upper=0), Block(6, 2, 30, 2)]],
    "shared keys": [[Block(0, 4, 0, 9), Block(4, 6, 3, 8), Block(12, 3, 0, 9)]],
    "three steps": [documents([6, 10]), [Block(3, 3, 16, 7), Block(6, 10, 23, 4)], [Block(0, 9, 27, 9, lower=0)]],
}
