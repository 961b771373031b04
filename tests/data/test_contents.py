import gzip
import hashlib
import os
import random
from pathlib import Path

import pytest
from datasets import Dataset

from draftsmith.data import contents, digests
from draftsmith.data.contents import estimate_records, file_digests
from draftsmith.data.source import Source
from draftsmith.models.loading.identity import files_digest
from tests.data.samples import write_jsonl


def records(count):
    letters = random.Random(0)
    return [{"prompt": letters.randbytes(letters.randrange(200, 400)).hex()} for _ in range(count)]


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that have been read for their digests."""
    names, sha256 = [], digests._sha256
    monkeypatch.setattr(digests, "REMEMBERED_BYTES", 0)
    monkeypatch.setattr(digests, "_sha256", lambda file: names.append(file.name) or sha256(file))
    return names


def test_a_file_is_hashed_once_and_again_when_it_changes_even_to_the_same_size_and_time(hashed, tmp_path, cache):
    first, second = (write_jsonl(tmp_path / "data" / name, records(2)) for name in ("a.jsonl", "b.jsonl"))
    source = Source(path=str(tmp_path / "data"))
    assert file_digests(source) == file_digests(source) == [hashlib.sha256(first.read_bytes()).hexdigest()] * 2
    assert sorted(hashed) == ["a.jsonl", "b.jsonl"]

    before = second.stat()
    while second.stat().st_ctime_ns == before.st_ctime_ns:
        second.write_bytes(first.read_bytes().upper())
        os.utime(second, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file_digests(source)[1] == hashlib.sha256(second.read_bytes()).hexdigest()
    assert hashed[2:] == ["b.jsonl"]


def test_a_targets_digest_is_remembered_and_needs_no_cache(hashed, llama, tmp_path, cache, monkeypatch):
    expected = files_digest([Path(llama)])
    assert (files_digest([Path(llama)]), len(hashed)) == (expected, 2)
    (note,) = cache.rglob("*.json")
    note.write_text("{}")
    assert files_digest([Path(llama)]) == expected
    monkeypatch.setenv("DRAFTSMITH_CACHE", str(note))  # a file, so nothing can be written under it
    assert files_digest([Path(llama)]) == expected


def test_records_are_counted_or_estimated_from_the_start_of_any_container(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "SAMPLED_RECORDS", 4000)
    plain = write_jsonl(tmp_path / "folder" / "a.jsonl", rows := records(8000))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes(), 1))
    write_jsonl(tmp_path / "folder" / "b.jsonl", rows[:4000])
    Dataset.from_list(rows[:300]).to_parquet(tmp_path / "a.parquet")
    Dataset.from_list(rows[:200]).save_to_disk(tmp_path / "saved")

    def count(name):
        return estimate_records(Source(path=str(tmp_path / name)))

    assert (count("a.parquet"), count("saved")) == (300, 200)
    assert (count("a.jsonl.gz"), count("folder")) == pytest.approx((8000, 12_000), rel=0.12)
    assert len(file_digests(Source(path=str(tmp_path / "saved")))) == 1
