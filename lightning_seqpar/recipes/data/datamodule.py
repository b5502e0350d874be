"""A data module for language-model training on text files."""

import codecs
from functools import cached_property
from pathlib import Path
from typing import Any, get_args, override

import numpy as np
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn

from lightning_seqpar.recipes.data.corpus import Corpus, default_cache_dir, load_corpus
from lightning_seqpar.recipes.data.loader import PredictionLoader, RowLoader, TrainingLoader
from lightning_seqpar.recipes.data.packing import Rows, one_per_row, pack
from lightning_seqpar.recipes.data.reading import Files, Reader, TextUnit, find_files
from lightning_seqpar.recipes.data.records import Fields
from lightning_seqpar.recipes.data.tokenizing import load_tokenizer

_SPLIT_OF_STAGE = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


class TextDataModule(LightningDataModule):
    """Reads text, JSONL, CSV or Parquet files, tokenises them and packs the documents into rows.

    Args:
        tokenizer: A hub name or a local folder.
        train_files: A path, a glob or a list of them.
        val_files: Files to validate on. Without them, `fit` does not validate.
        test_files: Files to test on.
        predict_files: Files to predict on, one record a row.
        sequence_length: The most tokens in a packed row.
        batch_size: Rows in each data rank's batch.
        text_field: The field that holds plain text, if not "text".
        prompt_field: The field that holds a prompt, if not "prompt".
        completion_field: The field that holds the prompt's completion, if not "completion".
        messages_field: The field that holds a chat, if not "messages".
        text_unit: What one document is in a text file.
        encoding: The encoding of text, JSON and CSV files. The default is UTF-8, with or without a byte-order mark.
        shuffle: Whether each epoch takes the training rows in a new order.
        seed: Decides that order.
        cache_dir: Where tokens are stored, if not in ~/.cache/lightning_seqpar.
    """

    def __init__(
        self,
        *,
        tokenizer: str | None = None,
        train_files: str | list[str] | None = None,
        val_files: str | list[str] | None = None,
        test_files: str | list[str] | None = None,
        predict_files: str | list[str] | None = None,
        sequence_length: int = 4096,
        batch_size: int = 1,
        text_field: str | None = None,
        prompt_field: str | None = None,
        completion_field: str | None = None,
        messages_field: str | None = None,
        text_unit: TextUnit = "file",
        encoding: str = "utf-8-sig",
        shuffle: bool = True,
        seed: int = 0,
        cache_dir: str | None = None,
    ) -> None:
        super().__init__()
        _check_integer("sequence_length", sequence_length, 2)
        _check_integer("batch_size", batch_size, 1)
        _check_integer("seed", seed, 0)
        if text_unit not in get_args(TextUnit):
            raise ValueError(f"`text_unit` is {text_unit!r}. Set it to 'file', 'paragraph' or 'line'.")
        try:
            encoding = codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"`encoding` is {encoding!r}. Set it to a Python codec, such as 'cp1252'.") from None
        self.tokenizer = tokenizer
        self.train_files = train_files
        self.val_files = val_files
        self.test_files = test_files
        self.predict_files = predict_files
        self.sequence_length = sequence_length
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.cache_dir = Path(cache_dir).expanduser() if cache_dir else default_cache_dir()
        # There may be fewer records to predict on than data ranks.
        self.allow_zero_length_dataloader_with_multiple_devices = True
        self._fields = Fields.choose(text_field, prompt_field, completion_field, messages_field)
        self._reader = Reader(self._fields.names, text_unit, "utf-8-sig" if encoding == "utf-8" else encoding)
        self._rows: dict[str, Rows] = {}
        self._training_loader: TrainingLoader | None = None
        self._restored: dict[str, Any] | None = None

    @cached_property
    def loaded_tokenizer(self) -> Any:
        """The transformers tokenizer that `tokenizer` names."""
        if not self.tokenizer:
            raise ValueError("TextDataModule has no tokenizer. Set `tokenizer` to a hub name or a local folder.")
        return load_tokenizer(str(self.tokenizer))

    @override
    def prepare_data(self) -> None:
        """Fill the token cache. Lightning runs this on one process of each node while the others wait."""
        for split, paths in self._files(self.trainer.state.fn if self.trainer else None).items():
            self._corpus(split, paths)

    @override
    def setup(self, stage: str | None = None) -> None:
        for split, paths in self._files(stage).items():
            self._rows[split] = self._make_rows(split, paths)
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
        if not self.val_files:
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

    def _files(self, stage: str | None) -> dict[str, list[Path]]:
        """All of a stage's files, found before the slow work on any of them starts."""
        if stage is None:
            splits = [split for split in _SPLIT_OF_STAGE.values() if getattr(self, f"{split}_files")]
        else:
            splits = [_SPLIT_OF_STAGE[stage]] + (["val"] if stage == "fit" and self.val_files else [])
        return {split: self._paths(split) for split in splits}

    def _paths(self, split: str) -> list[Path]:
        setting = f"{split}_files"
        if not (files := getattr(self, setting)):
            raise ValueError(f"This stage needs `{setting}`. Set it to a path, a glob or a list of them.")
        return find_files(files, setting)

    def _corpus(self, split: str, paths: list[Path]) -> Corpus:
        return load_corpus(
            paths, self._reader, self._fields, self.loaded_tokenizer, self.cache_dir, predicting=split == "predict"
        )

    def _rows_of(self, split: str) -> Rows:
        if split not in self._rows:
            self._rows[split] = self._make_rows(split, self._paths(split))
        return self._rows[split]

    def _make_rows(self, split: str, paths: list[Path]) -> Rows:
        corpus = self._corpus(split, paths)
        tokenizer = self.loaded_tokenizer
        # Not the pad token: one that was added later may lie outside the model's embedding.
        pad_id = tokenizer.eos_token_id
        if split == "predict":
            return one_per_row(corpus, pad_id)
        if corpus.skipped:
            rank_zero_warn(
                f"Skipped {corpus.skipped} record(s) of `{split}_files` with no text, completion or assistant turn. "
                f"The first is {corpus.first_skipped}."
            )
        too_long = corpus.lengths > self.sequence_length
        ends = np.cumsum(corpus.lengths)[too_long]
        # Cutting plain text is routine. Cutting an answer from its prompt deserves a word.
        prompted = int((~corpus.targets[ends - corpus.lengths[too_long]]).sum())
        if prompted:
            rank_zero_warn(
                f"{prompted} prompted record(s) of `{split}_files` are longer than `sequence_length="
                f"{self.sequence_length}` and are cut into pieces, so their later tokens do not see the whole prompt. "
                f"Raise `sequence_length` to avoid that; the longest record has {corpus.lengths.max()} tokens."
            )
        return pack(corpus, self.sequence_length, pad_id)


def packed_document_lengths(files: Files, *, tokenizer: str, sequence_length: int, **settings: Any) -> list[list[int]]:
    """The rows that training on `files` would use, unshuffled, each as the lengths of its documents.

    `settings` are further arguments of `TextDataModule`.
    """
    module = TextDataModule(tokenizer=tokenizer, sequence_length=sequence_length, **settings)
    return module._make_rows("train", find_files(files, "files")).document_lengths()


def _check_integer(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**32:
        raise ValueError(f"`{name}` is {value!r}. Set it to a whole number from {least} to {2**32 - 1}.")
