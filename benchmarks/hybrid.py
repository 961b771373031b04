"""What a round that verifies a chain costs on hybrid models, beside an attention-only one of the same size.

    python -m benchmarks.hybrid

Each has about 0.5 billion random weights. Whole rounds of the engine are timed, the commit of the recurrent states
included, with a drafter that costs nothing. All models and both kinds of round take turns.
"""

import argparse
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from benchmarks.tables import print_table
from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Request
from draftsmith.doctor.bench import random_target
from draftsmith.models.loading.target import Target
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.options.loading import Loading

CONTEXT, CHAIN = 256, 4
_COMMON = {"vocab_size": 32_768, "hidden_size": 1024, "num_hidden_layers": 24, "num_key_value_heads": 2}
_COMMON |= {"num_attention_heads": 8}
_THREE_TO_ONE = (["linear_attention"] * 3 + ["full_attention"]) * 6
MODELS: dict[str, dict[str, Any]] = {
    "qwen3": {"intermediate_size": 4992, "head_dim": 256},
    "qwen3_5_text": {"intermediate_size": 3584, "linear_num_value_heads": 16, "layer_types": _THREE_TO_ONE},
    "granitemoehybrid": {"shared_intermediate_size": 4608, "num_local_experts": 0, "layer_types": _THREE_TO_ONE}
    | {"mamba_n_heads": 32, "mamba_d_head": 64, "mamba_d_state": 128},
}


def timers(target: Target, rounds: int) -> tuple[Callable[[], float], Callable[[], float]]:
    """Of a plain step and of a round with a chain, on one sequence."""
    engine = Engine(target, None, Speculation(num_speculative_tokens=CHAIN, lookup=True))
    prompt = torch.randint(target.lm.vocab_size, [CONTEXT]).tolist()
    generation = engine.add(Request(prompt, Sampling(max_new_tokens=(CHAIN + 2) * (rounds + 2))))
    engine.step()
    inputs, chain = engine.runner.inputs, np.full((4, 1, CHAIN, 1), 0.5, np.float32)
    # In place of what lookup finds. A wrong chain costs what a right one does.
    engine.runner.inputs = lambda generations, shape, controller: inputs(generations, shape, controller)._replace(
        lookup=chain if shape.nodes else None
    )

    def timed(drafted: int) -> float:
        engine.paused, before, started = not drafted, generation.stats.drafted, engine.clock()
        engine.step()
        seconds = engine.clock() - started
        assert generation.stats.drafted - before == drafted
        return seconds

    return lambda: timed(0), lambda: timed(CHAIN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=40)
    given = parser.parse_args()
    loading = Loading(device=given.device)
    targets = {
        name: random_target(AutoConfig.for_model(name, **_COMMON | own), loading) for name, own in MODELS.items()
    }
    stages = [stage for target in targets.values() for stage in timers(target, given.rounds)]
    seconds = np.array([[stage() for stage in stages] for _ in range(given.rounds + 1)])[1:]
    plain, chain = seconds[:, ::2], seconds[:, 1::2]
    costs, rows = chain / plain, []
    for at, (name, target) in enumerate(targets.items()):
        relative = np.percentile(costs[:, at] / costs[:, 0], [50, 25, 75])
        size = f"{target.lm.model.num_parameters() / 1e9:.2f}B"
        times = f"{1000 * median(plain[:, at]):.0f}", f"{median(costs[:, at]):.2f}"
        rows.append([name, size, *times, "{:.2f} [{:.2f}, {:.2f}]".format(*relative)])
    print_table(["model", "weights", "plain step, ms", f"chain of {CHAIN}, in plain steps", "/ attention's"], rows)


if __name__ == "__main__":
    main()
