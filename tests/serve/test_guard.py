from draftsmith.serve.guard import Guard

LIMIT = 0.05


def states(guard, speculative, plain, rounds):
    """Rounds of one sequence, each given as (seconds, tokens) by whether speculation is on."""
    seen = []
    for index in range(rounds):
        choices = speculative if guard.state == "on" else plain
        seconds, tokens = choices[index % len(choices)]
        guard.record(seconds, [tokens])
        seen.append(guard.state)
    return seen


def test_long_rounds_that_yield_many_tokens_are_no_breach():
    assert set(states(Guard(LIMIT), [(0.12, 4)], [(0.03, 1)], 500)) == {"on"}


def test_speculation_that_causes_a_breach_is_switched_off_and_tried_again_when_it_may_pass():
    guard = Guard(LIMIT)
    seen = states(guard, [(0.08, 4), (0.08, 1)], [(0.03, 1)], 3000)
    assert seen.count("on") < 300
    assert guard.trips > 1
    assert states(guard, [(0.04, 2)], [(0.03, 1)], 5000)[-500:] == ["on"] * 500


def test_a_breach_that_plain_decoding_has_too_leaves_speculation_on():
    guard = Guard(LIMIT)
    seen = states(guard, [(0.2, 3), (0.2, 1)], [(0.19, 1)], 3000)
    assert "checking" in seen
    assert seen.count("on") > 2000
    assert guard.trips == 0


def test_the_round_in_which_the_drafter_catches_up_is_no_breach():
    guard = Guard(LIMIT)
    while guard.state != "off":
        states(guard, [(0.08, 1)], [(0.03, 1)], 1)
    while guard.state != "on":
        guard.record(0.03, [1])
    guard.record(1.0, [1] * 8)
    assert set(states(guard, [(0.04, 2)], [(0.03, 1)], 200)) == {"on"}
