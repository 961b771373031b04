"""Greedy decoding in running llama-servers, with and without drafters, beside the speedup that was predicted.

    python -m benchmarks.llama_server --plain URL --server head=URL sibling=URL --predict head=runs/mine \\
        --data spec-bench-half.jsonl

Start a drafter's server with the commands that `export` prints, and the plain one without the drafter's flags. They
answer each prompt in rotating order, so they can share a machine. Speeds are by the servers' clocks, after the prefill.

A prediction is for the flags that `export` prints. Its acceptance is replayed on these same prompts in Draftsmith's
decoder, and its costs are those that `eval --endpoint` has stored.
"""

import argparse
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.common import arguments, estimates, prompt_rows, shown
from benchmarks.tables import print_table
from draftsmith import Evaluation
from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.chat.template import ChatOptions
from draftsmith.data.rows import Row
from draftsmith.decode.model_pair import load_pair
from draftsmith.distill.endpoint import Endpoint
from draftsmith.evaluate.measure import UNTIMED_BATCH_SIZE, Procedure
from draftsmith.evaluate.prediction.deployment import Predictor, Serving
from draftsmith.evaluate.replay import chain_length, greedy_chain
from draftsmith.formats.engines.llama_cpp import LLAMA_CPP
from draftsmith.formats.folder import DrafterFolder
from draftsmith.models.loading.checkpoint import load_tokenizer
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.options.loading import Loading
from draftsmith.pipeline.evaluation import measure

PLAIN = "plain"


def named(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def race(servers: dict[str, Endpoint], prompts: list[list[int]], tokens: int) -> dict[str, list[dict[str, Any]]]:
    """Each server's replies."""
    replies, names, greedy = defaultdict(list), list(servers), {"temperature": 0, "cache_prompt": False}
    for server in servers.values():
        server.completion(prompts[0][-8:], 8, greedy)
    for turn, prompt in enumerate(prompts):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            replies[name].append(servers[name].completion(prompt, tokens, greedy).json())
    return replies


def predict(run: str, rows: list[Row], serving: Serving, given: argparse.Namespace) -> tuple[str, float, float]:
    """The flags that `export` chooses by the run's own results, and their tokens per round and speedup on `rows`."""
    pair = load_pair(given.target, run, Speculation(), Loading(device=given.device))
    assert pair.drafter is not None
    pair = replace(pair, speculation=greedy_chain(chain_length(pair.drafter)))
    sampling, procedure = (
        Sampling(max_new_tokens=given.max_new_tokens),
        Procedure(UNTIMED_BATCH_SIZE, timed=False, turns=1),
    )
    here = replace(measure(pair, run, rows, sampling, procedure, None, False), headline=None)  # the servers loop too

    predictor = Predictor.of(Evaluation.load(run), pair.folder, serving)
    print(f"{Path(run).name} is predicted by {predictor.deployment()['basis']}.")
    length, threshold = (chosen := predictor.model()).best_length(), chosen.min_probability
    fixed = replace(predictor, results=replace(here, costs=predictor.results.costs)).fixed_chain()
    model = fixed.stopping_rules(here.credited["chain"])[threshold]
    return f"n-max {length}, p-min {threshold:g}", model.tokens(length), 1 / model.time_per_token(length)


def main() -> None:
    parser = arguments(__doc__, limit=12)
    parser.add_argument("--plain", required=True, metavar="URL", help="the server without a drafter")
    parser.add_argument("--server", nargs="+", type=named, required=True, metavar="NAME=URL")
    parser.add_argument("--predict", nargs="+", type=named, default=[], metavar="NAME=RUN")
    parser.add_argument("--target", help="by default, that of the first run")
    given = parser.parse_args()
    urls, runs = {PLAIN: given.plain, **dict(given.server)}, dict(given.predict)
    if runs.keys() - urls.keys() or not (runs or given.target):
        parser.error("--predict takes the names of --server. Without it, give --target.")
    folder = DrafterFolder.open(next(iter(runs.values()))) if runs else None
    options = folder.config.chat if folder and folder.config else ChatOptions()
    chat = ChatFormat(load_tokenizer(given.target or (folder and folder.own_target()), False), options)
    rows = prompt_rows(given, chat)

    with ExitStack() as stack:
        servers = {name: stack.enter_context(closing(Endpoint(url, "", options, 1))) for name, url in urls.items()}
        serving = Serving(LLAMA_CPP.name, file_type=LLAMA_CPP.served_file_type(servers[PLAIN]))
        replies = race(servers, [chat.first_prompt(row) for row in rows], given.max_new_tokens)
    timings = {name: [reply["timings"] for reply in replies[name]] for name in urls}
    speeds = {
        name: estimates([(t["predicted_n"] - 1, t["predicted_ms"] / 1000) for t in timings[name]]) for name in urls
    }
    texts = {name: [reply["choices"][0]["text"] for reply in replies[name]] for name in urls}

    table = []
    for name in urls:
        rounds = [(t["predicted_n"] - 1, t["predicted_n"] - 1 - t.get("draft_n_accepted", 0)) for t in timings[name]]
        speedup, prediction = speeds[name] / speeds[PLAIN], ["", "", ""]
        if name in runs:
            flags, tokens, predicted = predict(runs[name], rows, serving, given)
            prediction = [flags, f"{tokens:.2f}", f"{predicted:.2f} ({predicted / speedup[0] - 1:+.0%})"]
        same = sum(map(str.__eq__, texts[name], texts[PLAIN]))
        table.append([name, f"{speeds[name][0]:.1f}", shown(estimates(rounds)), shown(speedup), same, *prediction])
    headings = ["tokens/s", "tokens/round", "speedup", "same answers", "predicted for", "tokens/round", "speedup"]
    print_table([f"{len(rows)} prompts, {serving.file_type}", *headings], table)


if __name__ == "__main__":
    main()
