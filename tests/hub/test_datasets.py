"""Datasets through the real `datasets`, from a stand-in for the Hub."""

import io
import json
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest
from huggingface_hub import HfFileSystem, constants

from draftsmith import DraftsmithError, Recipe, train_drafter
from draftsmith.data.contents import file_digests
from draftsmith.data.source import Source, evenly_spaced, reader_of
from draftsmith.pipeline.run import phases as run
from draftsmith.train.batches.corpus import Corpus
from tests import tiny

REPO, FIRST, SECOND = "them/rows", "1" * 40, "2" * 40


@pytest.fixture(autouse=True)
def only_the_stand_in(hub, tmp_path, monkeypatch):
    """`datasets` has addresses of its own, and would also tell two other hosts of each dataset that it opens."""
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": False, "HF_DATASETS_CACHE": tmp_path / "datasets"}
    settings |= {"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}
    settings |= {"STREAMING_READ_MAX_RETRIES": 1, "STREAMING_READ_RETRY_INTERVAL": 0}
    settings |= {"HUB_DATASETS_URL": hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}"}
    for name, value in settings.items():
        monkeypatch.setattr(datasets.config, name, value)
    HfFileSystem.clear_instance_cache()


def publish(hub, commit, prompts=(), **files):
    rows = "".join(json.dumps({"prompt": str(prompt)}) + "\n" for prompt in prompts)
    hub.private[REPO] = False
    hub.commits.setdefault(REPO, []).append((commit, files or {"train.jsonl": rows.encode()}))


def asked(rows):
    return [row.messages[0]["content"] for row in rows]


def test_a_revision_names_the_rows_and_their_digest(hub):
    publish(hub, FIRST, ["old"])
    digest = file_digests(Source(path=REPO))
    publish(hub, SECOND, ["new"])
    assert (asked(reader_of(f"{REPO}@{FIRST},split=train")), asked(reader_of(REPO))) == (["old"], ["new"])
    assert file_digests(Source(path=f"{REPO}@{FIRST}")) == digest != file_digests(Source(path=REPO))
    with pytest.raises(DraftsmithError, match="Revision 'nothing' doesn't exist"):
        list(reader_of(f"{REPO}@nothing"))


def test_a_run_keeps_its_commit_when_the_dataset_changes_and_after_a_kill(hub, llama, tmp_path, monkeypatch):
    def changed_and_killed(*_):
        publish(hub, SECOND, [f"new {at}" for at in range(20)])
        raise KeyboardInterrupt

    publish(hub, FIRST, [f"old {at}" for at in range(20)])
    recipe = tiny.recipe(llama, folder := tmp_path / "run", data__sources=REPO, train__steps=1)
    monkeypatch.setattr(run, "_measure", lambda *_: None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run.CorpusWriter, "write", changed_and_killed)
        train_drafter(recipe)
    train_drafter(recipe)

    texts = [tiny.byte_tokenizer().decode(example.tokens) for example in Corpus(folder / "corpus").training]
    assert texts and all("old " in text for text in texts)
    assert Recipe.load(folder / "recipe.yaml").data.sources[0].path == f"{REPO}@{FIRST}"
    del hub.commits[REPO][0]
    with pytest.raises(DraftsmithError, match="differs in the data's content"):
        train_drafter(recipe)


@pytest.mark.parametrize("use", [lambda: list(reader_of(REPO)), Source(path=REPO).pinned])
def test_offline_mode_is_named(use, hub, monkeypatch):
    publish(hub, FIRST, ["old"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(DraftsmithError, match="offline mode is on"):
        use()


def test_a_stream_that_breaks_off_is_reported_as_that(hub):
    publish(hub, FIRST, ["old"])
    hub.cut_off = "train.jsonl"
    with pytest.raises(DraftsmithError, match="the connection failed"):
        list(reader_of(REPO))


def test_a_limit_streams_a_split_once_and_covers_all_of_it(hub):
    publish(hub, FIRST, range(1000))
    list(reader_of(REPO))
    one_pass, hub.fetched = hub.fetched.count("train.jsonl"), []
    found = map(int, asked(evenly_spaced(reader_of(REPO), 4)))
    assert list(found) == pytest.approx([0, 250, 500, 750], abs=250 / 16)
    assert hub.fetched.count("train.jsonl") == one_pass > 0


@pytest.mark.parametrize("place", ["hub", "memory", "disk"])
def test_rows_with_sound_or_video_are_skipped_without_decoding_them(place, hub, tmp_path):
    clip = {"bytes": b"no sound and no picture", "path": "clip"}
    kinds = {"audio": datasets.Audio(), "videos": datasets.List(datasets.Video()), "more": {"image": datasets.Image()}}
    schema = datasets.Features(kinds | {"prompt": datasets.Value("string")}).arrow_schema
    rows = [{"audio": clip, "videos": [clip], "prompt": "What is said?"}, {"more": {"image": clip}, "prompt": "Hi"}]
    table = pa.Table.from_pylist(rows, schema)
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    publish(hub, FIRST, **{"train.parquet": file.getvalue()})
    (dataset := datasets.Dataset(table)).save_to_disk(tmp_path / "saved")
    assert asked(reader_of({"hub": REPO, "memory": dataset, "disk": tmp_path / "saved"}[place])) == ["Hi"]
    assert dataset.features["audio"].decode


def test_a_folder_of_clips_without_a_codec_points_to_its_metadata(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchcodec", None)
    metadata = json.dumps({"file_name": "a.wav", "prompt": "Hi"}).encode()
    publish(hub, FIRST, **{"a.wav": b"no sound", "b.wav": b"nor here", "metadata.jsonl": metadata})
    with pytest.raises(DraftsmithError, match=r"install 'torchcodec'.*name its metadata file"):
        list(reader_of(REPO))
