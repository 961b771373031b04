import numpy as np
import pytest
import torch
from datasets import Dataset

from draftsmith import DraftsmithError
from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.chat.template import ChatOptions
from draftsmith.data.rows import Row
from draftsmith.decode.engine import Engine
from draftsmith.distill.generator import DataGenerator
from draftsmith.distill.heldout import invent_rows, split_rows
from draftsmith.distill.jobs import run_jobs
from draftsmith.distill.steering import TOPICS
from draftsmith.distill.store import Store
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.distill.turns import turns_to_answer
from draftsmith.models.loading.target import load_target
from draftsmith.options.decoding import Sampling
from tests import tiny

ASKED = "<|im_start|>assistant\n"
# Like a template that drops reasoning, it prints an earlier answer as something else.
FORGETFUL = tiny.CHATML.replace("{{ m.content }}", "{{ m.content if m.role == 'user' or loop.last else '...' }}")


def row(*questions):
    return Row(messages=tuple({"role": "user", "content": question} for question in questions))


def generator_for(target, options=None, tokenizer=None, longest=200, **sampling):
    chat = ChatFormat(tokenizer or target.tokenizer, options or ChatOptions())
    return DataGenerator(
        Store(LocalTeacher(target)), chat, Sampling(**{"max_new_tokens": 9, "seed": 0} | sampling), longest, taps=[1]
    )


def answer(generator, *rows):
    engine = Engine(generator.target, slots=2, taps=generator.taps)
    return [example for examples in run_jobs(engine, map(generator.answer, rows)) for example in examples]


def turns(example):
    """Each answer's tokens, with all those before it."""
    edges = np.flatnonzero(np.diff(example.mask, prepend=False, append=False)).reshape(-1, 2)
    return [(list(example.tokens[:start]), list(example.tokens[start:end])) for start, end in edges]


def test_ten_turns_are_one_example_in_which_each_answer_is_the_targets_own_after_that_very_context(tmp_path):
    name = tiny.terse(tmp_path / "target", max_position_embeddings=1024)
    target, stock = load_target(name), tiny.stock(name)
    generator = generator_for(target, longest=1024, max_new_tokens=99)
    (example,) = answer(generator, row(*"abcdefghij"))

    history = []
    for question, (context, written) in zip("abcdefghij", turns(example), strict=True):
        assert written == tiny.greedy(stock, context, 99)
        said = target.tokenizer.decode(written, skip_special_tokens=True)
        history += [{"role": "user", "content": question}, {"role": "assistant", "content": said}]
    served = target.tokenizer.apply_chat_template(history, tokenize=False)
    plain = served.replace("<|im_start|>", "").replace("<|im_end|>", "")
    assert target.tokenizer.decode(example.tokens, skip_special_tokens=True) + "\n" == plain
    assert example.tokens[: len(context)].count(tiny.END) == 19  # every turn is closed once

    encoded = target.tokenizer.encode(served, add_special_tokens=False)
    assert encoded[: len(context)] != context  # these answers do not survive being decoded and encoded again
    assert len(example.tokens) <= 1.2 * min(len(encoded), 10 * len(turns(example)[0][0]) + sum(example.mask))

    generator.store.seal()
    (shard,) = (generator.store.root / "answers").glob("*.arrow")
    assert sum(map(len, Dataset.from_file(str(shard))["answer_ids"])) == sum(example.mask)


def test_a_template_that_rewrites_its_history_keeps_each_turn_after_its_serving_prompt(terse):
    generator = generator_for(target := terse, tokenizer=tiny.byte_tokenizer(FORGETFUL), max_new_tokens=99)
    examples = answer(generator, row("one", "two"))
    (_,), ((prompt, written),) = map(turns, examples)
    assert target.tokenizer.decode(prompt).endswith("...<|im_end|>\n<|im_start|>user\ntwo<|im_end|>\n" + ASKED)
    assert written == tiny.greedy(tiny.stock(target.identity.id), prompt, 99)
    assert all(Store(LocalTeacher(target)).cached_features(examples, [1]))


def test_features_kept_while_writing_equal_those_computed_online(terse, monkeypatch):
    target = terse
    answer(generator_for(target, max_new_tokens=60), row("begun"))  # as by a run that was killed within a conversation
    examples = answer(
        generator_for(target, max_new_tokens=60), row("a"), row("longer", "and", "more"), row("begun", "ended")
    )
    online = Store(LocalTeacher(target), keeps_features=False).features(examples, [1])

    monkeypatch.setattr(target.lm, "forward_full", lambda *_: pytest.fail("the target ran again"))
    kept = (store := Store(LocalTeacher(target))).features(examples, [1])

    torch.testing.assert_close((kept.hidden, kept.tapped), (online.hidden, online.tapped), atol=1e-4, rtol=1e-4)
    (*_, stored) = sorted(file.stat().st_size for file in store.root.glob("features/*.bin"))
    assert sorted(len(turns(each)) for each in examples) == [1, 2, 3]
    assert (len(examples), stored) == (3, kept.hidden.nbytes + kept.tapped.nbytes)


def test_an_answer_that_is_cut_off_is_counted_gets_no_ending_and_ends_its_conversation(target, llama):
    (example,) = answer(generator := generator_for(target), row("a", "b"))
    ((prompt, written),) = turns(example)
    assert list(example.tokens) == prompt + written == prompt + tiny.greedy(tiny.stock(llama), prompt, 9)
    assert tiny.END not in written and (generator.counts.answers, generator.counts.cut_off) == (1, 1)


def test_a_row_that_the_template_refuses_is_counted_and_the_others_go_on(target):
    strict = "{% if 'rude' in messages[0].content %}{{ raise_exception('No.') }}{% endif %}" + tiny.CHATML
    generator = generator_for(target, tokenizer=tiny.byte_tokenizer(strict))
    assert len(answer(generator, row("a"), row("rude"), row("b"))) == 2
    assert generator.counts.skipped == {"the chat template refuses the conversation: No": 1}


def test_the_cache_is_reused_until_anything_that_shapes_an_answer_changes(target, near_copy):
    def is_cached(generator, question="a"):
        return next(generator.answer(row(question)), None) is None

    answer(generator_for(target), row("a"))
    assert is_cached(generator_for(target))
    assert is_cached(generator_for(target, seed=1))  # greedy answers do not depend on it
    assert not is_cached(generator_for(target), "b")
    assert not is_cached(generator_for(load_target(near_copy)))
    assert not is_cached(generator_for(target, tokenizer=tiny.byte_tokenizer("Q: {{ messages[0].content }}")))
    assert not is_cached(generator_for(target, ChatOptions(system_prompt="Be brief.")))
    assert not is_cached(generator_for(target, temperature=0.5))
    assert not is_cached(generator_for(target, max_new_tokens=10))


def test_a_damaged_cache_entry_is_written_again(target, cache):
    before = answer(generator_for(target), row("a"))
    for file in cache.rglob("*.*"):
        file.write_bytes(b"")
    assert answer(generator_for(target), row("a")) == before
    assert next(generator_for(target).answer(row("a")), None) is None


@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_chat_and_base_models_write_distinct_prompts_of_their_own(template, target):
    generator = generator_for(target, tokenizer=tiny.byte_tokenizer(template))
    opening = "<|im_start|>user\n" if template else "<|im_start|>"
    assert target.tokenizer.decode(next(generator.invent("any", 0)).prompt) == opening
    rows = invent_rows(generator, "held out", 4, batch_size=3) + invent_rows(generator, "training", 4, batch_size=3)
    assert len({each.content_key() for each in rows}) == 8


def test_steered_prompts_begin_with_the_openings_of_many_topics(target):
    generator = DataGenerator(
        Store(LocalTeacher(target)), ChatFormat(target.tokenizer), Sampling(seed=0), 200, steered=True
    )
    prompts = [each.messages[0]["content"] for each in invent_rows(generator, "training", 24, batch_size=24)]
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
    [
        ("u", "uN"),
        ("uu", "uNuN"),
        ("suaua", "suNuN"),
        ("auaa", "auN"),
        ("uattau", "uattNuN"),
        ("uatata", "uatatN"),
        ("uzua", "uauN"),
        ("uz", "uN"),
    ],
)
def test_answers_are_rewritten_and_tool_calls_with_results_are_kept(before, after):
    roles = {"s": "system", "u": "user", "a": "assistant", "z": "assistant", "t": "tool"}
    history = []
    for _ in turns_to_answer([{"role": roles[letter], "weight": int(letter != "z")} for letter in before], history):
        history.append({"role": "New"})
    assert "".join(message["role"][0] for message in history) == after
