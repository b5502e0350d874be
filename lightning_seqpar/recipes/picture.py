"""Drawing a layout: the attention mask coloured by rank, and each rank's work."""

import numpy as np
import torch

from lightning_seqpar.layout.layout import Layout
from lightning_seqpar.layout.reach import Reach

_PIXELS = 900


def draw(layout: Layout, reach: Reach, work: np.ndarray, path: str) -> None:
    try:
        from matplotlib import colormaps
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("Drawing needs matplotlib. Install the extra: `lightning-seqpar[plot]`.") from None

    ranks = range(layout.size)
    tokens = np.linspace(0, layout.length - 1, min(_PIXELS, layout.length)).astype(int)
    owner = layout.unshard([torch.full(layout.local_shape, rank) for rank in ranks])[0].numpy()[tokens]
    document = layout.unshard([layout.documents(rank) for rank in ranks])[0].numpy()[tokens]
    behind = tokens[:, None] - tokens
    visible = (
        (document[:, None] == document) & (behind >= 0) & (behind <= (np.inf if reach.left is None else reach.left))
    )
    palette = (
        colormaps["tab10"](np.arange(10)) if layout.size <= 10 else colormaps["turbo"](np.linspace(0, 1, layout.size))
    )

    figure = Figure(figsize=(9, 4.6), layout="constrained")
    mask, bars = figure.subplots(1, 2, width_ratios=[1.25, 1])
    image = np.where(visible[..., None], palette[owner][:, None], 1.0)
    mask.imshow(image, extent=(0, layout.length, layout.length, 0), interpolation="nearest")
    mask.set(title=f"Attention mask by the query's rank ({layout.kind})", xlabel="key", ylabel="query")
    bars.bar(list(ranks), work / work.mean(), color=palette[: layout.size])
    bars.axhline(1, color="black", linewidth=0.8)
    bars.set(
        title=f"Attention work: slowest / mean = {work.max() / work.mean():.2f}", xlabel="rank", ylabel="work / mean"
    )
    figure.savefig(path, dpi=110)
