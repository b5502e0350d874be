"""Draw the speed-ups in the first table of docs/performance.md: python -m tests.benchmarks.plot"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"

if __name__ == "__main__":
    rows = re.findall(
        r"^\| (.+?) \|.*\| \**([\d.]+)x\** \| ([\d.]+)x \|$", (DOCS / "performance.md").read_text(), re.MULTILINE
    )
    names, measured, targets = [name for name, _, _ in rows], *([float(row[index]) for row in rows] for index in (1, 2))
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if value >= target else "tab:orange" for value, target in zip(measured, targets, strict=True)]
    axes.bar_label(
        axes.barh([name.replace("`", "") for name in names], measured, color=colours),
        fmt="%.2fx",
        label_type="center",
        color="white",
    )
    axes.scatter(targets, range(len(rows)), marker="|", s=400, color="black", label="target", zorder=3)
    axes.set(xlabel="times the peer's speed, on a CPU")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(DOCS / "performance.png", dpi=110)
