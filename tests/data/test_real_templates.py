"""Every chat template that the trl package ships."""

import json
from collections import Counter
from datetime import datetime
from itertools import product

import pytest
from jinja2 import TemplateError

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.chat.template import ChatOptions, ChatTemplate
from draftsmith.data.rows import Row
from tests.data.samples import assistant, system, user
from tests.data.templates import shipped, tokenizer_for
from tests.data.test_chat import supervised_turns

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Its name"}}}
TOOLS = ({"type": "function", "function": {"name": "tide", "description": "Tide times", "parameters": PORT}},)
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "tide", "arguments": {"port": "Hull"}}}
RESULT = {"role": "tool", "content": "TOLD", "tool_call_id": CALL["id"], "name": "tide"}
ROWS = {
    "plain": Row((system("ASKED to be brief"), user("ASKED"), assistant("Four."))),
    "multi-turn": Row(tuple(each for at in range(10) for each in (user(f"ASKED {at}"), assistant(f"Said {at}.")))),
    "reasoning": Row((user("ASKED"), assistant("Four.", reasoning_content="Add them.")) * 2),
    "tools": Row((user("ASKED"), assistant("", tool_calls=[CALL]), RESULT, assistant("At six.")), TOOLS),
}


def served(tokenizer, row, turn):
    """The prompts that an engine may build: it gives content and arguments in whichever form the template takes."""
    for parts, text in product([False, True], repeat=2):
        messages = json.loads(json.dumps(row.messages[:turn]))
        for message in messages:
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning"] = message["reasoning_content"]
            if parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", ()) if text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        try:
            ids = tokenizer.apply_chat_template(messages, list(row.tools) or None, add_generation_prompt=True)
        except (TemplateError, TypeError):
            continue
        yield ids["input_ids"]


def outcome(chat, row):
    examples, counts = chat.examples(row)
    if counts.skipped:
        assert not examples
        return "skipped"
    turns = [turn for turn, message in enumerate(row.messages) if message["role"] == "assistant"]
    for turn, (prompt, answer) in zip(turns, supervised_turns(chat, examples), strict=True):
        message = row.messages[turn]
        assert prompt in served(chat.tokenizer, row, turn)
        assert "ASKED" in chat.tokenizer.decode(prompt) and "ASKED" not in answer and "TOLD" not in answer
        assert message["content"] in answer and ("Hull" in answer) == ("tool_calls" in message)
        assert message.get("reasoning_content", "") in answer or counts.dropped["reasoning"]
        assert chat.tokenizer.added_tokens_decoder[chat.encode(answer)[-1]].special
    return "reasoning dropped" if counts.dropped["reasoning"] else "trained"


@pytest.mark.exhaustive
def test_each_answer_follows_its_serving_prompt_or_its_row_is_skipped():
    outcomes = {kind: Counter() for kind in ROWS}
    for path in shipped():
        chat = ChatFormat(tokenizer_for(path))
        for kind, row in ROWS.items():
            try:
                outcomes[kind][outcome(chat, row)] += 1
            except (AssertionError, ValueError, KeyError) as error:
                error.add_note(f"{path.name}, {kind}")
                raise
    assert outcomes == {  # as docs/data.md says
        "plain": {"trained": 198, "skipped": 4},
        "multi-turn": {"trained": 202},
        "reasoning": {"trained": 87, "reasoning dropped": 115},
        "tools": {"trained": 141, "skipped": 61},
    }


def test_every_template_that_prints_the_date_can_be_given_another():
    dated = [path for path in shipped() if "strftime_now" in path.read_text(encoding="utf-8")]
    for path in dated:
        today, then = (ChatTemplate(tokenizer_for(path), ChatOptions(), day) for day in (None, datetime(2001, 2, 3)))
        usual, pinned = (each.render([user("Hi")], ask=True) for each in (today, then))
        assert ("2001" in pinned) == (str(datetime.now().year) in usual) or pinned == usual, path.name
        assert datetime.now().strftime("%Y-%m-%d") not in pinned and datetime.now().strftime("%d %b %Y") not in pinned
    assert len(dated) > 5


def format_of(name):
    (path,) = shipped(name)
    return ChatFormat(tokenizer_for(path))


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("deepseekv3", [assistant("Add.\n</think>\n\n4")], ["Add.\n</think>\n\n4<｜end▁of▁sentence｜>"]),
        ("deepseekv3", [assistant("<think>\nAdd.</think>4")], ["Add.</think>4<｜end▁of▁sentence｜>"]),
        ("deepseekv3_v2", [assistant("<think>Add.</think>4")], ["<think>Add.</think>4<｜end▁of▁sentence｜>"]),
        ("qwen3", [assistant("<think>Add.</think>4")], ["<think>\nAdd.\n</think>\n\n4<|im_end|>"]),
        ("glm4moe", [assistant("3"), user("And?"), assistant("4")], [f"\n<think></think>\n{n}<|user|>" for n in "34"]),
        ("qwen2_5", [assistant("5", weight=0), user("No."), assistant("4")], ["4<|im_end|>"]),
        ("qwen3", [assistant("<think>\nAd", finish_reason="length")], ["<think>\nAd"]),
        ("deepseekv3", [assistant("<think>\nAd", finish_reason="length")], ["Ad"]),
        ("gptoss", [assistant("No </think> tag")], ["<|channel|>final<|message|>No </think> tag<|return|>"]),
        ("phi3", [assistant("4")], ["4<|end|>"]),
        ("cohere2", [assistant("4")], ["4<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]),
        (
            "gptoss",
            [assistant("4", reasoning_content="Add.")],
            ["<|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>"],
        ),
    ],
)
def test_what_is_supervised_is_what_the_model_emits(name, messages, expected):
    chat = format_of(name)
    assert [text for _, text in supervised_turns(chat, chat.examples(Row((user("Sum?"), *messages)))[0])] == expected


@pytest.mark.parametrize(
    ("name", "ending"), [("glm4moe", "<|observation|>"), ("gptoss", '{"port": "Hull"}<|call|>'), ("deepseekv3", "｜>")]
)
def test_a_call_ends_with_its_own_stop_token(name, ending):
    chat = format_of(name)
    (_, called), _ = supervised_turns(chat, chat.examples(ROWS["tools"])[0])
    assert called.endswith(ending)


def test_a_template_that_prints_no_calls_skips_their_rows():
    assert format_of("smollm2").examples(ROWS["tools"])[1].skipped == {"the chat template prints no tool calls": 1}


def test_rendered_channels_are_supervised_and_the_user_s_turns_between_them_are_not():
    chat, header = format_of("gptoss"), "<|start|>assistant"
    first = "<|channel|>final<|message|>Cod.<|end|>"
    second = f"<|channel|>analysis<|message|>Add.<|end|>{header}<|channel|>final<|message|>4<|return|>"
    text = "".join(f"<|start|>user<|message|>Well?<|end|>{header}{answer}" for answer in (first, second))
    assert [answer for _, answer in supervised_turns(chat, chat.examples(Row(text=text))[0])] == [first, second]
