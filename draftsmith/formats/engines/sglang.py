"""SGLang."""

import shlex
from dataclasses import replace
from typing import Any

from draftsmith.formats import refusals
from draftsmith.formats.base import Contents, Launch
from draftsmith.formats.engines.base import ADAPTED_MODEL, UNTAPPED, ServingEngine
from draftsmith.formats.engines.counters import Counters, DraftCounts
from draftsmith.formats.layouts import blocks, eagle
from draftsmith.formats.layouts.common import TOKEN_MAP, Exported, is_reduced
from draftsmith.heads.base import Drafter, choose_taps
from draftsmith.heads.methods.eagle import Eagle
from draftsmith.models.loading.target import Target

# Its names for those methods that it does not simply write in capitals.
_ALGORITHMS = {"draft-model": "STANDALONE", "dflash2": "DFLASH", "native-mtp": "NEXTN"}
_UNTAPPED = UNTAPPED | {"gemma", "granite", "mixtral", "olmo", "olmo2", "phi", "stablelm", "starcoder2"}
_TAPPED_ONLY_FOR_EAGLE3 = {"gemma3_text", "glm4_moe", "llama4_text", "qwen2", "qwen2_moe"}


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
        refusals.WINDOW,
        refusals.CAUSAL_LAYERS,
        refusals.SEVERAL_LAYERS,
        refusals.lacks("train_output", refusals.of_layout("eagle", "block")),
        refusals.lacks("norm_before_residual"),
        refusals.lacks("qk_norm"),
        refusals.no_checkpoint_for_mtp,
        refusals.cannot_tap(_UNTAPPED, *refusals.TAPPING),
        refusals.cannot_tap(_TAPPED_ONLY_FOR_EAGLE3, "block"),
        refusals.outer_taps,
        _single_tap,
        refusals.capped_logits,
        refusals.scaled_embeddings,
    )
    metrics_prefix, metrics_advice = "sglang", "SGLang with --enable-metrics"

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

        words = ["sglang", "serve", "--model-path", launch.place if is_the_target else contents.base_model]
        words += ["--trust-remote-code"] * launch.trust_remote_code
        if launch.adapter:
            words += ["--enable-lora", "--lora-paths", f"{ADAPTED_MODEL}={launch.adapter}"]
        words += [word for flag, value in flags.items() for word in (f"--speculative-{flag}", str(value))]
        if launch.gpus > 1:
            words += ["--tp-size", str(launch.gpus)]
        return shlex.join(words)

    def draft_counts(self, before: Counters, after: Counters, tokens: int) -> DraftCounts:
        """It counts only rounds. A gauge has the tokens that each verifies, of which all but the first are drafted."""
        rounds = (after.sums - before.sums)["spec_verify_calls"]
        return DraftCounts(rounds, rounds * (after.maxima["spec_num_draft_tokens"] - 1), tokens - rounds)


def _needs_token_map(drafter: Drafter) -> bool:
    return isinstance(drafter, Eagle) and is_reduced(drafter)


SGLANG = Sglang()
