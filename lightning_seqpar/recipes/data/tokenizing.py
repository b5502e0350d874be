"""Documents to token ids and target flags, a batch at a time."""

import itertools
import json
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_seqpar.recipes.data.sources import require

# The tokenizer gives one string one thread, and holds some hundred bytes for each of its tokens.
_PIECE_CHARACTERS = 1 << 16
_PIECES_AT_ONCE = 64
_CUT = re.compile(r"(?<=\w)(?= \w)|(?<=\n)(?=\w)")


class Document(NamedTuple):
    text: str
    # Character ranges of the targets. None means all of the text.
    spans: list[tuple[int, int]] | None = None
    # A chat has its own special tokens, and `stops` are those that end its turns.
    is_chat: bool = False
    stops: tuple[str, ...] = ()
    # Where a prompt ends whose tokens would change if it were tokenised together with its reply.
    seam: int | None = None


class Tokens(NamedTuple):
    ids: np.ndarray
    targets: np.ndarray
    # Its targets depend on a prompt, so it must not be cut like plain text.
    is_prompted: bool


def load_tokenizer(name: str, chat_template: str | None = None, trust_remote_code: bool = False) -> Any:
    """`chat_template` is a template, a file that holds one, or another tokenizer."""
    transformers = require("transformers")
    try:
        path = os.path.expanduser(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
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
    if chat_template:
        tokenizer.chat_template = _find_template(chat_template)
    return tokenizer


def _find_template(given: str) -> Any:
    if "{{" in given:
        return given
    if (path := Path(given).expanduser()).is_file():
        return path.read_text(encoding="utf-8-sig")
    try:
        template = (
            require("transformers").AutoTokenizer.from_pretrained(str(path), trust_remote_code=False).chat_template
        )
    except (OSError, ValueError):
        template = None
    if not template:
        raise ValueError(f"`chat_template` is {given!r}, which is no template, no file and no tokenizer that has one.")
    return template


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos, self.eos_id = tokenizer.eos_token, tokenizer.eos_token_id
        self._short = lru_cache(1024)(self._ids)
        probe = self.backend.encode("a")
        self.leading = probe.ids[: probe.sequence_ids.index(0)]  # BOS, for the tokenizers that add one

    def identity(self) -> str:
        """Everything about the tokenizer that can change a token."""
        tokenizer = self.tokenizer
        settings = [tokenizer.chat_template, tokenizer.special_tokens_map, self.backend.encode_special_tokens]
        return self.backend.to_str() + json.dumps(settings, sort_keys=True, default=str)

    def __call__(self, documents: Sequence[Document | Tokens], add_eos: bool) -> list[Tokens]:
        texts = [each for each in documents if isinstance(each, Document)]
        plain = iter(self._plain([each.text for each in texts if each.spans is None]))
        # Prompt and completion are tokenised as one string: apart, some tokenizers put a space between them.
        masked = iter(self._encode([each.text[: each.seam] for each in texts if each.spans is not None], offsets=True))
        results = []
        for document in documents:
            if isinstance(document, Tokens):
                results.append(document)
                continue
            if document.spans is None:
                ids = next(plain)
                tokens = Tokens(ids, np.ones(len(ids), bool), False)
            else:
                tokens = self._masked(document, next(masked))
            results.append(tokens if document.is_chat else self._framed(document, tokens, add_eos))
        return results

    def _masked(self, document: Document, encoding: Any) -> Tokens:
        ids, offsets = np.array(encoding.ids, np.int32), _offsets(encoding)
        if document.seam is not None:
            more_ids, more_offsets = self._continuation(document.text[document.seam :])
            ids, offsets = np.concatenate([ids, more_ids]), np.concatenate([offsets, more_offsets + document.seam])
        # Some tokenizers trim the spaces from a token's range, so that a token of spaces has an empty one at its end.
        starts, ends = offsets[:, 0] - (offsets[:, 0] == offsets[:, 1]), offsets[:, 1]
        targets = np.zeros(len(ids), bool)
        for start, end in document.spans or ():
            targets |= (ends > start) & (starts < end)
        return Tokens(ids, targets, True)

    def _continuation(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and offsets of a text that follows other tokens, so without the space that a first word gets."""
        anchor = next((each for each in ("\n", "\x01", "0") if self.keeps_tokens(each, text)), self.eos)
        alone, joined = self._encode([anchor, anchor + text], offsets=True)
        return np.array(joined.ids[len(alone) :], np.int32), _offsets(joined)[len(alone) :] - len(anchor)

    def _framed(self, document: Document, tokens: Tokens, add_eos: bool) -> Tokens:
        """With one BOS, if the tokenizer adds it, and one EOS."""
        head = [] if tokens.ids[: len(self.leading)].tolist() == self.leading else self.leading
        tail = [self.eos_id] if add_eos and not document.text.rstrip().endswith(self.eos) else []
        ids = np.empty(len(head) + len(tokens.ids) + len(tail), np.int32)
        targets, body = np.ones(len(ids), bool), slice(len(head), len(head) + len(tokens.ids))
        ids[: body.start], ids[body], ids[body.stop :] = head, tokens.ids, tail
        targets[: body.start], targets[body] = not tokens.is_prompted, tokens.targets
        return Tokens(ids, targets, tokens.is_prompted)

    def keeps_tokens(self, prompt: str, reply: str) -> bool:
        """Whether the prompt has the same tokens alone as before the reply."""
        alone = self._short(prompt[-16:])
        return self._short(prompt[-16:] + reply[:8])[: len(alone)] == alone

    def _ids(self, text: str) -> list[int]:
        text.encode()  # For half a surrogate pair, this error is clearer than the tokenizer's.
        return self.backend.encode(text, add_special_tokens=False).ids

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


def _offsets(encoding: Any) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)
