"""A data module for language-model training on text files."""

import codecs
from functools import cached_property
from pathlib import Path
from typing import Any, get_args, override

import numpy as np
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_seqpar.recipes.data.columns import Fields
from lightning_seqpar.recipes.data.corpus import Corpus, default_cache_dir, load_corpus
from lightning_seqpar.recipes.data.loader import PredictionLoader, RowLoader, TrainingLoader
from lightning_seqpar.recipes.data.packing import Overlong, Rows, fit_to_rows, one_per_row, pack
from lightning_seqpar.recipes.data.reading import Reader, TextUnit
from lightning_seqpar.recipes.data.records import Purpose
from lightning_seqpar.recipes.data.sources import Files, Source, find_sources
from lightning_seqpar.recipes.data.tokenizing import load_tokenizer
from lightning_seqpar.recipes.data.values import DataError

Sources = str | dict[str, Any] | list[str | dict[str, Any]] | None

_SPLIT_OF_STAGE = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


class TextDataModule(LightningDataModule):
    """Reads files and hub data sets, tokenises them and packs the documents into rows.

    Args:
        tokenizer: A hub name or a local folder.
        train_files: A path, a glob, a hub name, the arguments of `load_dataset`, or a list of those.
        val_files: Files to validate on. Without them or `val_share`, `fit` does not validate.
        test_files: Files to test on.
        predict_files: Files to predict on, one record a row.
        val_share: The share of the training records to hold out for validation.
        sequence_length: The most tokens in a packed row.
        batch_size: Rows in each data rank's batch.
        overlong: For a longer record that has a prompt: "truncate" its end, "drop" it, "split" it or raise an "error".
        pairs: Batches hold both answers of each preference pair, for DPO.
        chat_template: In place of the tokenizer's: a template, a file that holds one, or another tokenizer.
        chat_template_kwargs: The template's variables, such as `enable_thinking`. A record's own come first.
        text_field: The field that holds plain text, if not "text".
        prompt_field: The field that holds a prompt, if not "prompt".
        completion_field: The field that holds the prompt's completion, if not "completion".
        messages_field: The field that holds a chat, if not "messages".
        text_unit: What one document is in a text file.
        encoding: The encoding of text, JSON and CSV files. The default is UTF-8, with or without a byte-order mark.
        shuffle: Whether each epoch takes the training rows in a new order.
        seed: Decides that order, and which records `val_share` holds out.
        cache_dir: Where tokens are stored, if not in ~/.cache/lightning_seqpar.
        trust_remote_code: Whether the tokenizer may run code from its repository.
    """

    def __init__(
        self,
        *,
        tokenizer: str | None = None,
        train_files: Sources = None,
        val_files: Sources = None,
        test_files: Sources = None,
        predict_files: Sources = None,
        val_share: float = 0.0,
        sequence_length: int = 4096,
        batch_size: int = 1,
        overlong: Overlong = "truncate",
        pairs: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        text_field: str | None = None,
        prompt_field: str | None = None,
        completion_field: str | None = None,
        messages_field: str | None = None,
        text_unit: TextUnit = "file",
        encoding: str = "utf-8-sig",
        shuffle: bool = True,
        seed: int = 0,
        cache_dir: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        _check_integer("sequence_length", sequence_length, 2)
        _check_integer("batch_size", batch_size, 1)
        _check_integer("seed", seed, 0)
        if text_unit not in get_args(TextUnit):
            raise ValueError(f"`text_unit` is {text_unit!r}. Set it to 'file', 'paragraph' or 'line'.")
        if overlong not in get_args(Overlong) or (pairs and overlong == "split"):
            split = "" if pairs else "'split', "
            raise ValueError(f"`overlong` is {overlong!r}. Set it to 'truncate', {split}'drop' or 'error'.")
        if not 0 <= val_share < 1 or (val_share and val_files):
            raise ValueError(f"`val_share` is {val_share!r}. Set it to a share below 1, and leave out `val_files`.")
        try:
            encoding = codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"`encoding` is {encoding!r}. Set it to a Python codec, such as 'cp1252'.") from None
        self.tokenizer = tokenizer
        self.train_files = train_files
        self.val_files = val_files
        self.test_files = test_files
        self.predict_files = predict_files
        self.val_share = val_share
        self.overlong = overlong
        self.pairs = pairs
        self.chat_template = chat_template
        self.chat_template_kwargs = dict(sorted((chat_template_kwargs or {}).items()))
        self.trust_remote_code = trust_remote_code
        self.sequence_length = sequence_length
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.cache_dir = Path(cache_dir).expanduser() if cache_dir else default_cache_dir()
        # There may be fewer records to predict on than data ranks.
        self.allow_zero_length_dataloader_with_multiple_devices = True
        fields = Fields.choose(text_field, prompt_field, completion_field, messages_field)
        self._reader = Reader(fields, text_unit, "utf-8-sig" if encoding == "utf-8" else encoding)
        # Of each split that has been set up.
        self.rows: dict[str, Rows] = {}
        self._training_loader: TrainingLoader | None = None
        self._restored: dict[str, Any] | None = None

    @cached_property
    def loaded_tokenizer(self) -> Any:
        """The transformers tokenizer that `tokenizer` names."""
        if not self.tokenizer:
            raise ValueError("TextDataModule has no tokenizer. Set `tokenizer` to a hub name or a local folder.")
        return load_tokenizer(str(self.tokenizer), self.chat_template, self.trust_remote_code)

    @override
    def prepare_data(self) -> None:
        """Fill the token cache. Lightning runs this on one process of each node while the others wait."""
        splits = self._splits(self.trainer.state.fn if self.trainer else None)
        for origin, sources in self._sources(splits).items():
            self._corpus(origin, sources, is_prepared=False)

    @override
    def setup(self, stage: str | None = None) -> None:
        self._set_up(self._splits(stage))
        if stage == TrainerFn.FITTING:
            self._training_loader = self._restored = None

    @override
    def train_dataloader(self) -> TrainingLoader:
        trainer = self.trainer if isinstance(self.trainer, Trainer) and self.trainer.state.fn == "fit" else None
        previous = self._training_loader
        if trainer is not None and previous is not None and previous.batch_size == self.batch_size:
            return previous  # `reload_dataloaders_every_n_epochs` must not lose the position.
        self._training_loader = loader = TrainingLoader(
            self._rows_of("train"),
            self.batch_size,
            *self._data_rank(),
            sequence_length=self.sequence_length,
            shuffle=self.shuffle,
            seed=self.seed,
            trainer=trainer,
        )
        if self._restored is not None:
            loader.load_state_dict(self._restored)
            self._restored = None
        return loader

    @override
    def val_dataloader(self) -> RowLoader | list[RowLoader]:
        if not (self.val_files or self.val_share):
            return []
        return RowLoader(self._rows_of("val"), self.batch_size, *self._data_rank())

    @override
    def test_dataloader(self) -> RowLoader:
        return RowLoader(self._rows_of("test"), self.batch_size, *self._data_rank())

    @override
    def predict_dataloader(self) -> PredictionLoader:
        return PredictionLoader(self._rows_of("predict"), self.batch_size, *self._data_rank())

    @override
    def state_dict(self) -> dict[str, Any]:
        """The training position.

        Lightning saves the loader's own state too, but does not restore it at the end of an epoch, nor once
        `configure_optimizers` has read `trainer.estimated_stepping_batches`.
        """
        return self._training_loader.state_dict() if self._training_loader is not None else {}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._training_loader, self._restored = None, state_dict or None

    def _data_rank(self) -> tuple[int, int]:
        ranks = (self.trainer.distributed_sampler_kwargs if self.trainer else None) or {}
        return ranks.get("rank", 0), ranks.get("num_replicas", 1)

    def _splits(self, stage: str | None) -> list[str]:
        validates = ["val"] if self.val_files or self.val_share else []
        if stage is None:
            return [split for split in ("train", "test", "predict") if getattr(self, f"{split}_files")] + validates
        return [_SPLIT_OF_STAGE[stage], *(validates if stage == "fit" else [])]

    def _origin(self, split: str) -> str:
        """The split whose files hold this one's records."""
        return "train" if split == "val" and self.val_share else split

    def _sources(self, splits: list[str]) -> dict[str, list[Source]]:
        """By origin. All are found before the slow work on any of them starts."""
        found = {}
        for origin in map(self._origin, splits):
            if not (files := getattr(self, f"{origin}_files")):
                raise ValueError(f"This stage needs `{origin}_files`. Set it to a path, a glob or a hub name.")
            found[origin] = find_sources(files, origin)
        return found

    def _corpus(self, origin: str, sources: list[Source], *, is_prepared: bool) -> Corpus:
        predicting = origin == "predict"
        purpose = Purpose(self._reader.fields, predicting, self.pairs and not predicting, self.chat_template_kwargs)
        return load_corpus(
            sources, self._reader, purpose, self.loaded_tokenizer, self.cache_dir, is_prepared=is_prepared
        )

    def _set_up(self, splits: list[str]) -> None:
        # A running Trainer has just called `prepare_data` on this node.
        is_prepared = isinstance(self.trainer, Trainer) and self.trainer.state.status == "running"
        for origin, sources in self._sources(splits).items():
            corpus = self._corpus(origin, sources, is_prepared=is_prepared)
            for note, (count, first) in corpus.notes.items():
                rank_zero_warn(note.replace("{}", f"{count} record(s) of `{origin}_files`") + f" The first is {first}.")
            if corpus.unused_fields:
                rank_zero_info(f"These fields of `{origin}_files` are not used: {', '.join(corpus.unused_fields)}")
            self.rows |= {split: self._make_rows(split, corpus) for split in splits if self._origin(split) == origin}

    def _rows_of(self, split: str) -> Rows:
        if split not in self.rows:
            self._set_up([split])
        return self.rows[split]

    def _make_rows(self, split: str, corpus: Corpus) -> Rows:
        # Not the pad token: one that was added later may lie outside the model's embedding.
        pad_id = self.loaded_tokenizer.eos_token_id
        if split == "predict":
            return one_per_row(corpus, pad_id)
        documents = self._documents_of(split, corpus)
        cuts = fit_to_rows(corpus, documents, self.sequence_length, self.overlong, self.pairs)
        self._report_overlong(split, corpus, documents, cuts.documents)
        return pack(corpus, cuts, self.sequence_length, pad_id, self.pairs)

    def _documents_of(self, split: str, corpus: Corpus) -> np.ndarray:
        if not self.val_share or split not in ("train", "val"):
            return np.arange(len(corpus.lengths))
        if (count := int(corpus.records[-1]) + 1) < 2:
            raise DataError("`val_share` needs two records, and `train_files` has one. For text, set `text_unit`.")
        held_out = np.random.RandomState(self.seed).permutation(count) < np.clip(
            round(self.val_share * count), 1, count - 1
        )
        return np.flatnonzero(held_out[corpus.records] == (split == "val"))

    def _report_overlong(self, split: str, corpus: Corpus, documents: np.ndarray, kept: np.ndarray) -> None:
        long = documents[corpus.is_prompted[documents] & (corpus.lengths[documents] > self.sequence_length)]
        if not len(long):
            return
        fact = (
            f"{len(np.unique(corpus.records[long]))} prompted record(s) of `{self._origin(split)}_files` are longer "
            f"than `sequence_length={self.sequence_length}`"
        )
        fix = f"Raise `sequence_length`, or see `overlong`; the longest record has {corpus.lengths[long].max()} tokens."
        if self.overlong == "error" or not len(kept):
            raise DataError(f"{fact}{'' if len(kept) else ', and no record is left'}. {fix}")
        gone = len(np.setdiff1d(corpus.records[long], corpus.records[kept]))
        outcome = {
            "split": "They are cut into pieces, so their later tokens do not see the whole prompt",
            "drop": f"{gone} are dropped, and any others lose their later turns",
            "truncate": f"Their ends are cut off, and {gone} that have no answer left are dropped",
        }
        rank_zero_warn(f"{fact}. {outcome[self.overlong]}. {fix}")


def packed_document_lengths(files: Files, *, tokenizer: str, sequence_length: int, **settings: Any) -> list[list[int]]:
    """The rows that training on `files` would use, unshuffled, each as the lengths of its documents.

    `settings` are further arguments of `TextDataModule`.
    """
    settings |= {"tokenizer": tokenizer, "train_files": files, "sequence_length": sequence_length}
    return TextDataModule(**settings)._rows_of("train").document_lengths()


def _check_integer(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**32:
        raise ValueError(f"`{name}` is {value!r}. Set it to a whole number from {least} to {2**32 - 1}.")
