"""The command that runs an exported drafter."""

import json
import shlex

from draftsmith.errors import DraftsmithError
from draftsmith.formats.foreign import TOKEN_MAP
from draftsmith.formats.support import BLOCK_METHODS, NATIVE_MTP

_VLLM_METHODS = {"draft-model": "draft_model", "dflash2": "dflash"}
_SGLANG_ALGORITHMS = {"draft-model": "STANDALONE", "eagle": "EAGLE", "eagle3": "EAGLE3", "dflash": "DFLASH"}
_SGLANG_ALGORITHMS |= {"dflash2": "DFLASH", "dspark": "DSPARK", NATIVE_MTP: "NEXTN"}
_READ_AS_METHODS = "eagle-", "eagle3", "dflash", "dspark"


def check_place(name: str, method: str, place: str) -> None:
    """vLLM goes by a draft model's name, even against an explicit method."""
    if (name, method) == ("vllm", "draft-model") and (found := [w for w in _READ_AS_METHODS if w in place.lower()]):
        raise DraftsmithError(f"vLLM would not take {place} for a draft model, since it holds {found[0]!r}. Rename it.")


def launch_command(
    name: str, method: str, target: str, place: str, length: int, token_map: bool, classes: tuple[str, str]
) -> str:
    """`place` is the drafter's folder or Hub id, `length` the number of tokens to draft, and `classes` those of
    transformers that load the target and the drafter.
    """
    match name:
        case "vllm" if method == NATIVE_MTP:  # the export is the target too
            own = {"method": "mtp", "num_speculative_tokens": length}
            return shlex.join(["vllm", "serve", place, "--speculative-config", json.dumps(own)])
        case "vllm" | "vllm-medusa" | "speculators":
            config = {"method": _VLLM_METHODS.get(method, method), "model": place, "num_speculative_tokens": length}
            return shlex.join(["vllm", "serve", target, "--speculative-config", json.dumps(config)])
        case "sglang":
            flags: dict[str, object] = {"algorithm": _SGLANG_ALGORITHMS[method], "draft-model-path": place}
            if method == NATIVE_MTP:
                target, flags = place, {"algorithm": flags["algorithm"]}
            flags |= {} if method in BLOCK_METHODS else {"num-steps": length, "eagle-topk": 1}
            flags |= {"num-draft-tokens": length + 1} | ({"token-map": f"{place}/{TOKEN_MAP}"} if token_map else {})
            words = (word for flag, value in flags.items() for word in (f"--speculative-{flag}", str(value)))
            return shlex.join(["python", "-m", "sglang.launch_server", "--model-path", target, *words])
        case "transformers":
            more = ', speculation_type="dflash"' if method == "dflash" else ""
            return (
                f"target = {classes[0]}.from_pretrained({target!r})\n"
                f"drafter = {classes[1]}.from_pretrained({place!r}, dtype=target.dtype)\n"
                f"target.generate(**inputs, assistant_model=drafter{more})"
            )
        case "medusa":
            return shlex.join(["text-generation-launcher", "--model-id", place, "--speculate", str(length)])
        case "redrafter":
            return f"recurrent_drafting.modeling_drafter.Drafter.from_pretrained({place!r})"
        case _:
            return shlex.join(["draftsmith", "generate", place, "Hello"])
