"""Greedy decoding at batch 1, interleaved with transformers' `generate` and, if it is installed, llama.cpp.

    python -m benchmarks.peers runs/eagle3 --data spec-bench-half.jsonl --gguf smollm2-135m-f16.gguf
    python -m benchmarks.peers SMALL --target LARGE --assistant SMALL --data spec-bench-half.jsonl

Speeds leave out the first token, whose time is given beside them. Each mode of transformers runs in the dtype that a
short trial finds fastest. llama.cpp needs `pip install llama-cpp-python`, and the target converted to an F16 GGUF file.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import arguments, estimates, first_prompts, shown
from benchmarks.stock import stock_model, stock_tokens
from benchmarks.tables import print_table
from draftsmith.decode.engine import Engine
from draftsmith.decode.model_pair import load_pair
from draftsmith.decode.sequence import Request
from draftsmith.models.loading.target import Target
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.options.loading import Loading

# From a prompt and a length to the new tokens, each with the time since the start at which it was ready.
Runner = Callable[[list[int], int], list[tuple[int, float]]]

OURS, OUR_PLAIN = "Draftsmith, speculative", "Draftsmith, plain"
TRIAL_TOKENS = 6


def ours(engine: Engine, prompt: list[int], length: int) -> list[tuple[int, float]]:
    """The engine keeps its pool and its graphs, but no prefix that the peers must compute."""
    engine.reset()
    (answer,) = engine.run([Request(prompt, Sampling(max_new_tokens=length))])
    return [(token, ready - answer.arrived) for token, ready in zip(answer.new_tokens, answer.times, strict=True)]


def llama_cpp(model: Any, ends: frozenset[int], prompt: list[int], length: int) -> list[tuple[int, float]]:
    model.reset()
    tokens, started = [], time.perf_counter()
    for token in model.generate(prompt, temp=0.0, repeat_penalty=1.0):
        tokens.append((token, time.perf_counter() - started))
        if token in ends or len(tokens) == length:
            break
    return tokens


def decoded(tokens: list[tuple[int, float]]) -> tuple[float, float]:
    """The tokens after those of the first pass, and their seconds."""
    first = tokens[0][1]
    return sum(ready > first + 1e-3 for _, ready in tokens), tokens[-1][1] - first


def stock_runners(
    target: Target, assistant: str | None, prompt: list[int], only: list[str] | None
) -> dict[str, Runner]:
    own = stock_model(target)
    other = torch.bfloat16 if own.dtype == torch.float32 else torch.float16
    load = partial(AutoModelForCausalLM.from_pretrained, device_map=own.device)
    candidates: defaultdict[str, dict[str, Runner]] = defaultdict(dict)
    for model in own, load(target.identity.id, dtype=other):
        modes: dict[str, dict[str, Any]] = {"plain": {}, "prompt lookup": {"prompt_lookup_num_tokens": 5}}
        modes |= {"assisted": {"assistant_model": load(assistant, dtype=model.dtype)}} if assistant else {}
        for mode in only or modes:
            name = f"transformers, {mode}, {str(model.dtype)[6:]}"
            candidates[mode][name] = partial(stock_tokens, model, **modes[mode])

    def trial_seconds(entry: tuple[str, Runner]) -> float:
        tokens = entry[1](prompt, TRIAL_TOKENS)
        return tokens[-1][1] - tokens[0][1]

    return dict(min(runners.items(), key=trial_seconds) for runners in candidates.values())


def main() -> None:
    parser = arguments(__doc__, limit=12)
    parser.add_argument("drafter")
    parser.add_argument("--target")
    parser.add_argument("--assistant", help="a draft model for transformers' assisted generation")
    parser.add_argument("--gguf")
    parser.add_argument("--modes", nargs="+", choices=["plain", "prompt lookup", "assisted"], help="of transformers")
    given = parser.parse_args()
    pair = load_pair(given.target, given.drafter, Speculation(), Loading(device=given.device))
    target = pair.target
    prompts = first_prompts(given, pair.chat)

    runners: dict[str, Runner] = {OURS: partial(ours, pair.engine(1)), OUR_PLAIN: partial(ours, Engine(target))}
    for runner in runners.values():  # a pool that grew later would have its graphs captured again, inside a timing
        runner(max(prompts, key=len), given.max_new_tokens)
    warm_up = target.tokenizer.encode("one two one two one")
    if given.gguf:
        from llama_cpp import Llama

        threads, layers = torch.get_num_threads(), -1 if target.lm.device.type == "cuda" else 0
        context = max(map(len, prompts)) + given.max_new_tokens
        model = Llama(
            given.gguf, n_ctx=context, n_threads=threads, n_threads_batch=threads, n_gpu_layers=layers, verbose=False
        )
        runners["llama.cpp, plain, F16"] = partial(llama_cpp, model, target.eos_ids)
    for runner in runners.values():
        runner(warm_up, TRIAL_TOKENS)
    runners |= stock_runners(target, given.assistant, warm_up, given.modes)

    answers, names = defaultdict(list), list(runners)
    for turn, prompt in enumerate(prompts):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            answers[name].append(runners[name](prompt, given.max_new_tokens))
    speeds = {name: estimates([decoded(tokens) for tokens in answers[name]]) for name in names}
    rows = [
        [
            name,
            f"{speeds[name][0]:.1f}",
            f"{1000 * median(tokens[0][1] for tokens in answers[name]):,.0f}",
            shown(speeds[OURS] / speeds[name]),
            shown(speeds[OUR_PLAIN] / speeds[name]),
            sum(
                [t for t, _ in one] == [t for t, _ in other]
                for one, other in zip(answers[name], answers[OUR_PLAIN], strict=True)
            ),
        ]
        for name in names
    ]
    headings = ["tokens/s", "first token, ms", "our speculative / this", "our plain / this", "same answers"]
    print_table([f"{len(prompts)} prompts", *headings], rows)


if __name__ == "__main__":
    main()
