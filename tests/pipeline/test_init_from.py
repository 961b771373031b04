import json

import pytest

from draftsmith import DraftsmithError, Recipe, train_drafter
from draftsmith.pipeline.planning.dry_run import describe_plan
from tests import tiny


@pytest.mark.parametrize("method", [{}, {"method": "auto"}])
def test_the_method_is_the_drafters_and_a_warning_about_it_is_given_once(
    method, target, near_copy, prompts, tmp_path, capsys
):
    start = tiny.random_head(target, tmp_path / "start", "dflash")
    keys = tiny.recipe(near_copy, tmp_path / "run", data__sources=prompts, train__steps=1).given()
    del keys["method"]
    keys |= method | {"init_from": str(start), "drafter.anchor_share": 1.0, "drafter.prime": False}

    train_drafter(keys)

    assert json.loads((tmp_path / "run" / "config.json").read_text())["method"] == "dflash"
    assert capsys.readouterr().err.count("now has other weights") == 1
    assert "dflash" in describe_plan(Recipe.load(None, keys))["Drafter"]


def test_a_method_that_is_named_must_be_the_drafters(medusa, llama, prompts, tmp_path):
    with pytest.raises(DraftsmithError, match="names a medusa drafter, and the method is eagle3"):
        train_drafter(tiny.recipe(llama, tmp_path, method="eagle3", init_from=str(medusa), data__sources=prompts))
