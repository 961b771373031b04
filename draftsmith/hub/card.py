"""The model card. It holds figures and settings, and neither prompts nor paths."""

import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import yaml
from huggingface_hub import metadata_load

from draftsmith.files import atomic
from draftsmith.models.loading.checkpoint import fetching, lineage
from draftsmith.progress import with_interval

_TAGS = "speculative-decoding", "draftsmith"
_LICENCE = "LICENSE"  # the Hub takes no link to a file of another name


def card_header(target: str, base_model: str) -> dict[str, Any]:
    """The licence is the target's. A drafter is distilled from its answers, and most hold rows of its output layer."""
    return ({} if Path(base_model).is_dir() else {"base_model": base_model}) | _licence(target)[0]


def front_matter(header: Mapping[str, Any]) -> str:
    return f"---\n{yaml.safe_dump(dict(header))}---\n"


def copy_licence(target: str, folder: Path) -> None:
    """Put the file that the header links to, if there is one, beside the card."""
    if file := _licence(target)[1]:
        with atomic(folder / _LICENCE) as partial:
            shutil.copyfile(file, partial)


def _licence(target: str) -> tuple[dict[str, Any], Path | None]:
    """The keys of the target's card, and its own file that they link to. A link that leads nowhere is left out."""
    checkpoint = lineage(target)[0]
    try:
        header = metadata_load(checkpoint.folder / "README.md") if checkpoint.has("README.md") else None
    except (OSError, ValueError, yaml.YAMLError):  # a card that cannot be read names none
        header = None
    if not header or "license" not in header:
        return {"license": "unknown"}, None
    keys = {key: header[key] for key in ("license", "license_name") if key in header}
    if (link := str(header.get("license_link") or "")).startswith(("https://", "http://")):
        return keys | {"license_link": link}, None
    name = PurePosixPath(unquote(link.partition("#")[0]))
    with fetching(target):
        is_there = name.name and not name.is_absolute() and ".." not in name.parts and checkpoint.has(str(name))
    return (keys | {"license_link": _LICENCE}, checkpoint.folder / name) if is_there else (keys, None)


def model_card(
    place: str,
    name: str,
    method: str,
    header: Mapping[str, Any],  # the target's Hub id and licence
    command: str,
    results: Mapping[str, Any] | None,
    recipe: Mapping[str, Any] | None,
    notes: list[str],
) -> str:
    parts = [
        front_matter({**header, "tags": [*_TAGS, method]}).strip(),
        f"# A {method} drafter" + (f" for {header['base_model']}" if "base_model" in header else ""),
        f"It drafts tokens for speculative decoding, and is stored in the `{name}` format.",
        *notes,
        "## Use",
        _fenced(command),
        "To measure it on your own prompts:",
        _fenced(shlex.join(["draftsmith", "eval", place, "--data", "prompts.jsonl"])),
        "## Results",
        *(_results(results) if results else ["It has not been measured."]),
        *(["## Recipe", _fenced(yaml.safe_dump(dict(recipe), sort_keys=False).strip(), "yaml")] if recipe else []),
    ]
    return "\n\n".join(parts) + "\n"


def markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def _results(results: Mapping[str, Any]) -> list[str]:
    settings, machine, credited = results["settings"], results["environment"], results["headline"] or results
    names = {"drafter": "Draft trees", "lookup": "Prompt lookup, without this drafter", "both": "Both together"}
    groups = {names[key]: group for key, group in credited["by_proposer"].items()}
    if chain := credited["chain"]:
        groups = {f"Chain of {chain['length']}, as serving engines draft": chain} | groups

    def shown(group: Mapping[str, Any], key: str, unit: str = "") -> str:
        return with_interval(group.get(key), group.get("intervals", {}).get(key), unit)

    rows = [
        [name, str(group.get("prompts", "")), shown(group, "mean_accepted_length"), shown(group, "speedup", "×")]
        for name, group in groups.items()
    ]
    return [
        markdown_table(["Drafts", "Prompts", "Tokens per round", "Speedup"], rows),
        f"Brackets are 95% intervals over held-out prompts. Measured at temperature {settings['temperature']}, in "
        f"Draftsmith's own decoder: {machine['hardware']}, {machine['threads']} threads, {machine['dtype']}, batch "
        f"{settings['batch_size']}, and up to {settings['max_new_tokens']} new tokens in what was timed. Only the "
        "chain's tokens per round carry over to another engine or machine.",
    ]


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}{language}\n{text}\n{fence}"
