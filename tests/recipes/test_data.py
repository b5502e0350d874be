"""Records, packing and the cache. The other test_data modules use this one's helpers."""

import json
import os
import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from lightning_seqpar.recipes.data import TextDataModule, packed_document_lengths, preparing, tokenizing
from lightning_seqpar.recipes.data.packing import best_fit, cut

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
PROSE = "the quick brown fox jumps over the lazy dog.\n\nthen the dog wakes up and runs after the fox.\n"


def save_tokenizer(folder, *, template=TEMPLATE, bos=False, prose=PROSE, eos="</s>", metaspace=False, markers=()):
    backend = Tokenizer(models.BPE())
    if metaspace:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator([prose], trainers.BpeTrainer(vocab_size=300, **options))
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.add_tokens(list(markers))
    backend.enable_truncation(8)  # Published tokenizers do ship with this left on.
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, chat_template=template).save_pretrained(folder)
    return str(folder)


class Workspace:
    def __init__(self, folder):
        self.folder = folder
        self.tokenizer = save_tokenizer(folder / "tokenizer")

    def write(self, content, name="data.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(self.folder / name)

    def module(self, **settings):
        defaults = {"tokenizer": self.tokenizer, "cache_dir": str(self.folder / "cache"), "shuffle": False}
        return TextDataModule(**{**defaults, **settings})

    def read(self, content, name="data.jsonl", **settings):
        """Each training document's text, and the text of its targets."""
        module = self.module(train_files=self.write(content, name), **settings)
        decode = module.loaded_tokenizer.decode
        return [
            (decode(ids), decode([i for i in labels if i >= 0])) for ids, labels in documents(module.train_dataloader())
        ]


@pytest.fixture
def work(tmp_path):
    return Workspace(tmp_path)


def documents(batches):
    found = []
    for batch in batches:
        real = batch["attention_mask"].bool()
        ids, labels = batch["input_ids"][real].tolist(), batch["labels"][real].tolist()
        starts = (batch["position_ids"][real] == 0).nonzero().flatten().tolist()
        found += [(ids[a:b], labels[a:b]) for a, b in zip(starts, [*starts[1:], None], strict=True)]
    return found


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]}


def test_batch_layout(work):
    path = work.write([{"text": "ABCD"}, {"prompt": "EF", "completion": "G"}, {"text": "H"}])
    module = work.module(train_files=path, sequence_length=7, batch_size=2)
    a, b, c, d, e, f, g, h, end = module.loaded_tokenizer.convert_tokens_to_ids([*"ABCDEFGH", "</s>"])
    (batch,) = module.train_dataloader()
    assert {name: value.tolist() for name, value in batch.items()} == {
        "input_ids": [[a, b, c, d, end, h, end], [e, f, g, end, end, end, end]],
        "labels": [[-100, b, c, d, end, -100, end], [-100, -100, g, end, -100, -100, -100]],
        "position_ids": [[0, 1, 2, 3, 4, 0, 1], [0, 1, 2, 3, 4, 5, 6]],
        "attention_mask": [[1] * 7, [1, 1, 1, 1, 0, 0, 0]],
    }
    assert all(value.dtype == torch.int64 for value in batch.values())
    settings = {"tokenizer": work.tokenizer, "sequence_length": 7, "cache_dir": str(work.folder / "cache")}
    assert packed_document_lengths(path, **settings) == [[5, 2], [4]]


def test_bos_and_eos_appear_once(work):
    tokenizer = save_tokenizer(work.folder / "bos", bos=True)
    records = [{"text": "AB"}, {"text": "<s>CD</s>"}, {"prompt": "E", "completion": "F"}, chat("G", "H")]
    assert work.read(records, tokenizer=tokenizer) == [
        ("<s>AB</s>", "AB</s>"),
        ("<s>CD</s>", "CD</s>"),
        ("<s>EF</s>", "F</s>"),
        ("<s>user\nG</s>\n<s>assistant\nH</s>\n", "H</s>"),
    ]


def test_no_space_is_put_between_prompt_and_completion(work):
    tokenizer = save_tokenizer(work.folder / "metaspace", metaspace=True)
    assert work.read([{"prompt": "1+1=", "completion": "2"}], tokenizer=tokenizer) == [("1+1=2</s>", "2</s>")]


def test_long_documents_lose_no_target(work):
    module = work.module(train_files=work.write([{"text": PROSE * 3}]), sequence_length=16)
    expected = module.loaded_tokenizer.encode(PROSE * 3 + "</s>")
    pieces = documents(module.train_dataloader())
    assert len(pieces) > 3 and max(len(ids) for ids, _ in pieces) == 16
    assert [label for _, labels in pieces for label in labels if label >= 0] == expected[1:]


OVERLONG = [
    {"prompt": "AB", "completion": "CDEF"},
    {"prompt": "GHIJ", "completion": "K"},
    {"prompt": "L", "completion": "M"},
]


@pytest.mark.parametrize(
    ("settings", "warning", "expected"),
    [
        ({}, "1 that have no answer left", [("ABCD", "CD")]),
        ({"overlong": "drop"}, "2 are dropped", []),
        ({"overlong": "split"}, "cut into", [("ABCD", "CD"), ("DEF</s>", "EF</s>"), ("GHIJ", ""), ("JK</s>", "K</s>")]),
    ],
)
def test_by_default_no_answer_is_trained_without_its_prompt(work, settings, warning, expected):
    with pytest.warns(UserWarning, match=f"2 prompted record.*{warning}.*the longest record has 7 tokens"):
        assert work.read(OVERLONG, sequence_length=4, **settings) == [*expected, ("LM</s>", "M</s>")]


def test_overlong_records_can_be_an_error(work):
    with pytest.raises(ValueError, match=r"2 prompted record.*`sequence_length=4`"):
        work.read(OVERLONG, sequence_length=4, overlong="error")
    with pytest.raises(ValueError, match="no record is left"):
        work.read(OVERLONG[1:2], sequence_length=4)


def test_a_validation_share_takes_whole_records_from_training(work):
    path = work.write([{"text": letter * 9} for letter in "ABCDEFGHIJ"])

    def letters(seed):
        module = work.module(train_files=path, val_share=0.3, sequence_length=6, seed=seed)
        loaders = module.train_dataloader(), module.val_dataloader()
        return [{module.loaded_tokenizer.decode(ids[0]) for ids, _ in documents(loader)} for loader in loaders]

    train, val = letters(0)
    assert (len(train), len(val), len(train | val)) == (7, 3, 10)
    assert letters(0) == [train, val] != letters(1)


@pytest.mark.parametrize("metaspace", [False, True])
def test_tokenising_a_long_text_in_pieces_changes_no_token(work, monkeypatch, metaspace):
    monkeypatch.setattr(tokenizing, "_PIECE_CHARACTERS", 37)
    tokenizer = save_tokenizer(work.folder / "long", metaspace=metaspace)
    module = work.module(train_files=work.write([{"text": PROSE * 40}]), tokenizer=tokenizer)
    ((ids, _),) = documents(module.train_dataloader())
    assert ids[:-1] == module.loaded_tokenizer.encode(PROSE * 40)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=40), st.integers(2, 25))
def test_pieces_cover_each_target_once_and_fit_their_rows(lengths, row_length):
    owners, offsets, sizes = cut(np.array(lengths), row_length)
    firsts = np.cumsum(lengths) - lengths
    starts = firsts[owners] + offsets
    predicted = [token for start, size in zip(starts, sizes, strict=True) for token in range(start + 1, start + size)]
    assert predicted == sorted(set(range(sum(lengths))) - set(firsts))
    fill = np.bincount(best_fit(sizes, row_length), weights=sizes)
    assert fill.min() > 0 and fill.max() <= row_length
    assert (fill <= row_length / 2).sum() <= 1


def test_little_padding():
    lengths = np.random.RandomState(0).lognormal(6, 1.2, 5000).astype(np.int64) + 2
    *_, sizes = cut(lengths, 4096)
    assert sizes.sum() / ((best_fit(sizes, 4096).max() + 1) * 4096) > 0.995


def test_prediction_keeps_records_whole_and_open(work):
    path = work.write([{"text": "ABCDEFGH"}, {"prompt": "I"}, chat("J"), {"prompt": "K", "completion": "L"}])
    module = work.module(predict_files=path, sequence_length=4, batch_size=3)
    batches = list(module.predict_dataloader())
    assert [len(batch["input_ids"]) for batch in batches] == [3, 1]
    texts = [module.loaded_tokenizer.decode(ids) for ids, _ in documents(batches)]
    assert texts == ["ABCDEFGH", "I", "<s>user\nJ</s>\n<s>assistant\n", "KL"]


def test_prepared_tokens_are_reused(work, monkeypatch):
    path = work.write([{"text": "AB"}])
    work.module(train_files=path).prepare_data()
    monkeypatch.setattr(tokenizing.Encoder, "__call__", lambda *args, **kwargs: pytest.fail("Tokenised again."))
    assert work.read([{"text": "AB"}], sequence_length=9) == [("AB</s>", "B</s>")]


def test_a_changed_file_or_tokenizer_is_tokenised_again(work):
    path = work.write([chat("A", "B")])
    before = os.stat(path)
    work.module(train_files=path).prepare_data()
    work.write([chat("A", "C")])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    module = work.module(train_files=path)
    assert "C" in module.loaded_tokenizer.decode(documents(module.train_dataloader())[0][0])
    save_tokenizer(work.tokenizer, template="X" + TEMPLATE)
    assert work.read([chat("A", "C")])[0][0].startswith("X<s>")
    save_tokenizer(work.tokenizer, template="X" + TEMPLATE, prose="user assistant")
    assert work.read([chat("A", "C")]) == [("X<s>user\nA</s>\n<s>assistant\nC</s>\n", "C</s>")]


def test_a_failed_run_leaves_no_tokens_and_a_damaged_cache_is_named(work):
    with pytest.raises(ValueError, match="line 2"):
        work.read('{"text": "A"}\n{')
    assert not [entry for entry in (work.folder / "cache").iterdir() if entry.is_dir()]
    work.read([{"text": "ABC"}])
    next((work.folder / "cache").glob("*/tokens")).write_bytes(b"1234")
    with pytest.raises(ValueError, match=r"token cache .* is damaged"):
        work.read([{"text": "ABC"}])


def test_pickling_copies_no_tokens(work):
    loader = work.module(train_files=work.write([{"text": PROSE * 500}])).train_dataloader()
    pickled = pickle.dumps(loader)
    assert len(pickled) < 3000
    assert documents(pickle.loads(pickled)) == documents(loader)


@pytest.mark.parametrize(
    "setting",
    [
        {"sequence_length": 1},
        {"batch_size": 0},
        {"batch_size": 1.5},
        {"seed": -1},
        {"text_unit": "x"},
        {"encoding": "x"},
        {"val_share": 10},
        {"val_share": 0.1, "val_files": "val.jsonl"},
        {"overlong": "x"},
        {"overlong": "split", "pairs": True},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=f"`{next(iter(setting))}` is"):
        TextDataModule(**setting)


def test_bad_tokenizers_are_named(work):
    (work.folder / "empty").mkdir()
    for tokenizer, message in [
        (None, "has no tokenizer"),
        (str(work.folder / "empty"), "empty' cannot be loaded"),
        (save_tokenizer(work.folder / "no_eos", eos=None), "has no EOS token"),
        (save_tokenizer(work.folder / "base", template=None), "line 1 is a chat.* has no chat template"),
        (save_tokenizer(work.folder / "strict", template="{{ raise_exception('No.') }}"), r"line 1 is refused.*\(No"),
    ]:
        with pytest.raises(ValueError, match=message):
            work.read([chat("A", "B")], tokenizer=tokenizer)


@pytest.mark.parametrize("package", ["datasets", "transformers"])
def test_a_missing_package_names_the_extra(work, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"{package}.*lightning-seqpar\[cli\]"):
        work.read([{"text": "A"}])


def test_worker_processes_change_no_token_warning_or_error(work, monkeypatch):
    records = [chat("A" * n, "B") if n % 3 else {"text": "", "id": n} for n in range(30)]
    with pytest.warns(UserWarning, match="Skipped 10 record"):
        alone = work.read(records, val_share=0.2)
    monkeypatch.setattr(preparing, "_SECONDS_ALONE", 0)
    monkeypatch.setattr(preparing, "_CHUNK_CHARACTERS", 30)
    with pytest.warns(UserWarning, match=r"Skipped 10 record.*line 1\."):
        assert work.read(records, val_share=0.2, cache_dir=str(work.folder / "other")) == alone
    with pytest.raises(ValueError, match="line 31 has the fields"):
        work.read([*records, {"body": "A"}, {"body": "B"}])
