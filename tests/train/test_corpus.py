import json
from collections import Counter
from datetime import datetime

import pytest
from datasets import Dataset, concatenate_datasets

from draftsmith import DraftsmithError
from draftsmith.data.rows import NO_TURNS
from draftsmith.formats.seen import SEEN, save_seen
from draftsmith.models.loading.identity import digest
from draftsmith.pipeline.run.parts import Merged, write_part
from draftsmith.train.batches import corpus
from draftsmith.train.batches.corpus import Corpus, arrays_of, write_corpus
from tests import tiny

EXAMPLES = [
    NO_TURNS.with_turn([index, 3], tiny.random_tokens(1 + index % 9, index)).with_turn([4], [5 + 9 * index])
    for index in range(20)
]


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(corpus, "BATCH_TOKENS", 20)
    monkeypatch.setattr(corpus, "SHARD_BATCHES", 3)


def test_a_corpus_of_several_shards_gives_back_its_examples_to_us_and_to_datasets(tmp_path):
    Corpus.write(tmp_path / "corpus", EXAMPLES, EXAMPLES[:2])
    opened = Corpus(tmp_path / "corpus")
    training = opened.training
    assert (list(training), training[-1], list(opened.validation)) == (EXAMPLES, EXAMPLES[-1], EXAMPLES[:2])
    assert training.lengths == [len(each.tokens) for each in EXAMPLES]
    assert training.supervised == [sum(each.mask[1:]) for each in EXAMPLES]
    counts = Counter(token for each in EXAMPLES for token, counted in zip(*vars(each).values(), strict=True) if counted)
    assert training.token_counts(300).tolist() == [counts[token] for token in range(300)]

    files = sorted((tmp_path / "corpus").glob("training-*.arrow"))
    dataset = concatenate_datasets([Dataset.from_file(str(file)) for file in files])
    assert len(files) == 3
    assert [(tuple(row["input_ids"]), tuple(row["loss_mask"])) for row in dataset] == [
        (each.tokens, each.mask) for each in EXAMPLES
    ]


def test_parts_merge_into_the_same_corpus_however_the_rows_were_shared_out(tmp_path):
    rows = {-1: EXAMPLES[:1], 0: EXAMPLES[1:4], 1: [], 2: EXAMPLES[2:3]} | {
        at: [EXAMPLES[at + 1]] for at in range(3, 19)
    }
    expected = write_corpus(tmp_path / "expected", map(arrays_of, EXAMPLES[1:16]), map(arrays_of, EXAMPLES[:1]))
    for replicas in 1, 3, 25:
        shares = [list(rows.items())[replica::replicas][::-1] for replica in range(replicas)]
        parts = [write_part(tmp_path / f"{replica}.arrow", share) for replica, share in enumerate(shares)]
        merged = Merged(tmp_path, parts, rows=15)
        assert write_corpus(tmp_path / str(replicas), merged.training(), merged.validation()) == expected


def test_a_corpus_without_examples_or_without_one_of_its_shards_is_refused(tmp_path):
    Corpus.write(tmp_path / "empty", [], [])
    with pytest.raises(DraftsmithError, match="no example to train on"):
        Corpus(tmp_path / "empty")

    Corpus.write(tmp_path / "corpus", EXAMPLES, [])
    manifest = json.loads((tmp_path / "corpus" / "manifest.json").read_text())
    manifest["training"]["shards"].pop()
    (tmp_path / "corpus" / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DraftsmithError, match="counts 20 examples"):
        Corpus(tmp_path / "corpus")


def test_the_prompt_of_every_turn_is_recorded_as_seen_by_its_version_1_digest(tmp_path):
    save_seen(tmp_path, map(arrays_of, EXAMPLES), None, datetime(2026, 1, 1))
    prompts = [each.tokens[:end] for each in EXAMPLES for end in (2, -1)]
    assert json.loads((tmp_path / SEEN).read_text())["digests"] == sorted(digest(list(each))[:12] for each in prompts)
