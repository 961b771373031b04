"""Sampled output follows the target's own law over whole sequences."""

import itertools
from collections import Counter
from functools import reduce

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import (
    GenerationConfig,
    MinPLogitsWarper,
    PreTrainedTokenizerFast,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from draftsmith import Decoder, train_drafter
from draftsmith.decode.batching.memory import KVBudget
from draftsmith.decode.model_pair import load_pair
from draftsmith.decode.sampling import Sampler, SamplingMode, SamplingTensors
from draftsmith.decode.sequence import Request
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.options.loading import Loading
from tests import tiny
from tests.operators import Operators

pytestmark = pytest.mark.gpu

SIZE, LENGTH, DRAWS = 6, 4, 1500
PROMPT = [2, 3, 2, 4, 2]
PLAIN = {"temperature": 1.0}
SHAPED = {"temperature": 1.5, "top_k": 4, "top_p": 0.9, "repetition_penalty": 1.4}
PENALISED = {"temperature": 1.2, "min_p": 0.15, "presence_penalty": 0.8, "frequency_penalty": -0.9}
BIASED = {"temperature": 1.1, "top_p": 0.9, "repetition_penalty": 1.3, "logit_bias": {0: 1.5, 2: -1.0, 4: -100}}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A target of six tokens and no EOS, an unrelated draft model, and untrained heads with a reduced vocabulary."""
    folder = tmp_path_factory.mktemp("small")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE({c: i for i, c in enumerate("abcdef")}, []))
    )
    settings = {"tokenizer": tokenizer, "vocab_size": SIZE, "eos_token_id": None, "num_hidden_layers": 1}
    names = {name: tiny.build(folder / name, seed=seed, **settings) for seed, name in enumerate(["target", "model"])}
    hybrid = settings | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    for seed, name in enumerate(["hybrid target", "hybrid model"]):
        names[name] = tiny.build(folder / name, "qwen3_5_text", seed=seed, **hybrid)
    rows = tiny.write_rows(folder / "rows.jsonl", [{"prompt": "".join(each)} for each in itertools.permutations("abc")])
    data = {"data__sources": rows, "data__cache_dir": str(folder / "cache")}
    train_drafter(tiny.recipe(names["target"], folder / "heads", train__steps=0, drafter__draft_vocab_size=4, **data))
    return names | {"heads": str(folder / "heads"), "ngram": "ngram"}


def processors(
    temperature,
    top_k=SIZE,
    top_p=1.0,
    repetition_penalty=1.0,
    min_p=0.0,
    presence_penalty=0,
    frequency_penalty=0,
    logit_bias=None,
):
    def biased(ids, logits):
        return logits + torch.tensor([(logit_bias or {}).get(token, 0) for token in range(logits.shape[1])])

    def as_openai_does(ids, logits):
        counts = torch.nn.functional.one_hot(ids, logits.shape[1])[:, len(PROMPT) :].sum(dim=1)
        return logits - frequency_penalty * counts - presence_penalty * (counts > 0)

    steps = RepetitionPenaltyLogitsProcessor(repetition_penalty), as_openai_does, TemperatureLogitsWarper(temperature)
    cuts = TopKLogitsWarper(top_k), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)
    return lambda ids, logits: reduce(lambda scores, step: step(ids, scores), (biased, *steps, *cuts), logits)


@torch.no_grad()
def exact_law(name, settings):
    answers = list(itertools.product(range(SIZE), repeat=LENGTH))
    ids = torch.tensor([[*PROMPT, *answer] for answer in answers])
    logits, chances = tiny.stock(name)(ids).logits, torch.ones(len(answers))
    for at in range(len(PROMPT), len(PROMPT) + LENGTH):
        chances *= processors(**settings)(ids[:, :at], logits[:, at - 1]).softmax(-1).gather(1, ids[:, at, None])[:, 0]
    return dict(zip(answers, chances.tolist(), strict=True))


def misfit(small, drafter, speculation, settings, execution):
    """Pearson's chi-squared against the enumerated law, in standard deviations above its mean."""
    decoder = Decoder.from_pretrained(small["target"], small[drafter], execution=execution, **speculation)
    tiny.fix_costs(decoder, lambda rows: 1 + rows / 1000)  # so that a controller takes some nodes, and not all
    results = decoder.generate_batch([PROMPT] * DRAWS, batch_size=250, max_new_tokens=LENGTH, seed=0, **settings)
    assert sum(result.stats.accepted for result in results) > DRAWS / 50
    assert results[-1].execution == execution
    seen, law = Counter(tuple(result.token_ids) for result in results), exact_law(small["target"], settings)
    if any(law[answer] == 0 for answer in seen):
        return float("inf")
    cells = [(seen[answer], DRAWS * chance) for answer, chance in law.items() if DRAWS * chance >= 5]
    cells.append((DRAWS - sum(found for found, _ in cells), max(1, DRAWS - sum(due for _, due in cells))))
    return (sum((found - due) ** 2 / due for found, due in cells) - len(cells)) / (2 * len(cells)) ** 0.5


@pytest.mark.parametrize("execution", ["eager", "graph"])
@pytest.mark.parametrize(
    ("drafter", "speculation", "settings"),
    [
        ("model", {"num_speculative_tokens": 2}, PLAIN),
        ("model", {"num_speculative_tokens": 2}, SHAPED),
        ("model", {"num_speculative_tokens": 2, "min_confidence": 0.4}, PLAIN),
        ("model", {"tree_size": 5}, SHAPED),
        ("model", {"num_speculative_tokens": 3}, PENALISED),
        ("model", {"tree_size": 5}, PENALISED),
        ("model", {"num_speculative_tokens": 2}, BIASED),
        ("model", {"tree_size": 5}, BIASED),
        ("model", {}, SHAPED),  # the controller's sizes
        ("heads", {"num_speculative_tokens": 2}, SHAPED),
        ("heads", {"tree_size": 5}, PLAIN),
        ("ngram", {"num_speculative_tokens": 2}, SHAPED),
    ],
)
@pytest.mark.exhaustive
def test_whole_sequences_follow_the_targets_law(small, drafter, speculation, settings, execution):
    assert misfit(small, drafter, speculation, settings, execution) < 4


@pytest.mark.parametrize(
    ("speculation", "execution"), [({"num_speculative_tokens": 2}, "graph"), ({"tree_size": 5}, "eager")]
)
def test_a_hybrid_drafted_by_a_hybrid_follows_its_law(small, speculation, execution):
    assert misfit(small | {"target": small["hybrid target"]}, "hybrid model", speculation, PLAIN, execution) < 4


def test_that_test_catches_a_rule_that_ignores_what_the_draft_was_drawn_from(small, monkeypatch):
    right = Sampler._rejection_sample
    monkeypatch.setattr(Sampler, "_rejection_sample", lambda self, p, q, *rest: right(self, p, (q > 0) / SIZE, *rest))
    assert misfit(small, "model", {"num_speculative_tokens": 2}, PLAIN, "graph") > 8


def test_a_chain_drawn_from_the_target_itself_is_always_accepted(small):
    decoder = Decoder.from_pretrained(small["target"], small["target"], num_speculative_tokens=4)
    assert decoder.generate(PROMPT, max_new_tokens=41, temperature=2.0, seed=1).stats.acceptance_rate == 1


def test_a_seed_gives_the_same_answer_with_any_tree_and_in_any_batch(llama, near_copy):
    options, prompt = {"temperature": 0.7, "max_new_tokens": 24}, tiny.random_tokens(6)
    plain, drafted = Decoder.from_pretrained(llama), Decoder.from_pretrained(llama, near_copy, tree_size=8)
    alone = [plain.generate(prompt, seed=seed, **options).token_ids for seed in (5, 6)]
    assert [result.token_ids for result in drafted.generate_batch([prompt] * 2, seed=5, **options)] == alone
    assert alone[0] != alone[1]


@pytest.mark.parametrize("execution", ["eager", "graph"])
def test_penalties_and_logprobs_are_exact_in_a_mixed_batch_that_is_preempted(llama, near_copy, execution):
    pair = load_pair(llama, near_copy, Speculation(tree_size=6), Loading(execution=execution))
    engine, model = pair.engine(3, KVBudget(pages=9, prefill_tokens=7)), tiny.stock(llama)
    penalties = {"presence_penalty": -1.0, "frequency_penalty": 0.6, "repetition_penalty": 1.2}
    asked = [penalties | {"logprobs": 3}, {}, {"frequency_penalty": -0.3, "logprobs": 0}]
    requests = [Request(PROMPT, Sampling(max_new_tokens=60, ignore_eos=True, **each)) for each in asked]

    for settings, answer in zip(asked, engine.run(requests), strict=True):
        ids, listed = torch.tensor([answer.tokens]), settings.pop("logprobs", None)
        logits = model(ids).logits[0, len(PROMPT) - 1 : -1].detach()
        shaped = [processors(1.0, **settings)(ids[:, : len(PROMPT) + at], logits[[at]]) for at in range(60)]
        assert answer.new_tokens == torch.cat(shaped).argmax(1).tolist()
        assert len(answer.logprobs) == (0 if listed is None else 60)
        for each, token, row in zip(answer.logprobs, answer.new_tokens, logits.log_softmax(1), strict=False):
            assert (each.token_id, list(each.top)) == (token, row.topk(listed).indices.tolist())
            assert [each.logprob, *each.top.values()] == pytest.approx(row[[token, *each.top]].tolist(), abs=1e-3)
        assert answer.stats.accepted > 0
    assert engine.scheduler.counts.preemptions > 0


def test_ignore_eos_writes_to_the_full_length(tmp_path):
    decoder = Decoder.from_pretrained(tiny.terse(tmp_path), "ngram")
    ended, full = (decoder.generate("Hi", max_new_tokens=60, ignore_eos=each).token_ids for each in (False, True))
    assert len(ended) < len(full) == 60 and full[: len(ended)] == ended


def sampler_of(batch, vocab_size):
    tensors = SamplingTensors(len(batch), vocab_size, torch.device(tiny.DEVICE))
    for slot, sampling in enumerate(batch):
        tensors.set(slot, sampling, seed=slot, prompt=[0])
    return Sampler(tensors, SamplingMode.of(batch), torch.arange(len(batch), device=tiny.DEVICE))


@pytest.mark.parametrize(
    "rows",
    [
        [{"temperature": 0.3, "top_p": 0.8}, {"temperature": 3.0, "top_p": 0.9}, {"temperature": 1.0, "top_k": 300}],
        [
            {"temperature": 2.0, "top_p": 0.7, "top_k": 20},
            {"temperature": 1.0, "min_p": 0.01},
            {"temperature": 0.5, "top_k": 1},
        ],
    ],
)
def test_each_row_of_a_batch_has_transformers_distribution_under_its_own_settings(rows):
    logits = 3 * torch.randn(len(rows), 2000, generator=torch.Generator().manual_seed(0))
    expected = [processors(**{"top_k": 2000} | row)(torch.tensor([[0]]), logits[[at]]) for at, row in enumerate(rows)]
    found = sampler_of([Sampling(**row) for row in rows], 2000).distribution(logits.to(tiny.DEVICE))
    torch.testing.assert_close(found.cpu(), torch.cat(expected).softmax(-1))


@pytest.mark.parametrize("spread", [0.02, 1.0, 3.0, 30.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_top_p_keeps_what_sorting_would_without_ranking_the_vocabulary(spread, dtype):
    shares, size = [1e-6, 0.3, 0.9, 0.999, 1.0], 50_000
    logits = (spread * torch.randn(len(shares), size, generator=torch.Generator().manual_seed(0))).to(dtype).float()
    logits[:, :100] = -torch.inf
    ranked = logits.double().sort(descending=True).values
    mass = ranked.softmax(1).cumsum(1)

    def kept_by_sorting(slack):
        """In bfloat16 many logits are tied, and those at the cut all stay."""
        last = torch.searchsorted(mass, torch.tensor(shares).double()[:, None] + slack).clamp_max(size - 1)
        return logits >= ranked.gather(1, last) - 0.2 * slack

    sampler = sampler_of([Sampling(temperature=1, top_p=share) for share in shares], size)
    with Operators() as operators:
        kept = sampler.distribution(logits.to(tiny.DEVICE)).cpu() > 0
    assert (kept_by_sorting(-1e-5) <= kept).all() and (kept <= kept_by_sorting(1e-5)).all()
    assert torch.equal(kept[-1], logits[-1].softmax(0) > 0) and not operators.waits

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        sampler.distribution(logits.to(tiny.DEVICE))
    called = {event.key.partition("::")[2] for event in profile.key_averages()}
    assert "softmax" in called and not called & {"sort", "topk", "descending", "kthvalue"}


@pytest.mark.parametrize(("uniform", "token"), [(2**-24, 1), (1.0, 3)])
def test_a_token_of_no_weight_is_never_drawn(uniform, token, monkeypatch):
    monkeypatch.setattr(Sampler, "uniform", lambda *_: torch.tensor([uniform], device=tiny.DEVICE))
    weights = torch.tensor([[0.0, 0.25, 0.0, 0.5, 0.0]], device=tiny.DEVICE)
    assert sampler_of([Sampling(temperature=1)], 5).draw(weights, None, 0).tolist() == [token]


def test_a_flag_wins_over_the_generation_config_which_wins_over_the_defaults():
    config = GenerationConfig(do_sample=True, temperature=0.6, top_p=0.9)
    assert Sampling.resolve({"top_p": 0.5, "seed": None}, config) == Sampling(temperature=0.6, top_p=0.5)
    assert Sampling.resolve({}, GenerationConfig()) == Sampling()
