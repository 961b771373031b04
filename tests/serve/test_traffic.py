"""Reasoning and tool calls go round: served, logged, trained on, and served again."""

import json

import pytest
from fastapi.testclient import TestClient
from openai import OpenAI

from draftsmith import Decoder, Recipe, train_drafter
from draftsmith.data.rows import Row
from draftsmith.options.server import ServerSettings
from draftsmith.serve.run import build_server
from draftsmith.train.batches.corpus import Corpus
from tests import tiny
from tests.data.samples import assistant, user
from tests.data.test_real_templates import CALL, RESULT, TOOLS, format_of

PORTS = "Hull", "Oban", "Rye"


def conversation(port):
    call = CALL | {"function": {"name": "tide", "arguments": {"port": port}}}
    called = assistant("", reasoning_content="Look it up.", tool_calls=[call])
    return Row((user(f"{port}?"), called, RESULT, assistant("At six.", reasoning_content="Say so.")), TOOLS)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """Qwen3's template, with a short list of tools."""
    chat = format_of("qwen3")
    head, tools, rest = chat.tokenizer.chat_template.partition("{%- if tools %}")
    brief = "<|im_start|>system\n{{ tools[0].function.name }}<|im_end|>\n"
    chat.tokenizer.chat_template = head + tools + brief + rest[rest.index("{%- else %}") :]
    examples = [example for port in PORTS for example in chat.examples(conversation(port))[0]]
    return tiny.taught(tmp_path_factory.mktemp("agent"), chat.tokenizer, examples)


def converse(target, drafter, log, streams):
    """As an application would. Returns the share of the tokens that were drafted."""
    server = build_server(
        target,
        drafter,
        ServerSettings(served_model_name="agent"),
        {} if drafter == "none" else {"tree_size": 4, "lookup": False},
    )
    with TestClient(server.app()) as http:
        client, usages = OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", http_client=http), []
        for port in PORTS:
            request = {"model": "agent", "messages": [user(f"{port}?")], "tools": list(TOOLS), "temperature": 0.1}
            request |= {"seed": 0, "max_completion_tokens": 120, "parallel_tool_calls": True}
            for reasoning, content, reason in ("Look it up.", "", "tool_calls"), ("Say so.", "At six.", "stop"):
                if streams:
                    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
                        reply = stream.get_final_completion()
                else:
                    reply = client.chat.completions.create(**request)
                log.append(json.loads(json.dumps({"request": request, "response": reply.model_dump()})))
                usages.append(reply.usage)
                message, ended = reply.choices[0].message, reply.choices[0].finish_reason
                assert (message.reasoning_content, message.content or "", ended) == (reasoning, content, reason)
                request["messages"].append(message.model_dump())
                for call in message.tool_calls or ():
                    assert (call.function.name, json.loads(call.function.arguments)) == ("tide", {"port": port})
                    request["messages"].append(RESULT | {"tool_call_id": call.id})
    accepted = sum(each.completion_tokens_details.accepted_prediction_tokens for each in usages)
    return accepted / sum(each.completion_tokens for each in usages)


@pytest.mark.parametrize("answers", ["target", "dataset"])
@pytest.mark.exhaustive
def test_a_conversation_with_tools_and_its_log_go_round(agent, answers, tmp_path):
    log = []
    assert converse(agent, "none", log, streams=answers == "dataset") == 0

    keys = {"target": agent, "out": str(tmp_path / "run"), "data.sources": tiny.write_rows(tmp_path / "log.jsonl", log)}
    keys |= {"data.answers": answers, "train.steps": 30, "train.batch_tokens": 256, "train.warmup_steps": 1}
    train_drafter(Recipe.load(None, keys))

    trained = Recipe.load(tmp_path / "run" / "recipe.yaml").data
    assert (trained.temperature, trained.max_new_tokens) == (0.1, 120)
    tokenizer = Decoder.from_pretrained(agent)._chat.tokenizer
    supervised = "".join(
        tokenizer.decode([token for token, flag in zip(each.tokens, each.mask, strict=True) if flag])
        for each in Corpus(tmp_path / "run" / "corpus").training
    )
    assert (
        "Look it up.\n</think>\n\n<tool_call>" in supervised and "</tool_call><|im_end|><think>\nSay so." in supervised
    )
    assert "TOLD" not in supervised and "?" not in supervised
    assert converse(agent, str(tmp_path / "run"), [], streams=answers == "target") > 0.4


def test_the_decoder_takes_tools_and_gives_back_a_message_to_go_on_from(agent):
    decoder, messages = Decoder.from_pretrained(agent, "ngram"), [user("Oban?")]
    result = decoder.generate(messages, tools=TOOLS)
    assert (result.text, result.reasoning) == ("", "Look it up.")
    assert [call["function"] for call in result.tool_calls] == [{"name": "tide", "arguments": {"port": "Oban"}}]
    chunks = list(decoder.stream([*messages, result.message, RESULT], tools=TOOLS))
    assert "".join(chunk.reasoning + chunk.text for chunk in chunks[:-1]) == "Say so.At six."
    assert chunks[-1].result.message == assistant("At six.", reasoning_content="Say so.")


def test_template_arguments_of_a_request_reach_its_prompt(agent):
    body = {"messages": [user("Rye?")], "max_tokens": 1}
    with TestClient(build_server(agent, "none", ServerSettings(), {}).app()) as client:
        replies = (
            client.post("/v1/chat/completions", json=body | each)
            for each in ({}, {"chat_template_kwargs": {"enable_thinking": False}})
        )
        usual, closed = (reply.json()["usage"]["prompt_tokens"] for reply in replies)
    assert closed - usual == len(format_of("qwen3").encode("<think>\n\n</think>\n\n"))


def test_channels_come_apart_in_generate_and_regenerate(run, tmp_path):
    chat, answer = format_of("gptoss"), assistant("Four.", reasoning_content="Think.")
    name = tiny.taught(tmp_path / "target", chat.tokenizer, chat.examples(Row((user("Sum?"), answer)))[0])
    status, output, log = run("generate", "none", "Sum?", "--target", name)
    assert (status, output) == (0, "Four.\n") and "Think." in log
    source, out = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Sum?"}]), tmp_path / "out.jsonl"
    assert run("regenerate", source, "--target", name, "--out", out)[0] == 0
    assert json.loads(out.read_text()) == {"messages": [user("Sum?"), answer]}
