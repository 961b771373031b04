"""The server under load on loopback, with speculation on and off, and what a repeated prefix saves.

    python -m benchmarks.load HuggingFaceTB/SmolLM2-135M-Instruct runs/eagle3 --data spec-bench-half.jsonl

Two servers run, and the same requests go to each in turn, the order changing from wave to wave. Each client sends its
next request when the last has ended. Throughput counts the whole time, prefill included.
"""

import json
import random
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

import httpx
import numpy as np

from benchmarks.common import arguments, estimates, first_prompts, shown
from benchmarks.tables import print_table
from draftsmith.data.chat.format import ChatFormat
from draftsmith.models.loading.checkpoint import load_tokenizer

PREFIX_TOKENS, PREFIX_REPEATS = 500, 3


class Timing(NamedTuple):
    tokens: int
    first: float
    per_token: float


@contextmanager
def server(*flags: str) -> Iterator[httpx.Client]:
    command = [sys.executable, "-m", "draftsmith", "serve", *flags, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (found := re.search(r"http://\S+", line := process.stderr.readline())):
                print(line or sys.exit("The server did not start."), end="", file=sys.stderr)
            with httpx.Client(base_url=found[0], timeout=None) as client:
                yield client
        finally:
            process.terminate()


def ask(client: httpx.Client, length: int, prompt: list[int]) -> Timing:
    body = {"prompt": prompt, "max_tokens": length, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started = time.perf_counter()
    with client.stream("POST", "/completions", json=body) as response:
        events = [(time.perf_counter(), line) for line in response.raise_for_status().iter_lines() if "{" in line]
    tokens = json.loads(events[-1][1].removeprefix("data: "))["usage"]["completion_tokens"]
    return Timing(tokens, events[0][0] - started, (events[-1][0] - events[0][0]) / max(1, tokens - 1))


def percentiles(seconds: list[float]) -> str:
    return " / ".join(f"{1000 * each:,.0f}" for each in np.percentile(seconds, [50, 95, 99]))


def main() -> None:
    parser = arguments(__doc__, limit=None)
    parser.add_argument("target")
    parser.add_argument("drafter")
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 4, 16])
    parser.add_argument("--waves", type=int, default=4)
    given = parser.parse_args()
    prompts = first_prompts(given, ChatFormat(load_tokenizer(given.target)))
    random.Random(0).shuffle(prompts)
    unused, common = iter(prompts), (given.target, "--device", given.device)

    with server(*common, "--speculative-model", given.drafter) as on, server(*common) as off:
        servers, rows = {"on": on, "off": off}, []
        for client in servers.values():
            ask(client, 16, prompts[0][:8])
        for clients in given.clients:
            timings, waves = defaultdict(list), defaultdict(list)
            for wave in range(given.waves):
                batch = [next(unused) for _ in range(clients + 2)]
                for name in sorted(servers, reverse=wave % 2 == 1):
                    started = time.perf_counter()
                    with ThreadPoolExecutor(clients) as pool:
                        found = list(pool.map(partial(ask, servers[name], given.max_new_tokens), batch))
                    waves[name].append((sum(each.tokens for each in found), time.perf_counter() - started))
                    timings[name] += found
            speeds = {name: estimates(waves[name]) for name in servers}
            for name, found in timings.items():
                latencies = percentiles([each.first for each in found]), percentiles([each.per_token for each in found])
                ratio = shown(speeds["on"] / speeds["off"]) if name == "on" else ""
                rows.append([clients, name, f"{speeds[name][0]:.0f}", ratio, *latencies])
        headings = ["clients", "speculation", "tokens/s", "on / off", "first token, ms", "per token, ms"]
        print_table(headings, rows)

        text, pairs = [token for prompt in prompts for token in prompt[::-1]], []
        for repeat in range(PREFIX_REPEATS):
            prefix = text[repeat * PREFIX_TOKENS :][:PREFIX_TOKENS]
            pairs.append([ask(on, 1, prefix + prompts[turn][-20:]).first for turn in range(2)])
        cold, warm = map(median, zip(*pairs, strict=True))
        row = [f"{1000 * cold:,.0f}", f"{1000 * warm:,.0f}", f"{cold / warm:.1f}"]
        print_table(["first token after a new prefix, ms", "after a repeated one", "ratio"], [row])


if __name__ == "__main__":
    main()
