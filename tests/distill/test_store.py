import pytest
import torch
from datasets import Dataset

from draftsmith.data.rows import NO_TURNS
from draftsmith.distill import arrays
from draftsmith.distill.store import Store
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.distill.tensors import TensorCache
from draftsmith.models.loading.identity import digest
from tests import tiny

ANSWERS = {digest(index): tiny.random_tokens(1 + index % 7, index) for index in range(25)}
EXAMPLES = [NO_TURNS.with_turn([2, 3], tiny.random_tokens(6, seed)) for seed in range(3)]


def filled(target):
    store = Store(LocalTeacher(target))
    for key, tokens in ANSWERS.items():
        store.save(key, tokens)
    return store


def found(target):
    store = Store(LocalTeacher(target))
    return {key: tokens for key in ANSWERS if (tokens := store.find(key)) is not None}


def test_writers_share_a_folder_in_few_files_and_a_reader_follows_logs_into_shards(target, cache, monkeypatch):
    monkeypatch.setattr(arrays, "LOG_ROWS", 5)
    writers, reader = [Store(LocalTeacher(target)), Store(LocalTeacher(target))], Store(LocalTeacher(target))
    for index, (key, tokens) in enumerate(ANSWERS.items()):
        writers[index % 2].save(key, tokens)
        reader._answers.refresh()
        assert all(reader.find(earlier) == ANSWERS[earlier] for earlier in list(ANSWERS)[: index + 1])
    assert sorted(file.suffix for file in cache.rglob("*.*")) == [".arrow"] * 4 + [".json"] * 2 + [".log"] * 2

    for writer in writers:
        writer.seal()
    stored = [tokens for file in cache.rglob("*.arrow") for tokens in Dataset.from_file(str(file))["answer_ids"]]
    assert sorted(stored) == sorted(ANSWERS.values())
    assert found(target) == ANSWERS


def test_a_log_that_a_kill_cut_short_loses_only_its_last_answer(target, cache, capsys):
    filled(target)
    (log,) = cache.rglob("*.log")
    content = log.read_bytes()
    for lost in range(1, 20 + 4 * len(ANSWERS[digest(24)])):
        log.write_bytes(content[:-lost])
        assert found(target) == dict(list(ANSWERS.items())[:-1])
    assert not capsys.readouterr().err


@pytest.mark.parametrize("sealed", [False, True])
def test_no_damaged_byte_gives_a_wrong_answer(sealed, target, cache):
    store = filled(target)
    if sealed:
        store.seal()
    (file,) = cache.rglob("*.arrow" if sealed else "*.log")
    content = file.read_bytes()
    for at in range(0, len(content), 13):
        file.write_bytes(content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :])
        assert found(target).items() <= ANSWERS.items()


@pytest.mark.parametrize(
    ("suffix", "damage", "left"),
    [
        (".arrow", lambda content: content[:-20] + b"\x7f" + content[-19:], 24),
        (".arrow", lambda content: content[: len(content) // 2], 0),
        (".arrow", lambda content: b"", 0),
        (".json", lambda content: content.replace(b'"rows"', b'"sows"'), 25),
        (".json", lambda content: content.replace(b'"rows": 25', b'"rows": 26'), 25),
    ],
)
def test_a_damaged_shard_or_manifest_is_named_and_what_it_lost_can_be_saved_again(
    suffix, damage, left, target, cache, capsys
):
    filled(target).seal()
    (file,) = cache.rglob(f"*{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert len(found(target)) == left
    assert file.name in capsys.readouterr().err
    filled(target)
    assert found(target) == ANSWERS


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(bytes(file.stat().st_size)),
        lambda file: file.write_bytes(file.read_bytes()[:-1]),
        lambda file: file.unlink(),
    ],
)
def test_damaged_features_are_named_and_computed_again_once(damage, target, cache, capsys):
    expected = Store(LocalTeacher(target)).features(EXAMPLES, [1])
    (file,) = cache.rglob("*.bin")
    damage(file)

    again = Store(LocalTeacher(target)).features(EXAMPLES, [1])
    torch.testing.assert_close((again.hidden, again.tapped), (expected.hidden, expected.tapped), atol=1e-4, rtol=1e-4)
    assert capsys.readouterr().err.count(f"{file} is damaged") == 1
    assert all(Store(LocalTeacher(target)).cached_features(EXAMPLES, [1]))
    assert not capsys.readouterr().err


def test_a_rank_finds_the_features_that_another_computed_after_it_had_looked(target, cache):
    first, second = Store(LocalTeacher(target)), Store(LocalTeacher(target))
    assert second.cached_features(EXAMPLES, [1]) == [None] * 3
    first.features(EXAMPLES, [1])
    assert all(second.cached_features(EXAMPLES, [1]))
    assert len(list(cache.rglob("*.*"))) == 2


def test_another_methods_taps_do_not_store_the_last_state_again(target, cache):
    one = Store(LocalTeacher(target)).features(EXAMPLES, [1])
    Store(LocalTeacher(target)).features(EXAMPLES, [2])
    assert sum(file.stat().st_size for file in cache.rglob("*.bin")) == 3 * one.hidden.nbytes


def test_a_strided_bfloat16_tensor_comes_back_as_it_was(tmp_path):
    tensor = torch.randn(5, 8).bfloat16()[:, 2:]
    TensorCache(tmp_path).save(digest(0), tensor)
    torch.testing.assert_close(TensorCache(tmp_path).find(digest(0)), tensor, atol=0, rtol=0)
