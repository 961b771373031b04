"""Logs as they lie on a server: several models, many days, rotated files and broken lines."""

import gzip
import json
import time
from datetime import UTC, datetime

import pytest

from draftsmith import DraftsmithError, Recipe
from draftsmith.data.contents import estimate_records
from draftsmith.data.records.traffic import Traffic
from draftsmith.data.source import Reader, Source
from tests import tiny

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()


def request(text, model="support-8b", **fields):
    asked = {"model": model, "messages": [{"role": "user", "content": text}], **fields.pop("settings", {})}
    return {"request": asked, "response": {"model": "served-name", "choices": []}, **fields}


def texts(source):
    return [row.messages[0]["content"] for row in Reader(Source.from_string(str(source)))]


def test_rows_are_chosen_by_a_field_of_the_request_or_by_its_path(tmp_path):
    rows = [request("a", team=7), request("b", "llama3:8b", team=7), request("c", team=8)]
    log = tiny.write_rows(tmp_path / "log.jsonl", rows)
    assert texts(f"{log},where=model:support-8b") == ["a", "c"]
    assert texts(f"{log},where=request.model:llama3:8b") == ["b"]
    assert texts(f"{log},where=model:support-8b,where=team:7") == texts(f"{log},where=model:support-8b,team:7") == ["a"]
    with pytest.raises(DraftsmithError, match=r"No row .*model:support-8b: 2, model:llama3:8b: 1"):
        texts(f"{log},where=model:support")
    with pytest.raises(DraftsmithError, match="is not FIELD:VALUE"):
        texts(f"{log},where=support-8b")


@pytest.mark.parametrize(
    "stamp",
    [
        lambda at: {"timestamp": at},
        lambda at: {"ts": str(int(at * 1000))},
        lambda at: {"startTimeUnixNano": int(at * 1e9), "time": 0.25},
        lambda at: {"@timestamp": datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")},
        lambda at: {"start_time": datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%d %H:%M:%S")},
        lambda at: {"response": {"created": int(at), "choices": []}},
    ],
)
def test_rows_are_chosen_by_their_time_however_it_is_written(stamp, tmp_path):
    times = {"first": NOON, "second": NOON + 86_400, "recent": time.time() - 3600}
    log = tiny.write_rows(tmp_path / "log.jsonl", [request(text, **stamp(at)) for text, at in times.items()])
    assert texts(f"{log},since=2026-03-02,until=2026-03-02") == ["second"]
    assert texts(f"{log},until=2026-03-01T14:00+01:00") == ["first"]
    assert texts(f"{log},since=2h") == ["recent"]


def test_a_recipe_takes_a_date_as_yaml_reads_it_and_refuses_what_is_no_time(tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "target: any\ndata:\n  sources: [{path: logs, since: 2026-03-01, where: {team: 7}}]"
    )
    (source,) = Recipe.load(tmp_path / "recipe.yaml").data.sources
    assert (source.since, source.where) == ("2026-03-01", {"team": "7"})
    with pytest.raises(DraftsmithError, match="is no time"):
        Source.from_string("logs,since=03/01/2026")


def test_a_log_s_last_line_may_end_at_any_byte(tmp_path):
    whole, last = (json.dumps(request(text), ensure_ascii=False).encode() for text in ("a", "café ☕"))
    for end in range(1, len(last)):
        (tmp_path / "log.jsonl").write_bytes(whole + b"\n" + last[:end])
        reader = Reader(Source(path=str(tmp_path / "log.jsonl")))
        assert len(list(reader)) == 1 and "a half-written last line: 1" in reader.describe_skipped()


def test_broken_rows_stop_the_reading_unless_they_are_to_be_skipped(tmp_path):
    good = [json.dumps(request(text)).encode() for text in "abc"]
    lines = [
        good[0],
        good[1][:30],
        b'{"request": [1,',
        good[1],
        b"[2026-03-01 10:00] INFO restart",
        b"2026-03-01 10:00 INFO ready",
        good[2].replace(b'"c"', b'"\xe9"'),
        good[2],
    ]
    (log := tmp_path / "log.jsonl").write_bytes(b"\n".join(lines) + b"\n")
    with pytest.raises(DraftsmithError, match=r"line 2: .* on_broken=skip"):
        texts(log)
    reader = Reader(Source.from_string(f"{log},on_broken=skip"))
    assert [row.messages[0]["content"] for row in reader] == ["a", "b", "c"] and reader.skipped == {"broken": 5}


def test_a_folder_s_rotated_files_are_read_and_its_text_logs_are_not(tmp_path):
    for name, text in {"requests.jsonl": "a", "requests.jsonl.1": "b", "gateway.log": "c"}.items():
        tiny.write_rows(tmp_path / name, [request(text)])
    (tmp_path / "gateway.log-20260301.gz").write_bytes(gzip.compress(json.dumps(request("d")).encode()))
    (tmp_path / "error.log").write_text("INFO started\n")
    (tmp_path / "app.log").write_text('{"level": "info", "text": "started"}\n')
    (tmp_path / "new.jsonl").touch()
    (tmp_path / "a-fresh.jsonl").write_text('{"request": {"mess')
    (tmp_path / "requests.jsonl.2.gz").write_bytes(gzip.compress(json.dumps(request("e")).encode())[:-20])
    assert sorted(texts(tmp_path)) == list("abcd") and estimate_records(Source(path=str(tmp_path))) > 0


def test_a_rotation_during_a_pass_neither_repeats_nor_loses_a_file(tmp_path):
    for name, text in {"r.jsonl": "a", "r.jsonl.1": "b"}.items():
        tiny.write_rows(tmp_path / name, [request(text)])
    first = next(rows := iter(Reader(Source(path=str(tmp_path)))))
    (tmp_path / "r.jsonl.1").rename(tmp_path / "r.jsonl.2")
    (tmp_path / "r.jsonl").rename(tmp_path / "r.jsonl.1")
    assert [row.messages[0]["content"] for row in (first, *rows)] == ["a", "b"]


def test_inspect_shows_the_models_the_dates_and_structured_output(run, tmp_path):
    settings = {"top_p": 0.9, "response_format": {"type": "text"}}
    rows = [
        request("a", timestamp=NOON, settings=settings),
        request("b", "coder", timestamp=NOON + 86_400, settings=settings),
    ]
    rows += [
        request("c", settings={"response_format": {"type": "json_schema"}}),
        request("d", settings={"guided_regex": "."}),
    ]
    log = tiny.write_rows(tmp_path / "log.jsonl", rows)
    printed = run("inspect", log)[1]
    for shown in "support-8b: 3, coder: 1", "2026-03-01 12:00 UTC to 2026-03-02", "2 of 4 requests ask", "top-p 0.9":
        assert shown in printed
    assert Traffic.sampled([Source(path=str(log))]).sampling() == {"data.top_p": 0.9}
