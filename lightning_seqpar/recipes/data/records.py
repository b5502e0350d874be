"""What a raw record means: its documents, and which parts of them are targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_seqpar.recipes.data.columns import MARKS, SYSTEM, TOKEN_MASKS, TOOLS, VERDICTS, Fields
from lightning_seqpar.recipes.data.messages import Message, message, read_messages, read_tools
from lightning_seqpar.recipes.data.pretokenized import read_tokens
from lightning_seqpar.recipes.data.raw_record import Record
from lightning_seqpar.recipes.data.template import Chat, Template
from lightning_seqpar.recipes.data.tokenizing import Document, Encoder, Tokens
from lightning_seqpar.recipes.data.turns import Turns
from lightning_seqpar.recipes.data.values import (
    DataError,
    as_mark,
    as_nested,
    as_text,
    common_start,
    is_empty,
)

_NAME_THE_FIELDS = "Set `text_field`, `prompt_field` and `completion_field`, or `messages_field` to the ones to use."


@dataclass(frozen=True)
class Purpose:
    """What decides a record's documents, beside the tokenizer."""

    fields: Fields
    predicting: bool = False
    pairs: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)


class Example(NamedTuple):
    """A record's documents. Of a preference pair, those of the chosen answer are `documents`."""

    documents: Sequence[Document | Tokens]
    rejected: Sequence[Document] = ()


class Renderer:
    """Turns records into examples. After each, `notes` holds warnings, with `{}` where a count of records belongs."""

    def __init__(self, encoder: Encoder, purpose: Purpose) -> None:
        self.encoder, self.tokenizer, self.purpose, self.fields = encoder, encoder.tokenizer, purpose, purpose.fields
        self.notes: set[str] = set()
        self.seen: dict[str, None] = {}
        self.used: set[str] = set()
        self._turns: dict[str, Turns] = {}

    def __call__(self, raw: dict[str, Any] | str) -> Example | None:
        """None for a record with nothing to learn from, or in prediction nothing to read."""
        self.notes = set()
        if isinstance(raw, str) and not self.purpose.pairs:
            example = Example([Document(raw)] if raw.strip() else [])
        else:
            record = Record({"text": raw} if isinstance(raw, str) else raw)
            example = self._pair(record) if self.purpose.pairs else Example(self._documents(record))
            is_excluded = not self.purpose.predicting and self._is_excluded(record, example)
            self.seen |= dict.fromkeys(record.values)
            self.used |= record.used
            if is_excluded:
                self.notes = {"Skipped {} that the data marks as not to be trained on."}
                return None
        if not example.documents or (self.purpose.pairs and not example.rejected):
            self.notes.add("Skipped {} with no text, completion or assistant turn to train on.")
            return None
        return example

    def _is_excluded(self, record: Record, example: Example) -> bool:
        marks = {key: as_mark(record.take(key)) for key in MARKS if key not in record.used and record.find([key])}
        for key in (key for key, mark in marks.items() if mark not in (0, 1)):
            self.notes.add(f"The `{key}` of {{}} is neither 0 nor 1, and is ignored.")
        # Beside plain text, a label is a class. As a number it may be one anywhere.
        is_answer = any(isinstance(each, Document) and each.spans for each in example.documents)
        verdict = (
            as_mark(record.take(record.find(key for key in VERDICTS if key not in record.used))) if is_answer else None
        )
        if verdict == 0 and verdict is not False:
            self.notes.add("The `label` of {} is 0, and they are trained on. To skip a record, make it false.")
        return verdict is False or 0 in marks.values()

    def _documents(self, record: Record) -> Sequence[Document | Tokens]:
        fields, predicting = self.fields, self.purpose.predicting
        has_tokens = record.find(fields.tokens)
        if has_tokens and record.find(TOKEN_MASKS):
            return self._tokens(record)
        key = record.find(fields.messages)
        messages = read_messages(record.take(key), key) if key else []
        is_answered = record.find(fields.completion) or (messages and messages[-1]["role"] == "assistant")
        if "chosen" in fields.main and record.find(["chosen"]) and not is_answered:
            if record.find(["rejected"]):
                self.notes.add("Only the chosen answer of {} is used. To train on both, use DPO.")
            self._separate_prompt(record)
            return self._answer(record, record.take("chosen"))
        if messages:
            return self._chat(record, messages)
        if key := record.find(fields.completion):
            if not record.has(fields.prompt):
                raise DataError(
                    f"has '{key}' but no '{fields.prompt[0]}'; its fields are {record.names}. Set `prompt_field`."
                )
            return self._answer(record, record.take(key))
        if record.has(fields.instruction) and (key := record.find(fields.output)):
            return self._answer(record, record.text([key]))
        if predicting and record.find((*fields.prompt, *fields.instruction)):
            return self._answer(record, "")
        if key := record.find(fields.text):
            return [Document(record.text([key]))]
        if has_tokens:
            return self._tokens(record)
        answers = (*fields.text, *fields.completion, *fields.messages, *fields.tokens, "chosen")
        if not record.names or record.has(answers) or (record.has(fields.instruction) and record.has(fields.output)):
            return []
        if not record.has((*fields.prompt, *fields.instruction)):
            raise DataError(f"has the fields {record.names}, and none of {list(fields.main)}. {_NAME_THE_FIELDS}")
        if predicting:
            return []
        given, wanted = (
            (fields.prompt, fields.completion) if record.has(fields.prompt) else (fields.instruction, fields.output)
        )
        raise DataError(
            f"has '{given[0]}' but no '{wanted[0]}'; its fields are {record.names}. "
            "Set `prompt_field` and `completion_field`."
        )

    def _tokens(self, record: Record) -> list[Tokens]:
        documents = read_tokens(record.take, len(self.tokenizer))
        if self.purpose.predicting and len(documents) > 1:
            raise DataError("holds several packed documents. To predict, store each as a record of its own.")
        return [each for each in documents if self.purpose.predicting or each.targets[1:].any()]

    def _pair(self, record: Record) -> Example:
        if not (record.has(["chosen"]) and record.has(["rejected"])):
            raise DataError(f"has the fields {record.names}, but DPO needs 'chosen' and 'rejected'.")
        if not (record.find(["chosen"]) and record.find(["rejected"])):
            return Example([])
        self._separate_prompt(record)
        return Example(self._answer(record, record.take("chosen")), self._answer(record, record.take("rejected")))

    def _separate_prompt(self, record: Record) -> None:
        """If the answers of a pair repeat the conversation or the text before them, make that the prompt."""
        names = [name for name in ("chosen", "rejected") if record.find([name])]
        sides = [record.values[name] for name in names]
        prompts = (*self.fields.prompt, *self.fields.instruction, *self.fields.messages)
        if all(map(_holds_messages, sides)):
            chats = list(map(read_messages, sides, names))
            if chats[0][0]["role"] != "assistant":
                shared = len(common_start(chats[0][:-1], chats[-1][:-1]))
                record.prompt = self._before(record, chats[0]) + chats[0][:shared]
                sides = [chat[shared:] for chat in chats]
        elif not record.has(prompts):
            texts = list(map(as_text, sides, names))
            common = "".join(common_start(texts[0], texts[-1]))
            # Any other field might be the prompt, unless the answers start with the same transcript.
            if "\n" in common or record.values.keys() <= {*names, *SYSTEM}:
                shared = max(common.rfind(" "), 0)
                record.prompt, sides = texts[0][:shared], [text[shared:] for text in texts]
        if record.prompt is None and not record.has(prompts):
            raise DataError(
                f"has '{names[0]}' but no '{prompts[0]}'; its fields are {record.names}. Set `prompt_field`."
            )
        record.values |= dict(zip(names, sides, strict=True))

    def _before(self, record: Record, chat: list[Message]) -> list[Message]:
        """What the record's prompt has beyond a conversation that should repeat it."""
        if (key := record.find(self.fields.prompt)) is None:
            return []
        given = record.take(key)
        messages = read_messages(given, key) if _holds_messages(given) else [message("user", as_text(given, key))]
        said = {each["content"].strip() for each in chat}
        missing = [each for each in messages if each["content"].strip() not in said]
        if missing and not _holds_messages(given):
            self.notes.add(f"The `{key}` of {{}} is not in the conversation of its answers, and is left out.")
            return []
        return missing

    def _prompt(self, record: Record) -> str | list[Message]:
        fields = self.fields
        if record.prompt is not None:
            return record.prompt
        key = record.find(fields.prompt) or record.find(fields.messages)
        if key and (key in fields.messages or _holds_messages(record.values[key])):
            return read_messages(record.take(key), key)
        is_alpaca = not key and record.has(fields.instruction)
        text = record.text(fields.instruction if is_alpaca else fields.prompt)
        given = ""
        if is_alpaca or fields.prompt == ("instruction",):
            given = _paragraphs(record.text(["input"]), record.text(["context"]))
        if not is_alpaca:
            return _paragraphs(text, given)
        history = as_nested(record.take(record.find(["history"])), "history") or []
        if not isinstance(history, list) or not all(isinstance(each, list) and len(each) == 2 for each in history):
            raise DataError(f"has {history!r:.60} in 'history'. Store a list of [instruction, output] there.")
        if not self.tokenizer.chat_template:
            earlier = [f"### Instruction:\n{asked}\n\n### Response:\n{answer}" for asked, answer in history]
            return _paragraphs(
                *earlier, f"### Instruction:\n{text}", given and f"### Input:\n{given}", "### Response:\n"
            )
        roles = [
            message(role, as_text(x, "history"))
            for each in history
            for role, x in zip(("user", "assistant"), each, strict=True)
        ]
        return [*roles, message("user", _paragraphs(text, given))]

    def _answer(self, record: Record, answer: Any) -> list[Document]:
        """The record's prompt, and then the answer as its targets. If either is messages, both are."""
        prompt = self._prompt(record)
        if isinstance(prompt, str) and not _holds_messages(answer):
            prompt = _paragraphs(record.text(SYSTEM), prompt)
            text = prompt + as_text(answer, "completion")
            return [Document(text, [(len(prompt), len(text))] if len(text) > len(prompt) else [])]
        context = [message("user", prompt)] if isinstance(prompt, str) else [x | {"train": False} for x in prompt]
        if _holds_messages(answer):
            return self._chat(record, context + read_messages(answer, "completion"))
        return self._chat(record, context + [message("assistant", as_text(answer, "completion"))] * (answer != ""))

    def _marked(self, record: Record, messages: list[Message]) -> list[Message]:
        """With the record's `loss_mask`, if that has an entry for each message."""
        if not str(record.values.get("loss_mask")).startswith("["):
            return messages
        if len(mask := as_nested(record.take("loss_mask"), "loss_mask")) != len(messages):
            raise DataError(f"has {len(mask)} entries in 'loss_mask' and {len(messages)} messages. Give each one.")
        return [each | {"train": each["train"] and bool(mark)} for each, mark in zip(messages, mask, strict=True)]

    def _chat(self, record: Record, messages: list[Message]) -> list[Document]:
        if not self.tokenizer.chat_template:
            raise DataError(
                f"is a chat, but the tokenizer '{self.tokenizer.name_or_path}' has no chat template. "
                "Set `chat_template`, or set `tokenizer` to one that has, such as the model's instruct version."
            )
        messages = self._marked(record, messages)
        if not is_empty(system := record.text(SYSTEM)):
            if messages[0]["role"] not in ("system", "developer"):
                messages = [message("system", system), *messages]
            elif messages[0]["content"].strip() != system.strip():
                raise DataError("has a system message, and another text in 'system'. Remove one.")
        own = as_nested(record.take(record.find(["chat_template_kwargs"])), "chat_template_kwargs") or {}
        if not isinstance(own, dict):
            raise DataError(f"has {own!r:.60} in 'chat_template_kwargs'. Store an object there.")
        if isinstance(record.values.get("documents"), list):
            own = own | {"documents": record.take("documents") or None}
        given = {**self.purpose.variables, **{name: value for name, value in own.items() if value is not None}}
        tools = read_tools(record.take(record.find(TOOLS)))
        chat = Chat(messages, given | {"tools": tools} if tools else given)
        source = self.tokenizer.get_chat_template(None, tools)
        if source not in self._turns:
            template = Template(source, self.tokenizer, chat)
            self._turns[source] = Turns(template, self.encoder, lambda note: self.notes.add(note))
        turns = self._turns[source]
        for name in (name for name in given if not turns.template.reads(name)):
            self.notes.add(f"The chat template has no variable `{name}`, which is set for {{}}.")
        if not self.purpose.predicting:
            return turns.documents(chat)
        if messages[-1]["role"] != "assistant":
            return [turns.prompt(chat)]
        last = len(messages) - 1
        return turns.documents(Chat([x | {"train": at == last} for at, x in enumerate(messages)], chat.variables))


def _holds_messages(value: object) -> bool:
    return isinstance(value, list | dict)


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
