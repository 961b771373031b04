"""The scheduler's pages, against a pool whose every entry names the text that led up to it."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftsmith.decode.batching.compaction import is_contiguous
from draftsmith.decode.batching.scheduler import Scheduler
from draftsmith.decode.sequence import Generation, Request
from draftsmith.models.attention.pool import NULL_PAGE, PAGE
from draftsmith.options.decoding import Sampling
from tests import tiny

TEXTS = [tiny.random_tokens(40) + tiny.random_tokens(200, seed) for seed in (1, 2)] + [tiny.random_tokens(240, 3)]
ROOM = 9


def contents(generation, length):
    return [hash(tuple(generation.tokens[: end + 1])) for end in range(length)]


class Machine:
    """Does to its pool what an engine would."""

    def __init__(self, target, capacity, contiguous):
        self.target, self.scheduler = target, Scheduler(3, ROOM, capacity, contiguous)
        self.pool, self.texts = np.zeros((0, PAGE), np.int64), {}

    def add(self, text, length):
        generation = Generation(Request(text[:length], Sampling(max_new_tokens=60)), self.target)
        self.texts[generation] = text
        self.scheduler.waiting.append(generation)

    def step(self, gain):
        scheduler = self.scheduler
        assert not scheduler.schedule()
        self.pool = np.pad(self.pool, [(0, scheduler.blocks.pages - len(self.pool)), (0, 0)])
        moves, _ = scheduler.take_changes()
        self.pool[list(moves)] = self.pool[list(moves.values())]
        for each in list(scheduler.running):
            assert self.pool[each.pages].ravel()[: each.draft_cache_length].tolist() == contents(
                each, each.draft_cache_length
            )
            if each in scheduler.prefilling:
                self._write(each, min(each.prefilled + 5 * gain, each.to_prefill))
                if each.prefilled < each.to_prefill:
                    continue
                scheduler.end_prefill(each)
            else:
                self._write(each, len(each.tokens) - 1 + ROOM, drafts=True)
            start = len(each.tokens)
            new = self.texts[each][start : start + (gain if each.sources else 1)]
            each.extend(new, ["target"] * len(new))
            self._write(each, len(each.tokens) - 1)
            if each.finish_reason:
                scheduler.remove(each)

    def _write(self, generation, end, drafts=False):
        positions = np.arange(generation.draft_cache_length, end)
        values = -1 if drafts else contents(generation, end)[generation.draft_cache_length :]
        self.pool[np.array(generation.pages)[positions // PAGE], positions % PAGE] = values
        if not drafts:
            generation.prefilled = generation.draft_cache_length = end


@pytest.mark.parametrize("contiguous", [False, True])
@pytest.mark.parametrize("capacity", [14, 40, lambda: 1000], ids=["tight", "ample", "growing"])
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["add", "step", "step", "cancel"]), st.integers(0, 2), st.integers(1, 120)),
        min_size=30,
        max_size=60,
    )
)
def test_every_sequence_keeps_its_entries_and_no_page_is_lost_or_given_twice(target, capacity, contiguous, actions):
    machine = Machine(target, capacity, contiguous)
    scheduler = machine.scheduler
    for action, which, size in actions:
        if action == "add":
            machine.add(TEXTS[which], size)
        elif action == "cancel" and which < len(scheduler.running):
            scheduler.remove(scheduler.running[which])
        else:
            machine.step(1 + size % ROOM)
            if contiguous and callable(capacity):
                assert all(is_contiguous(each.pages) for each in scheduler.running)
        held = Counter([NULL_PAGE, *(page for each in scheduler.running for page in each.pages)])
        assert scheduler.blocks.holders.tolist() == [held[page] for page in range(scheduler.blocks.pages)]


def test_sequences_hold_the_same_pages_for_a_common_prefix(target):
    machine = Machine(target, 40, contiguous=False)
    for text in TEXTS:
        machine.add(text, 45)
    for _ in range(2):
        machine.step(ROOM)
    first, second, other = (set(each.pages) for each in machine.scheduler.running)
    assert (len(first & second), len(first & other)) == (2, 0)
