"""The ready modules through the command, beside plain loops."""

import json
import shutil

import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from lightning_seqpar.recipes.causal_lm import CausalLM
from lightning_seqpar.recipes.dpo import DPO
from lightning_seqpar.recipes.saved_runs import open_checkpoint
from tests import ranks, tiny
from tests.mixing import families
from tests.recipes import plain_loops, templates
from tests.recipes.test_command import EXAMPLES, command, exit_message, logged
from tests.recipes.test_data import PROSE, save_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS, PAIRS = EXAMPLES / "data" / "chats.jsonl", EXAMPLES / "data" / "pairs.jsonl"
LORA, RATE = {"r": 16, "lora_alpha": 32}, 0.02


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    save_tokenizer(folder)
    tiny.model(vocab_size=512, tie_word_embeddings=True, max_position_embeddings=256, eos_token_id=1).save_pretrained(
        folder
    )
    return folder


def words(source, out, devices, steps=2, **changes):
    """SGD at a constant rate, on the whole data set in each step."""
    given = {"seed_everything": 0, "model.name_or_path": source, "model.export_dir": out / "export"}
    given |= {"model.optimizer": "SGD", "model.learning_rate": RATE, "model.schedule": "constant"}
    given |= {"data.cache_dir": out / "cache", "trainer.default_root_dir": out, "trainer.max_epochs": steps}
    given |= {"trainer.accelerator": ranks.DEVICE_TYPE, "trainer.devices": devices}
    given |= {"trainer.enable_progress_bar": False, "trainer.log_every_n_steps": 1}
    given |= {name.replace("__", "."): value for name, value in changes.items()}
    return [f"--{name}={json.dumps(x) if isinstance(x, dict) else x}" for name, x in given.items() if x is not None]


def strategy(**options):
    return {"class_path": "lightning_seqpar.SequenceParallelStrategy", "init_args": options}


def tokenizer_of(name):
    return transformers.AutoTokenizer.from_pretrained(name)


def assert_same_run(out, expected, tolerance=1e-5, kind=transformers.AutoModelForCausalLM):
    tiny.assert_close(logged(out, "train_loss"), expected["losses"], tolerance)
    tiny.assert_close(logged(out, "grad_norm"), expected["norms"], 10 * tolerance)
    exported = kind.from_pretrained(out / "export").state_dict()
    tiny.assert_close(exported, expected["model"].state_dict(), tolerance)
    # The change is small beside the weights, so it is compared too, as closely as their rounding allows.
    ours, theirs = (
        torch.cat([(x - expected["before"][name]).flatten() for name, x in state.items() if x.ndim > 1][-20:])
        for state in (exported, expected["model"].state_dict())
    )
    assert theirs.norm() > 0 and (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("example", ["lora", "dpo", "long_context"])
@pytest.mark.parametrize("model", ["tiny", pytest.param("SmolLM2", marks=pytest.mark.exhaustive)])
def test_example_matches_a_plain_loop_and_exports(source, tmp_path, monkeypatch, example, model):
    if model == "SmolLM2":
        try:
            plain_loops.load(source := SMOLLM2)
        except OSError as error:
            pytest.skip(f"The model cannot be downloaded: {error}")
        ranks.stop_all()
    (book := tmp_path / "book.txt").write_text(PROSE * 12)
    files, tokenizer = {"lora": CHATS, "dpo": PAIRS, "long_context": book}[example], tokenizer_of(source)
    flags = words(source, tmp_path, 2, data__train_files=files)
    ranks.run(2, command, "fit", f"--config={EXAMPLES / example}.yaml", *flags, timeout=400)
    if example == "long_context":
        config = transformers.AutoConfig.from_pretrained(source)
        length = config.max_position_embeddings
        config.rope_parameters |= {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": length}
        config.max_position_embeddings = 2 * length
        plain, objective = plain_loops.load(source, config=config), plain_loops.text(tokenizer, files)
        saved = transformers.AutoConfig.from_pretrained(tmp_path / "export")
        assert (saved.rope_parameters, saved.max_position_embeddings) == (config.rope_parameters, 2 * length)
    else:
        plain = plain_loops.load(source, LORA)
        is_dpo = example == "dpo"
        objective = (
            plain_loops.preferences(tokenizer, files, plain, 0.1) if is_dpo else plain_loops.chats(tokenizer, files)
        )
    assert_same_run(tmp_path, plain_loops.train(plain, objective, 2, RATE))
    assert logged(tmp_path, "learning_rate") == pytest.approx([RATE] * 2)
    assert min(logged(tmp_path, "seqpar/tokens_per_second")) > 0


@pytest.mark.abridged
@pytest.mark.parametrize("lora", [None, LORA], ids=["copy", "base"])
@pytest.mark.parametrize(
    "mesh", [{"context_parallel_size": 2, "fsdp": True}, {"context_parallel_size": 1, "tensor_parallel_size": 2}]
)
@pytest.mark.also_simulated
def test_dpo_weights_pairs_equally_over_data_ranks_and_micro_batches(source, tmp_path, lora, mesh):
    settings = {"data__train_files": PAIRS, "data__val_files": PAIRS, "data__sequence_length": 240, "dpo__beta": 0.3}
    settings |= {"trainer__accumulate_grad_batches": 3, "trainer__strategy": strategy(**mesh), "model__lora": lora}
    ranks.run(4, command, "fit", *words(source, tmp_path, 4, **settings))
    plain = plain_loops.load(source, lora)
    objective = plain_loops.preferences(tokenizer_of(source), PAIRS, plain, 0.3)
    expected = plain_loops.train(plain, objective, 2, RATE)
    assert_same_run(tmp_path, expected)
    tiny.assert_close(logged(tmp_path, "val_loss")[0], expected["losses"][1])
    assert DPO.load_from_checkpoint(next(tmp_path.glob("**/*.ckpt")), map_location="cpu").beta == 0.3


def test_train_loss_is_the_whole_steps(source, tmp_path):
    settings = {"data__train_files": CHATS, "data__sequence_length": 200, "trainer__accumulate_grad_batches": 8}
    ranks.run(
        2, command, "fit", *words(source, tmp_path, 2, trainer__strategy=strategy(context_parallel_size=1), **settings)
    )
    objective = plain_loops.chats(tokenizer_of(source), CHATS)
    assert_same_run(tmp_path, plain_loops.train(plain_loops.load(source), objective, 2, RATE))


def logits(model):
    return model.eval()(input_ids=torch.arange(3, 40)[None]).logits


def test_dora_goes_on_from_its_folder_and_either_checkpoint_form_exports(source, tmp_path):
    first, second, dora = tmp_path / "first", tmp_path / "second", LORA | {"use_dora": True}
    sharded = strategy(fsdp=True, sharded_checkpoints=True)
    settings = {"steps": 1, "data__train_files": CHATS}
    ranks.run(2, command, "fit", *words(source, first, 2, model__lora=dora, model__merge_adapter=False, **settings))
    for file in (first / "export").glob("tokenizer*"):
        file.unlink()
    ranks.run(2, command, "fit", *words(first / "export", second, 2, trainer__strategy=sharded, **settings))
    expected = plain_loops.train(
        plain_loops.load(source, dora), plain_loops.chats(tokenizer_of(source), CHATS), 2, RATE
    )
    tiny.assert_close(logged(first, "train_loss") + logged(second, "train_loss"), expected["losses"])

    for kind, flags in [(transformers.AutoModelForCausalLM, []), (peft.AutoPeftModelForCausalLM, ["--adapter=apart"])]:
        folder = tmp_path / f"out{len(flags)}"
        command("export", str(next(second.glob("**/*.ckpt"))), str(folder), *flags)
        assert (folder / "adapter_config.json").exists() == bool(flags)
        tiny.assert_close(logits(kind.from_pretrained(folder)), logits(expected["model"]))
    command("export", str(next(first.glob("**/*.ckpt"))), str(tmp_path / "whole"), "--adapter=apart")
    tiny.assert_close(
        *(load_file(each / "adapter_model.safetensors") for each in (tmp_path / "whole", first / "export")), 0
    )


def test_export_has_the_sources_dtype_the_trained_template_and_its_stop_tokens(tmp_path):
    source = save_tokenizer(tmp_path / "source", template=None, markers=templates.MARKERS)
    tiny.model(vocab_size=512, eos_token_id=7).bfloat16().save_pretrained(source)
    settings = {"data__train_files": CHATS, "data__chat_template": templates.NEXT_MARKER}
    ranks.run(1, command, "fit", *words(source, tmp_path, 1, steps=1, **settings))
    shutil.move(source, tmp_path / "moved")
    export = "export", str(next(tmp_path.glob("**/*.ckpt"))), str(tmp_path / "export")
    assert "cannot be loaded" in exit_message(*export)
    command(*export, f"--source={tmp_path / 'moved'}")

    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(export[2]), tokenizer_of(export[2])
    earlier = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export" / "earlier-1")
    assert (model.dtype, earlier.dtype) == (torch.bfloat16, torch.float32)
    tiny.assert_close(model.state_dict(), earlier.bfloat16().state_dict(), 0)
    assert tokenizer.chat_template == templates.NEXT_MARKER
    assert model.generation_config.eos_token_id == [tokenizer.convert_tokens_to_ids("<user>"), 7]
    assert "cannot be read as a checkpoint" in exit_message("export", str(CHATS), export[2])


def vision_language_model(name):
    text = tiny.SIZES | {"vocab_size": 512, "max_position_embeddings": 256}
    vision = {"hidden_size": 16, "intermediate_size": 32}
    if name == "qwen3_5":
        text |= families.DELTA
        text["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 1.0,
            "mrope_section": [2, 1, 1],
        }
        text["head_dim"] = 8
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
    else:
        text["model_type"] = "llama"
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=vision)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize(("name", "lora"), [("qwen3_5", None), ("qwen3_5", LORA), ("llava", None)])
@pytest.mark.abridged
def test_a_vision_language_model_trains_on_text_and_keeps_its_tower(tmp_path, name, lora):
    source, kind = save_tokenizer(tmp_path / "source"), transformers.AutoModelForImageTextToText
    vision_language_model(name).save_pretrained(source)
    (tmp_path / "source" / "preprocessor_config.json").write_text("{}")
    settings = {"data__train_files": CHATS, "model__lora": lora, "trainer__strategy": strategy(fsdp=True)}
    if name == "llava":
        # DDP raises if a parameter that is not frozen goes unused.
        settings["trainer__strategy"] = "ddp"
    ranks.run(2, command, "fit", *words(source, tmp_path, 2, **settings))
    plain = plain_loops.load(source, lora and lora | {"exclude_modules": ".*visual.*"}, kind)
    assert_same_run(
        tmp_path, plain_loops.train(plain, plain_loops.chats(tokenizer_of(source), CHATS), 2, RATE), kind=kind
    )
    assert (tmp_path / "export" / "preprocessor_config.json").exists()


def test_flags_come_before_a_checkpoints_settings(source, tmp_path):
    first, second, third = (tmp_path / name for name in ("first", "second", "third"))
    flags = words(source, first, 1, data__train_files=CHATS, model__lora=LORA, model__schedule="linear")
    ranks.run(1, command, "fit", *flags)
    exported = (first / "export" / "model.safetensors").read_bytes()
    inherited = dict.fromkeys(("model__name_or_path", "model__optimizer", "model__schedule"))
    inherited |= {"data__train_files": CHATS, "ckpt_path": next(first.glob("**/*.ckpt")), "steps": 4}
    ranks.run(1, command, "fit", *words(source, second, 1, model__learning_rate=0.4, **inherited))
    assert logged(first, "learning_rate") + logged(second, "learning_rate") == pytest.approx([RATE, RATE / 2, 0.2, 0.1])
    assert (second / "export" / "model.safetensors").exists()
    ranks.run(1, command, "fit", *words(source, third, 1, model__export_dir=None, **inherited))
    assert (first / "export" / "model.safetensors").read_bytes() == exported
    for change, message in [
        ("--model.optimizer=Adam", "holds the state of SGD"),
        ("--model.lora=null", "differ in"),
        ("--model.lora.r=4", "differ in"),
        ("--ckpt_path=absent.ckpt", "cannot be read"),
    ]:
        assert message in ranks.run(1, exit_message, "fit", *words(source, third, 1, **inherited), change)[0]
    # The settings that a run saves start it again.
    ranks.run(1, command, "validate", f"--config={next(first.glob('**/config.yaml'))}", f"--data.val_files={CHATS}")


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        (
            ["--optimizer=RMSprop", "--optimizer.lr=0.01", "--lr_scheduler=StepLR", "--lr_scheduler.step_size=2"],
            [1, 1, 0.1, 0.1],
        ),
        (
            ["--optimizer=Muon", "--model.learning_rate=0.01", "--model.schedule=linear", "--model.warmup_ratio=0.5"],
            [0, 0.5, 1, 0.5],
        ),
        (["--model.optimizer=LBFGS", "--model.optimizer_args.max_iter=2", "--model.learning_rate=0.01"], [1] * 4),
    ],
)
@pytest.mark.abridged
def test_optimizers_and_schedules(source, tmp_path, flags, rates):
    ranks.run(2, command, "fit", *words(source, tmp_path, 2, steps=4, data__train_files=CHATS), *flags)
    assert logged(tmp_path, "learning_rate") == pytest.approx([0.01 * rate for rate in rates])
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "export"))
    assert not any(torch.equal(before[name], after[name]) for name in before)


def warnings_of(*flags):
    with pytest.warns(UserWarning) as caught:
        command(*flags)
    return " ".join(str(each.message) for each in caught)


def test_lengths_and_ids_beyond_the_models_are_named(source, tmp_path):
    flags = words(source, tmp_path, 1, steps=1, data__train_files=CHATS)
    (said,) = ranks.run(1, warnings_of, "fit", *flags, "--model.config.max_position_embeddings=64")
    assert "`max_position_embeddings` is 64" in said and "yarn" in said
    learned = save_tokenizer(tmp_path / "learned")
    for size, message in [(512, "`n_positions` is 64"), (97, "embedding has 97 rows")]:
        tiny.model("gpt2", vocab_size=size, max_position_embeddings=64).save_pretrained(learned)
        assert message in ranks.run(1, exit_message, "fit", *flags, f"--model.name_or_path={learned}")[0]


OWN_CODE = """import transformers
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def with_modules_in(folder, function, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(folder))
        return function(*flags)


@pytest.mark.exhaustive
def test_a_models_own_code_runs_only_when_it_is_trusted(source, tmp_path):
    own = shutil.copytree(source, tmp_path / "own")
    (own / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((own / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (own / "config.json").write_text(json.dumps(config))
    flags = ["fit", *words(own, tmp_path, 1, steps=1, data__train_files=CHATS)]
    assert "trust_remote_code" in ranks.run(1, exit_message, *flags)[0]
    ranks.run(1, with_modules_in, tmp_path / "modules", command, *flags, "--model.trust_remote_code=true")
    assert (tmp_path / "export" / "own.py").exists()
    ranks.stop_all()  # transformers has registered the class there.
    assert (
        "trust_remote_code" in ranks.run(1, exit_message, *flags, f"--ckpt_path={next(tmp_path.glob('**/*.ckpt'))}")[0]
    )


def test_an_adapter_for_another_model_is_refused(source, tmp_path):
    peft.get_peft_model(tiny.model(num_hidden_layers=3), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(
        tmp_path / "adapter"
    )
    config = json.loads((path := tmp_path / "adapter" / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": str(source)}))
    flags = words(path.parent, tmp_path, 1, data__train_files=CHATS)
    assert "its base model differ in" in ranks.run(1, exit_message, "fit", *flags)[0]


@pytest.mark.parametrize("mesh", [{}, {"fsdp": True}, {"fsdp": True, "sharded_checkpoints": True}])
@pytest.mark.abridged
def test_an_adapters_checkpoint_leaves_out_its_base_and_resumes_on_that_base_only(source, tmp_path, mesh):
    first, second = tmp_path / "first", tmp_path / "second"
    settings = {"data__train_files": PAIRS, "trainer__strategy": strategy(**mesh)}
    ranks.run(2, command, "fit", *words(source, first, 2, steps=1, model__lora=LORA, dpo__reference="copy", **settings))
    settings["ckpt_path"] = next(first.glob("**/*.ckpt"))
    assert all("lora_" in key for key in open_checkpoint(settings["ckpt_path"])["state_dict"])
    ranks.run(2, command, "fit", *words(source, second, 2, **settings))
    plain = plain_loops.load(source, LORA)
    expected = plain_loops.train(plain, plain_loops.preferences(tokenizer_of(source), PAIRS, plain, 0.1), 2, RATE)
    assert_same_run(second, expected | {name: expected[name][1:] for name in ("losses", "norms")})

    other = shutil.copytree(source, tmp_path / "other")
    tiny.model(seed=1, vocab_size=512, tie_word_embeddings=True).save_pretrained(other)
    assert "other weights" in exit_message("export", str(settings["ckpt_path"]), str(second), f"--source={other}")
    assert all(
        "other weights" in each for each in ranks.run(2, exit_message, "fit", *words(other, second, 2, **settings))
    )


def test_settings_in_dicts_are_merged_with_yaml_and_a_checkpoints(source, tmp_path, capsys):
    settings = {"data__train_files": CHATS, "model__lora": LORA, "data__chat_template": templates.PLAIN}
    flags = ["--optimizer=SGD", "--optimizer.momentum=0.9", "--model.config.rope_parameters.factor", "4.0"]
    ranks.run(
        1,
        command,
        "fit",
        f"--config={EXAMPLES / 'long_context.yaml'}",
        *words(source, tmp_path, 1, steps=1, **settings),
        *flags,
    )
    flags = ["--model.lora.lora_dropout=1e-1", "--optimizer=SGD", "--optimizer.lr=0.001", "--print_config"]
    exit_message("test", f"--ckpt_path={next(tmp_path.glob('**/*.ckpt'))}", *flags)
    printed = yaml.safe_load(capsys.readouterr().out)
    assert (
        printed["model"]["lora"] == LORA | {"lora_dropout": 0.1} and printed["data"]["chat_template"] == templates.PLAIN
    )
    assert printed["model"]["config"] == {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}
    assert (printed["model"]["optimizer_args"], printed["model"]["learning_rate"]) == ({"momentum": 0.9}, 0.001)


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"init_lora_weights": "pissa"},
    ],
)
@pytest.mark.abridged
def test_a_merged_export_computes_what_was_trained(source, tmp_path, lora):
    settings = {"data__train_files": CHATS, "model__lora": lora, "trainer__strategy": strategy(fsdp=True)}
    ranks.run(2, command, "fit", *words(source, tmp_path, 2, model__learning_rate=0.5, **settings))
    module = CausalLM.load_from_checkpoint(next(tmp_path.glob("**/*.ckpt")), map_location="cpu")
    module.export(tmp_path / "again")
    for folder in ("export", "again"):
        tiny.assert_close(
            logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)), logits(module.model)
        )
        assert tokenizer_of(tmp_path / folder).chat_template
    with pytest.raises(ValueError, match="holds the adapter's base"):
        module.export(source)
