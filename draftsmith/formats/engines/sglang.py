"""SGLang."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from draftsmith.files import write_json
from draftsmith.formats import refusals
from draftsmith.formats.base import Contents, Launch
from draftsmith.formats.engines.base import (
    ADAPTED_MODEL,
    SAMPLED_DRAFTS,
    SCHEDULE,
    SEVERAL_LAYERS,
    UNTAPPED,
    Server,
    ServingEngine,
)
from draftsmith.formats.engines.counters import Counters, DraftCounts, Reply, decoded_tokens
from draftsmith.formats.layouts import blocks, eagle
from draftsmith.formats.layouts.common import TOKEN_MAP, Exported, is_reduced
from draftsmith.heads.base import Drafter, choose_taps
from draftsmith.heads.methods.eagle import Eagle
from draftsmith.models.loading.target import Target

# Its names for those methods that it does not simply write in capitals.
_ALGORITHMS = {"draft-model": "STANDALONE", "dflash2": "DFLASH", "native-mtp": "NEXTN"}
_UNTAPPED = UNTAPPED | {
    *("cohere2", "falcon_h1", "gemma", "glm4", "granite", "granitemoe", "granitemoehybrid", "mixtral"),
    *("olmo", "olmo2", "phi", "stablelm", "starcoder2"),
}
_TAPPED_ONLY_FOR_BLOCKS = {"kimi_linear", "lfm2", "lfm2_moe", "nemotron_h"}
_TAPPED_ONLY_FOR_EAGLE3 = {"gemma3_text", "glm4_moe", "llama4_text", "qwen2", "qwen2_moe"}
_MOST_REQUESTS = 48  # With a drafter, it runs no more at once unless it is told to.
_COUNTERS = "spec_verify_calls", "generation_tokens", "num_requests"
_ADAPTIVE = "adaptive.json"


@refusals.for_target("It has a single tap", refusals.of_layout("eagle3"))
def _single_tap(options: Any, target: Target) -> str | None:
    return "it needs more than one tap" if len(choose_taps(target, options.taps)) == 1 else None


class Sglang(ServingEngine):
    name, title = "sglang", "SGLang"
    summary = (
        "A drafter for `sglang serve`. Block drafters draft over the whole vocabulary there, and EAGLE keeps its draft "
        f"vocabulary in `{TOKEN_MAP}`."
    )
    layouts = "language-model", "eagle", "eagle3", "block", "mtp-module"
    limits = (
        refusals.lacks("sliding_window", refusals.of_layout("eagle", "mtp-module")),
        refusals.mixed_causality(allows_windowed=True),
        refusals.lacks("train_output", refusals.of_layout("eagle", "block")),
        refusals.lacks("norm_before_residual"),
        refusals.lacks("qk_norm"),
        refusals.no_checkpoint_for_mtp,
        refusals.cannot_tap(_UNTAPPED, *refusals.TAPPING),
        refusals.cannot_tap(_TAPPED_ONLY_FOR_EAGLE3, "block"),
        refusals.cannot_tap(_TAPPED_ONLY_FOR_BLOCKS, "eagle3"),
        refusals.outer_taps,
        _single_tap,
        refusals.capped_logits,
        refusals.scaled_embeddings,
        refusals.scaled_block_embeddings,
    )
    metrics_prefix, metrics_advice = "sglang", "SGLang with --enable-metrics"
    running_gauge, counts_from_the_start = "num_running_reqs", False
    scheduled_layouts = "eagle", "eagle3", "mtp-module"
    schedules_adapters = False
    sampled_layouts = *scheduled_layouts, "block"
    drafts_after_images, image_embedding_layouts = True, ("eagle3", "mtp-module")
    releases = MappingProxyType(
        {
            "0.5.9": (),
            "0.5.11": (blocks.PLAIN.method,),
            "0.5.12": ("fc_norm", "norm_output", "eagle3.taps", "eagle3.sliding_window", SEVERAL_LAYERS),
            "0.5.14": (SCHEDULE,),
            "0.5.16": (blocks.BIASED.method,),
            "0.5.17": ("norm_before_fc", "block.sliding_window", "causal_layers"),
            "0.5.19": (blocks.SELECTING.method,),
            "0.5.22": (SAMPLED_DRAFTS,),
        }
    )

    def write(self, folder: Path, contents: Contents) -> None:
        super().write(folder, contents)
        if contents.schedule:
            steps = {str(load): {"candidate_steps": [length]} for load, length in contents.schedule.items()}
            write_json(folder / _ADAPTIVE, steps)

    def convert(self, head: Any, contents: Contents) -> Exported:
        match head.layout:
            case "eagle":
                token_map = head.vocabulary.tolist() if _needs_token_map(head) else None
                return replace(eagle.write_eagle(head, "LlamaForCausalLMEagle"), token_map=token_map)
            case "eagle3":
                return eagle.write_eagle3(head)
            case "block":
                return blocks.write_block(head, whole_vocabulary=True)
        return super().convert(head, contents)

    def command(self, contents: Contents, launch: Launch) -> str:
        method, layout, length = contents.method, contents.drafter.layout, contents.length
        is_the_target = layout == "mtp-module"  # That export holds the whole model.
        flags: dict[str, object] = {"algorithm": _ALGORITHMS.get(method, method.upper())}
        flags |= {} if is_the_target else {"draft-model-path": launch.place}
        flags |= {} if layout == "block" else {"num-steps": length, "eagle-topk": 1}
        flags |= {"dspark-block-size": length} if method == "dspark" else {}
        flags |= {"num-draft-tokens": length + 1}
        flags |= {"token-map": f"{launch.place}/{TOKEN_MAP}"} if _needs_token_map(contents.drafter) else {}
        if layout == "eagle3" and (window := contents.drafter.window):
            flags["draft-window-size"] = window - 1  # It does not count the query's own position.
        if contents.schedule:
            flags["adaptive-config"] = _ADAPTIVE if launch.on_hub else f"{launch.place}/{_ADAPTIVE}"

        words = ["sglang", "serve", "--model-path", launch.place if is_the_target else contents.base_model]
        words += ["--trust-remote-code"] * launch.trust_remote_code
        if launch.adapter:
            words += ["--enable-lora", "--lora-paths", f"{ADAPTED_MODEL}={launch.adapter}"]
        words += [word for flag, value in flags.items() for word in (f"--speculative-{flag}", str(value))]
        words += ["--speculative-adaptive"] * bool(contents.schedule)
        words += ["--speculative-use-block-verification"] * contents.samples_drafts  # It samples the drafts too.
        if (launch.concurrency or 0) > _MOST_REQUESTS:
            words += ["--max-running-requests", str(launch.concurrency)]
        if launch.gpus > 1:
            words += ["--tp-size", str(launch.gpus)]
        download = ["hf", "download", launch.place, _ADAPTIVE, "--local-dir", "."]
        return "\n".join(map(shlex.join, [download, words] if contents.schedule and launch.on_hub else [words]))

    def advice(self, contents: Contents, launch: Launch) -> list[str]:
        cap = (
            f"With a drafter, SGLang runs at most {_MOST_REQUESTS} requests at once. `export --batch-size` lifts that."
        )
        return [cap] * ((launch.concurrency or 0) <= _MOST_REQUESTS)

    def draft_counts(self, before: Counters, after: Counters) -> DraftCounts:
        """It counts a request's rounds and tokens when it ends. A gauge has the tokens that a round verifies."""
        rounds, tokens, requests = map((after.sums - before.sums).__getitem__, _COUNTERS)
        length = max(0, after.maxima["spec_num_draft_tokens"] - 1)
        return DraftCounts(rounds, rounds * length, max(0, tokens - requests - rounds))

    def count_queries(self, window: str) -> list[str]:
        rounds, tokens, requests = (self.increase(name, window) for name in _COUNTERS)
        length = f"(max by (instance) ({self.metrics_prefix}:spec_num_draft_tokens) - 1)"
        return [rounds, f"({rounds} * {length})", f"({tokens} - {requests} - {rounds})"]

    def counts_of(self, replies: Sequence[Reply], counted: DraftCounts, server: Server) -> DraftCounts:
        """The gauge is first set after 40 passes. Until then, the server's settings tell the length."""
        rounds, drafted = counted.drafts, counted.drafted
        if rounds and not drafted:
            drafted = rounds * ((server.properties("server_info").get("speculative_num_draft_tokens") or 1) - 1)
        return DraftCounts(rounds, drafted, decoded_tokens(replies) - rounds)


def _needs_token_map(drafter: Drafter) -> bool:
    return isinstance(drafter, Eagle) and is_reduced(drafter)


SGLANG = Sglang()
