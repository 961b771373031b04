"""Calls of one decoder that overlap or are given up."""

import time
from concurrent.futures import ThreadPoolExecutor

from draftsmith import Decoder
from draftsmith.decode.runner import Runner
from draftsmith.models.attention.pool import PAGE
from tests import tiny

PROMPT = tiny.random_tokens(PAGE, 1) * 2


def test_threads_take_turns_by_the_step_and_get_their_own_answers(llama, near_copy, monkeypatch):
    decoder, run, sizes = Decoder.from_pretrained(llama, near_copy), Runner.run, []

    def slowly(self, batch, *rest):
        """The controller has planned this round, and another thread gets every chance to plan its own."""
        sizes.append(len(batch))
        time.sleep(0.005)
        return run(self, batch, *rest)

    def answers(size):
        return [each.token_ids for each in decoder.generate_batch([PROMPT] * size, max_new_tokens=40)]

    monkeypatch.setattr(Runner, "run", slowly)
    expected = tiny.greedy(tiny.stock(llama), PROMPT, 40)
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(answers, [1, 3])) == [[expected], [expected] * 3]
    assert sizes not in (sorted(sizes), sorted(sizes, reverse=True))  # neither waited for the other's whole answer


def test_an_abandoned_stream_costs_no_graph_and_leaves_no_sequence_running(llama):
    decoder = Decoder.from_pretrained(llama, execution="graph")
    stream = decoder.stream(PROMPT, max_new_tokens=30)
    for _ in range(3):
        next(stream)
    stream.close()

    (engine,) = decoder._idle
    captured = engine.runner.capture_seconds
    assert captured and not len(engine)
    assert decoder.generate(PROMPT, max_new_tokens=8).token_ids == tiny.greedy(tiny.stock(llama), PROMPT, 8)
    assert decoder._idle == [engine] and engine.runner.capture_seconds == captured


def test_the_rows_that_pad_a_captured_batch_never_advance(llama, near_copy):
    decoder = Decoder.from_pretrained(llama, near_copy, execution="graph", tree_size=3)
    decoder.generate_batch([PROMPT] * 3, batch_size=4, max_new_tokens=8)
    (engine,) = decoder._idle
    assert engine.state.progress[0, engine.state.idle] == 1
