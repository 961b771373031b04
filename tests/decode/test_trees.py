import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftsmith import Decoder, DraftsmithError
from draftsmith.decode.lookup import PromptLookup
from draftsmith.decode.tree import DRAFTER, LOOKUP, Candidate, Claim, Shape, as_draft, best_first

BY_DRAFTER, BY_LOOKUP = Claim((DRAFTER, 0), 0.5), Claim((LOOKUP, 0), 0.5)


def select(root, shape):
    return as_draft(list(best_first(root, shape)))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 7), st.floats(0.01, 1)), max_size=7), st.integers(1, 5))
def test_the_selected_tree_has_the_most_expected_tokens_of_its_size(offers, size):
    nodes, paths = [Candidate(0)], [()]
    for token, (parent, chance) in enumerate(offers, start=1):
        nodes.append(nodes[parent % token].offer(token, chance, BY_DRAFTER))
        paths.append((*paths[parent % token], token))
    trees = (
        tree
        for tree in itertools.combinations(range(1, len(nodes)), min(size, len(offers)))
        if all(set(paths[node]) <= set(tree) for node in tree)
    )
    best = max(sum(math.prod(nodes[step].chance for step in paths[node]) for node in tree) for tree in trees)
    assert sum(node.chance for node in best_first(nodes[0], Shape(size, 9, 9))) == pytest.approx(1 + best)


def test_two_drafters_share_the_nodes_on_which_they_agree():
    root = Candidate(0)
    root.offer(7, 0.5, BY_LOOKUP).offer(8, 0.5, BY_LOOKUP)
    root.offer(7, 0.6, BY_DRAFTER).offer(9, 0.4, BY_DRAFTER)
    root.offer(5, 0.1, BY_DRAFTER)
    draft = select(root, Shape(size=9, depth=9, branches=9, floor=0.2))
    assert (draft.tokens, draft.parents) == ([0, 7, 8, 9], [-1, 0, 1, 1])
    assert draft.sources[1:] == [DRAFTER, LOOKUP, DRAFTER]


@pytest.mark.parametrize(
    ("tokens", "shortest", "expected"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 6, 1, 2], 1, [3, 4, 5]),  # the longer match, not the later one
        ([2, 3, 3, 2, 4, 5, 6, 2], 1, [4, 5, 6]),  # of equal ones, the later
        ([2, 3, 4, 2], 2, []),
        ([7, 8, 7, 8], 2, [7, 8, 7]),  # a loop goes on past the end of the text
    ],
)
def test_lookup_continues_the_best_match(tokens, shortest, expected):
    lookup = PromptLookup(shortest, 4)
    for end in range(1, len(tokens) + 1):
        lookup.offer(tokens[:end], root := Candidate(tokens[end - 1]), Shape(3, 3, 1), lambda kind: 1.0)
    assert select(root, Shape(3, 3, branches=1)).tokens[1:] == expected


def test_a_fixed_tree_has_that_many_nodes(medusa):
    stats = Decoder.from_pretrained(drafter=medusa, tree_size=7, lookup=False).generate("x", max_new_tokens=20).stats
    assert stats.drafted == 7 * stats.drafted_by_position[0] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_speculative_tokens": 5}, "at most 4 tokens"),
        ({"num_speculative_tokens": 2, "tree_size": 4}, "not both"),
        ({"prompt_lookup_min": 3, "prompt_lookup_max": 2}, "must not exceed"),
        ({"tree_sise": 3}, "Did you mean 'tree_size'"),
    ],
)
def test_impossible_drafts_are_refused(options, message, medusa):
    with pytest.raises(DraftsmithError, match=message):
        Decoder.from_pretrained(drafter=medusa, **options).generate("x")
