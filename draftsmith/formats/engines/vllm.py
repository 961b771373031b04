"""vLLM."""

import json
import shlex
from types import MappingProxyType
from typing import Any

from draftsmith.formats import refusals
from draftsmith.formats.base import Contents, Launch
from draftsmith.formats.engines.base import ADAPTED_MODEL, SAMPLED_DRAFTS, SCHEDULE, UNTAPPED, ServingEngine
from draftsmith.formats.layouts import blocks, eagle
from draftsmith.formats.layouts.common import Exported

# Its names for those methods that it calls otherwise. It tells DFlash2 from DFlash by the config.
_METHODS = {"draft-model": "draft_model", "dflash2": "dflash", "native-mtp": "mtp"}
_LARGEST_BATCH = 1024
_LORA_RANKS = 8, 16, 32, 64, 128, 256, 320, 512  # that `--max-lora-rank` takes


class Vllm(ServingEngine):
    name, title = "vllm", "vLLM"
    summary = "A drafter for `vllm serve`. EAGLE drafts over the whole vocabulary there."
    layouts = "language-model", "eagle", "eagle3", "block", "mtp-module"
    limits = (
        refusals.lacks("sliding_window", refusals.of_layout("eagle", "mtp-module")),
        refusals.mixed_causality(allows_windowed=True),
        refusals.lacks("train_output", refusals.of_layout("eagle")),
        refusals.lacks("fc_bias"),
        refusals.no_checkpoint_for_mtp,
        refusals.cannot_tap(UNTAPPED | {"gemma3_text", "mixtral"}, *refusals.TAPPING),
        refusals.capped_logits,
        refusals.scaled_embeddings,
        refusals.scaled_block_embeddings,
    )
    metrics_prefix, metrics_advice = "vllm", "vLLM without --disable-log-stats"
    running_gauge = "num_requests_running"
    scheduled_layouts = sampled_layouts = layouts
    drafts_after_images, image_embedding_layouts = True, ("mtp-module",)
    releases = MappingProxyType(
        {
            "0.16": (),
            "0.18": ("norm_before_fc",),
            "0.20": (blocks.PLAIN.method,),
            "0.22": ("fc_norm", "norm_output", "eagle3.taps"),
            "0.24": ("qk_norm", SCHEDULE),
            "0.25": (blocks.BIASED.method, SAMPLED_DRAFTS),
            "0.28": (blocks.SELECTING.method, "block.sliding_window", "causal_layers"),
        }
    )

    def convert(self, head: Any, contents: Contents) -> Exported:
        match head.layout:
            case "eagle":
                return eagle.write_eagle(head, "LlamaForCausalLM")
            case "eagle3":
                return eagle.write_eagle3(head)
            case "block":
                return blocks.write_block(head)
        return super().convert(head, contents)

    def method_name(self, method: str) -> str:
        """Return what `--speculative-config` calls one of our methods."""
        return _METHODS.get(method, method)

    def command(self, contents: Contents, launch: Launch) -> str:
        is_the_target = contents.drafter.layout == "mtp-module"  # That export holds the whole model.
        config: dict[str, Any] = {
            "method": self.method_name(contents.method),
            **({} if is_the_target else {"model": launch.place}),
            "num_speculative_tokens": contents.length,
        }
        if contents.schedule:  # The last range's length also holds for all larger batches.
            starts = list(contents.schedule)
            ranges = zip(starts, [*(start - 1 for start in starts[1:]), max(starts[-1], _LARGEST_BATCH)], strict=True)
            config["num_speculative_tokens_per_batch_size"] = [[*span, contents.schedule[span[0]]] for span in ranges]
        if contents.samples_drafts:
            config |= {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"}
        words = ["vllm", "serve", launch.place if is_the_target else contents.base_model]
        words += ["--trust-remote-code"] * launch.trust_remote_code
        words += ["--speculative-config", json.dumps(config)]
        if image_args := contents.config.chat.image_args:
            words += ["--mm-processor-kwargs", json.dumps(image_args)]
        if launch.gpus > 1:
            words += ["--tensor-parallel-size", str(launch.gpus)]
        if launch.adapter:
            rank = next((rank for rank in _LORA_RANKS if rank >= launch.lora_rank), launch.lora_rank)
            words += ["--enable-lora", "--lora-modules", f"{ADAPTED_MODEL}={launch.adapter}"]
            words += ["--max-lora-rank", str(rank)]
        return shlex.join(words)

    def advice(self, contents: Contents, launch: Launch) -> list[str]:
        still_runs = "A block drafter still runs at a length of 0, so a server that stays so busy is faster without it."
        return [still_runs] * (contents.drafter.layout == "block" and 0 in contents.schedule.values())


VLLM = Vllm()
