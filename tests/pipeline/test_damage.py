"""A run's files, damaged or deleted. Each test starts from a copy of one finished run."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

from draftsmith import Decoder, DraftsmithError, train_drafter
from draftsmith.models.loading import target
from draftsmith.pipeline.run import phases as run
from draftsmith.pipeline.run import writing as corpus
from tests import tiny

SHARD, MANIFEST = Path("run/corpus/training-00000.arrow"), Path("run/corpus/manifest.json")
WEIGHTS, RECORD = Path("run/model.safetensors"), Path("run/run.json")


def train(llama):
    settings = {"data__sources": "rows.jsonl", "data__cache_dir": "cache", "train__validate_every": 3}
    train_drafter(tiny.recipe(llama, "run", data__max_length=100, **settings))
    return load(WEIGHTS.read_bytes())


@pytest.fixture(scope="module")
def original(llama, tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("original")):
        tiny.write_rows(Path("rows.jsonl"), [{"turns": [str(index), "and?"]} for index in range(20)])
        return folder, train(llama)


@pytest.fixture
def weights(original, tmp_path, monkeypatch):
    """Those of the run whose copy is now the working folder."""
    monkeypatch.chdir(shutil.copytree(original[0], tmp_path / "copy"))
    monkeypatch.setattr(run, "_measure", lambda *_: None)
    return original[1]


@pytest.fixture
def interrupted(weights):
    interrupt()


def interrupt():
    shutil.rmtree("run/checkpoints/step-0000006")
    for name in "config.json", "model.safetensors", "results.json":
        Path("run", name).unlink()


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def empty(path):
    path.write_bytes(b"")


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def without(path, *keys):
    inner = content = json.loads(path.read_text())
    for key in keys[:-1]:
        inner = inner[key]
    del inner[keys[-1]]
    path.write_text(json.dumps(content))


def zero_features():
    (file,) = Path("cache").rglob("*.bin")
    file.write_bytes(bytes(file.stat().st_size))


DAMAGE = {
    f"{SHARD} is empty": lambda: empty(SHARD),
    f"{SHARD} does not match": lambda: halve(SHARD),
    "counts-training.arrow does not match": lambda: flip(Path("run/corpus/counts-training.arrow")),
    f"Could not read {SHARD}": SHARD.unlink,
    f"{MANIFEST} is damaged (training.shards: Field required)": lambda: without(MANIFEST, "training", "shards"),
    f"Could not read {MANIFEST}": lambda: shutil.rmtree(MANIFEST.parent),
    ".bin is damaged": zero_features,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_and_the_run_ends_with_the_same_weights(message, llama, weights, interrupted, capsys):
    DAMAGE[message]()
    torch.testing.assert_close(train(llama), weights, atol=1e-5, rtol=0)
    log = capsys.readouterr().err
    assert log.index(message) and "Resuming at step 3" in log


def remove(*names):
    for name in names:
        shutil.rmtree(path) if (path := Path("run", name)).is_dir() else path.unlink()


STAGES = {
    "interrupted": interrupt,
    "without a corpus": lambda: (interrupt(), remove("corpus")),  # so that the cache's answers are read
    "before a checkpoint": lambda: (interrupt(), remove("checkpoints", "metrics.jsonl")),
    "unmeasured": lambda: remove("results.json"),
    "finished": lambda: None,
    "tidied": lambda: remove("checkpoints", "corpus"),
}
# Every row of the table in docs/formats.md: the run's stage, the file, and whether repeating the command stops.
TABLE = [
    ("without a corpus", "cache/*/*/answers/*.arrow", False),
    ("without a corpus", "cache/*/*/answers/*.json", False),
    ("interrupted", "cache/*/*/features/*.bin", False),
    ("interrupted", "cache/*/*/features/*.arrow", False),
    ("before a checkpoint", "run/corpus/training-00000.arrow", False),
    ("interrupted", "run/corpus/validation-00000.arrow", False),
    ("interrupted", "run/corpus/manifest.json", False),
    ("interrupted", "run/heldout.jsonl", False),
    ("unmeasured", "run/heldout.jsonl", False),
    ("finished", "run/model.safetensors", False),
    ("tidied", "run/model.safetensors", True),
    ("interrupted", "run/run.json", True),
    ("tidied", "run/run.json", True),
]


@pytest.mark.parametrize("damage", [Path.unlink, empty, halve], ids=["missing", "empty", "truncated"])
@pytest.mark.parametrize(("stage", "pattern", "stops"), TABLE)
def test_each_row_of_the_damage_table_holds(stage, pattern, stops, damage, llama, weights, monkeypatch, capsys):
    prompts, measured = Path("run/heldout.jsonl").read_bytes(), []
    monkeypatch.setattr(run, "_measure", lambda *_: measured.append(Path("run/heldout.jsonl").read_bytes()))
    STAGES[stage]()
    (file,) = Path().glob(pattern)
    damage(file)
    if stops:
        before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
        with pytest.raises(DraftsmithError, match=f"{file}.*Restore"):
            train(llama)
        assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
        return
    torch.testing.assert_close(train(llama), weights, atol=1e-5, rtol=0)
    assert measured == [prompts]
    is_a_miss = damage is Path.unlink and file.suffix == ".arrow" and file.parts[0] == "cache"
    assert (file.name in capsys.readouterr().err) != is_a_miss


def test_test_prompts_that_are_cut_between_two_lines_are_written_again(llama, interrupted):
    whole = (file := Path("run/heldout.jsonl")).read_text()
    file.write_text(whole.splitlines(keepends=True)[0])
    train(llama)
    assert file.read_text() == whole


def test_lost_test_prompts_are_written_again_beside_the_same_corpus(llama, interrupted, monkeypatch):
    before = Path("run/heldout.jsonl").read_text()
    Path("run/heldout.jsonl").unlink()
    monkeypatch.setattr(corpus, "write_part", lambda *_: pytest.fail("the corpus was written again"))
    train(llama)
    assert Path("run/heldout.jsonl").read_text() == before


def test_a_rebuilt_corpus_that_differs_is_trained_on_only_before_the_first_checkpoint(llama, interrupted, monkeypatch):
    flip(SHARD)
    template = tiny.byte_tokenizer("Another day. " + tiny.CHATML)
    monkeypatch.setattr(target, "ChatFormat", lambda _, *given, real=target.ChatFormat: real(template, *given))
    for _ in range(2):
        with pytest.raises(DraftsmithError, match="not the one that the checkpoints were trained on"):
            train(llama)
    shutil.rmtree("run/checkpoints")
    assert train(llama)


def test_a_corpus_that_is_damaged_while_it_is_rebuilt_is_not_trained_on(llama, weights, interrupted, monkeypatch):
    shutil.rmtree("run/checkpoints")
    flip(SHARD)
    with monkeypatch.context() as patch:
        write = corpus.write_part
        patch.setattr(corpus, "write_part", lambda path, rows: (write(path, rows), flip(path))[0])
        with pytest.raises(DraftsmithError, match=r"0\.arrow does not match its checksum\. Run the same command"):
            train(llama)
    with monkeypatch.context() as patch:
        save = run.RunFolder.save_corpus
        patch.setattr(run.RunFolder, "save_corpus", lambda *arguments: (save(*arguments), flip(SHARD)))
        with pytest.raises(DraftsmithError, match=f"{SHARD} does not match its checksum"):
            train(llama)
    assert not Path("run/checkpoints").exists()
    torch.testing.assert_close(train(llama), weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("keys", [["recipe"], ["rows"], ["digests", "data"], ["format_version"]])
def test_a_key_that_is_missing_from_the_runs_record_is_named(keys, llama, interrupted):
    without(RECORD, *keys)
    with pytest.raises(DraftsmithError, match=rf"run\.json is damaged \({'.'.join(keys)}: Field required\)\. Restore"):
        train(llama)


def test_a_missing_record_is_named(llama, interrupted):
    RECORD.unlink()
    with pytest.raises(DraftsmithError, match=r"run\.json is missing"):
        train(llama)


@pytest.mark.parametrize("damage", [Path.unlink, halve])
def test_a_finished_runs_weights_are_rebuilt_from_its_last_checkpoint(damage, llama, weights, capsys):
    steps = Path("run/metrics.jsonl").read_text()
    damage(WEIGHTS)
    with pytest.raises(DraftsmithError, match=r"model\.safetensors.*train"):
        Decoder.from_pretrained(drafter="run")
    torch.testing.assert_close(train(llama), weights, atol=0, rtol=0)
    assert "rebuilt from its checkpoint" in capsys.readouterr().err
    assert Path("run/metrics.jsonl").read_text() == steps


def test_weights_with_no_checkpoint_behind_them_are_not_silently_trained_again(llama, weights):
    WEIGHTS.unlink()
    shutil.rmtree("run/checkpoints")
    with pytest.raises(DraftsmithError, match=r"model\.safetensors is missing, and no checkpoint is left"):
        train(llama)
