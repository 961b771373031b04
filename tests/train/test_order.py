from itertools import islice

from hypothesis import given, settings
from hypothesis import strategies as st

from draftsmith.train.order import global_batches, rate_factor, refit, share_of, steps_for

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@quick
@given(st.lists(st.integers(2, 50), min_size=1, max_size=20), st.integers(1, 200), st.integers(1, 4))
def test_an_epoch_sees_every_example_once_however_the_ranks_share_it(lengths, batch_tokens, ranks):
    batches = list(islice(global_batches(lengths, batch_tokens, seed=0), steps_for(1, lengths, batch_tokens, seed=0)))
    assert sorted([index for batch in batches for index in batch][: len(lengths)]) == list(range(len(lengths)))
    for batch in batches:
        assert sorted(index for rank in range(ranks) for index in share_of(batch, lengths, rank, ranks)) == sorted(
            batch
        )


@quick
@given(st.lists(st.integers(-5, 80), min_size=60, max_size=60), st.integers(1, 60))
def test_whatever_the_clock_says_a_timed_run_is_the_run_of_its_final_length(affordable, most):
    steps, rates = most, []
    while len(rates) < steps:
        rates.append(rate_factor(len(rates), steps, warmup=3))
        steps = refit(len(rates), steps, most, affordable[len(rates) - 1])
    assert steps <= most
    assert rates == [rate_factor(step, steps, warmup=3) for step in range(steps)]
