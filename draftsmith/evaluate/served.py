"""The acceptance of a drafter that an engine is serving, from vLLM's counters."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from draftsmith.data.template import ChatOptions
from draftsmith.decode.sequence import Request
from draftsmith.distill.endpoint import Endpoint, RowRefused
from draftsmith.errors import DraftsmithError
from draftsmith.progress import progress_bar

_COUNTER = re.compile(r"^vllm:spec_decode_num_(\w+?)(?:_total)?(?:\{(.*)\})? +([\d.e+]+)(?: +\d+)?$", re.MULTILINE)
_POSITION = re.compile(r'\bposition="(\d+)"')


def _counters(text: str) -> Counter[tuple[str, int]]:
    """By name and position, summed over the server's engines."""
    found: Counter[tuple[str, int]] = Counter()
    for name, labels, value in _COUNTER.findall(text):
        if not name.endswith("_created"):
            position = _POSITION.search(labels)
            found[name, int(position[1]) if position else -1] += round(float(value))
    return found


def served_acceptance(url: str, requests: Sequence[Request]) -> dict[str, Any]:
    """The prompts go as token ids, so the engine's chat template cannot change them."""
    endpoint = Endpoint(url, "", ChatOptions(), connections=1)
    try:
        endpoint.model, before = endpoint.first_model(), _counters(endpoint.metrics())
        if ("drafts", -1) not in before:
            raise DraftsmithError(
                f"{endpoint.name} has no speculative-decoding counters. Start vLLM with --speculative-config, and "
                "without --disable-log-stats."
            )
        with progress_bar("Asking the engine") as show:
            for done, request in enumerate(requests, start=1):
                endpoint.complete(request.prompt, request.sampling)
                show(done / len(requests), f"{done} prompts")
        after = _counters(endpoint.metrics())
    except RowRefused as refusal:
        raise DraftsmithError(
            f"{endpoint.name} refused a prompt with {refusal}. Check its target and context."
        ) from None
    finally:
        endpoint.close()

    rounds, drafted, accepted = (
        after[name, -1] - before[name, -1] for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    if rounds <= 0:
        raise DraftsmithError(f"{endpoint.name} drafted nothing for these prompts. Check its drafter, and try again.")
    positions = sorted(key for key in after if key[0] == "accepted_tokens_per_pos")
    return {
        "url": endpoint.name,
        "num_speculative_tokens": len(positions) or -(-drafted // rounds),
        "rounds": rounds,
        "drafted": drafted,
        "accepted": accepted,
        "mean_accepted_length": 1 + accepted / rounds,
        "acceptance_rate": accepted / drafted,
        "cumulative_acceptance": [(after[key] - before[key]) / rounds for key in positions],
    }
