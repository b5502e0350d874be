"""The targets of a chat are what the model must generate, after what it would see at inference."""

import json
import time

import pytest
import transformers

from tests.recipes import templates
from tests.recipes.test_data import Workspace, documents, save_tokenizer
from tests.recipes.test_data_files import parquet


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(arguments, name="tide"):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "content": "3 m"}
AGENT = [SYSTEM, user("Tide?"), call({"port": "Oslo"}), RESULT, assistant("High.", reasoning_content="Hm.")]
AGENT += [user("Thanks é😀"), assistant("Welcome.")]
CALL = '<call>tide{"port": "Oslo"}</call>'


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("chat"))
    work.tokenizer = save_tokenizer(work.folder / "markers", template=templates.PLAIN, markers=templates.MARKERS)
    return work


def turns(module):
    """For each run of targets: the tokens before it, and its text."""
    found = []
    for ids, labels in documents(module.train_dataloader()):
        for at, label in enumerate(labels):
            if label >= 0 and labels[at - 1] < 0:
                found.append((ids[:at], []))
            if label >= 0:
                found[-1][1].append(label)
    return [(context, module.loaded_tokenizer.decode(reply)) for context, reply in found]


def prompts(tokenizer, messages, template, **variables):
    """What transformers would give the model for each of its turns."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    options = {"chat_template": template, "add_generation_prompt": True, "return_dict": False, **variables}
    return [
        tokenizer.apply_chat_template(messages[:at], **options)
        for at, x in enumerate(messages)
        if x["role"] == "assistant"
    ]


REPLIES = {
    "PLAIN": (1, [f"{CALL}</s>", "High.</s>", "Welcome.</s>"]),
    "MOVES_SYSTEM": (2, [f" {CALL}</s>", " High.</s>", " Welcome.</s>"]),
    "ERASES_THOUGHTS": (2, [f"</think>{CALL}</s>", "Hm.</think>High.</s>", "</think>Welcome.</s>"]),
    "CHANGES_STOP": (2, [f"{CALL}<tool>", "High.<done>", "Welcome.<done>"]),
    "RESULT_INSIDE": (1, [f"{CALL}<result>", "High.</s>", "Welcome.</s>"]),
    "NEXT_MARKER": (1, [f"{CALL}<tool>", "High.<user>", "Welcome.<user>"]),
    "NO_MARKERS": (3, [f"{CALL}\n</s>", "High.\n</s>", "Welcome.\n</s>"]),
    "ALWAYS_PROMPTS": (1, [f"{CALL}<done>", "High.<done>", "Welcome.<done>"]),
    "ENDS_TWICE": (1, [f"{CALL}<done>", "High.<done>", "Welcome.<done>"]),
}


@pytest.mark.filterwarnings("ignore:The chat template leaves out the reasoning")
@pytest.mark.parametrize("name", REPLIES)
def test_each_turn_is_trained_as_it_would_be_generated(work, name):
    template, (document_count, replies) = getattr(templates, name), REPLIES[name]
    module = work.module(train_files=work.write([{"messages": AGENT}]), chat_template=template)
    assert turns(module) == list(zip(prompts(work.tokenizer, AGENT, template), replies, strict=True))
    assert len(documents(module.train_dataloader())) == document_count
    assert set(module.rows["train"].corpus.stop_tokens) == {reply[reply.rindex("<") :] for reply in replies}


def targets(work, record, **settings):
    record = {"messages": record} if isinstance(record, list) else record
    return "".join(target for _, target in work.read([record], **settings))


def test_generation_tags_choose_within_a_reply_and_the_stop_token_is_always_trained(work):
    assert (
        targets(work, [user("A"), assistant("B"), user("C"), assistant("D")], chat_template=templates.TAGGED)
        == "B</s>D</s>"
    )


@pytest.mark.parametrize("answer", [assistant("B", reasoning_content="x"), assistant("<think>x</think>B")])
def test_reasoning_follows_a_prompt_that_allows_it(work, answer):
    chat, template = [user("A"), answer], templates.THINKS_ON_REQUEST
    module = work.module(train_files=work.write([{"messages": chat}]), chat_template=template)
    assert turns(module) == [(*prompts(work.tokenizer, chat, template, enable_thinking=True), "x</think>B</s>")]
    with pytest.raises(ValueError, match="line 1 has reasoning in message 2"):
        targets(work, chat, chat_template=template, chat_template_kwargs={"enable_thinking": False})
    assert targets(work, chat, chat_template=templates.NEVER_WRITES_THOUGHTS) == "x\n</think>\n\nB</s>"


@pytest.mark.parametrize("metaspace", [False, True])
def test_a_prompt_keeps_its_tokens_where_the_reply_would_merge_with_them(work, metaspace):
    tokenizer = save_tokenizer(work.folder / f"seam{metaspace}", metaspace=metaspace)
    template = templates.PLAIN.replace("{{ m.role }}\n", "{{ m.role }} ").replace("assistant\n", "assistant ")
    chat = [user("A"), assistant("the dog"), user("B"), assistant("fox")]
    module = work.module(train_files=work.write([{"messages": chat}]), tokenizer=tokenizer, chat_template=template)
    assert [context for context, _ in turns(module)] == prompts(tokenizer, chat, template)
    first, second = (module.loaded_tokenizer.decode(ids) for ids, _ in documents(module.train_dataloader()))
    assert first.endswith("assistant the dog</s>") and second.strip().endswith("assistant fox</s>")


def test_the_documents_of_one_chat_share_a_row(work):
    chats = [{"messages": [user(letter * 20), assistant("B"), user("C" * 30), assistant("D")]} for letter in "XYZ"]
    module = work.module(train_files=work.write(chats), chat_template=templates.CHANGES_STOP, sequence_length=190)
    rows = [
        [module.loaded_tokenizer.decode(ids)[8] for ids, _ in documents([row])] for row in module.train_dataloader()
    ]
    assert rows == [["X", "X"], ["Y", "Y"], ["Z", "Z"]]


def test_the_assistant_may_speak_first(work):
    chat = [assistant("Hello"), user("A"), assistant("B")]
    assert targets(work, chat) == "Hello</s>B</s>"
    with pytest.warns(UserWarning, match="speaks first"):
        assert targets(work, chat, chat_template="{{ messages[0].role[:0] }}" + templates.PLAIN) == "B</s>"


@pytest.mark.parametrize(
    "printing", ["c.function.arguments | tojson", "c.function.arguments", "'' + c.function.arguments"]
)
@pytest.mark.parametrize("arguments", [{"port": "Øslo", "day": None}, '{"port": "Øslo", "day": null}'])
def test_tool_arguments_take_the_form_that_the_template_wants(work, printing, arguments):
    template = templates.PLAIN.replace("c.function.arguments | tojson", printing)
    found = targets(work, [user("A"), call(arguments)], chat_template=template)
    assert found == '<call>tide{"port": "Øslo", "day": null}</call></s>'


def test_the_null_keys_that_arrow_adds_are_removed(work):
    def record(name):
        schema = {"name": name, "parameters": {"properties": {name: {"type": "string"}}}}
        return {"messages": [user("A"), call({name: "x"}, name)], "tools": [{"type": "function", "function": schema}]}

    records, template = [record("port"), record("day")], "{{ tools | tojson }}" + templates.PLAIN
    expected = work.read(records, chat_template=template)
    assert work.read(parquet(records), "tools.parquet", chat_template=template) == expected
    assert all("null" not in text and "properties" in text for text, _ in expected)


def test_results_stored_inside_the_assistants_message_are_no_targets(work):
    whole = call({"port": "Oslo"}) | {"content": "High.", "tool_responses": [{"name": "tide", "response": {"m": 3}}]}
    ((text, found),) = work.read([{"messages": [user("A"), whole]}], chat_template=templates.RESULT_INSIDE)
    assert found == f"{CALL}<result>High.</s>" and '{"m": 3}' in text


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("m.tool_calls or []", "[]", "the call of `tide` in message 3"),
        ("m in messages", "m in messages if m.role != 'tool'", "the text in message 4"),
        ("{{ m.content }}", "{{ m.content if m.role != 'assistant' }}", "the text in message 5"),
    ],
)
def test_a_template_that_drops_part_of_the_conversation_is_refused(work, old, new, lost):
    with pytest.raises(ValueError, match=f"line 1 has {lost} left out by the chat template"):
        targets(work, AGENT, chat_template=templates.PLAIN.replace(old, new))


def test_a_template_that_drops_anything_else_is_reported(work):
    template = templates.PLAIN.replace("m in messages", "m in messages[1:]").replace("m.content", "m.content | upper")
    record = {"messages": AGENT, "tools": [{"name": "clock"}], "chat_template_kwargs": {"effort": "high"}}
    with pytest.warns(UserWarning) as caught:
        assert "HIGH." in targets(work, record, chat_template=template)
    said = [str(each.message) for each in caught if "1 record(s)" in str(each.message)]
    assert [sum(word in each for each in said) for word in ("system", "`tools`", "reasoning", "`effort`")] == [1] * 4


def test_a_records_variables_come_before_the_setting(work):
    records = [{"messages": [user("A"), assistant("B")], "chat_template_kwargs": x} for x in ({"effort": "9"}, None)]
    path = work.write("{{ effort }}" + templates.PLAIN, "template.jinja")
    found = work.read(records, chat_template=path, chat_template_kwargs={"effort": "1"})
    assert [text[0] for text, _ in found] == ["9", "1"]


def test_a_template_can_be_another_tokenizers(work):
    base = save_tokenizer(work.folder / "base", template=None)
    assert targets(work, [user("A"), assistant("B")], tokenizer=base, chat_template=work.tokenizer) == "B</s>"
    with pytest.raises(ValueError, match=r"`chat_template` is .*base.*no tokenizer that has one"):
        targets(work, [user("A"), assistant("B")], chat_template=base)


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss": False}, {"train": "false"}, {"loss_mask": 0.0}, {"label": False}]
)
def test_marks_that_say_do_not_train(work, mark):
    assert targets(work, [user("A"), assistant("B", **mark), user("C"), assistant("D", weight=1)]) == "D</s>"
    records = [{"messages": [user("A"), assistant("B")], **mark}, {"prompt": "C", "completion": "D", **mark}]
    with pytest.warns(UserWarning, match="Skipped 2 record.* marks"):
        assert work.read([*records, {"text": "EF", "label": False}]) == [("EF</s>", "F</s>")]


def test_marks_that_cannot_be_followed(work):
    with pytest.raises(ValueError, match=r"the weight 0\.5"):
        targets(work, [user("A"), assistant("B", weight=0.5)])
    with pytest.warns(UserWarning, match="`label` of 1 record.* is 0, and they are trained on"):
        assert targets(work, {"prompt": "A", "completion": "B", "label": 0}) == "B</s>"


def test_a_template_that_prints_the_date_gives_the_same_tokens_on_any_day(work, monkeypatch):
    path, found = work.write([{"messages": [user("A"), assistant("B")]}]), []
    with monkeypatch.context() as patch:
        for zone in ("AAA+12", "BBB-14"):
            patch.setenv("TZ", zone)
            time.tzset()
            settings = {"chat_template": "{{ strftime_now('%d %b %Y') }}" + templates.PLAIN}
            found.append(turns(work.module(train_files=path, cache_dir=str(work.folder / zone), **settings)))
    time.tzset()
    assert found[0] == found[1]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


CHAT = [SYSTEM, user("A\n\nB"), assistant("C")]
SHAREGPT = [{"from": "human", "value": "A\n\nB"}, {"from": "gpt", "value": "C"}]
SAME_CHAT = {
    "system column": {"system": "Be brief.", "messages": CHAT[1:]},
    "ShareGPT": {"conversations": [{"from": "system", "value": "Be brief."}, *SHAREGPT]},
    "Alpaca": {"system": "Be brief.", "instruction": "A", "input": "B", "output": "C", "text": "A B C"},
    "content parts": {
        "messages": [SYSTEM | {"content": parts("Be brief.")}, user(parts("A\n", "\nB")), assistant(parts("C"))]
    },
    "prompt and completion": {"prompt": CHAT[:2], "completion": CHAT[2:]},
    "a string as completion": {"prompt": CHAT[:2], "completion": "C"},
    "Dolly": {"system": "Be brief.", "instruction": "A", "context": "B", "response": "C"},
    "a refusal": {"messages": [*CHAT[:2], assistant(None, refusal="C")]},
    "a verdict beside it": {"messages": CHAT, "chosen": "model_a"},
}


@pytest.mark.parametrize("name", SAME_CHAT)
def test_every_form_of_a_chat_reads_alike(work, name):
    text = "<s>system\nBe brief.</s>\n<s>user\nA\n\nB</s>\n<s>assistant\nC</s>\n"
    assert work.read([SAME_CHAT[name]]) == work.read(parquet([SAME_CHAT[name]]), "chat.parquet") == [(text, "C</s>")]


def test_sharegpts_tool_roles(work):
    said = ["Tide?", '{"name": "tide", "arguments": {"port": "Oslo"}}', "3 m", "High."]
    roles = ["human", "function_call", "observation", "gpt"]
    record = {"conversations": [{"from": role, "value": text} for role, text in zip(roles, said, strict=True)]}
    assert work.read([record]) == work.read([{"messages": [*AGENT[1:4], assistant("High.")]}])


def test_only_the_completion_is_trained_and_images_are_refused(work):
    assert targets(work, {"prompt": [user("A"), assistant("B"), user("C")], "completion": [assistant("D")]}) == "D</s>"
    assert targets(work, {"instruction": "C", "output": "D", "history": [["A", "B"]]}) == "D</s>"
    with pytest.raises(ValueError, match="line 1 has a content part of the type 'image'"):
        targets(work, [user([{"type": "image"}, *parts("A")]), assistant("B")])


def cell(value):
    return '"' + json.dumps(value).replace('"', '""') + '"'


def test_only_csv_holds_messages_and_masks_as_json_text(work):
    prompt, completion = [user("A")], [assistant("B"), user("C"), assistant("D")]
    table = f"prompt,completion,loss_mask\n{cell(prompt)},{cell(completion)},{cell([0, 0, 0, 1])}\n"
    assert work.read(table, "chat.csv") == work.read(
        [{"prompt": prompt + completion[:2], "completion": completion[2:]}]
    )
    assert targets(work, {"prompt": "A", "completion": json.dumps(completion)}) == json.dumps(completion) + "</s>"


def test_a_label_that_is_the_completion_is_no_mark(work):
    assert targets(work, {"prompt": "A", "label": "False"}, completion_field="label") == "False</s>"


def test_the_model_is_not_taught_to_say_nothing(work):
    with pytest.warns(UserWarning, match="An answer in 1 record.* is empty"):
        assert targets(work, [user("A"), assistant(""), user("B"), assistant("C")]) == "C</s>"
    with pytest.raises(ValueError, match="`function_calls` in message 2 left out"):
        targets(work, [user("A"), assistant(None, function_calls="tide()")])


@pytest.mark.parametrize(
    "answer", [assistant("B", train_detail=[{"train": False}]), assistant([parts("B")[0] | {"train": False}])]
)
def test_marks_inside_a_message_are_refused(work, answer):
    with pytest.raises(ValueError, match="marks a part of a message"):
        targets(work, [user("A"), answer])
