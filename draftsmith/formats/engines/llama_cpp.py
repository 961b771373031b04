"""llama.cpp, whose own scripts convert an export to GGUF, and whose server is llama-server."""

import json
import math
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from draftsmith.errors import DraftsmithError
from draftsmith.formats import refusals
from draftsmith.formats.base import Contents, Launch
from draftsmith.formats.engines.base import UNTAPPED, Server, ServingEngine, Timing
from draftsmith.formats.engines.counters import DraftCounts, Reply, decoded_tokens
from draftsmith.formats.layouts import blocks, eagle
from draftsmith.formats.layouts.common import Exported
from draftsmith.heads.base import Head, choose_taps
from draftsmith.models.loading.target import Target

_UNTAPPED = UNTAPPED | {
    *("deepseek_v3", "gemma", "gemma3_text", "glm4_moe", "gpt_neox", "llama4_text", "olmo", "olmo2"),
    *("phi", "phi3", "qwen2", "qwen2_moe", "stablelm", "starcoder2"),
}
_CONVERTED_TYPES = "F32", "F16", "BF16", "Q8_0"  # The converter writes these itself, and llama-quantize the others.
# On a CPU, BF16 has the cheapest passes over several tokens. The drafter's precision cannot change the output.
_TARGET_TYPE, _DRAFTER_TYPE = "BF16", "Q8_0"
_STOPPING_FLAG = "--spec-draft-p-min"


@refusals.for_target("A tap is after the last layer", refusals.of_layout(*refusals.TAPPING))
def _last_tap(options: Any, target: Target) -> str | None:
    last = target.identity.num_layers
    return f"it can tap only layers up to {last - 1}" if choose_taps(target, options.taps)[-1] == last else None


@refusals.for_target("It does not have exactly three taps", refusals.of_layout("eagle3"))
def _not_three_taps(options: Any, target: Target) -> str | None:
    return "it needs exactly three taps" if len(choose_taps(target, options.taps)) != 3 else None


@refusals.for_target(
    "`drafter.selector_top_k` is k, and k + k² exceeds the hidden size", refusals.with_option("selector_top_k")
)
def _wide_selector(options: Any, target: Target) -> str | None:
    most = (math.isqrt(4 * target.lm.width + 1) - 1) // 2  # The k + k² scores must fit into one hidden state.
    if options.selector_top_k > most:
        return f"drafter.selector_top_k can be {most} at most for a target of this width"
    return None


class LlamaCpp(ServingEngine):
    name = title = "llama.cpp"
    summary = (
        "A drafter for `llama-server`, after the printed commands have converted it to GGUF. DFlash drafts over the "
        "whole vocabulary there."
    )
    layouts = "language-model", "eagle3", "block"
    limits = (
        refusals.lacks("sliding_window", refusals.of_layout("eagle3")),
        refusals.mixed_causality(allows_windowed=False),
        refusals.SEVERAL_LAYERS,
        refusals.lacks("fc_norm", substitute="norm_before_fc"),
        refusals.lacks("norm_output", substitute="norm_before_residual"),  # It would silently ignore this one.
        refusals.lacks("qk_norm"),
        refusals.lacks("train_output", refusals.of_layout("block")),
        refusals.cannot_tap(_UNTAPPED, *refusals.TAPPING),
        _last_tap,
        _not_three_taps,
        _wide_selector,
        refusals.capped_logits,
        refusals.scaled_block_embeddings,
    )
    metrics_prefix, metrics_advice = "llamacpp", "llama-server with --metrics"
    running_gauge = "requests_processing"
    # Its source has no version numbers. These are the commits in releases of llama-cpp-python.
    releases = MappingProxyType(
        {
            "commit af6528e6d": (),
            "commit e3a74b299": ("eagle3",),
            "commit b3fed31b9": (blocks.PLAIN.method,),
            "commit 4df29be4f": (blocks.BIASED.method, "norm_before_fc"),
            "commit 0c1e57098": (blocks.SELECTING.method, "sliding_window", "causal_layers", "bare_matrices"),
        }
    )
    serves_on_cpus = has_file_types = reports_timings = True
    stopping_flag = _STOPPING_FLAG

    def convert(self, head: Any, contents: Contents) -> Exported:
        match head.layout:
            case "eagle3":
                return eagle.write_eagle3(head)
            case "block":
                return blocks.write_block(head, whole_vocabulary=blocks.variant_of(head) == blocks.PLAIN)
        return super().convert(head, contents)

    def command(self, contents: Contents, launch: Launch) -> str:
        script, is_head = _Script(), isinstance(contents.drafter, Head)
        target = script.folder(contents.base_model, Path(contents.base_model).is_dir(), "target")
        script.convert("convert_hf_to_gguf.py", target, "target", launch.file_type or _TARGET_TYPE)
        drafter = script.folder(launch.place, not launch.on_hub, "drafter")
        flags = ["--target-model-dir", target] if is_head else []
        script.convert("convert_hf_to_gguf.py", drafter, "drafter", launch.drafter_file_type or _DRAFTER_TYPE, *flags)

        serve = ["llama-server", "-m", "target.gguf", "-md", "drafter.gguf"]
        serve += ["--spec-type", f"draft-{contents.method if is_head else 'simple'}"]
        if launch.adapter:
            adapter = script.folder(launch.adapter, Path(launch.adapter).is_dir(), "adapter")
            script.convert("convert_lora_to_gguf.py", adapter, "adapter", "BF16", "--base", target)
            serve += ["--lora", "adapter.gguf"]
        # The threshold is given even where it is 0, since builds differ in their default.
        serve += ["--spec-draft-n-max", str(contents.length), _STOPPING_FLAG, f"{launch.min_probability:g}"]
        return "\n".join(map(shlex.join, [*script.lines, [*serve, "--metrics"]]))

    def request_fields(self, settings: dict[str, Any], tokens: int) -> dict[str, Any]:
        """By default it penalises only the last 64 tokens, and applies the temperature after the cuts."""
        fields = {"repeat_penalty" if name == "repetition_penalty" else name: settings[name] for name in settings}
        return fields | {"repeat_last_n": tokens, "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"]}

    def counts_of(self, replies: Sequence[Reply], counted: DraftCounts, server: Server) -> DraftCounts:
        """The replies are exact. Older builds have no counters, and newer ones print only six digits of them."""
        timings = [reply["timings"] for reply in replies if "draft_n_accepted" in reply.get("timings", ())]
        drafted, accepted = (sum(timing[key] for timing in timings) for key in ("draft_n", "draft_n_accepted"))
        if not timings or (drafted, accepted) == (counted.drafted, counted.accepted):
            return counted
        return DraftCounts(decoded_tokens(replies) - accepted, drafted, accepted)

    def file_type(self, name: str) -> str:
        if not re.fullmatch(r"B?F16|F32|[IT]?Q\d_[0-9A-Z_]+|F8_E4M3|[MN][XV]FP4\w*", name.upper()):
            raise DraftsmithError(f"There is no GGUF file type {name!r}. Give one such as BF16, Q8_0 or Q4_K_M.")
        return name.upper()

    def served_file_type(self, server: Server) -> str | None:
        """The server says `all F32`, `Q8_0` or `Q4_K - Medium`, and this returns llama-quantize's spelling."""
        match = re.search(r"\b([A-Z]+\d\w*)(?: - ([SML]))?", str(server.properties("props").get("model_ftype")))
        return match and ("_".join(filter(None, match.groups())).replace("Q2_K_M", "Q2_K"))

    def timings(self, server: Server, prompt: Sequence[int], tokens: int) -> list[Timing]:
        settings = {"stream": tokens > 1, "timings_per_token": True, "ignore_eos": True, "temperature": 0}
        lines = server.completion(prompt, tokens, settings).text.split("\n")
        events = [json.loads(text) for line in lines if (text := line.removeprefix("data: ")).startswith("{")]
        return [_timing(event["timings"]) for event in events if "timings" in event]


def _timing(reported: dict[str, Any]) -> Timing:
    names = "prompt_n", "prompt_ms", "predicted_n", "predicted_ms"
    prefilled, prefill_ms, written, writing_ms = (reported[name] for name in names)
    return Timing(prefilled, prefill_ms, written, writing_ms, reported.get("draft_n", 0))


class _Script:
    """The commands that make the GGUF files. The converters are in llama.cpp's source, and read only folders."""

    def __init__(self) -> None:
        self.lines: list[list[str]] = []

    def folder(self, name: str, is_local: bool, download_to: str) -> str:
        if is_local:
            return str(Path(name).absolute())
        self.lines.append(["hf", "download", name, "--local-dir", download_to])
        return download_to

    def convert(self, converter: str, source: str, stem: str, file_type: str, *flags: str) -> None:
        is_direct = file_type in _CONVERTED_TYPES
        first, file = (file_type, f"{stem}.gguf") if is_direct else ("BF16", f"{stem}-bf16.gguf")
        self.lines.append(["python", converter, source, *flags, "--outtype", first.lower(), "--outfile", file])
        if not is_direct:
            self.lines.append(["llama-quantize", file, f"{stem}.gguf", file_type])


LLAMA_CPP = LlamaCpp()
