"""What a raw record means: its text, and which characters of it are targets."""

import json
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from lightning_seqpar.recipes.data.reading import DataError, field_key

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


class Document(NamedTuple):
    text: str
    # Character ranges of the targets, in order. None means all of the text.
    spans: list[tuple[int, int]] | None = None
    # A chat template writes its own special tokens.
    templated: bool = False


@dataclass(frozen=True)
class Fields:
    """The fields to look for. None rules a kind of record out."""

    text: str | None
    prompt: str | None
    completion: str | None
    messages: str | None

    @classmethod
    def choose(cls, text: str | None, prompt: str | None, completion: str | None, messages: str | None) -> "Fields":
        """Naming a field rules out the other kinds, so that a misspelt name cannot fall back to another column."""
        if not (text or prompt or completion or messages):
            return cls("text", "prompt", "completion", "messages")
        if prompt or completion:
            prompt, completion = prompt or "prompt", completion or "completion"
        return cls(*(field_key(name) if name else None for name in (text, prompt, completion, messages)))

    @property
    def names(self) -> tuple[str, ...]:
        chat = (self.messages, "tools") if self.messages else ()
        return tuple(name for name in (self.text, self.prompt, self.completion, *chat) if name)


class Renderer:
    """Turns records into documents. Its errors continue a sentence that begins with the record's place."""

    def __init__(self, tokenizer: Any, fields: Fields, predicting: bool) -> None:
        self.tokenizer = tokenizer
        self.fields = fields
        self.predicting = predicting
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special_tokens = tuple(sorted(special | {tokenizer.eos_token}, key=len, reverse=True))
        self._special = re.compile("|".join(map(re.escape, self._special_tokens)))

    def __call__(self, raw: dict[str, Any] | str) -> Document | None:
        """None for a record with nothing to learn from, or in prediction nothing to read."""
        if isinstance(raw, str):
            return Document(raw) if raw.strip() else None
        record: dict[str | None, Any] = {field_key(name): value for name, value in raw.items()}
        fields = self.fields
        if not _is_empty(record.get(fields.messages)):
            return self._chat(_messages(record[fields.messages], fields.messages), _tools(record.get("tools")))
        if not _is_empty(record.get(fields.completion)):
            if fields.prompt not in record:
                raise DataError(
                    f"has '{fields.completion}' but no '{fields.prompt}'; its fields are {list(raw)}. "
                    "Set `prompt_field`."
                )
            prompt = _string(record[fields.prompt], fields.prompt)
            text = prompt + _string(record[fields.completion], fields.completion)
            return Document(text, [(len(prompt), len(text))])
        if self.predicting and not _is_empty(record.get(fields.prompt)):
            return Document(_string(record[fields.prompt], fields.prompt), [])
        if not _is_empty(record.get(fields.text)):
            return Document(_string(record[fields.text], fields.text))
        if not raw or any(name in record for name in (fields.text, fields.completion, fields.messages)):
            return None
        if fields.prompt in record:
            if self.predicting:
                return None
            raise DataError(
                f"has '{fields.prompt}' but no '{fields.completion}'; its fields are {list(raw)}. "
                "Set `completion_field`."
            )
        raise DataError(
            f"has the fields {list(raw)}, and none of {[name for name in fields.names if name != 'tools']}. "
            "Set `text_field`, `prompt_field` and `completion_field`, or `messages_field` to the ones to use."
        )

    def _chat(self, messages: list[dict[str, Any]], tools: Any) -> Document | None:
        if not self.tokenizer.chat_template:
            raise DataError(
                f"is a chat, but the tokenizer '{self.tokenizer.name_or_path}' has no chat template. "
                "Set `tokenizer` to one that has, such as the model's instruct version."
            )

        def render(count: int, prompt: bool) -> str:
            try:
                return self.tokenizer.apply_chat_template(
                    messages[:count], tools=tools, tokenize=False, add_generation_prompt=prompt
                )
            except Exception as error:  # A template is a program, and may raise anything.
                raise DataError(f"is refused by the chat template ({error}). Correct its messages.") from error

        text = render(len(messages), self.predicting and messages[-1]["role"] != "assistant")
        spans: list[tuple[int, int]] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            before = render(index, True) if index else None
            through = text if index == len(messages) - 1 else render(index + 1, False)
            span = self._turn(text, before, through, message.get("content", ""), spans[-1][1] if spans else 0)
            if span is None:
                raise DataError(
                    f"has an assistant turn (message {index + 1}) that cannot be found in the chat template's output. "
                    "End the conversation at that turn, or write it as a prompt and a completion."
                )
            spans.append(span)
        return Document(text, spans, templated=True) if spans or self.predicting else None

    def _turn(self, text: str, before: str | None, through: str, content: str, floor: int) -> tuple[int, int] | None:
        """What the model writes in one turn: from the end of the generation prompt through the end-of-turn token."""
        start = through.rfind(content.strip()) if before is None else _shared_length(text, before)
        if start < floor:
            return None
        if text.startswith(through):
            trimmed = through.rstrip()
            return start, len(trimmed if trimmed.endswith(self._special_tokens) else through)
        # Some templates write the last turn differently, and drop the reasoning of earlier ones.
        answer = content.rpartition("</think>")[2].strip()
        found = text.find(answer, start)
        closing = self._special.search(text, found + len(answer))
        if found < 0 or closing is None or self.tokenizer.eos_token in text[start:found]:
            return None
        return start, closing.end()


def _shared_length(text: str, prefix: str) -> int:
    if text.startswith(prefix):
        return len(prefix)
    return next((at for at, (a, b) in enumerate(zip(text, prefix, strict=False)) if a != b), len(text))


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _string(value: Any, name: str | None) -> str:
    if isinstance(value, str):
        return value
    if _is_empty(value):
        return ""
    if isinstance(value, int | float | Decimal):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    raise DataError(
        f"has {value!r:.60} in '{name}', where text is expected. "
        "Store a string there; a list of chat messages belongs in `messages_field`."
    )


def _nested(value: Any, name: str | None) -> Any:
    """A table holds a list as JSON text."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise DataError(
            f"has {value!r:.60} in '{name}', which is not JSON ({error.msg}). Store a JSON list."
        ) from error


def _tools(value: Any) -> Any:
    return None if _is_empty(value) else _nested(value, "tools")


def _messages(value: Any, name: str | None) -> list[dict[str, Any]]:
    value = _nested(value, name)
    messages = []
    for item in value if isinstance(value, list) and value else [None]:
        if not isinstance(item, dict) or "role" not in item or not ("content" in item or item.get("tool_calls")):
            raise DataError(
                f"has {item or value!r:.80} in '{name}'. Store a list of messages there, "
                'each like {"role": "user", "content": "..."}.'
            )
        role = field_key(str(item["role"]))
        if role not in _ROLES:
            raise DataError(f"has a message with the role {item['role']!r}. Use one of {', '.join(_ROLES)}.")
        # Parquet gives every message every key, and templates test whether a key is present.
        message = {key: part for key, part in item.items() if part is not None}
        messages.append({**message, "role": role, "content": _string(item.get("content"), "content")})
    return messages
