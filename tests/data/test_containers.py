import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
from unittest.mock import patch

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import HfApi, RepoFile
from hypothesis import given, settings
from hypothesis import strategies as st

from draftsmith.data.contents import estimate_records, file_digests
from draftsmith.data.source import Source
from draftsmith.errors import DraftsmithError
from tests.data.samples import assistant, conversations, reader, user, write_jsonl

PAIRS = [("Où est Lima; au Pérou?", "Oui, 東"), ('Say "a, b"', "a, b\n\tdone")]
RECORDS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
EXPECTED = [[user(prompt), assistant(response)] for prompt, response in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
BY_COLUMN = {name: [record[name] for record in RECORDS] for name in RECORDS[0]}
seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def table(delimiter=",", header=("prompt", "response"), rows=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *rows])
    return text.getvalue()


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


SAME = {
    "plain.jsonl": LINES,
    "lines.json": LINES,
    "no-suffix": LINES,
    "windows.jsonl": ("\r\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(keepends=True)),
    "marked-utf16.jsonl": LINES.encode("utf-16"),
    "unmarked-utf16.jsonl": LINES.encode("utf-16-be"),
    "pasted.jsonl": f"```jsonl\n// exported\n{LINES}```",
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "envelope.json": json.dumps({"version": 1, "tags": [{"a": 1}], "data": RECORDS}),
    "columns.json": json.dumps(BY_COLUMN),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in BY_COLUMN.items()}),
    "rows.jsonl.gz": gzip.compress(LINES.encode()),
    "rows.jsonl.bz2": bz2.compress(LINES.encode(), compresslevel=1),
    "rows.csv.xz": lzma.compress(table().encode(), preset=0),
    "plain.csv": table(),
    "plain.tsv": table("\t"),
    "excel.csv": ("Prompts, May;\r\n;\r\n" + table(";", (" Prompt ", "RESPONSE")) + ";\r\n").encode("utf-8-sig"),
    "hinted.csv": "sep=|\n" + table("|"),
    "joined.csv": table(rows=PAIRS[:1]) + table(rows=PAIRS[1:]),
    "excel-unicode.txt": table("\t").encode("utf-16"),
}
REFUSED = {
    "cut.jsonl": (LINES + '\n{"prompt": "Wh', "line 4: the row is cut off"),
    "cut-inside.jsonl": ('{"prompt":\n' + LINES, "line 1: the row is cut off"),
    "cut.json": (json.dumps(RECORDS, indent=2)[:-1], "line 10: the JSON array is never closed"),
    "comma.json": ('[\n{"prompt": "a"},\n{"prompt": "b"\n"id": 1}]', "line 3: .*on line 4"),
    "deep.jsonl": ('{"prompt": "a", "x": ' + "[" * 64 + "]" * 64 + "}", "line 1: .*deeper than the limit of 64"),
    "deeper.jsonl": ('{"x": ' + "[" * 1_000_000, "line 1: .*deeper than the limit of 64"),
    "legacy.csv": ("prompt\nok\ncafé\n".encode("cp1252"), "line 3: byte 0xE9 .*encoding=cp1252"),
    "open-quote.csv": ('prompt,response\n"a\nb",c\n"d,e\nf,g\n', "line 4: a quoted cell is cut off"),
    "unquoted.csv": ("prompt,response\na, b,c\n", "line 2: the row has 3 cells and the header 2"),
    "spilled.csv": ("prompt,\nHello, world\n", "line 2: what follows ',' may be more of 'prompt'"),
    "indexed.csv": (',prompt,\n0,"a\nb",\n1,Hello, world\n', "line 4: what follows ',' may be more of 'prompt'"),
    "twice.csv": ("prompt,prompt\na,b\n", "line 1: two columns are named 'prompt'"),
    "unknown.csv": ("Title\na;b\nc;d\n", "unknown columns 'a', 'b'"),
    "unknown-with-a-known-word.csv": ("a,b\nc,d\ne,question\nf,g\n", "unknown columns 'a', 'b'"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "cut off or damaged"),
    "cut.parquet": (b"PAR1 and no more", "not a readable Parquet file"),
    "book.xlsx": (b"PK\x03\x04\x14\x00\x00", "binary"),
    "page.html": ("<html>", "not in a known format"),
    "empty.jsonl": ("", "no usable row"),
    "blank-prompts.csv": ("id,prompt\n1,\n", r"no usable row\. Skipped 1 row \(empty"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    assert conversations(saved(tmp_path, name, SAME[name])) == EXPECTED


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, name):
    content, cause = REFUSED[name]
    with pytest.raises(DraftsmithError, match=f"{name}.*{cause}"):
        conversations(saved(tmp_path, name, content))


def test_a_legacy_encoding_is_read_once_it_is_named(tmp_path):
    path = saved(tmp_path, "a.csv", "prompt\ncafé, noir\n".encode("cp1252"))
    assert conversations(f"{path},encoding=cp1252") == [[user("café, noir")]]


def test_each_line_of_plain_text_is_a_prompt_or_on_request_a_document(tmp_path):
    path = saved(tmp_path, "a.txt", "Hello, you\n\n[1] Why?\n")
    assert conversations(path) == [[user("Hello, you")], [user("[1] Why?")]]
    assert [row.text for row in reader(f"{path},text=line")] == ["Hello, you", "[1] Why?"]


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"prompt": "'), ("a.txt", "")])
def test_an_endless_row_is_refused_at_the_limit(tmp_path, name, start):
    with pytest.raises(DraftsmithError, match="line 1: the row is longer than the limit of 32,000,000"):
        conversations(saved(tmp_path, name, start + "a" * 32_000_001))


def test_a_large_array_is_never_held_whole(tmp_path):
    path = saved(tmp_path, "a.json", json.dumps([{"prompt": "a" * 20_000}] * 500))
    tracemalloc.start()
    try:
        assert sum(1 for _ in reader(path)) == 500
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()


texts = st.lists(st.text('a ,;|\t\n"\\[]{}#/é😀\u2028').map("x{}".format), min_size=1)


@seeded
@given(texts, st.integers(1, 20), st.sampled_from([None, 1]), st.booleans())
def test_json_rows_and_their_lines_do_not_depend_on_where_reads_end(tmp_path_factory, prompts, chunk, indent, escape):
    items = [json.dumps({"n": -1.5e9, "ok": True, "prompt": p}, indent=indent, ensure_ascii=escape) for p in prompts]
    path = saved(tmp_path_factory.getbasetemp(), "any.json", "[ // rows {\n" + ",\n".join(items) + "]")
    with patch("draftsmith.data.readers.jsonfile._CHUNK", chunk):
        rows = [(row.messages[0]["content"], row.origin) for row in reader(path)]
    assert rows == [(prompt, f"{path}, line {2 + n * (5 if indent else 1)}") for n, prompt in enumerate(prompts)]


@seeded
@given(texts, st.sampled_from(",;\t|"))
def test_any_text_survives_a_table(tmp_path_factory, prompts, delimiter):
    content = table(delimiter, rows=[(prompt, prompt) for prompt in prompts])
    path = saved(tmp_path_factory.getbasetemp(), "any.csv", content)
    assert conversations(path) == [[user(prompt), assistant(prompt)] for prompt in prompts]


KEYS = (
    "messages role content user assistant prompt response text type tools tool_calls function name arguments "
    "input_ids loss_mask labels history turns input chosen 0"
)
words = st.sampled_from(KEYS.split())
values = st.recursive(
    st.none() | st.integers(-1, 2) | words, lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=8
)


@settings(seeded, max_examples=100)
@given(st.dictionaries(words, values, max_size=3))
def test_any_json_is_read_or_refused_and_never_crashes(tmp_path_factory, record):
    path = write_jsonl(tmp_path_factory.getbasetemp() / "any.jsonl", [RECORDS[0], record])
    try:
        assert conversations(path)[0] == EXPECTED[0]
    except DraftsmithError as error:
        assert "line 2" in str(error)


def test_parquet_rows_do_not_inherit_each_others_keys(tmp_path):
    calls = [{"type": "function", "function": {"name": "f", "arguments": {key: 1}}} for key in "ab"]
    expected = [[user("Q"), assistant("", tool_calls=[call])] for call in calls]
    pyarrow.parquet.write_table(pyarrow.table({"messages": expected}), tmp_path / "a.parquet")
    assert conversations(tmp_path / "a.parquet") == expected


def test_a_folder_gives_its_data_files_in_order_and_keeps_splits_apart(tmp_path):
    write_jsonl(tmp_path / "data" / "train-1.jsonl", RECORDS[1:])
    saved(tmp_path / "data", "train-0.csv", table(rows=PAIRS[:1]))
    write_jsonl(tmp_path / "test.jsonl", [{"prompt": "held out"}])
    write_jsonl(tmp_path / ".cache" / "train.jsonl", [{"prompt": "hidden"}])
    saved(tmp_path, "README.txt", "About")
    assert conversations(tmp_path) == EXPECTED
    assert conversations(f"{tmp_path},split=test") == [[user("held out")]]
    with pytest.raises(DraftsmithError, match="no data file with 'dev'"):
        conversations(f"{tmp_path},split=dev")


def test_a_saved_dataset_is_read_by_split(tmp_path):
    splits = {"train": RECORDS, "test": RECORDS[:1]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(
        tmp_path
    )
    assert conversations(tmp_path) == conversations(tmp_path / "train") == EXPECTED
    assert conversations(f"{tmp_path},split=test") == EXPECTED[:1]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`datasets` itself, finding each id in a local folder laid out like its Hub repository."""
    repository = tmp_path / "hub" / "owner" / "name"
    write_jsonl(repository / "main" / "train.jsonl", RECORDS)
    write_jsonl(repository / "main" / "test.jsonl", RECORDS[1:])
    write_jsonl(repository / "other" / "train.jsonl", RECORDS[:1])
    configs = [{"config_name": name, "data_dir": name} for name in ("main", "other")]
    (repository / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    load = datasets.load_dataset

    def load_locally(name, config, *, streaming):
        assert streaming
        return load(str(tmp_path / "hub" / name), config, streaming=True, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def test_a_hub_dataset_is_streamed_by_config_and_split(hub):
    assert conversations("owner/name,config=main") == EXPECTED
    assert conversations("owner/name,config=main,split=test") == EXPECTED[1:]
    assert conversations("owner/name,config=other") == EXPECTED[:1]


def test_a_hub_dataset_is_known_by_its_data_files_ids_and_counted_by_its_card(hub, tmp_path, monkeypatch):
    ids, source = {"README.md": "a", "main/train.jsonl": "b"}, Source(path="owner/name", config="main")
    monkeypatch.setattr(
        HfApi, "list_repo_tree", lambda *_, **__: [RepoFile(path=path, size=1, oid=ids[path]) for path in ids]
    )
    before = file_digests(source)
    ids["README.md"] = "c"
    assert file_digests(source) == before
    ids["main/train.jsonl"] = "d"
    assert file_digests(source) != before

    assert estimate_records(source) is None
    card = tmp_path / "hub" / "owner" / "name" / "README.md"
    info = [{"config_name": "main", "splits": [{"name": "train", "num_examples": 500_000}]}]
    card.write_text(card.read_text().replace("configs:", f"dataset_info: {json.dumps(info)}\nconfigs:"))
    assert estimate_records(source) == 500_000


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("owner/name", "'main', 'other'"),
        ("owner/name,config=main,split=dev", "no split 'dev'. Choose among train, test"),
        ("owner/missing", "cannot be read as a Hub dataset"),
        ("data/missing.jsonl", "no file or folder"),
    ],
)
def test_a_source_that_cannot_be_found_says_what_there_is(hub, source, cause):
    with pytest.raises(DraftsmithError, match=cause):
        conversations(source)


@pytest.mark.parametrize(
    "text",
    [
        'prompt,\n"Yes, or no?",\nWhy,\n',
        '"prompt",,\r\n"Yes, or no?",,\r\n"Why",,\r\n,,\r\n',
        "prompt,\nYes, or no?,\nWhy,\n",
        ",prompt,,\r\n0,Yes, or no?,,\r\n1,Why,,\r\n",
        "prompt;\nYes, or no?;\nWhy;\n",
        "prompt\t\nYes, or no?\t\nWhy\t\n",
        ',prompt\n0,"Yes, or no?"\n1,Why\n',  # with pandas' index
        'Questions of May,\n,\nprompt,\n"Yes, or no?",a note\nWhy\n',
        "prompt\nYes, or no?\nWhy\n",
    ],
)
def test_columns_without_a_name_beside_the_only_one_change_nothing(tmp_path, text):
    assert conversations(saved(tmp_path, "a.csv", text)) == [[user("Yes, or no?")], [user("Why")]]
