"""`activation_checkpointing` with tiles gives what one process gives without either."""

import warnings

import pytest

from tests import fitting, ranks, tiny
from tests.models import outside
from tests.models.test_families import CAUSAL, stock_loss
from tests.models.test_outside import Steps
from tests.trainer.test_model_parallel import TIED, TP, TSP, with_lora

FAST, LEAN = ({"activation_checkpointing": kind, "tile_size": 16} for kind in ("fast", "lean"))
ROWS = [tiny.rows([5, 1, (70, 9), 25], [(60, 6), 29], seed=seed) for seed in range(2)]
BATCHES = [tiny.collate(rows) for rows in ROWS]


def strictly(fit, *args, **kwargs):
    """A block that is not recomputed in tiles would prove nothing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(recomputed whole|activation_checkpointing)")
        return fit(*args, **kwargs)


def some(values, *quick):
    return [pytest.param(each, marks=() if each in quick else pytest.mark.exhaustive) for each in values]


MESHES = {
    "one device": (1, {}),
    "ring": (2, {"attention": "ring"}),
    "ulysses": (2, {"attention": "ulysses"}),
    "hybrid": (4, {"attention": "hybrid"}),
    "one tile": (2, {"attention": "ulysses", "tile_size": "auto"}),
    "without padding": (3, {"remove_padding": True}),
    "data ranks, FSDP": (4, {"context_parallel_size": 2, "fsdp": True}),
    "tensor parallel": (4, TP),
    "split sequence, FSDP": (4, {**TSP, "fsdp": True}),
}


@pytest.mark.parametrize("kind", [FAST, LEAN], ids=["fast", "lean"])
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.abridged
def test_on_every_mesh(mesh, kind):
    world, strategy = MESHES[mesh]
    size = 2 if "context_parallel_size" in strategy else 1
    steps = [ROWS[start : start + size] for start in range(0, 2, size)]
    expected = tiny.train(tiny.model(**TIED), steps, tiny.accumulated(size))
    results = ranks.run(world, strictly, fitting.fit_tiny, BATCHES, kind | strategy, model=TIED)
    tiny.assert_trained_alike(results, expected)


@pytest.mark.parametrize("family", some(CAUSAL, "gemma2", "gpt_oss", "llama4_text", "deepseek_v3", "qwen3_next"))
def test_causal_family(family):
    model = {"family": family, **CAUSAL[family]}
    expected, run = tiny.train(tiny.model(**model), [ROWS[:1]]), [strictly] * (family not in ("lfm2", "qwen3_next"))
    for kind in (FAST, LEAN):
        tiny.assert_trained_alike(ranks.run(2, *run, fitting.fit_tiny, BATCHES[:1], kind, model=model), expected)


def fit_outside(name, strategy):
    case = outside.build(name)
    return fitting.fit(Steps(case.model, step=case.step), [case.batch], strategy)


@pytest.mark.parametrize("name", some(outside.CASES, "llama3", "diffusers flux", "gemma4", "whisper whole", "wav2vec2"))
def test_other_libraries_models(name):
    case = outside.build(name)
    expected, run = tiny.train(case.model, [case.batch], case.step), [strictly] * (name != "gemma4")
    for kind in (FAST, LEAN):
        tiny.assert_trained_alike(ranks.run(2, *run, fit_outside, name, kind), expected)


def test_a_routers_balance_loss_covers_all_tiles():
    model = {"family": "mixtral", **CAUSAL["mixtral"], "output_router_logits": True, "router_aux_loss_coef": 0.5}
    batches = [tiny.collate(tiny.rows([83], [60])), tiny.collate(tiny.rows([83], [60], [70]))]
    results = ranks.run(2, strictly, fitting.fit_tiny, batches, LEAN, model=model)
    tiny.assert_trained_alike(results, tiny.train(tiny.model(**model), batches, stock_loss))


LORA_TARGETS = ["q_proj", "o_proj", "down_proj"]


def fit_lora(strategy):
    return strictly(fitting.fit, fitting.LanguageModel(with_lora(LORA_TARGETS)), BATCHES, strategy)


def test_lora():
    expected = tiny.train(with_lora(LORA_TARGETS), [[rows] for rows in ROWS])
    tiny.assert_trained_alike(ranks.run(4, fit_lora, {**LEAN, **TP, "fsdp": True}), expected)
