"""`plan --memory`: what each mesh needs under each setting, and the fastest that fits."""

from collections.abc import Iterator

from lightning_seqpar.recipes.meshes import Option
from lightning_seqpar.recipes.peak import Anatomy, Job, Widths
from lightning_seqpar.trainer.memory import Savings

GIB = 2**30
# The rest is for the count's error, fragmentation and the communication library.
USABLE = 0.9
# What an H100 computes while one byte crosses NVLink, InfiniBand or PCIe.
_IN_NODE, _BETWEEN_NODES, _TO_HOST = 2_000, 12_000, 20_000
# The part of a transfer that compute does not hide, where the two overlap.
_EXPOSED = 0.25
_TITLES = "nothing", "fsdp", "+ fast", "+ lean", "+ offload", "+ optimizer"


def ladder() -> Iterator[Savings]:
    savings: Savings | None = Savings()
    while savings is not None:
        yield savings
        savings = savings.next()


def _job(model: Anatomy, widths: Widths, option: Option, savings: Savings) -> Job:
    return Job(model, widths, option.data, option.context, option.tensor, option.ulysses, savings)


def _work(job: Job, option: Option, length: int, node: int) -> float:
    """A rough time for one row, as the FLOPs that its devices could have computed."""
    model, kind, ranks = job.model, job.savings.activation_checkpointing, option.context * option.tensor
    passes = 4 if kind else 3
    attention = 4 * model.heads.key_size * option.pairs * option.imbalance * (3.5 + (kind == "lean"))
    compute = 2 * passes * length * model.active_weights + attention
    repeats = 4 / 3 if kind == "lean" else 1
    exchanged = repeats * option.bytes_exchanged
    sent = _EXPOSED * repeats * (option.bytes_sent - option.bytes_exchanged - option.bytes_mixed)
    # Compute hides none of a mixer's transfers, and both kinds of checkpointing repeat them.
    sent += option.bytes_mixed * (1.5 if kind else 1)
    summed = 4 * (passes - 1) * (1 - 1 / job.tensor) * model.layers * model.hidden * length / job.context
    gathered = job.savings.fsdp * _EXPOSED * 2 * model.block_weights / job.tensor
    groups = job.ulysses * job.tensor, ranks, job.tensor, ranks * job.data
    links = (_IN_NODE if size <= node else _BETWEEN_NODES for size in groups)
    amounts = exchanged, sent, summed * job.widths.computed, gathered * job.widths.computed / option.rows
    waiting = sum(link * amount for link, amount in zip(links, amounts, strict=True))
    return compute + ranks * (waiting + _TO_HOST * _EXPOSED * job.on_host(option.rows * length) / option.rows)


def relative_times(model: Anatomy, widths: Widths, found: list[Option], length: int, node: int) -> list[float]:
    """A rough time for a row on each mesh, over the shortest."""
    times = [_work(_job(model, widths, option, Savings()), option, length, node) for option in found]
    return [each / min(times) for each in times]


def advise(
    model: Anatomy, widths: Widths, found: list[Option], length: int, memory: float, node: int
) -> tuple[Option, Savings] | None:
    """Print the table, and return the fastest that fits."""
    room, jobs = USABLE * memory * GIB, [(x, [_job(model, widths, x, each) for each in ladder()]) for x in found]
    print(f"\nEstimated peak in GiB, and the longest row that fits in {USABLE:.0%} of {memory:g} GiB:\n")
    print(Option.TITLE + "".join(f"{title:>16}" for title in _TITLES))
    for option, own in jobs:
        figures = ((job.peak(option.rows * length), job.longest(room) // option.rows) for job in own)
        cells = (f"{peak / GIB:,.1f} {_short(longest):>6}" for peak, longest in figures)
        print(f"  {option.row}" + "".join(f"{cell:>16}" for cell in cells))
    pairs = [(option, job) for option, own in jobs for job in own]
    if not (fitting := [(option, job) for option, job in pairs if job.peak(option.rows * length) <= room]):
        longest = max(job.longest(room) // option.rows for option, job in pairs)
        print(f"\nNothing fits {length:,} tokens. The longest row is {longest:,}; more needs more devices.")
        return None
    # The host's memory is not known, so offload comes last.
    option, job = min(
        fitting, key=lambda pair: (pair[1].savings.activation_offload, _work(pair[1], pair[0], length, node))
    )
    length *= option.rows
    on_host = job.on_host(length) * node / GIB
    host = f", and {on_host:,.0f} GiB of each host's memory" if on_host else ""
    print(f"\nThe fastest that fits should be this, with a peak of {job.peak(length) / GIB:,.1f} GiB{host}:\n")
    return option, job.savings


def _short(tokens: int) -> str:
    return (
        f"{tokens // 10**4 / 100:.2f}M" if tokens >= 10**6 else f"{tokens // 1000}k" if tokens >= 1000 else str(tokens)
    )
