"""The paged cache, against plain lists."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from draftsmith.models.cache import KVCache
from draftsmith.models.layout import Layout, Segment
from draftsmith.models.pages import PAGE, pages_for

SLOTS, OWNERS = 3, 5
ACTIONS = "append", "append", "draft", "share", "separate", "hand over", "truncate", "release"


def write(cache, slot, values, parents=None):
    layout = Layout([Segment(slot, values, parents)], cache, torch.device("cpu"))
    keys = torch.tensor(values, dtype=torch.float32).view(1, 1, -1, 1)
    cache.write(0, layout.where, keys, -keys)


def read(cache, owner):
    length = cache.committed[owner]
    return cache.read(0, cache.locate(owner, length), length)[0] if length else torch.empty(0)


@pytest.mark.parametrize("budget", [None, 14])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(ACTIONS), st.integers(0, SLOTS - 1), st.integers(0, OWNERS - 1), st.integers(1, 40)),
        min_size=20,
        max_size=50,
    )
)
def test_every_owner_keeps_its_entries_and_no_page_is_lost_or_given_twice(budget, actions):
    cache, expected, fresh = KVCache(SLOTS), {owner: [] for owner in range(OWNERS)}, iter(range(1, 10**6))
    if budget:
        cache.bound(budget)
    for action, slot, other, size in actions:
        values = [next(fresh) for _ in range(size)]
        if budget and len(cache.pages.free) <= max(pages_for(size), len(cache.pages.borrowed(slot))):
            action = "release"
        if action == "append":
            write(cache, slot, values)
            expected[slot] = expected[slot] + values
        elif action == "draft":
            write(cache, slot, values, [-1] * size)
            cache.commit(slot, range(size)[1::3])
            expected[slot] = expected[slot] + values[1::3]
        elif action == "share":
            expected[slot] = expected[other][:size]
            cache.share(other, slot, len(expected[slot]))
        elif action == "separate":
            cache.separate(slot, cache.pages.borrowed(slot))
        elif action == "hand over" and other >= SLOTS:
            cache.hand_over(slot, other)
            expected[other], expected[slot] = expected[slot], []
        elif action == "truncate":
            expected[slot] = expected[slot][:size]
            cache.truncate(slot, len(expected[slot]))
        elif action == "release":
            cache.release(other)
            expected[other] = []

        assert {owner: read(cache, owner).flatten().tolist() for owner in expected} == expected
        assert all(len(cache.pages.tables[owner]) == pages_for(len(each)) for owner, each in expected.items())
        held = {page for table in cache.pages.tables.values() for page in table}
        assert Counter([*held, *cache.pages.free]) == Counter(range(budget or len(cache.pages)))


def test_a_prefix_shares_its_pages_and_is_read_in_place_once_its_first_user_has_gone():
    cache = KVCache(2)
    cache.bound(10)
    write(cache, 0, list(range(3 * PAGE + 2)))
    cache.share(0, 1, 3 * PAGE + 1)
    write(cache, 1, [7])
    assert len(cache.pages.free) == 10 - 5
    assert read(cache, 1).untyped_storage().nbytes() < 10 * PAGE * 4
    assert read(cache, 0).untyped_storage().nbytes() == 10 * PAGE * 4

    cache.release(0)
    write(cache, 1, [8])
    assert read(cache, 1).untyped_storage().nbytes() == 10 * PAGE * 4
    assert read(cache, 1).flatten().tolist() == [*range(3 * PAGE + 1), 7, 8]


def test_a_long_sequence_stays_contiguous_in_the_lanes_of_idle_slots():
    cache = KVCache(8)
    cache.bound(16)
    for _ in range(7):
        write(cache, 0, [1] * 2 * PAGE)
    assert cache.pages.places(0) == list(range(14))
