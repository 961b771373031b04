"""Each tracker alone. Weights & Biases runs offline, and its logs are read back."""

import json
import struct
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import wandb
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from draftsmith import DraftsmithError, Recipe, train_drafter
from draftsmith.report.tracking import send_results
from draftsmith.train.interrupts import Interrupted
from draftsmith.train.tracking.metrics import METRICS, check_trackers, metrics_log
from draftsmith.train.tracking.wandb_run import wandb_run
from tests import tiny

WANDB = Recipe.load(None, {"target": "any", "train.trackers": ["wandb"]})
_HEADER, _BLOCK = 7, 2**15


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setattr(wandb, "login", lambda: pytest.fail("a login was asked for"))
    wandb.teardown()  # it reads the variables only once
    yield
    wandb.teardown()


def sessions(folder):
    """Each session's records by their kind, oldest first. A log is in LevelDB's format: blocks of record parts."""
    wandb.teardown()
    for file in sorted(folder.rglob("*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        content, at, parts, records = file.read_bytes(), _HEADER, b"", defaultdict(list)
        while at + _HEADER <= len(content):
            _, length, kind = struct.unpack_from("<IHB", content, at)
            parts, at = parts + content[at + _HEADER : at + _HEADER + length], at + _HEADER + length
            at += left if (left := -at % _BLOCK) < _HEADER else 0
            if kind in (1, 4):  # a whole record, or its last part
                record, parts = Record.FromString(parts), b""
                records[name := record.WhichOneof("record_type")].append(getattr(record, name))
        yield records


def rows(session):
    return [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in row.item} for row in session["history"]
    ]


def log_steps(folder, recipe, resumed, last, error=None):
    with metrics_log(folder, recipe, resumed) as log:
        for step in range(resumed + 1, last + 1):
            log(step, {"loss": 10 * resumed + step})
        if error:
            raise error


@pytest.mark.slow
def test_weights_and_biases_alone_gets_every_line_in_the_group_that_is_named(
    offline, llama, prompts, tmp_path, monkeypatch
):
    monkeypatch.setenv("WANDB_RUN_GROUP", "ours")
    train_drafter(tiny.recipe(llama, tmp_path / "run", data__sources=prompts, train__trackers=["wandb"]))
    training, evaluation = sessions(tmp_path / "run")
    sent = [(row["step"], row.get("loss")) for row in rows(training)]
    assert sent == [(line["step"], line.get("loss")) for line in tiny.metrics(tmp_path / "run")]
    assert "mean_accepted_length" in rows(evaluation)[0]
    assert [(each["run"][0].run_group, each["exit"][0].exit_code) for each in (training, evaluation)] == [
        ("ours", 0)
    ] * 2


@pytest.mark.slow
def test_a_crash_is_marked_and_resuming_continues_the_same_run(offline, tmp_path, capsys):
    for name, resumed, last, error in ("a", 0, 4, ZeroDivisionError()), ("b", 2, 5, Interrupted(15)):
        with pytest.raises(type(error)):
            log_steps(tmp_path, WANDB, resumed, last, error)
        (tmp_path / "wandb").rename(tmp_path / name)  # two sessions that begin in one second would share a folder
    log_steps(tmp_path, WANDB, 0, 1)

    crashed, resumed, fresh = found = list(sessions(tmp_path))
    assert [each["exit"][0].exit_code for each in found] == [1, 255, 0]
    assert crashed["run"][0].run_id == resumed["run"][0].run_id != fresh["run"][0].run_id
    assert [(row["step"], row["loss"]) for row in rows(resumed)] == [(3, 23), (4, 24), (5, 25)]
    assert ("loss", "step") in [(metric.name, metric.step_metric) for metric in resumed["metric"]]
    assert "Traceback" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("reinit", ["default", "create_new"])
def test_a_callers_run_is_logged_to_and_left_open(reinit, offline, tmp_path):
    with wandb.init(dir=tmp_path, config={"target": "theirs"}, reinit=reinit) as run:
        run.log({"own": 1}, step=1000)
        check_trackers(["wandb"])
        log_steps(tmp_path / "run", WANDB, 0, 2)
        send_results("eval", {"target": "any"}, [{"speedup": 2}], tmp_path / "run")
        run.log({"own": 2})
        assert (run.config["target"], run.config["draftsmith_train"]["target"]) == ("theirs", "any")
    (session,) = sessions(tmp_path)
    logged = [(key, row[key]) for row in rows(session) for key in ("own", "loss", "speedup") if key in row]
    assert logged == [("own", 1), ("loss", 1), ("loss", 2), ("speedup", 2), ("own", 2)]


def test_a_missing_login_is_reported_and_lets_the_variables_be_read_again(monkeypatch):
    def refuse():
        raise wandb.Error("No API key is configured.")

    session, ended = SimpleNamespace(most_recent_active_run=None, settings=SimpleNamespace(mode="online")), []
    for name, stand_in in {"login": refuse, "setup": lambda: session, "teardown": lambda: ended.append(True)}.items():
        monkeypatch.setattr(wandb, name, stand_in)
    with pytest.raises(DraftsmithError, match=r"No API key is configured\. Run `wandb login`"):
        check_trackers(["wandb"])
    assert ended


def test_steps_that_are_taken_again_replace_the_earlier_ones_in_the_file_and_in_tensorboard(tmp_path):
    recipe = WANDB.with_keys({"train.trackers": ["tensorboard"]})
    log_steps(tmp_path, recipe, 0, 5)
    with (tmp_path / METRICS).open("ab") as file:
        file.write(b'{"step": 6, "lo')
    log_steps(tmp_path, recipe, 2, 4)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("loss")
    expected = [(1, 1), (2, 2), (3, 23), (4, 24)]
    assert [(event.step, event.tensor_proto.float_val[0]) for event in events] == expected
    assert [(line["step"], line["loss"]) for line in tiny.metrics(tmp_path)] == expected


def test_the_variable_for_resuming_is_obeyed(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RESUME", "never")
    monkeypatch.setattr(wandb, "setup", lambda: Mock(most_recent_active_run=None))
    monkeypatch.setattr(wandb, "init", init := Mock())
    with wandb_run("train", {}, tmp_path):
        assert init.call_args.kwargs["resume"] == "never"
