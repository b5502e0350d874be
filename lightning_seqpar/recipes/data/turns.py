"""A chat's documents. The targets are what the model must generate, after exactly the context that it would see."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from lightning_seqpar.recipes.data.messages import Message
from lightning_seqpar.recipes.data.template import PROBE, Chat, Template
from lightning_seqpar.recipes.data.tokenizing import Document, Encoder
from lightning_seqpar.recipes.data.values import DataError

_OPEN, _CLOSE = "<think>", "</think>"
# The variables by which templates turn reasoning on.
_SWITCHES = ("enable_thinking", "thinking")
_OTHER_TEMPLATE = "Set `chat_template` to one that writes it"


class _Turn(NamedTuple):
    prompt: str
    # Through its stop token.
    reply: str
    # The ranges of the reply that are targets.
    spans: list[tuple[int, int]]
    # What the template writes after the stop token.
    trailer: str


class Turns:
    """Renders each of the assistant's turns as inference would, and joins those that continue one another."""

    def __init__(self, template: Template, encoder: Encoder, note: Callable[[str], None]) -> None:
        self.template, self.encoder, self.note = template, encoder, note

    def documents(self, chat: Chat) -> list[Document]:
        documents: list[Document] = []
        trailer, checked = "", 0
        for index in (index for index, message in enumerate(chat.messages) if message["train"]):
            if self._is_empty(chat.messages[index], index) or (turn := self._turn(chat, index)) is None:
                continue
            self._check_context(chat, checked, index, turn.prompt)
            self._check_reply(chat, index, turn.reply)
            start, checked = len(turn.prompt), index + 1
            spans = [(start + first, start + last) for first, last in turn.spans]
            stops: tuple[str, ...] = (self.template.final_marker(turn.reply) or self.template.eos,)
            if documents and documents[-1].seam is None and turn.prompt.startswith(documents[-1].text):
                earlier = documents.pop()
                spans, stops = [*(earlier.spans or ()), *spans], (*earlier.stops, *stops)
            seam = None if self.encoder.keeps_tokens(turn.prompt, turn.reply) else start
            documents.append(Document(turn.prompt + turn.reply, spans, is_chat=True, seam=seam, stops=stops))
            trailer = turn.trailer
        if documents:
            documents[-1] = documents[-1]._replace(text=documents[-1].text + trailer)
        return documents

    def prompt(self, chat: Chat) -> Document:
        text = self.template.render(chat, prompt=True)
        self._check_context(chat, 0, len(chat.messages), text)
        return Document(text, [], is_chat=True)

    def _is_empty(self, message: Message, index: int) -> bool:
        """Training on such a turn would teach the model to say nothing."""
        if message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"}:
            return False
        others = [key for key, x in message.items() if x and key not in ("role", "content", "train", "name")]
        if any(map(self.template.reads, others)):
            return False
        if others:
            raise _omitted(index, f"`{others[0]}`")
        self.note("An answer in {} is empty, and is not trained on.")
        return True

    def _turn(self, chat: Chat, index: int) -> _Turn | None:
        template, message = self.template, chat.messages[index]
        try:
            prompt = template.render(_first(chat, index), prompt=True)
        except DataError:
            if any(each["role"] == "user" for each in chat.messages[:index]):
                raise
            self.note("In {}, the assistant speaks first, which the template cannot prompt. That turn is only context.")
            return None
        text, tags = template.render_tagged(_first(chat, index + 1))
        reply, reasoning = text[len(prompt) :], _reasoning(message)
        if not text.startswith(prompt):
            reply, unmatched = self._realigned(chat, index, prompt, text)
            if reasoning and unmatched.strip() and not _is_thinking(prompt):
                return self._turn(self._with_thinking(chat, index), index)
        spans = [(max(first - len(text) + len(reply), 0), last - len(text) + len(reply)) for first, last in tags]
        if _is_thinking(prompt) and (closed := _close_thought(reply, reasoning)) != reply:
            reply, spans = closed, []
        reply, trailer = self._through_stop(reply, message)
        spans = [(first, min(last, len(reply))) for first, last in spans if first < min(last, len(reply))]
        # Tags are often closed before the stop token, without which the model would never end its turn.
        stop = [(len(reply) - len(template.final_marker(reply) or ""), len(reply))]
        return _Turn(prompt, reply, spans + stop if spans else [(0, len(reply))], trailer)

    def _realigned(self, chat: Chat, index: int, prompt: str, text: str) -> tuple[str, str]:
        """The reply in a text that does not start with its prompt, and the end of the prompt that the text lacks.

        The two can differ anywhere, as when the system text moves. So they are compared after the last message.
        """
        if index:
            marked = _changed(chat, index - 1, content=chat.messages[index - 1]["content"] + PROBE)
            marked_prompt = self.template.render(_first(marked, index), prompt=True)
            marked_text = self.template.render(_first(marked, index + 1))
            if PROBE not in marked_prompt or PROBE not in marked_text:
                raise _omitted(index - 1, "the text")
            prompt, text = marked_prompt.rpartition(PROBE)[2], marked_text.rpartition(PROBE)[2]
        shared = self.template.shared_length(prompt, text[: len(prompt) + 100])
        return text[shared:], prompt[shared:]

    def _with_thinking(self, chat: Chat, index: int) -> Chat:
        """A turn that has reasoning can only have been generated with reasoning turned on."""
        switches = {name: True for name in _SWITCHES if self.template.reads(name)}
        if not switches or switches.keys() & chat.variables.keys():
            raise DataError(
                f"has reasoning in message {index + 1}, but the chat template's generation prompt rules it out. "
                "Turn it on with `chat_template_kwargs`, or remove it."
            )
        return replace(chat, variables={**chat.variables, **switches})

    def _through_stop(self, reply: str, message: Message) -> tuple[str, str]:
        trailer, after_answer, after_call = self.template.ending
        if trailer is None:
            return reply + (after_call if "tool_calls" in message else after_answer), ""
        trimmed = reply.removesuffix(trailer).rstrip()
        if self.template.final_marker(trimmed):
            return trimmed, reply[len(trimmed) :]
        return reply + self.template.eos, ""

    def _check_context(self, chat: Chat, first: int, last: int, prompt: str) -> None:
        """Of the messages that this is the first prompt for, none may be missing from it."""
        for index, message in enumerate(chat.messages[first:last], first):
            self._check_calls(message, index, prompt)
            if "tool_calls" in message or self._is_written(chat, index, last, prompt):
                continue
            if message["role"] not in ("system", "developer"):
                raise _omitted(index, "the text")
            self.note(f"The chat template leaves out the system message of {{}}. {_OTHER_TEMPLATE}.")
        tools = [tool.get("function", tool) for tool in chat.variables.get("tools", ()) if isinstance(tool, dict)]
        if not first and any(str(tool.get("name", "")) not in prompt for tool in tools):
            self.note(f"The chat template leaves out the `tools` of {{}}. {_OTHER_TEMPLATE}.")

    def _check_reply(self, chat: Chat, index: int, reply: str) -> None:
        message = chat.messages[index]
        self._check_calls(message, index, reply)
        thoughts = [_reasoning(message), *message["content"].rpartition(_CLOSE)[0].replace(_CLOSE, _OPEN).split(_OPEN)]
        if any(thought.strip() not in reply for thought in thoughts):
            self.note(f"The chat template leaves out the reasoning in {{}}. {_OTHER_TEMPLATE}.")
        if not self._is_written(chat, index, index + 1, reply):
            if "tool_calls" not in message:
                raise _omitted(index, "the text")
            self.note(f"The chat template leaves out the text beside a tool call in {{}}. {_OTHER_TEMPLATE}.")

    def _check_calls(self, message: Message, index: int, text: str) -> None:
        names = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
        for name in (name for name, count in names.items() if text.count(name) < count):
            raise _omitted(index, f"the call of `{name}`")

    def _is_written(self, chat: Chat, index: int, count: int, text: str) -> bool:
        if chat.messages[index]["content"].rpartition(_CLOSE)[2].strip() in text:
            return True
        # The template may have escaped it.
        return PROBE in self.template.render(
            _first(_changed(chat, index, content=PROBE), count), prompt=index < count - 1
        )


def _first(chat: Chat, count: int) -> Chat:
    return Chat(chat.messages[:count], chat.variables)


def _changed(chat: Chat, index: int, **changes: str) -> Chat:
    return replace(chat, messages=[each | changes if at == index else each for at, each in enumerate(chat.messages)])


def _omitted(index: int, what: str) -> DataError:
    return DataError(f"has {what} in message {index + 1} left out by the chat template. {_OTHER_TEMPLATE}.")


def _reasoning(message: Message) -> str:
    inline, closed, _ = message["content"].partition(_CLOSE)
    return (message.get("reasoning_content") or (inline.rpartition(_OPEN)[2] if closed else "")).strip()


def _is_thinking(prompt: str) -> bool:
    return prompt[-20:].rstrip().endswith(_OPEN)


def _close_thought(reply: str, reasoning: str) -> str:
    """The reply to a prompt that has opened a thought. Some templates erase the thought even from the last turn."""
    if _CLOSE not in reply:
        return f"{reasoning}\n{_CLOSE}\n\n{reply.lstrip()}"
    return reply.lstrip().removeprefix(_OPEN).lstrip("\n") if reply.lstrip().startswith(_OPEN) else reply
