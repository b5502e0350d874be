"""A chat template as a function, and its conventions, which are found by rendering made-up messages."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from lightning_seqpar.recipes.data.messages import Message, message, with_reasoning
from lightning_seqpar.recipes.data.values import DataError, as_nested, common_start

# Text that no record or template holds, and that no filter changes.
PROBE, _OTHER = "73059182641", "48260935172"
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "probe", "arguments": {"value": _OTHER}}}
_INLINE = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
# What a template is told is today, so that the same files give the same tokens on any day and node.
_TODAY = datetime(2026, 1, 1)


@dataclass(frozen=True)
class Chat:
    """A conversation, and the template's other variables for it, such as `tools`."""

    messages: list[Message]
    variables: Mapping[str, Any]


class Ending(NamedTuple):
    """How a template ends the assistant's turn."""

    # What it writes after the stop token, if it writes one.
    trailer: str | None
    # If not: what the model stops with after an answer, and after a tool call.
    after_answer: str = ""
    after_call: str = ""


class Template:
    """Its conventions are found with the opening of `example`, since templates refuse many made-up openings."""

    def __init__(self, source: str, tokenizer: Any, example: Chat) -> None:
        # `apply_chat_template` could not be given a date, nor say where the generation tags are without tokenising.
        from transformers.utils import chat_template_utils

        self._utils, self.source, self.eos = chat_template_utils, source, tokenizer.eos_token
        self._globals = {**tokenizer.special_tokens_map, "strftime_now": _TODAY.strftime}
        self._has_tags = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        self.markers = tuple(sorted(added | {self.eos}, key=len, reverse=True))
        self._marker = re.compile("|".join(map(re.escape, self.markers)))
        self._atom = re.compile(rf"{self._marker.pattern}|<[^<>\s]*>|\w+|.", re.DOTALL)
        system = [each for each in example.messages[:1] if each["role"] in ("system", "developer")]
        self._opening, self._variables = [*system, message("user", "Hello")], example.variables
        self._call_form: tuple[bool, str | None] = (False, "")
        self._wants_parts = self._writes_reasoning = False
        if PROBE not in self._probe(message("assistant", PROBE)):
            self._wants_parts = True
            self._wants_parts = PROBE in self._probe(message("assistant", PROBE))
        self._call_form = self._find_call_form()
        self._writes_reasoning = PROBE in self._probe(with_reasoning(message("assistant", _OTHER), PROBE))

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", self.source))

    def render(self, chat: Chat, *, prompt: bool = False) -> str:
        return self.render_tagged(chat, prompt=prompt)[0]

    def render_tagged(self, chat: Chat, *, prompt: bool = False) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the ranges of it that are inside generation tags."""
        variables = {"tools": None, "documents": None, **self._globals, **chat.variables}
        variables |= {"messages": [self._in_own_form(each) for each in chat.messages], "add_generation_prompt": prompt}
        try:
            if self._has_tags and not prompt:
                return self._utils._render_with_assistant_indices(self._compiled, **variables)
            return self._compiled.render(**variables), []
        except Exception as error:  # A template is a program, and may raise anything.
            raise DataError(
                f"is refused by the chat template ({error}). Correct its messages, or set `chat_template`."
            ) from error

    @cached_property
    def _compiled(self) -> Any:
        return self._utils._compile_jinja_template(self.source)

    def _in_own_form(self, item: Message) -> Message:
        if self._writes_reasoning and item["role"] == "assistant" and (inline := _INLINE.match(item["content"])):
            item = with_reasoning(item | {"content": item["content"][inline.end() :]}, inline[1].strip())
        if "tool_calls" in item:
            wants_text, no_content = self._call_form
            calls = [call | {"function": _with_arguments(call["function"], wants_text)} for call in item["tool_calls"]]
            item = item | {"tool_calls": calls, "content": item["content"] or no_content}
        return item | {"content": [{"type": "text", "text": item["content"] or ""}]} if self._wants_parts else item

    def _probe(self, *messages: Message) -> str:
        try:
            return self.render(Chat([*self._opening, *messages], self._variables))
        except DataError:
            return ""

    def _find_call_form(self) -> tuple[bool, str | None]:
        """Whether a call's arguments must be JSON text, and what its empty content must be."""
        for self._call_form in ((False, ""), (True, ""), (False, None), (True, None)):
            text = self._probe(message("assistant", "") | {"tool_calls": [_CALL]})
            if _OTHER in text and repr(_CALL["function"]["arguments"]) not in text:  # type: ignore[index]
                return self._call_form
        return False, ""

    @cached_property
    def ending(self) -> Ending:
        answer = message("assistant", PROBE)
        at_end = self._probe(answer).partition(PROBE)[2]
        before_user = self._probe(answer, message("user", _OTHER)).partition(PROBE)[2].partition(_OTHER)[0]
        # Some templates end every chat with a generation prompt, wanted or not. It follows the stop token.
        after_user = self._probe()
        repeated = [each for each in self._marker.finditer(at_end) if after_user.endswith(at_end[each.start() :])]
        if len(repeated) > 1 and not before_user.startswith(at_end):
            return Ending(at_end[repeated[0].end() :])
        # What a template writes only at the end of a whole chat, such as a second EOS, is not part of the turn.
        always = at_end[: self.shared_length(at_end, before_user)]
        if stops := list(self._marker.finditer(always)) or list(self._marker.finditer(at_end)):
            stop = next((each for each in stops if each[0] == self.eos), stops[-1])
            return Ending(at_end[stop.end() :])
        after_answer = self._leading_marker(before_user.removeprefix(at_end)) or self.eos
        call = message("assistant", "") | {"tool_calls": [_CALL]}
        result = message("tool", PROBE) | {"name": "probe", "tool_call_id": _CALL["id"]}
        called, answered = self._probe(call), self._probe(call, result)
        after_call = self._leading_marker(answered[len(called) :]) if called and answered.startswith(called) else ""
        return Ending(None, after_answer, after_call or after_answer)

    def _leading_marker(self, text: str) -> str:
        found = self._marker.match(text, len(text) - len(text.lstrip()))
        return text[: found.end()] if found else ""

    def final_marker(self, text: str) -> str | None:
        """The added token that the text ends with."""
        found = list(self._marker.finditer(text, max(len(text) - len(self.markers[0]), 0)))
        return found[-1][0] if found and found[-1].end() == len(text) else None

    def shared_length(self, first: str, second: str) -> int:
        """Of the common start, which never ends inside a word or a marker."""
        return sum(map(len, common_start(self._atom.findall(first), self._atom.findall(second))))


def _with_arguments(function: dict[str, Any], as_text: bool) -> dict[str, Any]:
    arguments = function["arguments"]
    if as_text:
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
    else:
        # Some exports encode them twice.
        arguments = as_nested(as_nested(arguments, "arguments"), "arguments")
    return function | {"arguments": arguments}
