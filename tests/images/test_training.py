"""Runs on rows with and without images, from the data to the export and the server."""

import json

import pytest
import torch
from fastapi.testclient import TestClient

from draftsmith import Decoder, DraftsmithError, compare_drafters, evaluate_drafter, export_drafter, train_drafter
from draftsmith.data.images.image import Image
from draftsmith.data.images.tokens import ImageSpan, has_images, occurrences, with_placeholders
from draftsmith.data.rows import Example
from draftsmith.decode.engine import Engine
from draftsmith.decode.model_pair import load_pair
from draftsmith.decode.sequence import Request
from draftsmith.evaluate.replay import greedy_chain
from draftsmith.heads.batch import Batch
from draftsmith.models import vision
from draftsmith.models.loading.target import load_target
from draftsmith.options.decoding import Sampling
from draftsmith.options.server import ServerSettings
from draftsmith.serve.run import build_server
from draftsmith.train.batches.corpus import Corpus
from draftsmith.train.batches.image_folder import ImageFolder
from tests import tiny
from tests.images.models import FAMILIES, asking, data_url, picture, png, stock_answer
from tests.images.test_decoding import PROMPTS, tokens_of
from tests.teacher_server import TeacherServer

ROWS = [{"image": data_url(picture(seed, (16, 16 + 8 * (seed % 2)))), "prompt": "?"} for seed in range(20)]


@pytest.fixture
def mixed(tmp_path):
    turns = {"messages": [*asking("a", data_url(picture(40))), {"role": "assistant", "content": "b"}]}
    turns["messages"] += asking("c", data_url(picture(41)))
    return tiny.write_rows(tmp_path / "mixed.jsonl", [*ROWS, *tiny.questions(6), turns])


def recipe(name, out, mixed, **keys):
    usual = {"method": "eagle3", "data__sources": mixed, "data__rows": None, "data__max_length": 160}
    return tiny.recipe(name, out, **usual | {"data__test_prompts": 4, "drafter__taps": [1, 2]} | keys)


def losses(run):
    return [step["loss"] for step in tiny.metrics(run) if "loss" in step]


def test_a_run_learns_from_its_pictures_wherever_the_features_come_from(seeing, mixed, run, tmp_path):
    name, cached, online = seeing("qwen3_vl"), tmp_path / "cached", tmp_path / "online"
    results = train_drafter(recipe(name, cached, mixed))
    train_drafter(recipe(name, online, mixed, data__features="online"))
    assert losses(online) == pytest.approx(losses(cached), rel=1e-3)
    examples = [example for example in Corpus(cached / "corpus").training if has_images(example.tokens)]
    assert len({example.tokens[example.mask.index(True) :] for example in examples}) > 2, "no answer is another's"
    assert "with images" in results.by_images and results.seen_in_training == 0

    found = evaluate_drafter(cached, data=mixed, max_new_tokens=6, num_speculative_tokens=2, out=tmp_path / "results")
    assert [group["prompts"] for group in found.by_images.values()] == [21, 6] and found.identical == 27
    assert 0 < found.by_images["with images"]["speedup_with_prefill"] != found.by_images["with images"]["speedup"]
    assert "with the prefill" in (tmp_path / "results" / "report.html").read_text()
    assert compare_drafters(cached, online, data=mixed, max_new_tokens=6).trained_on == found.seen_in_training == 22


@pytest.mark.parametrize(
    ("keys", "engine", "said"),
    [
        ({}, "vllm", "the placeholder token, as in vLLM."),
        ({}, "sglang", "as in vLLM. SGLang gives it something else"),
        ({"engine": "sglang"}, "sglang", "the image's embeddings, as in SGLang."),
        ({"method": "dflash", "drafter__sliding_window": 20}, "vllm", "features, as in vLLM and SGLang."),
    ],
)
def test_an_export_says_whose_inputs_it_learnt_from(keys, engine, said, seeing, mixed, tmp_path):
    arguments = {"size": {"shortest_edge": 64, "longest_edge": 256}}
    train_drafter(recipe(seeing("qwen3_vl"), tmp_path / "run", mixed, chat__image_args=arguments, **keys))
    export = export_drafter(tmp_path / "run", format=engine, out=tmp_path / "export")
    assert said in (export.folder / "README.md").read_text()
    assert (json.dumps(arguments) in export.command) == (engine == "vllm")
    assert {
        found.span.length
        for example in Corpus(tmp_path / "run/corpus").training
        for found in occurrences(example.tokens)
    } <= {2, 3, 4}


@pytest.mark.parametrize("family", ["idefics3", "mistral3"])
def test_a_run_and_an_export_say_where_stock_vllm_cannot_tap(family, prompts, tmp_path, monkeypatch, capsys):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    monkeypatch.setitem(tiny.MULTIMODAL, "idefics3", ("llama", tower))
    train_drafter(
        tiny.recipe(tiny.build(tmp_path / "target", family), tmp_path / "run", method="eagle3", data__sources=prompts)
    )
    log = capsys.readouterr().err
    card = (export_drafter(tmp_path / "run", format="vllm", out=tmp_path / "out").folder / "README.md").read_text()
    assert ("vLLM cannot tap" in log) == ("vLLM cannot tap" in card) == (family == "idefics3")
    assert ("vLLM and SGLang can serve" in log) == (family == "mistral3")


@pytest.mark.parametrize("image_embeddings", [False, True])
def test_a_head_reads_at_an_image_what_its_engine_gives_it(image_embeddings, seeing, tmp_path):
    target = load_target(seeing("qwen3_vl"))
    tiny.random_head(target, tmp_path / "head", "eagle3", image_embeddings=image_embeddings)
    head, tokens = (
        load_pair(target, str(tmp_path / "head"), greedy_chain(1), target.loading).drafter,
        tokens_of(target, PROMPTS[2]),
    )
    expected = (
        target.lm.forward_full([tokens], [0]).tapped
        if image_embeddings
        else target.lm.embed(torch.tensor(with_placeholders(tokens)))
    )
    read = []
    head.midlayer.input_layernorm.register_forward_pre_hook(lambda _, given: read.append(given[0]))
    head.first_step(
        Batch.pack([Example(tuple(tokens), (True,) * len(tokens))], target.lm.forward_full([tokens[:-1]], head.taps))
    )
    Engine(target, head, greedy_chain(1)).run([Request(tokens, Sampling(max_new_tokens=1))])
    assert len(read) == 2
    for embedded in read:  # in training, and in decoding
        torch.testing.assert_close(embedded, expected[1:])


def test_a_target_for_text_skips_and_counts_the_rows_with_images(llama, mixed, tmp_path):
    results = train_drafter(recipe(llama, tmp_path / "run", mixed, data__test_prompts=1, data__validation_prompts=1))
    assert results.skipped["training"]["reasons"] == [
        {"reason": "an image, which the target does not take", "rows": 21}
    ]


def test_stored_images_come_back_with_their_tokens_and_damage_is_noticed(tmp_path):
    one, other = (ImageSpan(Image(png(picture(seed))), "{}", 7, length).tokens() for seed, length in ((1, 6), (2, 1)))
    tokens = [3, *one[:2], 4, *one[2:], *other, *one, 5]
    ImageFolder(tmp_path).add(tokens)
    restored = ImageFolder(tmp_path).restored(list(map(int, tokens)))
    assert occurrences(restored) == occurrences(tokens) and len(occurrences(tokens)) == 3
    with (tmp_path / "images" / other[0].span.name).open("ab") as file:
        file.write(b"?")
    with pytest.raises(DraftsmithError, match="missing or damaged"):
        ImageFolder(tmp_path).restored(list(map(int, tokens)))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_engine_is_sent_one_marker_for_each_image(family, seeing):
    target, messages = load_target(seeing(family)), asking("a", picture(1), picture(2), picture(3))
    del messages[0]["content"][2]  # Two images touch.
    tokens, images = target.processor.collapsed(tokens_of(target, messages))
    assert tokens == target.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert images == [Image(png(picture(seed))) for seed in (1, 2, 3)]


def test_a_served_teacher_teaches_as_the_local_one(seeing, mixed, tmp_path):
    name, shared = seeing("qwen3_vl"), tmp_path / "shared"
    train_drafter(recipe(name, tmp_path / "local", mixed))
    with TeacherServer(name, [1, 2, 3], shared, context=512).running() as server:
        keys = {"teacher__endpoints": [server.url], "teacher__shared_dir": str(shared), "data__features": "online"}
        assert train_drafter(recipe(name, tmp_path / "served", mixed, train__steps=6, **keys)).by_images
        server.takes_images = False
        with pytest.raises(DraftsmithError, match="--enable-scale-out"):
            train_drafter(recipe(name, tmp_path / "refused", mixed, **keys))
    assert losses(tmp_path / "served") == pytest.approx(losses(tmp_path / "local"), rel=1e-3)


def test_regenerated_rows_keep_their_pictures(seeing, run, tmp_path):
    name, out = seeing("gemma3"), tmp_path / "out.jsonl"
    file = tiny.write_rows(tmp_path / "rows.jsonl", [ROWS[0], {"prompt": "Hi"}])
    assert run("regenerate", file, "--target", name, "--out", out, "--max-new-tokens", 6)[0] == 0
    question, answer = json.loads(out.read_text().splitlines()[0])["messages"]
    assert question["content"][0]["image_url"]["url"] == ROWS[0]["image"]
    assert answer["content"] == Decoder.from_pretrained(name).generate([question], max_new_tokens=6).text


def ask(client, *urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    messages = [{"role": "user", "content": [{"type": "text", "text": "See"}, *parts, {"type": "text", "text": "?"}]}]
    return client.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 8})


def test_the_server_takes_data_urls_within_its_limits_and_nothing_else(seeing, tmp_path):
    name, url = seeing("qwen3_5"), data_url(picture(1))
    picture().save(file := tmp_path / "own.png")
    server = build_server(name, "ngram", ServerSettings(max_images=2, max_image_pixels=1500), {})
    expected = server.intake.pair.target.tokenizer.decode(
        stock_answer(name, asking("?", picture(1)), 8), skip_special_tokens=True
    )
    with TestClient(server.app()) as client:
        assert ask(client, url).json()["choices"][0]["message"]["content"] == expected
        refused = {str(file): "data URL", file.as_uri(): "data URL", "http://example.invalid/a.png": "data URL"}
        for given, cause in (refused | {url[:80]: "corrupt", f"data:,{file}": "corrupt"}).items():
            assert (reply := ask(client, given)).status_code == 400 and cause in reply.text
        assert "at most 2 images" in ask(client, url, url, url).text and "1,500 pixels" in ask(client, url, url).text


def test_a_family_that_passes_more_than_embeddings_is_refused_and_text_is_still_served(seeing, monkeypatch):
    monkeypatch.setattr(vision, "_UNDERSTOOD", vision._UNDERSTOOD - {"deepstack_visual_embeds"})
    with TestClient(build_server(seeing("qwen3_vl"), "none", ServerSettings(), {}).app()) as client:
        assert "passes deepstack_visual_embeds" in ask(client, data_url(picture())).text
        assert ask(client).status_code == 200
