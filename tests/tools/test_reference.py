"""The committed reference against the code that it is generated from."""

import pytest

from draftsmith import Recipe
from tools import reference


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_committed_page_is_what_the_code_generates(page):
    committed = (reference.FOLDER / page).read_text(encoding="utf-8")
    assert committed == reference.render(page), "Run `python -m tools.reference`, and commit what it writes."


def test_the_reference_lists_every_recipe_key():
    page = reference.render("recipe.md")
    assert [key for key in Recipe.dotted_keys() if f"| `{key.rpartition('.')[2]}` |" not in page] == []
