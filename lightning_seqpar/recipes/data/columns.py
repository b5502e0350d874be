"""The names under which data sets keep each part of a record."""

from dataclasses import dataclass
from functools import cached_property

from lightning_seqpar.recipes.data.values import field_key

# False or 0 under one of these says that a record or a turn is not to be trained on.
MARKS = ("weight", "loss", "train", "training", "loss_mask")
# KTO's verdict on an answer.
VERDICTS = ("label", "kto_tag")
TOKEN_MASKS = ("labels", "loss_mask", "completion_mask", "assistant_masks")
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
_BESIDE = (
    "input",
    "context",
    "history",
    "documents",
    "chat_template_kwargs",
    "attention_mask",
    "position_ids",
    "seq_lengths",
)


@dataclass(frozen=True)
class Fields:
    """For each part, the fields to look for in turn. With none, that kind of record is not read."""

    text: tuple[str, ...] = ("text",)
    prompt: tuple[str, ...] = ("prompt",)
    completion: tuple[str, ...] = ("completion",)
    messages: tuple[str, ...] = ("messages", "conversations", "conversation")
    instruction: tuple[str, ...] = ("instruction",)
    output: tuple[str, ...] = ("output", "response")
    tokens: tuple[str, ...] = ("input_ids",)

    @classmethod
    def choose(cls, text: str | None, prompt: str | None, completion: str | None, messages: str | None) -> "Fields":
        """Naming a field rules out the other kinds, so that a misspelt name cannot fall back to another column."""
        if not (text or prompt or completion or messages):
            return cls()
        if prompt or completion:
            prompt, completion = prompt or "prompt", completion or "completion"
        named = [(field_key(name),) if name else () for name in (text, prompt, completion, messages)]
        return cls(*named, *[()] * 3)

    @cached_property
    def main(self) -> tuple[str, ...]:
        """Every record has one of these."""
        answers = ("chosen", "rejected") if self.prompt or self.messages else ()
        return (*self.text, *self.prompt, *self.completion, *self.messages, *self.instruction, *answers, *self.tokens)

    @cached_property
    def known(self) -> frozenset[str]:
        return frozenset((*self.main, *self.output, *MARKS, *VERDICTS, *TOKEN_MASKS, *SYSTEM, *TOOLS, *_BESIDE))
