"""A results file is checked when it is loaded."""

import json
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from draftsmith import DraftsmithError, Evaluation
from draftsmith.evaluate.result_parts import Figures

STORED = Path(__file__).parents[1] / "formats" / "version-2" / "finished" / "results.json"


def changed(folder, key, change):
    """Write a copy of the stored results, after `change` has been given the part that holds `key` and its name."""
    content, (*path, last) = json.loads(STORED.read_text()), key.split(".")
    change(reduce(getitem, path, content), last)
    (folder / "results.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    "key",
    [
        "speedup",
        "settings.batch_size",
        "environment.hardware",
        "costs.verify",
        "headline.chain.conditional_acceptance",
        "by_proposer.drafter.intervals.speedup",
    ],
)
def test_a_file_that_lacks_a_key_is_refused_by_that_key_s_name(key, tmp_path):
    with pytest.raises(DraftsmithError, match=f"results.json lacks some results, such as {key}\\. Give one"):
        Evaluation.load(changed(tmp_path, key, dict.pop))


def test_a_wrong_type_and_half_a_training_account_are_refused(tmp_path):
    with pytest.raises(DraftsmithError, match=r"is damaged \(chain\.length: "):
        Evaluation.load(changed(tmp_path, "chain.length", lambda part, key: part.update({key: "four"})))
    with pytest.raises(DraftsmithError, match=r"is damaged \(training: it has no growth"):
        Evaluation.load(changed(tmp_path, "training.growth", dict.pop))


def test_a_stored_file_opens_whole_even_with_a_key_from_a_later_release(tmp_path):
    loaded = Evaluation.load(changed(tmp_path, "chain.later", lambda part, key: part.update({key: 1})))
    assert loaded.chain["later"] == 1
    assert loaded.to_dict().items() >= json.loads((tmp_path / "results.json").read_text()).items()


def test_the_top_level_has_every_key_of_a_group():
    assert Figures.__annotations__.keys() <= Evaluation.__annotations__.keys()
