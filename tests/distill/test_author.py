import pytest
import torch

from draftsmith import DraftsmithError
from draftsmith.data.chat import ChatFormat, ChatOptions
from draftsmith.data.rows import Row
from draftsmith.decode.engine import Engine
from draftsmith.decode.settings import Sampling
from draftsmith.distill.author import Author
from draftsmith.distill.heldout import invent_rows, split_rows
from draftsmith.distill.jobs import run_jobs
from draftsmith.distill.steering import TOPICS
from draftsmith.distill.store import Store
from draftsmith.distill.turns import turns_to_answer
from draftsmith.models.loading import load_target
from tests import tiny


def row(*questions):
    return Row(messages=tuple({"role": "user", "content": question} for question in questions))


def author_for(target, options=None, tokenizer=None, **sampling):
    chat = ChatFormat(tokenizer or target.tokenizer, options or ChatOptions())
    return Author(Store(target), chat, Sampling(**{"max_new_tokens": 9, "seed": 0} | sampling), 200, taps=[1])


def answer(author, *rows):
    engine = Engine(author.target, slots=2, taps=author.taps)
    return [entry for entries in run_jobs(engine, map(author.answer, rows)) for entry in entries]


def test_answers_are_the_targets_own_and_each_turn_follows_the_one_before(target, llama):
    author = author_for(target)
    first, second = map(author.store.load, answer(author, row("one", "two")))

    for example in first, second:
        prompt = list(example.tokens[: example.mask.index(True)])
        assert list(example.tokens) == prompt + tiny.greedy(tiny.stock(llama), prompt, 9)
    said = target.tokenizer.decode(first.tokens[first.mask.index(True) :], skip_special_tokens=True)
    assert f"assistant\n{said}<|im_end|>\n<|im_start|>user\ntwo" in target.tokenizer.decode(second.tokens)


def test_features_kept_while_writing_equal_those_computed_online(target, monkeypatch):
    author = author_for(target)
    examples = [author.store.load(entry) for entry in answer(author, row("a"), row("longer"), row("third"))]
    online = Store(target, keeps_features=False).features(examples, [1])

    monkeypatch.setattr(target.lm, "forward_full", lambda *_: pytest.fail("the target ran again"))
    kept = author.store.features(examples, [1])

    torch.testing.assert_close((kept.hidden, kept.tapped), (online.hidden, online.tapped), atol=1e-4, rtol=1e-4)


def test_the_cache_is_reused_until_anything_that_shapes_an_answer_changes(target, near_copy):
    def is_cached(author, question="a"):
        return next(author.answer(row(question)), None) is None

    answer(author_for(target), row("a"))
    assert is_cached(author_for(target))
    assert is_cached(author_for(target, seed=1))  # greedy answers do not depend on it
    assert not is_cached(author_for(target), "b")
    assert not is_cached(author_for(load_target(near_copy)))
    assert not is_cached(author_for(target, tokenizer=tiny.byte_tokenizer("Q: {{ messages[0].content }}")))
    assert not is_cached(author_for(target, ChatOptions(system_prompt="Be brief.")))
    assert not is_cached(author_for(target, temperature=0.5))
    assert not is_cached(author_for(target, max_new_tokens=10))


def test_a_damaged_cache_entry_is_written_again(target, cache):
    before = answer(author_for(target), row("a"))
    for file in cache.rglob("*.*"):
        file.write_bytes(b"")
    author = author_for(target)
    assert answer(author, row("a")) == before
    assert len(author.store.load(before[0]).tokens) == before[0].tokens


@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_chat_and_base_models_write_distinct_prompts_of_their_own(template, target):
    author = author_for(target, tokenizer=tiny.byte_tokenizer(template))
    opening = "<|im_start|>user\n" if template else "<|im_start|>"
    assert target.tokenizer.decode(next(author.invent("any", 0)).prompt) == opening
    rows = invent_rows(author, "held out", 4, batch_size=3) + invent_rows(author, "training", 4, batch_size=3)
    assert len({each.content_key() for each in rows}) == 8


def test_steered_prompts_begin_with_the_openings_of_many_topics(target):
    author = Author(Store(target), ChatFormat(target.tokenizer), Sampling(seed=0), 200, steered=True)
    prompts = [each.messages[0]["content"] for each in invent_rows(author, "training", 24, batch_size=24)]
    begun = {name for name, topic in TOPICS.items() for text in prompts if text.startswith(topic.openings)}
    assert len(begun) >= 5 and sum(topic.share for topic in TOPICS.values()) == pytest.approx(1)


def test_the_held_out_prompts_depend_on_content_and_not_on_order(target):
    chat, rows = ChatFormat(target.tokenizer), [row(f"Question {index}") for index in range(100)]
    shouted = [row(f"QUESTION  {index}") for index in reversed(range(100))]
    held = split_rows(rows, 2, 4, chat, 99)
    assert (len(held.validation), len(held.test), len(held.keys(chat))) == (2, 4, 6)
    assert split_rows(shouted + rows, 2, 4, chat, 99).keys(chat) == held.keys(chat)


def test_rendered_text_is_known_by_its_prompt_whatever_its_answer(target):
    def key(question, answer):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        return ChatFormat(target.tokenizer).prompt_key(
            Row(text=target.tokenizer.apply_chat_template(messages, tokenize=False))
        )

    assert key("a", "one") == key("a", "another") != key("b", "one")


def test_little_data_keeps_most_for_training_and_too_little_is_refused(target):
    chat = ChatFormat(target.tokenizer)
    assert len(split_rows([row(str(index)) for index in range(10)], 8, 24, chat, 99).keys(chat)) == 2
    with pytest.raises(DraftsmithError, match="2 distinct prompts"):
        split_rows([row("a"), row("b"), row("A"), row("c" * 99)], 8, 24, chat, 99)


@pytest.mark.parametrize(
    ("before", "after"),
    [("u", "uN"), ("uu", "uNuN"), ("suaua", "suNuN"), ("auaa", "auN"), ("uattau", "uattNuN"), ("uatata", "uatatN")],
)
def test_answers_are_rewritten_and_tool_calls_with_results_are_kept(before, after):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    history = []
    for _ in turns_to_answer([{"role": roles[letter]} for letter in before], history):
        history.append({"role": "New"})
    assert "".join(message["role"][0] for message in history) == after
