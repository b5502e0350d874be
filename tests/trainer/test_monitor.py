import csv

import pytest
from lightning.pytorch.loggers import CSVLogger

from lightning_seqpar import SequenceParallelMonitor
from tests import fitting, ranks, tiny


def fit(folder):
    options = {"callbacks": [SequenceParallelMonitor(2)], "logger": CSVLogger(folder, version=0)}
    fitting.fit_tiny([tiny.collate(tiny.rows([64]))] * 4, {"layout": "contiguous", "attention": "ring"}, **options)


def test_it_logs_what_the_run_did(tmp_path):
    ranks.run(2, fit, tmp_path)
    with (tmp_path / "lightning_logs" / "version_0" / "metrics.csv").open() as file:
        rows = [
            {name.removeprefix("seqpar/"): float(value) for name, value in row.items()} for row in csv.DictReader(file)
        ]
    assert [row["step"] for row in rows] == [1, 3]
    # Rank 0 sends its 32 tokens' K/V twice and rank 1 their gradients once, in each of 2 layers.
    assert rows[1]["bytes_sent"] == 3 * 32 * (2 * 2 * 8 * 4) * 2 / 2
    assert rows[1]["work_imbalance"] == pytest.approx((32 * 32 + 528) / (64 * 65 / 4))
    assert rows[1]["tokens_per_second"] > 0 and rows[1]["seconds_waiting"] > 0 and rows[1]["peak_memory_bytes"] > 1e8
