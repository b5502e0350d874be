"""Trained weights as a folder that `from_pretrained` loads."""

import itertools
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from lightning_seqpar.recipes.frozen_base import FrozenBase
from lightning_seqpar.recipes.pretrained import Pretrained, find_file
from lightning_seqpar.recipes.saved_runs import require_same_tensors

ExportDtype = Literal["source", "trained", "float32", "bfloat16", "float16"]

_PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# Files that `from_pretrained` would read in place of a new export's, or together with them.
_MODEL_FILES = ("config.json", "adapter_config.json", "adapter_model.*", "model*.safetensors*", "pytorch_model*.bin*")


def holds_model(folder: str | Path) -> bool:
    return any(Path(folder, name).exists() for name in _MODEL_FILES[:2])


def check_destination(folder: Path, source: Pretrained) -> None:
    if folder.is_file():
        raise ValueError(f"The export cannot go to {folder}, which is a file. Name a folder.")
    if source.has_adapter and folder.resolve() == Path(source.base).resolve():
        raise ValueError(f"The export cannot go to {folder}, which holds the adapter's base. Name another folder.")


def write_export(
    folder: Path,
    source: Pretrained,
    state: Mapping[str, Tensor],
    tokenizer: Any,
    stop_tokens: Sequence[str],
    *,
    dtype: ExportDtype,
    merge_adapter: bool,
    frozen_digest: str | None,
) -> None:
    """`state` is that of `source.load()`. It goes into a newly loaded model, which has what training left out."""
    check_destination(folder, source)
    trained = next(x.dtype for x in state.values() if x.is_floating_point())
    model = source.load_base(trained if dtype == "trained" else "auto" if dtype == "source" else dtype, whole=True)
    # transformers keeps some tensors in fp32, whatever the dtype.
    dtypes = {name: x.dtype for name, x in model.state_dict().items()}
    if source.has_adapter:
        # The adapter is merged before any rounding.
        model = source.load(torch.float32 if merge_adapter else "auto")
        frozen = FrozenBase.of(model)
        frozen.check(frozen_digest, source.base)
        _assign(
            model,
            {name: x.float() if merge_adapter and x.is_floating_point() else x for name, x in state.items()},
            frozen.names,
        )
        model = _merged(model) if merge_adapter else model
    elif state.keys() == dtypes.keys():
        _assign(model, state)
    else:
        text_model = source.load("auto")
        _assign(text_model, state)
        _assign(model.get_decoder(), text_model.get_decoder().state_dict())
        _assign(model.get_output_embeddings(), text_model.get_output_embeddings().state_dict())
    is_apart = source.has_adapter and not merge_adapter
    if not is_apart:
        for name, x in model.state_dict(keep_vars=True).items():
            x.data = x.data.to(dtypes[name])
    elif dtype not in ("source", "trained"):
        model.to(getattr(torch, dtype))
    if is_apart and source.config:
        rank_zero_warn(f"An adapter's folder cannot hold `config`. Load its base model with {dict(source.config)}.")
    if tokenizer is not None:
        _add_stop_tokens(model, tokenizer.convert_tokens_to_ids(list(stop_tokens)))

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as partial:
        model.save_pretrained(partial)
        if is_apart:
            model.generation_config.save_pretrained(partial)
        if tokenizer is not None:
            tokenizer.save_pretrained(partial)
        if model.config.get_text_config() is not model.config:
            for file in filter(None, (find_file(source.base, name) for name in _PROCESSORS)):
                shutil.copyfile(file, Path(partial, Path(file).name))
        _move_in(list(Path(partial).iterdir()), folder)
    rank_zero_info(f"Exported the {'adapter' if is_apart else 'model'} to {folder}")


def _assign(model: torch.nn.Module, state: Mapping[str, Tensor], frozen: frozenset[str] = frozenset()) -> None:
    """In the state's own dtype. Tied weights stay tied."""
    own = model.state_dict(keep_vars=True)
    require_same_tensors(state, own, frozen)
    for name, x in state.items():
        own[name].data = x.detach().to("cpu", copy=True)


def _merged(model: Any) -> Any:
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    tokens, head = (getattr(each, "base_layer", each) for each in ends)
    # An adapter on one of two tied layers must not be merged into both.
    if (tokens, head) != ends and tokens.weight is head.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def _add_stop_tokens(model: Any, trained: list[int]) -> None:
    for config in (model.generation_config, model.config.get_text_config()):
        old = getattr(config, "eos_token_id", None)
        known = [old] if isinstance(old, int) else list(old or ())
        if new := [each for each in trained if each not in known]:
            # Some configs take one id only.
            config.eos_token_id = new + known if config is model.generation_config else trained[0]


def _move_in(files: list[Path], folder: Path) -> None:
    """An earlier export in the folder is kept, in a subfolder."""
    earlier = {path for pattern in _MODEL_FILES for path in folder.glob(pattern)}
    earlier |= {folder / file.name for file in files if (folder / file.name).exists()}
    if earlier:
        aside = next(path for number in itertools.count(1) if not (path := folder / f"earlier-{number}").exists())
        aside.mkdir()
        for path in earlier:
            path.rename(aside / path.name)
        rank_zero_info(f"Moved the files that were in the way to {aside}")
    for file in files:
        file.rename(folder / file.name)
