"""The command that starts vLLM as a teacher."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from draftsmith.errors import DraftsmithError
from draftsmith.models.loading.target import Target

# vLLM never says which layers it writes, so the command gives the model a second name that does.
_ALIAS = "hidden-states-of-layers"
_USUAL_PORT = 8000


def declared_layers(names: Iterable[str]) -> tuple[int, ...] | None:
    """Return the layers that one of a server's model names declares."""
    matches = (re.fullmatch(rf"{_ALIAS}((?:-\d+)+)", name) for name in names)
    return next((tuple(map(int, match[1].split("-")[1:])) for match in matches if match), None)


@dataclass(frozen=True)
class Launch:
    """What a run needs of its servers."""

    target: Target
    taps: Sequence[int]
    folder: Path
    longest: int | None = None  # This is the length of a run's longest example.
    answer_tokens: int = 0  # The command leaves room for this many more, since measuring does not cut answers.
    gpus: int = 1  # One server needs this many.
    image_args: Mapping[str, Any] = field(default_factory=dict)

    @property
    def layers(self) -> list[int]:
        """The taps and the last state, from which the target's distribution is rebuilt."""
        return sorted({*self.taps, self.target.identity.num_layers})

    def command(self, url: str | None = None) -> str:
        identity, lm = self.target.identity, self.target.lm
        speculation = {
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": self.layers}},
        }
        transfer = {
            "kv_connector": "ExampleHiddenStatesConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"shared_storage_path": str(self.folder)},
        }
        port = (urlsplit(url).port if url else None) or _USUAL_PORT
        words: list[object] = [
            "vllm",
            "serve",
            identity.id,
            *["--revision", identity.revision] * bool(identity.revision),
        ]
        words += ["--trust-remote-code"] * self.target.loading.trust_remote_code
        words += ["--port", port] * (port != _USUAL_PORT)
        if self.longest:
            words += ["--max-model-len", min(self.longest + self.answer_tokens, lm.context_length or 2**31)]
        words += ["--tensor-parallel-size", self.gpus] * (self.gpus > 1)
        words += ["--enable-scale-out"] * bool(self.target.processor)  # This opens the route that takes images.
        words += ["--mm-processor-kwargs", json.dumps(self.image_args)] * bool(self.image_args)
        words += ["--served-model-name", identity.id, "-".join(map(str, [_ALIAS, *self.layers]))]
        words += ["--speculative-config", json.dumps(speculation), "--kv-transfer-config", json.dumps(transfer)]
        return shlex.join(map(str, words))

    def refusal(self, url: str, problem: object) -> DraftsmithError:
        return DraftsmithError(f"{url} {problem}. This run needs a server started so:\n{self.command(url)}")
