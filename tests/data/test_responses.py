import pytest

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.rows import Row
from tests.data.samples import assistant, user
from tests.data.templates import CHATML, tiny_tokenizer
from tests.data.test_chat import supervised_turns
from tests.data.test_real_templates import CALL, TOOLS, format_of


def read(chat, text, prompt=(), tools=TOOLS):
    """The message without its calls' ids, and what was streamed before the end. Both ways must agree."""
    reader = chat.responses.reader(prompt, tools)
    pieces = [piece for piece in chat.template.markers.split(text) for piece in [*piece, None]]
    markers = iter([*chat.template.markers.findall(text), ""])
    early = [reader.feed(piece or next(markers)) for piece in pieces]
    message = reader.finish(text)
    deltas = [*early, reader.rest(message)]
    assert "".join(each.content for each in deltas) == message["content"]
    assert "".join(each.reasoning for each in deltas) == message.get("reasoning_content", "")
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return (message.get("reasoning_content"), message["content"], calls), "".join(
        e.reasoning + e.content for e in early
    )


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "qwen3_5_think",
        "glm4moe",
        "gptoss",
        "deepseekv3",
        "mistral_large_4",
        "diffusion_gemma",
        "muse_glimmer",
        "inkling",
    ],
)
def test_an_answer_is_read_back_as_the_message_that_it_was_made_from(name):
    chat = format_of(name)
    for content, calls in ("It is <4>.", []), ("", [CALL]):
        answer = assistant(content, reasoning_content="Add\nthem.", **({"tool_calls": calls} if calls else {}))
        ((prompt, text),) = supervised_turns(chat, chat.examples(Row((user("Sum?"), answer), TOOLS))[0])
        message, streamed = read(chat, text, prompt)
        assert message == ("Add\nthem.", content, [call["function"] for call in calls])
        assert streamed == f"Add\nthem.{content}"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_1", '{"name": "tide", "parameters": {"port": "Hull"}}<|eot_id|>'),
        ("gptoss", '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port":"Hull"}<|call|>'),
        (
            "deepseekv3_v5",
            '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tide<｜tool▁sep｜>{"port":"Hull"}<｜tool▁call▁end｜>',
        ),
    ],
)
def test_calls_are_read_as_models_write_them(name, text):
    assert read(format_of(name), text)[0] == (None, "", [CALL["function"]])


@pytest.mark.parametrize(
    ("text", "tools"),
    [
        ('Well.\n<tool_call>\n{"name": "tide", "argu', TOOLS),
        ('<tool_call>{"name": "tide"}</tool_call> and <tool_call>{oops}</tool_call> so', TOOLS),
        ("<tool_call>[1]</tool_call>", TOOLS),
        ('<tool_call>{"name": "tide"}</tool_call>', ()),
        ("  Tags such as <think> and </think> mark thoughts.\n", ()),
    ],
)
def test_what_is_no_whole_call_and_no_reasoning_stays_as_it_was_written(text, tools):
    assert read(format_of("qwen3"), text, tools=tools)[0] == (None, text, [])


@pytest.mark.parametrize(
    ("name", "text", "kept"),
    [
        ("qwen3_6", "<tool_call>\n<function=tide>\n<parameter=port>\nHu", "Hu"),
        ("glm4moe", "<tool_call>ti", "ti"),
        ("gptoss", '<|channel|>analysis<|message|>Hm<|end|> to=functions.tide<|channel|>json<|message|>{"po', '{"po'),
        ("gptoss", "No channel", "No channel"),
        ("llama3_1", '{"name": "Ann", "age": 3}<|eot_id|>', '{"name": "Ann", "age": 3}'),
    ],
)
def test_in_any_syntax_what_is_no_call_stays_in_the_content(name, text, kept):
    (_, content, calls), _ = read(format_of(name), text)
    assert content.endswith(kept) and not calls


def test_a_whole_call_counts_even_if_the_answer_is_cut_off_after_it():
    text = 'Hi <tool_call>{"name": "tide", "arguments": {"port": "Hull"}}</tool_call>'
    assert [read(format_of("qwen3"), text + rest)[0][1:] for rest in ("", " bye")] == [
        (content, [CALL["function"]]) for content in ("Hi", "Hi bye")
    ]


def test_reasoning_that_is_cut_off_is_still_reasoning():
    assert read(format_of("qwen3"), "<think>\nFirst, ")[0] == ("First,", "", [])


def test_a_tokenizer_s_own_response_template_wins():
    tokenizer = tiny_tokenizer(CHATML)
    fields = {"thinking": {"open": "((", "close": "))"}, "content": {"close": "<|im_end|>"}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    chat = ChatFormat(tokenizer)
    assert read(chat, "(( Hm. )) Lima <|im_end|>", chat.prompt([user("((Peru))")])) == (("Hm.", "Lima", []), "Hm.Lima")
