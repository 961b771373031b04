import math
from itertools import islice

from hypothesis import given, settings
from hypothesis import strategies as st

from draftsmith.train.batches.order import global_batches, rate_factor, refit, steps_for
from draftsmith.train.batches.packing import Packer

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@quick
@given(st.lists(st.integers(2, 50), min_size=1, max_size=20), st.integers(1, 200))
def test_an_epoch_sees_every_example_once(lengths, batch_tokens):
    batches = list(islice(global_batches(lengths, batch_tokens, seed=0), steps_for(1, lengths, batch_tokens, seed=0)))
    assert sorted([index for batch in batches for index in batch][: len(lengths)]) == list(range(len(lengths)))


@quick
@given(
    st.lists(st.tuples(st.integers(2, 400), st.floats(0, 1)), min_size=1, max_size=40),
    st.sampled_from([0.3, 1.0]),
    st.booleans(),
    st.integers(1, 8),
)
def test_rows_hold_every_example_once_within_their_shape_and_every_rank_gets_as_many(sizes, share, padded, ranks):
    lengths, supervised = [length for length, _ in sizes], [max(1, int((length - 1) * part)) for length, part in sizes]
    packer = Packer.of(lengths, supervised, 300, share, padded)
    rows = packer.rows(range(len(lengths)), ranks)

    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert len(rows) % ranks == 0 and sum(map(bool, rows)) == min(len(rows), len(lengths))
    for row in rows:
        assert sum(lengths[index] for index in row) <= packer.shape.tokens
        assert sum(math.ceil(share * supervised[index]) for index in row) <= packer.shape.anchors


def test_rows_of_mostly_prompts_are_full_and_have_few_anchors():
    packer = Packer.of([1000] * 64, [100] * 64, 8192, anchor_share=1.0, padded=True)
    assert (len(packer.rows(range(64), ranks=4)), packer.shape.anchors) == (8, 1024)


@quick
@given(st.lists(st.integers(-5, 80), min_size=60, max_size=60), st.integers(1, 60))
def test_whatever_the_clock_says_a_timed_run_is_the_run_of_its_final_length(affordable, most):
    steps, rates = most, []
    while len(rates) < steps:
        rates.append(rate_factor(len(rates), steps, warmup=3))
        steps = refit(len(rates), steps, most, affordable[len(rates) - 1])
    assert steps <= most
    assert rates == [rate_factor(step, steps, warmup=3) for step in range(steps)]


def test_every_epoch_and_every_seed_has_an_order_of_its_own():
    epochs = [batch for seed in range(2) for batch in islice(global_batches([1] * 20, 20, seed), 2)]
    assert len(set(map(tuple, epochs))) == 4


def test_a_split_without_examples_has_rows_of_the_usual_size():
    assert Packer.of([], [], 300, anchor_share=1.0, padded=False).shape.tokens == 300
