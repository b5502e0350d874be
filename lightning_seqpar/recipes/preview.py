"""`preview`: a few records as the model will see them, and the lengths of all."""

import itertools
import os
import re
import sys
from typing import Any, override

import numpy as np
from lightning.pytorch.cli import LightningArgumentParser

from lightning_seqpar.recipes.data import TextDataModule
from lightning_seqpar.recipes.data.packing import Rows
from lightning_seqpar.recipes.fit_command import Command

# A longer run of tokens is shown by its start and its end.
_RUN_TOKENS, _PIECES_OF_A_RECORD, _BAR = 200, 6, 40
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Preview(Command):
    """It takes the settings of `fit`, and builds the data module alone."""

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--records", type=int, default=3, help="How many records to show.")

    @override
    def instantiate_classes(self) -> None:
        config, self.subcommand = self.config.fit, None
        data = TextDataModule(**{name: x for name, x in config.data.as_dict().items() if not name.startswith("__")})
        data.setup(None if data.test_files or data.predict_files or data.val_files else "fit")
        for split, rows in data.rows.items():
            print(f"\n== {split} ==")
            _show_records(rows, data.loaded_tokenizer, config.records)
            _show_lengths(rows, None if split == "predict" else data.sequence_length)


def _targets(rows: Rows, piece: int) -> np.ndarray:
    """Nothing predicts a document's first token."""
    return np.concatenate([[False], rows.corpus.targets[rows.starts[piece] + 1 :][: rows.lengths[piece] - 1]])


def _show_records(rows: Rows, tokenizer: Any, count: int) -> None:
    has_colour = (sys.stdout.isatty() or "FORCE_COLOR" in os.environ) and not os.environ.get("NO_COLOR")
    mark = "\x1b[30;42m{}\x1b[0m" if has_colour else "[[{}]]"
    print(f"Targets look like {mark.format('this')}.")
    records = rows.corpus.records[rows.documents]
    for record in np.unique(records)[: max(count, 0)]:
        pieces = sorted(np.flatnonzero(records == record).tolist(), key=lambda piece: rows.starts[piece])
        for number, piece in enumerate(pieces[:_PIECES_OF_A_RECORD], 1):
            ids, targets = rows.corpus.tokens[rows.starts[piece] :][: rows.lengths[piece]], _targets(rows, piece)
            side = (", chosen", ", rejected")[int(rows.corpus.is_rejected[rows.documents[piece]])] * rows.are_pairs
            part = f", document {number} of {len(pieces)}" * (len(pieces) > 1)
            print(f"\n-- Record {record + 1}{part}{side}: {len(ids):,} tokens, {targets.sum():,} targets")
            bounds = [0, *np.flatnonzero(np.diff(targets)) + 1, len(ids)]
            runs = ((_text(ids[a:b].tolist(), tokenizer), targets[a]) for a, b in itertools.pairwise(bounds))
            print("".join(mark.format(text) if is_target else text for text, is_target in runs))


def _text(ids: list[int], tokenizer: Any) -> str:
    if len(ids) > _RUN_TOKENS:
        start, end = (_text(part, tokenizer) for part in (ids[: _RUN_TOKENS // 2], ids[-_RUN_TOKENS // 2 :]))
        return f"{start} ... {len(ids) - _RUN_TOKENS:,} more tokens ... {end}"
    # Decoding drops a leading space, which a token before it prevents.
    text = tokenizer.backend_tokenizer.decode([tokenizer.eos_token_id, *ids], skip_special_tokens=False)
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text.removeprefix(tokenizer.eos_token))


def _show_lengths(rows: Rows, row_length: int | None) -> None:
    corpus, documents = rows.corpus, np.unique(rows.documents)
    lengths, tokens = corpus.lengths[documents], int(rows.lengths.sum())
    targets = sum(int(_targets(rows, piece).sum()) for piece in range(len(rows.lengths)))
    print(f"\n{len(np.unique(corpus.records[documents])):,} records make {len(documents):,} documents.")
    print(f"{tokens:,} tokens, of which {targets:,} ({targets / tokens:.0%}) are targets.")
    if row_length:
        print(f"{len(rows):,} rows of {row_length:,} tokens, {min(tokens / len(rows) / row_length, 1):.0%} full.")
    low, median, high, top = np.percentile(lengths, [0, 50, 99, 100], method="higher")
    print(f"Tokens in a document, before any cut: least {low:,}, median {median:,}, 99% {high:,}, most {top:,}.\n")
    powers = np.ceil(np.log2(lengths)).astype(int)
    counts = np.bincount(powers)
    for power in range(powers.min(), len(counts)):
        print(f"  up to {2**power:>9,} {counts[power]:>9,} {'#' * int(np.ceil(_BAR * counts[power] / counts.max()))}")
