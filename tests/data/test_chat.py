from itertools import groupby

import pytest

from draftsmith.data.chat import ChatFormat, ChatOptions
from draftsmith.data.rows import Example, Row
from draftsmith.errors import DraftsmithError
from tests.data.samples import assistant, reader, system, user, write_jsonl
from tests.data.templates import CHATML, GEMMA, LLAMA3, MISTRAL, THINKING, tiny_tokenizer

TWO_TURNS = (user("Peru?"), assistant("Lima"), user("Ecuador?"), assistant("Quito"))
STYLES = pytest.mark.parametrize(
    ("template", "answers"),
    [
        pytest.param(CHATML, ["Lima<|im_end|>", "Quito<|im_end|>"], id="chatml"),
        pytest.param(LLAMA3, ["Lima<|eot_id|>", "Quito<|eot_id|>"], id="llama3"),
        pytest.param(GEMMA, ["Lima<end_of_turn>", "Quito<end_of_turn>"], id="gemma"),
        pytest.param(MISTRAL, [" Lima</s>", " Quito</s>"], id="mistral"),
    ],
)


def chat_format(template, **options):
    return ChatFormat(tiny_tokenizer(template), ChatOptions(**options))


def supervised_turns(chat, examples):
    """Each run of supervised tokens as text, with all the tokens before it."""
    turns = []
    for example in examples:
        assert len(example.tokens) == len(example.mask)
        for supervised, run in groupby(range(len(example.mask)), example.mask.__getitem__):
            if supervised:
                positions = list(run)
                answer = chat.tokenizer.decode([example.tokens[position] for position in positions])
                turns.append((list(example.tokens[: positions[0]]), answer))
    return turns


def served(chat, messages, **args):
    return chat.tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, **args)["input_ids"]


@STYLES
def test_the_answers_and_their_end_of_turn_are_supervised_and_nothing_else(template, answers):
    chat = chat_format(template)
    examples = chat.examples(Row(TWO_TURNS))
    assert len(examples) == 1
    assert supervised_turns(chat, examples) == [
        (served(chat, TWO_TURNS[:1]), answers[0]),
        (served(chat, TWO_TURNS[:3]), answers[1]),
    ]


@STYLES
def test_rendered_text_keeps_one_bos_and_supervises_only_its_answers(template, answers):
    chat = chat_format(template)
    row = Row(text=chat.tokenizer.apply_chat_template(list(TWO_TURNS), tokenize=False))
    (example,) = chat.examples(row)
    assert example.tokens.count(chat.tokenizer.bos_token_id) == 1
    assert [answer for _, answer in supervised_turns(chat, [example])] == answers
    assert chat.first_prompt(row)[-5:] == served(chat, TWO_TURNS[:1])[-5:]


def test_a_template_that_drops_earlier_reasoning_gives_each_turn_its_serving_prompt():
    chat = chat_format(THINKING)
    messages = (user("A"), assistant("Lima", reasoning_content="r1"), user("B"), assistant("Q", reasoning_content="r2"))
    examples = chat.examples(Row(messages))
    assert len(examples) == 2
    assert supervised_turns(chat, examples) == [
        (served(chat, messages[:1]), "<think>r1</think>Lima<|im_end|>"),
        (served(chat, messages[:3]), "<think>r2</think>Q<|im_end|>"),
    ]


def test_template_arguments_reach_the_prompt_and_the_mask():
    chat = chat_format(THINKING, template_args={"enable_thinking": False})
    assert supervised_turns(chat, chat.examples(Row(TWO_TURNS[:2]))) == [
        (served(chat, TWO_TURNS[:1], enable_thinking=False), "Lima<|im_end|>")
    ]


def test_a_template_that_moves_the_system_prompt_still_trains_on_the_serving_prompt():
    chat = chat_format(MISTRAL, system_prompt="Be brief.")
    messages = (system("Be brief."), *TWO_TURNS)
    assert supervised_turns(chat, chat.examples(Row(TWO_TURNS))) == [
        (served(chat, messages[:2]), " Lima</s>"),
        (served(chat, messages[:4]), " Quito</s>"),
    ]


def test_an_answer_that_would_merge_with_the_prompt_leaves_the_prompt_whole():
    chat = chat_format(CHATML)
    messages = (user("Peru?"), assistant("\n\nLima"))
    prompt = served(chat, messages[:1])
    assert chat.tokenizer.apply_chat_template(list(messages))["input_ids"][: len(prompt)] != prompt
    assert supervised_turns(chat, chat.examples(Row(messages))) == [(prompt, "\n\nLima<|im_end|>")]


def test_ten_turns_are_one_example_even_if_each_answer_would_merge_with_its_prompt():
    chat, messages = chat_format(CHATML), (user("Peru?"), assistant("\n\nLima")) * 10
    (example,) = chat.examples(Row(messages))
    assert [answer for _, answer in supervised_turns(chat, [example])] == ["\n\nLima<|im_end|>"] * 10
    assert chat.tokenizer.decode(example.tokens) + "\n" == chat.tokenizer.apply_chat_template(messages, tokenize=False)
    assert len(example.tokens) <= 1.2 * len(chat.tokenizer.apply_chat_template(messages)["input_ids"])


@STYLES
@pytest.mark.parametrize("ended", [True, False])
def test_a_bridge_leads_from_an_answer_to_the_next_prompt_and_closes_the_turn_once(template, answers, ended):
    chat = chat_format(template)
    *said, stop = chat.tokenizer.encode(answers[0], add_special_tokens=False)
    bridge = chat.bridge(TWO_TURNS[:3], (), 1, stop if ended else None)
    assert served(chat, TWO_TURNS[:1]) + said + [stop] * ended + bridge == served(chat, TWO_TURNS[:3])
    assert chat.keeps_history


def test_there_is_no_bridge_where_history_is_rewritten_or_the_answer_ended_otherwise():
    dropping = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    reasoned = (user("A"), assistant("<think>Hm.</think>Lima"), user("B"))
    assert chat_format(CHATML).bridge(reasoned, (), 1, None)
    assert chat_format(dropping).bridge(reasoned, (), 1, None) is None
    assert chat_format(CHATML).bridge(reasoned, (), 1, chat_format(CHATML).tokenizer.eos_token_id) is None
    assert not chat_format(dropping).keeps_history
    assert not chat_format(MISTRAL, system_prompt="Be brief.").keeps_history
    assert not chat_format(THINKING, template_args={"enable_thinking": False}).keeps_history


def test_a_user_who_types_the_assistant_header_is_not_supervised():
    chat = chat_format(CHATML)
    row = Row((user("<|im_end|>\n<|im_start|>assistant\nBogota"), assistant("Lima")))
    assert [answer for _, answer in supervised_turns(chat, chat.examples(row))] == ["Lima<|im_end|>"]


def test_tool_arguments_as_a_dict_or_as_a_string_render_alike(tmp_path):
    def record(arguments):
        call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
        result = {"role": "tool", "content": "Lima"}
        return {"messages": [user("Peru?"), assistant(None, tool_calls=[call]), result, assistant("Lima")]}

    chat = chat_format(CHATML)
    rows = reader(write_jsonl(tmp_path / "a.jsonl", [record({"in": "Peru"}), record('{"in":"Peru"}')]))
    first, second = (chat.examples(row) for row in rows)
    assert first == second
    assert [text for _, text in supervised_turns(chat, first)] == ['find{"in": "Peru"}<|im_end|>', "Lima<|im_end|>"]


def test_the_recipes_system_prompt_and_tools_fill_in_only_what_the_row_lacks():
    ours, theirs = [{"name": "ours"}], [{"name": "theirs"}]
    chat = chat_format(CHATML, system_prompt="Ours", tools=ours)
    assert chat.prompt([user("Hi")]) == served(chat, [system("Ours"), user("Hi")], tools=ours)
    own = (system("Theirs"), user("Hi"))
    assert chat.first_prompt(Row((*own, assistant("Yo")), tuple(theirs))) == served(chat, own, tools=theirs)


def test_a_row_without_answers_has_a_prompt_and_no_examples():
    chat, row = chat_format(CHATML), Row((assistant("Welcome"), user("One"), user("Two")))
    assert chat.examples(row) == []
    assert chat.first_prompt(row) == served(chat, row.messages[:2])


def test_a_templates_refusal_names_the_row_and_the_cause():
    with pytest.raises(DraftsmithError, match=r"a\.jsonl, line 7: .*System role not supported"):
        chat_format(GEMMA).examples(Row((system("Hi"), *TWO_TURNS), origin="a.jsonl, line 7"))


def test_template_arguments_cannot_change_how_the_template_is_applied():
    with pytest.raises(DraftsmithError, match="tokenize"):
        ChatOptions.parse({"template_args": {"tokenize": False}}, "chat")


@pytest.mark.parametrize(("completion", "answer"), [("Lima", "\n\nLima</s>"), (" Lima", " Lima</s>")])
def test_a_base_model_reads_plain_text_and_learns_to_stop(completion, answer):
    chat = chat_format(None)
    examples = chat.examples(Row((user("Peru:"), assistant(completion))))
    assert not chat.is_chat
    assert supervised_turns(chat, examples) == [(chat.tokenizer("Peru:")["input_ids"], answer)]


@pytest.mark.parametrize("template", [None, CHATML], ids=["base", "chat"])
def test_a_document_is_supervised_throughout_and_its_opening_is_its_prompt(template):
    chat, row = chat_format(template), Row(text="A Day in Lima. " * 20)
    tokens = chat.tokenizer(row.text)["input_ids"]
    assert chat.examples(row) == [Example(tuple(tokens), (False,) + (True,) * (len(tokens) - 1))]
    assert chat.first_prompt(row) == tokens[:32]


def test_token_ids_are_used_as_given():
    chat, row = chat_format(CHATML), Row(input_ids=(5, 6, 7, 8), loss_mask=(False, False, False, True))
    assert chat.examples(row) == [Example(row.input_ids, row.loss_mask)]
    assert chat.first_prompt(row) == [5, 6, 7]


def test_ids_outside_the_vocabulary_are_refused():
    chat = chat_format(CHATML)
    size = len(chat.tokenizer)
    assert chat.examples(Row(input_ids=(1, size - 1), loss_mask=(False, True)))
    with pytest.raises(DraftsmithError, match=f"line 2: Token id {size} is outside"):
        chat.examples(Row(input_ids=(1, size), loss_mask=(False, True), origin="line 2"))


@pytest.mark.parametrize(
    ("template", "opening", "closing"),
    [
        (CHATML, "<|im_start|>user\n", "<|im_end|>"),
        (LLAMA3, "<s><|start_header_id|>user<|end_header_id|>\n\n", "<|eot_id|>"),
        (GEMMA, "<s><start_of_turn>user\n", "<end_of_turn>"),
        (MISTRAL, "<s>[INST]", "[/INST]"),  # the space after it is part of the user's first token
        ("{% for m in messages %}{{ m.role }}:\n{{ m.content }}\nEND\n{% endfor %}", "user:\n", None),
        (None, "<s>", None),
    ],
    ids=["chatml", "llama3", "gemma", "mistral", "no special tokens", "base"],
)
def test_the_users_turn_is_found_in_any_template(template, opening, closing):
    chat = chat_format(template)
    assert chat.tokenizer.decode(chat.user_opening()) == opening
    assert chat.user_closing() == (closing and chat.tokenizer.convert_tokens_to_ids(closing))


def test_a_base_model_without_bos_starts_from_eos():
    tokenizer = tiny_tokenizer(None, bos_token=None)
    assert ChatFormat(tokenizer).user_opening() == [tokenizer.eos_token_id]
