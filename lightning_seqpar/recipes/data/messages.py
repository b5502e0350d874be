"""Chat messages from OpenAI's, ShareGPT's and transformers' formats, in the one form that templates read."""

import json
from typing import Any

from lightning_seqpar.recipes.data.columns import MARKS, VERDICTS
from lightning_seqpar.recipes.data.values import DataError, as_mark, as_nested, as_text, field_key, is_empty

# `content` is always a string. `train` says whether the data allows training on it.
type Message = dict[str, Any]

_RESULTS = ("tool", "function", "ipython")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", *_RESULTS)},
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_PARTLY_MARKED = (
    "marks a part of a message as not to be trained on. Mark whole messages, or store `input_ids` with `labels`."
)


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content, "train": role == "assistant"}


def with_reasoning(item: Message, reasoning: str) -> Message:
    """gpt-oss reads it as `thinking`, and the others as `reasoning_content`."""
    return dict.fromkeys(_REASONING[:2], reasoning) | item if reasoning else item


def read_messages(value: object, name: str | None) -> list[Message]:
    found = as_nested(value, name)
    items = found if isinstance(found, list) and found else [found]
    return [each for item in items for each in _split_results(_read_message(item, name))]


def _read_message(raw: Any, name: str | None) -> Message:
    # Tools that went through Arrow give every message every key, and templates test whether a key is present.
    item = {key: part for key, part in raw.items() if part is not None} if isinstance(raw, dict) else {}
    given = item.pop("role", None) or item.pop("from", None)
    if given is None or not raw.keys() & {
        "content",
        "value",
        "refusal",
        "tool_calls",
        "function_call",
        "tool_responses",
    }:
        raise DataError(
            f"has {raw!r:.80} in '{name}'. Store a list of messages there, "
            'each like {"role": "user", "content": "..."}.'
        )
    if (role := _ROLES.get(field_key(str(given)))) is None:
        raise DataError(f"has a message with the role {given!r}. Use one of {', '.join(_ROLES)}.")
    content = item.pop("content") if "content" in item else item.pop("value", None) or item.pop("refusal", "")
    if item.get("train_detail"):
        raise DataError(_PARTLY_MARKED)
    calls = item.pop("tool_calls", None) or item.pop("function_call", None)
    if field_key(given) == "function_call":
        calls, content = content, ""
    if not is_empty(calls) and (calls := as_nested(calls, "tool_calls")):
        item["tool_calls"] = [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    content, thought = _read_content(content, role)
    thoughts = [as_text(item.pop(key, None), key) for key in _REASONING]
    if reasoning := next(filter(None, [*thoughts, thought]), None):
        item = with_reasoning(item, reasoning)
    is_allowed = _read_marks(item)
    return item | {"role": role, "content": content, "train": is_allowed and role == "assistant"}


def _read_marks(item: dict[str, Any]) -> bool:
    marks = {key: as_mark(item.pop(key)) for key in (*MARKS, *VERDICTS) if key in item}
    for key, mark in marks.items():
        if mark not in (0, 1, ""):
            raise DataError(f"has a message with the {key} {mark!r}. A turn is trained on or not: use 1 or 0.")
    return 0 not in marks.values()


def _read_content(content: Any, role: str) -> tuple[str, str]:
    """Its text, and the reasoning among its parts."""
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    # A tool's result may be any JSON, also objects that have a type.
    if role in _RESULTS and isinstance(content, dict | list):
        is_parts = is_parts and any(part["type"] in (*_TEXT_PARTS, "image", "image_url") for part in content)
        content = content if is_parts else json.dumps(content, ensure_ascii=False, default=str)
    if not is_parts:
        return as_text(content, "content"), ""
    text = thought = ""
    for part in content:
        if part["type"] not in (*_TEXT_PARTS, *_REASONING):
            raise DataError(f"has a content part of the type {part['type']!r}. Only text can be trained on: remove it.")
        if any(as_mark(part.get(key)) == 0 for key in MARKS):
            raise DataError(_PARTLY_MARKED)
        keys = [key for key in ("text", part["type"], "value", "content") if part.get(key) is not None]
        if not keys:
            raise DataError(f"has the content part {part!r:.80}. Store its text under 'text'.")
        if part["type"] in _TEXT_PARTS:
            text += as_text(part[keys[0]], "content")
        else:
            thought += as_text(part[keys[0]], "content")
    return text, thought


def _read_call(raw: object) -> dict[str, Any]:
    call = as_nested(raw, "tool_calls")
    call = {key: part for key, part in call.items() if part is not None} if isinstance(call, dict) else {}
    function = call.pop("function", None) or {key: call.pop(key) for key in ("name", "arguments") if key in call}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f"has the tool call {raw!r:.80}. Give it a function with a `name` and `arguments`.")
    arguments = function.get("arguments")
    return {"type": "function", **call, "function": {**function, "arguments": {} if is_empty(arguments) else arguments}}


def _split_results(item: Message) -> list[Message]:
    """Gemma's format has a call, its results and the answer in one message, though the model stops after the call."""
    if not (results := as_nested(item.pop("tool_responses", None), "tool_responses")):
        return [item]
    if not isinstance(results, list) or not all(isinstance(result, dict) for result in results):
        raise DataError(f"has {results!r:.80} in 'tool_responses'. Give each a `name` and a `response`.")
    answer = [message("assistant", item["content"]) | {"train": item["train"]}] if item["content"] else []
    tools = [{"role": "tool", "name": x.get("name"), "content": x.get("response")} for x in results]
    return [item | {"content": ""}] * ("tool_calls" in item) + read_messages(tools, "tool_responses") + answer


def read_tools(value: object) -> list[Any] | None:
    found = None if is_empty(value) else as_nested(value, "tools")
    tools = found if isinstance(found, list) else [found] * bool(found)
    return [_schema_without_nulls(as_nested(tool, "tools")) for tool in tools] or None


def _schema_without_nulls(node: Any) -> Any:
    """In a JSON schema only a default or a constant can be null. Any other null is from Arrow."""
    if isinstance(node, dict):
        kept = {key: x for key, x in node.items() if x is not None or key in ("default", "const")}
        return {key: _schema_without_nulls(x) for key, x in kept.items()}
    return [_schema_without_nulls(x) for x in node] if isinstance(node, list) else node
