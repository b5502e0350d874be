"""Records other than chats, and preference pairs."""

import logging

import pytest

from tests.recipes.test_chat import assistant, user
from tests.recipes.test_data import Workspace, documents, save_tokenizer


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("records"))


def test_alpaca_keeps_its_input_without_a_template_and_with_named_fields(work):
    record, base = (
        {"instruction": "A", "input": "B", "output": "C"},
        save_tokenizer(work.folder / "base", template=None),
    )
    text = "### Instruction:\nA\n\n### Input:\nB\n\n### Response:\nC</s>"
    assert work.read([record], tokenizer=base) == [(text, "C</s>")]
    named = {"prompt_field": "instruction", "completion_field": "output"}
    assert work.read([record | {"system": "S"}], **named) == [("S\n\nA\n\nBC</s>", "C</s>")]


def test_fields_that_are_not_used_are_listed(work, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    with caplog.at_level(logging.INFO):
        work.read([{"prompt": "A", "completion": "B", "source": "C", "input": "D"}])
    assert "are not used: source, input" in caplog.text


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, [([5, 6, 7, 8], [-100, 6, 7, 8])]),
        ({"labels": [-100, -100, 7, 8], "text": "A"}, [([5, 6, 7, 8], [-100, -100, 7, 8])]),
        ({"completion_mask": [0, 0, 0, 1]}, [([5, 6, 7, 8], [-100, -100, -100, 8])]),
        ({"attention_mask": [0, 1, 1, 0]}, [([6, 7], [-100, 7])]),
        ({"position_ids": [0, 1, 0, 1]}, [([5, 6], [-100, 6]), ([7, 8], [-100, 8])]),
        ({"seq_lengths": [2, 2]}, [([5, 6], [-100, 6]), ([7, 8], [-100, 8])]),
    ],
)
def test_token_ids_are_taken_as_they_are(work, more, expected):
    module = work.module(train_files=work.write([{"input_ids": [5, 6, 7, 8], **more}]))
    assert documents(module.train_dataloader()) == expected


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [5, 9999]}, "the id 9999"),
        ({"input_ids": [5, 6], "labels": [6, -100]}, "'labels' that differ"),
        ({"input_ids": [5, 6], "labels": [6]}, "1 entries in 'labels'"),
        ({"input_ids": [[5, 6]]}, ".* in 'input_ids'"),
    ],
)
def test_bad_token_ids_are_named(work, record, message):
    with pytest.raises(ValueError, match=f"line 1 has {message}"):
        work.read([record])


def chat_of(answer):
    return f"<s>user\nA</s>\n<s>assistant\n{answer}</s>\n", f"{answer}</s>"


CHOSEN, REJECTED = [assistant("B")], [assistant("C")]
PAIRS = {
    "text": {"prompt": "A", "chosen": " B", "rejected": " C"},
    "text that repeats its prompt": {"chosen": "A B", "rejected": "A C"},
    "chat": {"prompt": [user("A")], "chosen": CHOSEN, "rejected": REJECTED},
    "chat that repeats its prompt": {"prompt": "A", "chosen": [user("A"), *CHOSEN], "rejected": [user("A"), *REJECTED]},
    "chat as in ShareGPT": {
        "conversations": [{"from": "human", "value": "A"}],
        "chosen": {"from": "gpt", "value": "B"},
        "rejected": {"from": "gpt", "value": "C"},
    },
    "chat as in Alpaca": {"instruction": "A", "input": "", "chosen": "B", "rejected": "C"},
}


@pytest.mark.parametrize("name", PAIRS)
def test_every_form_of_a_pair(work, name):
    expected = [("A B</s>", " B</s>"), ("A C</s>", " C</s>")] if "text" in name else [chat_of("B"), chat_of("C")]
    assert work.read([PAIRS[name]], pairs=True) == expected
    with pytest.warns(UserWarning, match="Only the chosen answer"):
        assert work.read([PAIRS[name]]) == expected[:1]


def test_a_pair_stays_in_one_row_and_is_dropped_whole(work):
    records = [
        {"prompt": "AB", "chosen": "C", "rejected": "DEFGHI"},
        {"prompt": "ABCDEF", "chosen": "G", "rejected": "H"},
    ]
    records += [{"prompt": "", "chosen": "J", "rejected": "K"}]
    with pytest.warns(UserWarning, match="2 prompted record"):
        (batch,) = work.module(
            train_files=work.write(records), pairs=True, sequence_length=6, batch_size=3
        ).train_dataloader()
    assert batch["attention_mask"].sum(1).tolist() == [10, 4] and batch["answers"] == [0, 1, 2, 3]
    with pytest.raises(ValueError, match=r"line 1 has the fields \['text'\], but DPO needs"):
        work.read([{"text": "A"}], pairs=True)


@pytest.mark.parametrize(
    "sides", [{"chosen": "It is B", "rejected": "It is C"}, {"chosen": CHOSEN, "rejected": REJECTED}]
)
def test_a_pair_is_not_trained_without_its_prompt(work, sides):
    with pytest.raises(ValueError, match=r"no 'prompt'.*'question'.*`prompt_field`"):
        work.read([{"question": "A", **sides}], pairs=True)
    assert all("A" in text for text, _ in work.read([{"question": "A", **sides}], pairs=True, prompt_field="question"))


def test_a_prompt_that_the_answers_do_not_repeat_goes_before_them(work):
    record = PAIRS["chat that repeats its prompt"] | {"prompt": [{"role": "system", "content": "S"}]}
    assert work.read([record], pairs=True)[0][0] == "<s>system\nS</s>\n" + chat_of("B")[0]
