"""Files as people save them."""

import gzip
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.recipes.test_data import Workspace, chat, documents

TEXTS = ["NA", "007", "2020-01-01", 'é, "b"; c\nd']
JSONL = "".join(json.dumps({"id": i, "text": text}, ensure_ascii=False) + "\n" for i, text in enumerate(TEXTS))
CSV = 'id,text\n1,NA\n2,007\n3,2020-01-01\n4,"é, ""b""; c\nd"\n'
SEMICOLONS = 'id;text\n1;NA\n2;007\n3;2020-01-01\n4;"é, ""b""; c\nd"\n'


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("files"))


def parquet(records):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(records), sink)
    return sink.getvalue().to_pybytes()


def arrow(open_writer):
    sink, table = pa.BufferOutputStream(), pa.table({"text": TEXTS})
    with open_writer(sink, table.schema) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


def texts(found):
    return [text.removesuffix("</s>") for text, _ in found]


SAME = {
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "odd [1] name.JSONL": JSONL.rstrip(),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.arrow": arrow(pa.ipc.new_file),
    "list.jsonl": json.dumps([{"Text": text} for text in TEXTS]),
    "lines.json": JSONL,
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "clean.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "gaps.csv": "\n,\n" + CSV.replace("\n2", "\n\n,\n2") + ",,\n",
    "joined.csv": CSV.replace("\n2", "\nid,text\n2"),
    "header.csv": CSV.replace("id,text", "ID,Text "),
    "title.csv": "My text export,\n\n" + CSV,
    "comment.csv": "# text, cleaned\n# second run\n" + CSV,
    "excel.csv": "sep=;\n" + SEMICOLONS,
    "semicolons.csv": SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t").replace("\t c", "; c"),
    "table.parquet": parquet([{"id": 1, "text": text} for text in TEXTS]),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_reads_alike(work, name):
    assert texts(work.read(SAME[name], name)) == TEXTS


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("file", ["A\nB\n \n\nC"]), ("paragraph", ["A\nB", "C"]), ("line", ["A", "B", "C"])],
)
def test_text_units(work, unit, expected):
    assert texts(work.read("\ufeffA\r\nB\r\n \r\n\r\nC\r\n", "book.txt", text_unit=unit)) == expected


def test_numbers_are_text_and_other_encodings_can_be_named(work):
    assert texts(work.read([{"text": 42}, {"text": "A"}, {"text": 0}, {"text": 1.5}])) == ["42", "A", "0", "1.5"]
    assert texts(work.read(CSV.encode("utf-16"), "wide.csv", encoding="utf-16")) == TEXTS


def test_a_csv_cell_may_be_a_long_document(work):
    assert texts(work.read("text\n" + "the " * 40_000, "long.csv", sequence_length=2**17)) == ["the " * 40_000]


def test_chats_in_tables(work):
    cell = json.dumps(chat("A", "B")["messages"]).replace('"', '""')
    expected = work.read([chat("A", "B")])
    assert work.read(f'messages\n"{cell}"\n', "chat.csv") == expected
    assert work.read(json.dumps(chat("A", "B")).replace("assistant", "Assistant ")) == expected
    assert work.read(parquet([chat("A", "B")]), "chat.parquet") == expected


def test_named_fields_win(work):
    record = {"text": "T", "q": "Q", "a": "A", **chat("U", "V")}
    assert work.read([record], prompt_field="q", completion_field="a") == [("QA</s>", "A</s>")]
    assert texts(work.read([record], text_field="text")) == ["T"]
    with pytest.raises(ValueError, match="line 1 has 'q' but no 'answer'"):
        work.read([record], prompt_field="q", completion_field="answer")


def test_records_without_targets_are_reported(work):
    records = [{"text": "A"}, {"text": None}, {"prompt": "B", "completion": ""}, chat("C")]
    for _ in ("tokenised", "cached"):
        with pytest.warns(UserWarning, match=r"Skipped 3 record.*data\.jsonl, line 2"):
            assert texts(work.read(records)) == ["A"]
    with pytest.raises(ValueError, match="line 2 is empty"):
        work.module(predict_files=work.write(records)).setup("predict")


BAD = {
    "syntax.jsonl": ('{"text": "A"}\n\n{"text": "B}\n', "line 3 is not valid JSON"),
    "bare.jsonl": ('"A"\n', "line 1 holds 'A'"),
    "field.jsonl": ([{"text": "A"}, {"body": "B"}], r"line 2 has the fields \['body'\].*`text_field`"),
    "prompt.jsonl": ([{"question": "A", "completion": "B"}], "no 'prompt'.*`prompt_field`"),
    "nested.jsonl": ([{"text": ["A"]}], r"line 1 has \['A'\] in 'text'"),
    "surrogate.jsonl": ([{"text": "\ud83d"}], "line 1 holds .* half of a character"),
    "role.jsonl": ([{"messages": [{"role": "narrator", "content": "A"}]}], "the role 'narrator'"),
    "message.jsonl": ([{"messages": [{"who": "gpt", "value": "A"}]}], "'who': 'gpt'.*list of messages"),
    "empty.jsonl": ("", "no usable record"),
    "comma.csv": ("text\nA\nB, C\n", "line 3 has 2 cells but the header has 1"),
    "quote.csv": ('text\nA\n"B\nC\n', "line 3 is not valid CSV"),
    "columns.csv": ("# A comment\nid,body\n1,A\n", r"columns \['id', 'body'\].*`text_field`"),
    "twice.csv": ("text,text\nA,B\n", "more than one column named 'text'"),
    "latin.csv": (CSV.encode("cp1252"), "not utf-8 text.*`encoding`"),
    "cut.parquet": (SAME["table.parquet"][:50], "cannot be read as parquet"),
    "column.parquet": (parquet([{"body": "A"}]), r"columns \['body'\]"),
    "sheet.xlsx": ("", "format of .* is not known"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_named(work, name):
    content, message = BAD[name]
    with pytest.raises(ValueError, match=message) as caught:
        work.read(content, name)
    assert name in str(caught.value)


def test_lists_and_globs(work):
    paths = [work.write([{"text": name}], f"part-{name}.jsonl") for name in "BAC"]
    module = work.module(predict_files=[paths[2], str(work.folder / "part-*.jsonl")])
    assert [module.loaded_tokenizer.decode(ids) for ids, _ in documents(module.predict_dataloader())] == ["C", "A", "B"]
    with pytest.raises(FileNotFoundError, match=r"`val_files` names 'absent-\*\.csv'"):
        work.module(train_files=paths, val_files="absent-*.csv").setup("fit")
    with pytest.raises(ValueError, match="`test_files` names the folder"):
        work.module(test_files=str(work.folder)).setup("test")


def read(work, files, split="train"):
    module = work.module(**{f"{split}_files": files})
    return "".join(
        module.loaded_tokenizer.decode(ids[0]) for ids, _ in documents(getattr(module, f"{split}_dataloader")())
    )


def table(letters):
    return datasets.Dataset.from_dict({"text": list(letters)})


def test_folders_from_save_to_disk(work):
    one, both = str(work.folder / "one"), str(work.folder / "both")
    table("ABCD").save_to_disk(one)
    datasets.DatasetDict(train=table("ABCD"), validation=table("EF")).save_to_disk(both)
    assert [read(work, one), read(work, one, "val"), read(work, both), read(work, both, "val")] == [*["ABCD"] * 3, "EF"]
    assert read(work, {"path": both, "split": "train[50%:]+validation[:1]"}) == "CDE"
    with pytest.raises(ValueError, match=r"`test_files` names .*both.*test"):
        read(work, both, "test")


CARD = """---
configs:
- {config_name: first, default: true, data_files: [{split: train, path: a.parquet}]}
- {config_name: second, data_files: [{split: train, path: b.parquet}, {split: validation, path: a.parquet}]}
---
"""


def test_hub_names_with_a_config_and_a_slice(work, monkeypatch):
    """A folder laid out as a repository stands in for the hub."""
    (repository := work.folder / "repository").mkdir()
    (repository / "README.md").write_text(CARD)
    table("ABCD").to_parquet(repository / "a.parquet")
    table("EFGH").to_parquet(repository / "b.parquet")
    load = datasets.load_dataset

    def from_the_folder(path, **options):
        return load({"owner/name": str(repository)}[path], cache_dir=str(work.folder / "downloads"), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_the_folder)
    second = {"path": "owner/name", "name": "second"}
    assert read(work, ["owner/name", second | {"split": "train[:2]"}]) == "ABCDEF"
    assert (read(work, second | {"split": "train[2:]"}), read(work, second, "val")) == ("GH", "ABCD")
    for files, message in [
        ("owner/absent", "'owner/absent', which is no file or folder"),
        (second | {"name": "third"}, "'third'.*'first', 'second'"),
        (second | {"subset": "x"}, "Give it `path`"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(work, files)
    with pytest.raises(FileNotFoundError, match="matches no file"):
        read(work, "data/absent.jsonl")
