from collections import Counter
from itertools import islice

import pytest

from draftsmith.data import source
from draftsmith.data.source import Source, evenly_spaced, mix
from draftsmith.errors import DraftsmithError
from tests.data.samples import reader, write_jsonl


@pytest.fixture
def numbered(tmp_path):
    def make(name, rows, weight=1, padding=0):
        records = [{"text": str(number) + " " * padding, "category": name} for number in range(rows)]
        return reader(f"{write_jsonl(tmp_path / f'{name}.jsonl', records)},weight={weight}")

    return make


def numbers(rows):
    return [int(row.text) for row in rows]


def test_a_string_names_a_path_and_its_options():
    assert Source.model_validate("a,b=c.jsonl") == Source(path="a,b=c.jsonl")
    assert Source.model_validate("owner/name,split=test,prompt=q, long,weight=2") == Source(
        path="owner/name", split="test", weight=2, columns={"prompt": "q, long"}
    )


@pytest.mark.parametrize(("text", "cause"), [("a,weight=0", "weight"), ("a,encoding=ansii", "encoding"), ("", "path")])
def test_a_bad_option_is_a_users_mistake(text, cause):
    with pytest.raises(DraftsmithError, match=cause):
        Source.from_string(text)


def test_one_source_is_shuffled_whole_and_the_seed_decides_the_order(numbered):
    rows = numbered("a", 100)
    order = numbers(mix([rows], seed=1))
    assert sorted(order) == list(range(100)) != order
    assert numbers(mix([rows], seed=1)) == order != numbers(mix([rows], seed=2))


def test_weights_set_the_proportions_of_every_prefix_until_a_source_runs_out(numbered, capsys):
    rows = list(mix([numbered("a", 30, weight=3), numbered("b", 100)], seed=0))
    assert Counter(row.category for row in rows) == {"a": 30, "b": 10}
    assert len({row.origin for row in rows}) == len(rows)
    for length in range(len(rows)):
        assert abs(sum(row.category == "a" for row in rows[:length]) - 0.75 * length) <= 0.5
    assert "a.jsonl ran out after 30 rows" in capsys.readouterr().err


def test_weights_equal_to_the_sizes_use_every_row(numbered, capsys):
    assert len(list(mix([numbered("a", 7, weight=7), numbered("b", 40, weight=40)], seed=0))) == 47
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("bound", "value"), [("SHUFFLE_ROWS", 10), ("SHUFFLE_BYTES", 10_000)])
def test_the_shuffle_reads_only_a_bounded_way_ahead(numbered, monkeypatch, bound, value):
    monkeypatch.setattr(source, bound, value)
    rows = numbered("a", 100, padding=1000)
    stream = mix([rows], seed=0)
    first = numbers(islice(stream, 5))
    assert rows.rows <= 15
    assert sorted(first + numbers(stream)) == list(range(100))


@pytest.mark.parametrize(("limit", "expected"), [(4, [0, 2, 5, 7]), (1, [0]), (99, range(10)), (None, range(10))])
def test_a_limit_takes_evenly_spaced_rows(numbered, limit, expected):
    rows = numbered("a", 10)
    assert numbers(evenly_spaced(rows, limit)) == list(expected)
    assert rows.rows == 10
