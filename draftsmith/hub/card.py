"""The model card. It holds figures and settings, and neither prompts nor paths."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

import yaml

_TAGS = "speculative-decoding", "draftsmith"


def model_card(
    place: str,
    name: str,
    method: str,
    base_model: str | None,
    command: str,
    results: Mapping[str, Any] | None,
    recipe: Mapping[str, Any] | None,
    caveats: list[str],
) -> str:
    header = {"base_model": base_model} if base_model else {}
    parts = [
        f"---\n{yaml.safe_dump(header | {'tags': [*_TAGS, method]})}---",
        f"# A {method} drafter" + (f" for {base_model}" if base_model else ""),
        f"It drafts tokens for speculative decoding, and is stored in the `{name}` format.",
        *caveats,
        "## Use",
        _fenced(command),
        "To measure it on your own prompts:",
        _fenced(shlex.join(["draftsmith", "eval", place, "--data", "prompts.jsonl"])),
        "## Results",
        *(_results(results) if results else ["It has not been measured."]),
        *(["## Recipe", _fenced(yaml.safe_dump(dict(recipe), sort_keys=False).strip(), "yaml")] if recipe else []),
    ]
    return "\n\n".join(parts) + "\n"


def _results(results: Mapping[str, Any]) -> list[str]:
    settings, machine, chain = results["settings"], results["environment"], results["chain"]
    names = {"drafter": "Draft trees", "lookup": "Prompt lookup, without this drafter", "both": "Both together"}
    rows = (
        [(f"Chain of {chain['length']}, as serving engines draft", chain["mean_accepted_length"], None)]
        if chain
        else []
    )
    rows += [
        (names[key], each["mean_accepted_length"], each["speedup"]) for key, each in results["by_proposer"].items()
    ]
    lines = [f"| {name} | {length:.2f} | {f'{speedup:.2f}×' if speedup else ''} |" for name, length, speedup in rows]
    return [
        "\n".join(["| Drafts | Tokens per round | Speedup |", "|---|---|---|", *lines]),
        f"Measured on {results['prompts']} held-out prompts at temperature {settings['temperature']}, with up to "
        f"{settings['max_new_tokens']} new tokens, in Draftsmith's own decoder: {machine['hardware']}, "
        f"{machine['threads']} threads, {machine['dtype']}, batch {settings['batch_size']}. Only the chain's tokens "
        "per round carry over to another engine or machine.",
    ]


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}{language}\n{text}\n{fence}"
