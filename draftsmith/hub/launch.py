"""The commands that run an exported drafter."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from draftsmith.formats.foreign import TOKEN_MAP
from draftsmith.formats.support import BLOCK_METHODS, LLAMA_CPP, NATIVE_MTP

_VLLM_METHODS = {"draft-model": "draft_model", "dflash2": "dflash"}
_VLLM_LORA_RANKS = 8, 16, 32, 64, 128, 256, 320, 512  # that `--max-lora-rank` takes
_SGLANG_ALGORITHMS = {"draft-model": "STANDALONE", "dflash2": "DFLASH", NATIVE_MTP: "NEXTN"}  # or else in capitals
_CONVERTED_TYPES = "F32", "F16", "BF16", "Q8_0"  # that llama.cpp's converter writes itself
_ADAPTER = "adapted"  # the model that requests ask for


@dataclass(frozen=True)
class Launch:
    method: str  # as engines know it
    target: str  # the base model, if there is an `adapter`
    place: str  # the drafter's folder or Hub id
    length: int  # the tokens to draft
    token_map: bool
    classes: tuple[str, str]  # those of transformers that load the target and the drafter
    on_hub: bool = False
    adapter: str | None = None  # of a LoRA target
    lora_rank: int = 0
    cards: int = 1  # that the target is split over
    min_probability: float = 0.0  # below which llama.cpp stops a draft
    file_type: str | None = None  # of the target's GGUF
    drafter_file_type: str | None = None

    def command(self, name: str) -> str:
        match name:
            case "vllm" | "vllm-medusa" | "speculators":
                return self._vllm()
            case "sglang":
                return self._sglang()
            case _ if name == LLAMA_CPP:
                return self._llama_cpp()
            case "transformers":
                more = ', speculation_type="dflash"' if self.method == "dflash" else ""
                return (
                    f"target = {self.classes[0]}.from_pretrained({self.adapter or self.target!r})\n"
                    f"drafter = {self.classes[1]}.from_pretrained({self.place!r}, dtype=target.dtype)\n"
                    f"target.generate(**inputs, assistant_model=drafter{more})"
                )
            case "medusa":
                return shlex.join(
                    ["text-generation-launcher", "--model-id", self.place, "--speculate", str(self.length)]
                )
            case "redrafter":
                return f"recurrent_drafting.modeling_drafter.Drafter.from_pretrained({self.place!r})"
            case _:
                return shlex.join(["draftsmith", "generate", self.place, "Hello"])

    def _vllm(self) -> str:
        target, config = self.target, {"method": _VLLM_METHODS.get(self.method, self.method), "model": self.place}
        if self.method == NATIVE_MTP:  # the export is the target too
            target, config = self.place, {"method": "mtp"}
        words = ["--speculative-config", json.dumps(config | {"num_speculative_tokens": self.length})]
        words += ["--tensor-parallel-size", str(self.cards)] if self.cards > 1 else []
        if self.adapter:
            rank = next((each for each in _VLLM_LORA_RANKS if each >= self.lora_rank), self.lora_rank)
            words += ["--enable-lora", "--lora-modules", f"{_ADAPTER}={self.adapter}", "--max-lora-rank", str(rank)]
        return shlex.join(["vllm", "serve", target, *words])

    def _sglang(self) -> str:
        own = self.method == NATIVE_MTP
        flags: dict[str, object] = {"algorithm": _SGLANG_ALGORITHMS.get(self.method, self.method.upper())}
        flags |= {} if own else {"draft-model-path": self.place}
        flags |= {} if self.method in BLOCK_METHODS else {"num-steps": self.length, "eagle-topk": 1}
        flags |= {"dspark-block-size": self.length} if self.method == "dspark" else {}
        flags |= {"num-draft-tokens": self.length + 1}
        flags |= {"token-map": f"{self.place}/{TOKEN_MAP}"} if self.token_map else {}
        words = [word for flag, value in flags.items() for word in (f"--speculative-{flag}", str(value))]
        words += ["--tp-size", str(self.cards)] if self.cards > 1 else []
        lora = ["--enable-lora", "--lora-paths", f"{_ADAPTER}={self.adapter}"] if self.adapter else []
        return shlex.join(["sglang", "serve", "--model-path", self.place if own else self.target, *lora, *words])

    def _llama_cpp(self) -> str:
        """The converters are in llama.cpp's source, and read folders."""
        lines = []

        def folder(name: str, is_local: bool, otherwise: str) -> str:
            if is_local:
                return str(Path(name).absolute())
            lines.append(["hf", "download", name, "--local-dir", otherwise])
            return otherwise

        def convert(script: str, source: str, name: str, kind: str, *flags: str) -> None:
            first, file = (kind, f"{name}.gguf") if kind in _CONVERTED_TYPES else ("BF16", f"{name}-bf16.gguf")
            lines.append(["python", script, source, *flags, "--outtype", first.lower(), "--outfile", file])
            if first != kind:
                lines.append(["llama-quantize", file, f"{name}.gguf", kind])

        target = folder(self.target, Path(self.target).is_dir(), "target")
        # On a CPU, BF16 has the cheapest passes over several tokens. The drafter's precision cannot change the output.
        convert("convert_hf_to_gguf.py", target, "target", self.file_type or "BF16")
        is_head, kind = self.method != "draft-model", self.method.replace("draft-model", "simple")
        drafter = folder(self.place, not self.on_hub, "drafter")
        flags = ["--target-model-dir", target] * is_head
        convert("convert_hf_to_gguf.py", drafter, "drafter", self.drafter_file_type or "Q8_0", *flags)
        serve = ["llama-server", "-m", "target.gguf", "-md", "drafter.gguf", "--spec-type", f"draft-{kind}"]
        if self.adapter:
            adapter = folder(self.adapter, Path(self.adapter).is_dir(), "adapter")
            convert("convert_lora_to_gguf.py", adapter, "adapter", "BF16", "--base", target)
            serve += ["--lora", "adapter.gguf"]
        # The threshold is given even where it is 0, since builds differ in their default.
        serve += [
            "--spec-draft-n-max",
            str(self.length),
            "--spec-draft-p-min",
            f"{self.min_probability:g}",
            "--metrics",
        ]
        return "\n".join(map(shlex.join, [*lines, serve]))
