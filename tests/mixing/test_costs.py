"""What `plan` says of models with mixers."""

import pytest
import transformers

from lightning_seqpar import plan_layout
from lightning_seqpar.distributed.transfer import traffic
from lightning_seqpar.recipes import meshes
from lightning_seqpar.recipes.command import main
from tests import fitting, ranks, tiny
from tests.mixing.test_hybrid_models import FAMILIES, model_of

DOCUMENTS = [900, 40, 260]


class Counting(fitting.LanguageModel):
    def on_train_start(self):
        self.meter = traffic(self.trainer.strategy.mesh.context)
        self.before = self.meter.bytes_sent


def bytes_counted(model):
    module = Counting(tiny.model(**model))
    fitting.fit(module, [tiny.collate(tiny.rows(DOCUMENTS))], {"attention": "ring"}, records=False)
    return module.meter.bytes_sent - module.before


def config_of(family, **changes):
    options = model_of(family, **changes)
    return transformers.AutoConfig.for_model(options.pop("family"), **tiny.SIZES | options)


@pytest.mark.parametrize("family", ["qwen4_text", "glm_moe_dsa", "bamba", "minimax"])
@pytest.mark.abridged
def test_planned_traffic_is_what_the_transport_counts_but_for_halos(family):
    planned, _ = meshes.costs(meshes.Model.of(config_of(family)), plan_layout([DOCUMENTS], 3), 1, 1, 4)
    assert ranks.run(3, bytes_counted, model_of(family)) == pytest.approx(planned.tolist(), rel=0.02)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_its_mixers_counted(family):
    model = meshes.Model.of(config_of(family))
    expected = {"falcon_h1": (2, 2), "deepseek_v32": (0, 2), "glm_moe_dsa": (0, 2), "qwen4_text": (0, 2)}
    expected |= {"qwen4_moe_text": (0, 3), "qwen4_exp_text": (0, 2)}
    assert (model.layers.total(), model.mixers.total()) == expected.get(family, (1, 1))


def test_more_ranks_than_heads_show_as_imbalance(tmp_path, capsys):
    config_of("qwen4_text").save_pretrained(tmp_path)
    main(["plan", str(tmp_path), "--devices=16", "--length=4096", "--memory=80"])
    table, _, advice = capsys.readouterr().out.partition("Estimated peak")
    rows = [line[1:].split() for line in table.splitlines()[3:] if line[:6].strip("* ").isdigit()]
    imbalance = {row[1]: float(row[-1]) for row in rows if row[2] == "1"}
    assert imbalance["16"] > 1.5 and imbalance["4"] < 1.05 and "context_parallel_size" in advice
