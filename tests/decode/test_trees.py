import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from draftsmith import Decoder, DraftsmithError
from draftsmith.decode.proposals.lookup import PromptLookup, lookup_chains
from draftsmith.decode.round import Round
from draftsmith.decode.sampling import SamplingMode
from draftsmith.decode.state import DeviceState
from draftsmith.decode.tree import BY_BOTH, BY_DRAFTER, BY_LOOKUP, MAX_PROB, Shape

SIZE = 5


class Bigram:
    """Stands in for a drafter and its driver: the chance of a token depends on the one before it alone."""

    def __init__(self, probs):
        self.logits = 0.7 * probs.log()  # the beam sharpens them again

    def search(self, batch, beam, shape, next_width):
        for _ in range(shape.depth):
            beam.grow(self.logits[beam.frontier.tokens], torch.arange(SIZE), shape.width, torch.tensor([True]))


def draft(probs, shape, lookup=None):
    """After token 0."""
    state = DeviceState(1, SIZE, 0, torch.device("cpu"))
    batch = state.captured_batch(torch.tensor([0]), SamplingMode())
    return Round(None, Bigram(probs), state, samples_chains=False).draft(batch, shape, lookup)


def paths_of(tree):
    """Followed along the parents."""
    tokens, parents, paths = tree.tokens[0].tolist(), tree.parents[0].tolist(), [()]
    for node in range(1, int(tree.valid.sum())):
        paths.append((*paths[parents[node]], tokens[node]))
    return paths


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.integers(1, SIZE), st.lists(st.integers(0, SIZE - 1), min_size=SIZE, max_size=SIZE))
def test_the_likeliest_paths_are_selected_and_the_targets_own_is_accepted(seed, nodes, successors):
    probs = (2 * torch.randn(SIZE, SIZE, generator=torch.Generator().manual_seed(seed))).softmax(dim=1)
    tree = draft(probs, Shape(nodes, depth=3, width=SIZE)).tree

    def chance(path):
        return math.prod(MAX_PROB * probs[step].item() for step in itertools.pairwise((0, *path)))

    every = (path for depth in range(4) for path in itertools.product(range(SIZE), repeat=depth))
    paths = paths_of(tree)
    assert list(map(chance, paths)) == pytest.approx(sorted(map(chance, every), reverse=True)[: 1 + nodes], rel=1e-4)
    assert tree.depths[0].tolist() == list(map(len, paths))
    assert tree.ancestors[0].tolist() == [[path[: len(other)] == other for other in paths] for path in paths]

    right = [all(successors[token] == after for token, after in itertools.pairwise((0, *path))) for path in paths]
    assert tree.accepted(torch.tensor(successors)[tree.tokens])[0].tolist() == right


def test_a_drafter_and_lookup_share_the_nodes_on_which_they_agree():
    probs = torch.tensor([[0, 0.7, 0.3, 0, 0], [0, 0, 0, 0, 1], [0.2] * SIZE, [0.2] * SIZE, [0.2] * SIZE])
    chain = torch.tensor([[1, 3], [0.5, 0.5], [0.5, 0.5], [7, 7]]).view(4, 1, 2, 1)  # tokens, probs, raw probs, bins
    merged = draft(probs, Shape(4, depth=2, width=2, lookup=True), chain)
    sources = merged.candidates.sources.gather(1, merged.kept)[0].tolist()
    proposers = dict(zip(paths_of(merged.tree)[1:], sources[1:], strict=True))
    assert proposers == {(1,): BY_BOTH, (1, 4): BY_DRAFTER, (1, 3): BY_LOOKUP, (2,): BY_DRAFTER}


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
    lookup = PromptLookup(text := [], shortest, 4)
    for token in tokens:
        text.append(token)
        chain = lookup_chains([lookup], longest=[9], factors=None, depth=3, chains=1)[0].ravel()
    assert chain[chain >= 0].tolist() == expected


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
