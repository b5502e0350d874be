"""Documents to token ids and target flags, a batch at a time."""

import itertools
import json
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_seqpar.recipes.data.reading import require
from lightning_seqpar.recipes.data.records import Document

# The tokenizer gives one string one thread, and holds some hundred bytes for each of its tokens.
_PIECE_CHARACTERS = 1 << 16
_PIECES_AT_ONCE = 64
_CUT = re.compile(r"(?<=\w)(?= \w)|(?<=\n)(?=\w)")


def load_tokenizer(name: str) -> Any:
    transformers = require("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(name))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The tokenizer '{name}' cannot be loaded. Set `tokenizer` to a hub name, or to a folder written by "
            f"`save_pretrained`. transformers says: {error}"
        ) from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"The tokenizer '{name}' is not a fast tokenizer. Use one that has a tokenizer.json.")
    if tokenizer.eos_token_id is None:
        raise ValueError(
            f"The tokenizer '{name}' has no EOS token to end documents with. Save it with `eos_token` set."
        )
    # transformers builds an empty tokenizer from a model folder that lacks the vocabulary.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise ValueError(f"The tokenizer '{name}' has no vocabulary. Save one there with `save_pretrained`.")
    return tokenizer


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        probe = self.backend.encode("a")
        self.leading = probe.ids[: probe.sequence_ids.index(0)]  # BOS, for the tokenizers that add one

    def identity(self) -> str:
        """Everything about the tokenizer that can change a token."""
        tokenizer = self.tokenizer
        settings = [tokenizer.chat_template, tokenizer.special_tokens_map, self.backend.encode_special_tokens]
        return self.backend.to_str() + json.dumps(settings, sort_keys=True, default=str)

    def __call__(self, documents: Sequence[Document], add_eos: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The documents' tokens end to end, whether each is a target, and each document's length."""
        plain = iter(self._plain([document.text for document in documents if document.spans is None]))
        # Prompt and completion are tokenised as one string: apart, some tokenizers put a space between them.
        masked = iter(self._encode([d.text for d in documents if d.spans is not None], offsets=True))
        leading = np.array(self.leading, np.int32)
        eos, eos_token = np.array([self.tokenizer.eos_token_id], np.int32), self.tokenizer.eos_token
        tokens, targets, lengths = [], [], []
        for text, spans, templated in documents:
            head = leading[:0] if templated else leading
            if spans is None:
                body = next(plain)
            else:
                encoding = next(masked)
                body = np.array(encoding.ids, np.int32)
            if len(head) and np.array_equal(body[: len(head)], head):
                head = head[:0]
            tail = eos if add_eos and not text.rstrip().endswith(eos_token) else eos[:0]
            length = len(head) + len(body) + len(tail)
            flags = np.full(length, spans is None)
            if spans:
                offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)
                for start, end in spans:
                    flags[len(head) : len(head) + len(body)] |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
                flags[length - len(tail) :] = spans[-1][1] == len(text)
            tokens += [head, body, tail]
            targets.append(flags)
            lengths.append(length)
        return np.concatenate(tokens), np.concatenate(targets), np.array(lengths, np.int64)

    def _encode(self, texts: list[str], offsets: bool = False) -> list[Any]:
        encode = self.backend.encode_batch if offsets else self.backend.encode_batch_fast
        return encode(texts, add_special_tokens=False)

    def _plain(self, texts: list[str]) -> list[np.ndarray]:
        short = iter(self._encode([text for text in texts if len(text) <= _PIECE_CHARACTERS]))
        return [np.array(next(short).ids, np.int32) if len(t) <= _PIECE_CHARACTERS else self._long(t) for t in texts]

    def _long(self, text: str) -> np.ndarray:
        cuts = [0]
        for near in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
            candidates = itertools.islice(_CUT.finditer(text, near, near + _PIECE_CHARACTERS // 2), 8)
            cuts += itertools.islice((m.start() for m in candidates if self._cut_is_invisible(text, m.start())), 1)
        bounds = list(itertools.pairwise([*cuts, len(text)]))
        parts = []
        for first in range(0, len(bounds), _PIECES_AT_ONCE):
            pieces = [text[start:end] for start, end in bounds[first : first + _PIECES_AT_ONCE]]
            parts += [np.array(encoding.ids, np.int32) for encoding in self._encode(pieces)]
        return np.concatenate(parts)

    def _cut_is_invisible(self, text: str, at: int) -> bool:
        left, right = text[max(at - 128, 0) : at], text[at : at + 128]
        first, second, joined = self._encode([left, right, left + right])
        return first.ids + second.ids == joined.ids
