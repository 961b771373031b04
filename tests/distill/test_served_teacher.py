import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import pytest
import torch

from draftsmith import DraftsmithError
from draftsmith.data.rows import Example
from draftsmith.decode.sequence import Request
from draftsmith.distill.served import pool, shared_folder
from draftsmith.distill.served.launch import Launch
from draftsmith.distill.served.options import TeacherOptions
from draftsmith.distill.served.teacher import ServedTeacher
from draftsmith.distill.store import Store
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.errors import TeacherLost
from draftsmith.models.loading.outer_layers import load_outer_layers
from draftsmith.models.loading.target import load_target
from draftsmith.models.model import Features
from draftsmith.options.decoding import Sampling
from draftsmith.options.loading import Loading
from tests import tiny
from tests.models.test_outer_layers import edit_config
from tests.teacher_server import TeacherServer, eventually, files_in

TAPS, LAYERS = (1, 2), [1, 2, 3]
SEQUENCES = [tiny.random_tokens(5 + seed, seed) for seed in range(8)]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def start(stack, shared, llama):
    def start(model=llama, layers=LAYERS, folder=shared, **settings):
        return stack.enter_context(TeacherServer(model, layers, folder, **settings).running())

    return start


@pytest.fixture
def connect(stack, shared, llama):
    def connect(*servers, target=llama, taps=TAPS, wait_minutes=1):
        options = TeacherOptions(endpoints=[server.url for server in servers], wait_minutes=wait_minutes)
        launch = Launch(load_outer_layers(target, Loading()), taps, shared, 64, 16)
        return stack.enter_context(closing(ServedTeacher(launch, options)))

    return connect


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close((ours.hidden, ours.tapped), (theirs.hidden, theirs.tapped), atol=1e-4, rtol=1e-4)


def test_one_request_gives_the_local_teacher_s_answer_and_features(start, connect, target, shared):
    server = start()
    teacher, requests = (
        connect(server),
        [Request(prompt, Sampling(max_new_tokens=6), keep_features=True) for prompt in SEQUENCES],
    )
    served, local = (each.writer(3, TAPS).run(requests) for each in (teacher, LocalTeacher(target)))
    assert [answer.tokens for answer in served] == [answer.tokens for answer in local]
    assert_same(*([Features.join(answer.features) for answer in side] for side in (served, local)))
    assert (len(server.requests), server.most_files <= 3) == (1 + len(requests), True)
    assert_same(teacher.features(SEQUENCES, TAPS), target.lm.features(SEQUENCES, TAPS))
    teacher.close()
    assert files_in(shared) == []


def test_every_sampling_setting_is_sent_and_a_request_s_own_stop_ends_its_answer(start, connect):
    server = start()
    writer = connect(server).writer(1)
    sampling = Sampling(max_new_tokens=6, temperature=0.7, seed=2**100 + 5, suppress_tokens=(9,))
    third = writer.run([Request(SEQUENCES[0], sampling)])[0].new_tokens[2]
    assert writer.run([Request(SEQUENCES[0], sampling, frozenset([third]))])[0].new_tokens[2:] == [third]
    expected = {"temperature": 0.7, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "seed": 5}
    assert (expected | {"logit_bias": {"9": -100}}).items() <= server.requests[-1].items()


def test_the_printed_command_declares_its_layers_and_a_run_may_use_fewer(stack, connect, target, shared, capsys):
    command = Launch(target, (0, 1, 2), shared, 64, 16).command()
    teacher = connect(stack.enter_context(TeacherServer.started_by(command).running()), taps=(2,))
    assert_same(teacher.features(SEQUENCES, (2,)), target.lm.features(SEQUENCES, (2,)))
    assert "Warning" not in capsys.readouterr().err


def test_what_cannot_be_checked_is_said(start, connect, capsys):
    connect(start())
    assert "nothing shows that they are [1, 2, 3]" in capsys.readouterr().err


def shift_tokens(reply, tensors):
    tensors["token_ids"] = tensors["token_ids"].roll(1)


def flatten_logprobs(reply, tensors):
    for step in reply["choices"][0]["logprobs"]["top_logprobs"]:
        step.update({token: value / 2 for token, value in step.items()})


@pytest.mark.parametrize(
    ("settings", "tamper", "problem"),
    [
        ({"layers": [2, 3]}, None, "writes 2 layers"),
        ({"layers": [0, 1, 2]}, None, "its last layer is not 3"),
        ({"layers": [0, 2, 3]}, None, "embeddings, which are layer 0, where layer 1"),
        (
            {"layers": [0, 2, 3], "names": ["a", "hidden-states-of-layers-0-2-3"]},
            None,
            r"writes the layers \[0, 2, 3\]",
        ),
        ({"model": {"seed": 1}}, None, "greedy tokens .* another model"),
        ({"model": {"hidden_size": 16}}, None, "width is 32"),
        ({"context": 48}, None, "takes 48 tokens, and this run needs 64"),
        ({}, shift_tokens, "other tokens"),
        ({}, flatten_logprobs, "other probabilities"),
        ({}, lambda _, tensors: tensors["hidden_states"][:, 0].fill_(torch.nan), "not finite"),
        ({}, lambda _, tensors: tensors["hidden_states"][:, 0].zero_(), "no states of its own for layer 1"),
        ({}, lambda reply, _: reply.pop("kv_transfer_params"), "returns no hidden states"),
    ],
)
def test_a_wrong_server_is_refused_with_the_right_command(settings, tamper, problem, start, connect, tmp_path, shared):
    if "model" in settings:
        settings = {"model": tiny.build(tmp_path / "other", **settings["model"])}
    server = start(**settings)
    server.tamper = tamper or server.tamper
    with pytest.raises(DraftsmithError, match=problem) as refusal:
        connect(server)
    assert TeacherServer.started_by(str(refusal.value).splitlines()[-1]).layers == LAYERS
    assert eventually(lambda: files_in(shared) == [])


def test_a_second_server_must_give_the_first_one_s_states(start, connect, llama):
    other = tiny.stock(llama)
    other.model.layers[1].mlp.down_proj.weight.data *= 2  # Its outer layers are the same, as a quantized copy's are.
    connect(start(other))
    with pytest.raises(DraftsmithError, match=r"other states for the layers \[2, 3\] than the first"):
        connect(start(), start(other))


@pytest.mark.parametrize("way", ["beside", "dots", "link"])
def test_a_path_outside_the_shared_folder_is_neither_read_nor_deleted(way, start, connect, shared, tmp_path):
    (precious := tmp_path / "shared-not" / "model.safetensors").parent.mkdir()
    precious.write_text("mine")
    shared.mkdir()
    (shared / "link").symlink_to(precious.parent)
    named = {"beside": precious.parent, "dots": shared / ".." / "shared-not", "link": shared / "link"}[
        way
    ] / precious.name
    server = start()
    server.tamper = lambda reply, _: reply["kv_transfer_params"].update(hidden_states_path=str(named))
    with pytest.raises(DraftsmithError, match=r"not a safetensors file in teacher\.shared_dir"):
        connect(server)
    assert precious.read_text() == "mine"


def test_a_folder_that_is_not_really_shared_is_named(start, connect, shared, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_folder, "_APPEAR_SECONDS", 0.05)
    server = start(folder=tmp_path / "its-own-disk")
    server.tamper = lambda reply, _: reply["kv_transfer_params"].update(hidden_states_path=f"{shared}/a.safetensors")
    with pytest.raises(DraftsmithError, match="must be shared with its machine"):
        connect(server)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_neox"])
def test_the_final_norm_of_an_unknown_family_is_found_by_trial(family, start, connect, tmp_path):
    stock = tiny.stock(name := tiny.build(tmp_path / "target", family, noise=0.2))
    teacher = connect(start(stock), target=edit_config(name, model_type="novel", architectures=["Novel"]))
    logits = teacher.target.lm.output(teacher.features(SEQUENCES[:1], ())[0].hidden)
    torch.testing.assert_close(logits, stock(torch.tensor(SEQUENCES[:1])).logits[0], atol=1e-4, rtol=1e-4)


def test_a_logit_scale_that_an_unknown_config_hides_is_reported(start, connect, tmp_path, capsys):
    stock = tiny.stock(name := tiny.build(tmp_path / "target", "granite"))
    connect(start(stock), target=edit_config(name, model_type="novel", architectures=["Novel"], logits_scaling=None))
    assert "logits are 0.25 times" in capsys.readouterr().err


def test_servers_share_the_work_and_one_that_dies_loses_none_of_it(start, connect, target, shared):
    first, second = start(), start()
    teacher, expected = connect(first, second), target.lm.features(SEQUENCES, TAPS)
    assert_same(teacher.features(SEQUENCES, TAPS), expected)
    assert min(len(first.requests), len(second.requests)) > 2
    first.tamper = lambda *_: setattr(first, "is_down", True)  # It dies after it has begun to write a file.
    assert_same(teacher.features(SEQUENCES, TAPS), expected)
    assert first.is_down
    teacher.close()
    assert eventually(lambda: files_in(shared) == [])


def test_a_silent_server_s_requests_go_to_another_and_a_slow_one_keeps_its_own(start, connect, target, monkeypatch):
    monkeypatch.setattr(pool, "_PULSE_SECONDS", 0.5)
    silent, slow = start(), start()
    teacher = connect(silent, slow)
    silent.awake.clear()
    slow.on_request = lambda _: time.sleep(1.2)
    assert_same(teacher.features(SEQUENCES[:2], TAPS), target.lm.features(SEQUENCES[:2], TAPS))
    assert (len(silent.requests), len(slow.requests)) == (1, 3)


def test_a_server_may_return_with_the_shorter_context_that_the_printed_command_has(start, connect, target):
    server = start(context=256)
    teacher, server.context, server.hang_ups = connect(server), 64 + 16, 1
    assert_same(teacher.features(SEQUENCES, TAPS), target.lm.features(SEQUENCES, TAPS))


def test_a_refused_example_is_neither_supervised_nor_cached_and_many_stop_the_run(start, connect):
    server = start()
    store = Store(connect(server))
    server.tamper = lambda _, tensors: tensors["hidden_states"].div_(len(tensors["token_ids"]) != len(SEQUENCES[0]) - 1)
    examples = [Example(tuple(tokens), (True,) * len(tokens)) for tokens in SEQUENCES[:2]]
    assert store.features(examples, TAPS).tapped.isfinite().all()
    assert [any(store.supervised(example).mask) for example in examples] == [False, True]
    assert [found is None for found in store.cached_features(examples, TAPS)] == [True, False]
    with pytest.raises(TeacherLost, match=r"failed on 21 of .* not finite"):
        store.features(examples[:1] * 25, TAPS)


def test_requests_wait_for_a_server_that_restarts(start, connect, target, capsys):
    server = start()
    teacher, server.hang_ups = connect(server), 10
    assert_same(teacher.features(SEQUENCES, TAPS), target.lm.features(SEQUENCES, TAPS))
    assert "is back" in capsys.readouterr().err


def test_a_server_that_was_restarted_unnoticed_with_other_layers_gets_no_requests(start, connect, monkeypatch):
    server = start()
    teacher = connect(server, wait_minutes=0)
    server.layers = [0, 2, 3]
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0)
    with pytest.raises(TeacherLost, match=r"other states for the layers \[1\].*run the same command again"):
        teacher.features(SEQUENCES, TAPS)


def test_a_server_that_is_down_at_the_start_joins_later(start, connect):
    first, late = start(), start()
    late.is_down = True
    with pytest.raises(DraftsmithError, match=r"does not answer.*\nvllm serve"):
        connect(late)
    teacher, late.is_down = connect(first, late), False
    assert eventually(lambda: teacher.features(SEQUENCES, TAPS) and len(late.requests) > 1)


def test_an_answer_whose_states_are_never_finite_fails_alone(start, connect):
    server = start()
    writer = connect(server).writer(2, TAPS)
    server.tamper = lambda _, tensors: tensors["hidden_states"].div_(len(tensors["token_ids"]) != len(SEQUENCES[0]))
    bad, good = (
        writer.add(Request(prompt, Sampling(max_new_tokens=1), keep_features=True)) for prompt in SEQUENCES[:2]
    )
    while len(writer):
        writer.step()
    assert ("not finite" in bad.error, good.error) == (True, None)


def test_the_cache_keeps_apart_what_differently_served_models_taught(start, connect, llama, target):
    other = tiny.stock(llama)
    other.model.layers[1].mlp.down_proj.weight.data *= 2
    teachers = connect(start()), connect(start(), taps=()), connect(start(other)), LocalTeacher(target)
    first, same, *different = (Store(teacher).root for teacher in teachers)
    assert (first == same, len({first, *different})) == (True, 3)


def test_float8_features_take_half_of_16_bit_ones_and_never_mix_with_exact_ones(tmp_path):
    teacher = LocalTeacher(load_target(tiny.build(tmp_path / "wide", hidden_size=256), Loading(dtype="bfloat16")))
    examples = [Example(tuple(tokens), (True,) * len(tokens)) for tokens in SEQUENCES]

    def stored_bytes(store):
        return sum(file.stat().st_size for file in store.root.rglob("*.bin"))

    small = (store := Store(teacher, in_float8=True)).features(examples, TAPS)
    size, exact = stored_bytes(store), Store(teacher).features(examples, TAPS)
    assert size / (stored_bytes(store) - size) == (256 + 4) / 512
    assert 0.01 < (small.tapped - exact.tapped).norm() / exact.tapped.norm() < 0.04
    again = Features.join(Store(teacher, in_float8=True).cached_features(examples, TAPS))
    assert torch.equal(again.hidden, small.hidden)
    assert torch.equal(again.tapped, small.tapped)


HOLDER = """
import pathlib, sys
from draftsmith.distill.served.shared_folder import SharedFolder
with SharedFolder(pathlib.Path(sys.argv[1])).request() as name:
    print(name, flush=True)
    input()
"""


@pytest.mark.slow
def test_after_a_kill_even_a_file_that_arrives_later_is_removed_and_no_other(shared):
    command = [sys.executable, "-c", HOLDER, str(shared)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as trainer:
        name = trainer.stdout.readline().strip()
        for file in f"cmpl-{name}-0-a.safetensors", "cmpl-somebody-else.safetensors":
            (shared / file).touch()
        shared_folder.SharedFolder(shared).close()
        assert len(files_in(shared)) == 3  # Another process leaves the files of a live one alone.
        os.kill(trainer.pid, signal.SIGKILL)
    assert eventually(lambda: len(files_in(shared)) == 1)
    (shared / f"cmpl-{name}-0-b.safetensors.lock").touch()
    assert eventually(lambda: files_in(shared) == ["cmpl-somebody-else.safetensors"])


def test_the_files_of_a_machine_that_crashed_are_removed_by_the_next_run(shared):
    shared.mkdir()
    for name in "cmpl-draftsmith-0123456789abcdef-1-0.safetensors", ".draftsmith-0123456789abcdef.alive", "notes.txt":
        (shared / name).touch()
    shared_folder.SharedFolder(shared).close()
    assert files_in(shared) == ["notes.txt"]
