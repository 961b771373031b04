import pytest

from draftsmith.data import source
from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.source import Reader
from draftsmith.pipeline.planning import plan
from draftsmith.pipeline.planning.plan import survey_data
from tests import tiny
from tests.distill.test_generator import FORGETFUL, answer, generator_for, row


def survey(target, sources, template=tiny.CHATML, **settings):
    recipe = tiny.recipe(target.identity.id, "unused", data__sources=sources, data__rows=None, **settings)
    return survey_data(recipe, ChatFormat(tiny.byte_tokenizer(template)), None)


@pytest.mark.parametrize(("limit", "value"), [("_SURVEYED_ROWS", 50), ("_SURVEYED_CHARACTERS", 100)])
def test_long_data_is_counted_and_a_change_in_its_last_row_is_noticed_without_parsing_it_all(
    limit, value, target, tmp_path, monkeypatch
):
    monkeypatch.setattr(plan, limit, value)
    monkeypatch.setattr(source, "SHUFFLE_ROWS", 10)
    parsed, read = [], Reader._read
    monkeypatch.setattr(Reader, "_read", lambda *arguments: parsed.append(1) or read(*arguments))
    rows = tiny.questions(500)

    before = survey(target, tiny.write_rows(tmp_path / "rows.jsonl", rows))
    assert (before.rows, len(parsed) <= 61) == (500 - 4, True)
    after = survey(target, tiny.write_rows(tmp_path / "rows.jsonl", [*rows[:-1], {"prompt": "Another"}]))
    assert after.content != before.content


def test_a_long_mix_is_counted_up_to_the_source_that_runs_out(target, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_SURVEYED_ROWS", 50)
    short, long = (tiny.write_rows(tmp_path / f"{count}.jsonl", tiny.questions(count)) for count in (100, 900))
    assert survey(target, [short, f"{long},weight=2"]).rows == 300 - 4


@pytest.mark.parametrize("template", [tiny.CHATML, FORGETFUL])
def test_a_conversations_tokens_are_foreseen_whether_or_not_its_turns_share_an_example(
    template, target, tmp_path, monkeypatch
):
    questions = [[first, "a longer question", "c", "d"] for first in "xyz"]
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"turns": each} for each in questions])
    foreseen = survey(target, data, template, data__max_length=200, data__max_new_tokens=2).tokens_per_row
    generator = generator_for(target, tokenizer=tiny.byte_tokenizer(template), max_new_tokens=2)
    monkeypatch.setattr(generator.store, "find", lambda _: [50, tiny.END])  # every answer is as long as it may be
    examples = answer(generator, row(*questions[0]))
    assert 1 <= foreseen / sum(len(example.tokens) for example in examples) <= 1.05
