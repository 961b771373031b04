"""The roofline beside published rates. It runs no model.

    python -m benchmarks.roofline

The constants were fitted to the plain rates. No speculative rate had a part in that. The sources give no contexts, so
those are guesses.
"""

from dataclasses import dataclass, replace

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config

from benchmarks.tables import print_table
from draftsmith.evaluate.prediction.cost_model import CostModel
from draftsmith.evaluate.prediction.roofline import Machine, Roofline
from draftsmith.models.footprint import Work
from draftsmith.models.model import CausalLM

_8B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
_QWEN = _8B | {"intermediate_size": 12288, "vocab_size": 151936, "head_dim": 128}
CONFIGS = {
    "Qwen3-8B": Qwen3Config(**_QWEN, num_hidden_layers=36),
    "Llama-3-8B": LlamaConfig(**_8B, intermediate_size=14336, vocab_size=128256, num_hidden_layers=32),
    "five of its layers": Qwen3Config(**_QWEN, num_hidden_layers=5),
}
_TAPS = 5


@dataclass(frozen=True)
class Published:
    source: str
    target: str
    gpu: str
    requests: int
    context: int
    plain: float | None  # tokens a second, of all requests
    speculative: float | None = None  # with a block drafter of five layers
    accepted_length: float = 1.0
    verified: int = 1  # tokens in a round


PUBLISHED = [
    Published("ModelOpt's DFlash manual, vLLM", "Qwen3-8B", "h100", 1, 512, 145),
    Published("EAGLE's tracker, SGLang", "Qwen3-8B", "h200", 1, 512, 186),
    Published("SGLang's manual", "Llama-3-8B", "h100", 1, 512, 158),
    Published("vLLM's tracker", "Llama-3-8B", "h100", 1, 512, 133),
    Published("SGLang's tracker, GPU not stated", "Llama-3-8B", "h100", 128, 256, 10815),
    Published("The model card of Dogacel/Qwen3-8B-DSpark", "Qwen3-8B", "h100", 1, 1024, 147, 260, 2.33, 8),
    Published("The same", "Qwen3-8B", "h100", 32, 1024, 2995, 3876, 2.33, 8),
    Published("SGLang's tracker, DFlash", "Qwen3-8B", "b200", 1, 512, None, 1162, 6.35, 16),
    Published("The same", "Qwen3-8B", "b200", 32, 512, None, 15327, 6.35, 16),
]


def work_of(name: str) -> Work:
    with torch.device("meta"):
        return Work.in_engine(CausalLM(AutoModelForCausalLM.from_config(CONFIGS[name], dtype=torch.bfloat16)))


def predicted(row: Published) -> tuple[float, float]:
    """The plain and the speculative rate."""
    layers = work_of("five of its layers")
    drafter = replace(layers, dense=layers.dense + _TAPS * _8B["hidden_size"] ** 2)
    roofline = Roofline(work_of(row.target), drafter, block_size=row.verified)
    costs = roofline.costs(Machine.parse(row.gpu), row.requests, row.context, row.verified)
    cost = CostModel([], costs["first_draft_step"], costs["further_draft_step"], costs["verify"]).cost(row.verified - 1)
    plain = row.requests / costs["plain_step_seconds"]
    return plain, plain * row.accepted_length / cost


def main() -> None:
    def beside(theirs: float | None, ours: float, form: str = ",.0f") -> str:
        return f"{theirs:{form}} / {ours:{form}} ({ours / theirs - 1:+.0%})" if theirs else ""

    rows = []
    for row in PUBLISHED:
        plain, speculative = predicted(row)
        speedup = row.plain and row.speculative and row.speculative / row.plain
        figures = (
            beside(row.plain, plain),
            beside(row.speculative, speculative),
            beside(speedup, speculative / plain, ".2f"),
        )
        rows.append([row.source, f"{row.target}, {row.gpu.upper()}", row.requests, *figures])
    print_table(["source", "target", "requests", "plain, published / predicted", "speculative", "speedup"], rows)


if __name__ == "__main__":
    main()
