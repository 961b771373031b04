"""One vLLM server that extracts hidden states. Every reply is checked against its request."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from draftsmith.data.chat.template import ChatOptions
from draftsmith.data.images.processor import Processor
from draftsmith.data.images.tokens import has_images, with_placeholders
from draftsmith.distill.endpoint import Endpoint, RowRefused
from draftsmith.distill.served.launch import declared_layers
from draftsmith.distill.served.shared_folder import BadServer, SharedFolder

_CONNECTIONS = 4096
# A reply may take this long, with a busy server's queue and its slowest decoding.
_QUEUE_SECONDS, _TOKEN_SECONDS = 600.0, 0.5


@dataclass(frozen=True)
class Question:
    prompt: Sequence[int]
    max_tokens: int = 1
    settings: Mapping[str, Any] = field(default_factory=dict)  # These are sampling settings, under vLLM's names.
    with_answer: bool = False  # The states then cover the answer too, except for its last token.


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    states: dict[int, Tensor]  # By layer, each [tokens, width]. They are the layers' inputs, before any norm.
    logprobs: list[dict[int, float]]  # If they were asked for, these are the likeliest tokens at each step.


class _Logprobs(BaseModel):
    top_logprobs: list[dict[str, float]]


class _Choice(BaseModel):
    token_ids: list[int] = Field(min_length=1)
    logprobs: _Logprobs | None = None


class _Transfer(BaseModel):
    hidden_states_path: str


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    kv_transfer_params: _Transfer


def writes_hidden_states(url: str, folder: Path, is_likely: bool) -> bool:
    """Tell a teacher from a server that speculates. If that `is_likely`, and its names do not say, ask for a token."""
    with closing(Endpoint(url, "", ChatOptions(), 1)) as endpoint:
        names = [model["id"] for model in endpoint.models()]
        if (declared := declared_layers(names)) or not is_likely:
            return bool(declared)
        endpoint.model = names[0]
        with closing(SharedFolder(folder)) as shared, shared.request() as name:
            try:
                reply = endpoint.completion([0], 1, {"request_id": name, "return_token_ids": True})
                file = _Completion.model_validate_json(reply.content).kv_transfer_params.hidden_states_path
            except (RowRefused, ValidationError):
                return False
            with suppress(BadServer):  # The teacher's own checks report that.
                shared.take(file)
            return True


class Server:
    """`layers` are those that the run needs, in ascending order. The last is the target's number of layers."""

    def __init__(
        self, url: str, folder: SharedFolder, layers: Sequence[int], width: int, processor: Processor | None = None
    ) -> None:
        self.endpoint = Endpoint(url, "", ChatOptions(), _CONNECTIONS, retries=0)
        self.endpoint.processor = processor
        self.name, self.folder, self.layers, self.width = self.endpoint.name, folder, tuple(layers), width
        self.declared: tuple[int, ...] | None = None  # These are the layers that the server says it writes.
        self.context_length: int | None = None

    def introduce(self) -> None:
        """Ask what the server calls its model, how long a context it takes, and which layers it says it writes."""
        models = self.endpoint.models()
        self.endpoint.model = models[0]["id"]
        self.context_length = length if isinstance(length := models[0].get("max_model_len"), int) else None
        self.declared = declared_layers(model["id"] for model in models)
        if self.declared and not set(self.layers) <= set(self.declared):
            raise BadServer(f"writes the layers {list(self.declared)}, and this run needs {list(self.layers)}")

    def ask(self, question: Question) -> Reply:
        settings = {**question.settings, "return_token_ids": True, "return_tokens_as_token_ids": True}
        if question.with_answer:
            settings["kv_transfer_params"] = {"include_output_tokens": True}
        seconds = _QUEUE_SECONDS + _TOKEN_SECONDS * question.max_tokens
        with self.folder.request() as name:
            settings["request_id"] = name
            response = self.endpoint.completion(question.prompt, question.max_tokens, settings, seconds)
            try:
                completion = _Completion.model_validate_json(response.content)
            except ValidationError as error:
                lacks_states = any("kv_transfer_params" in problem["loc"] for problem in error.errors())
                raise BadServer(f"returns no {'hidden states' if lacks_states else 'token ids'}") from None
            tensors = self.folder.take(completion.kv_transfer_params.hidden_states_path)

        choice = completion.choices[0]
        read = [*with_placeholders(question.prompt), *(choice.token_ids[:-1] if question.with_answer else ())]
        if "token_ids" not in tensors or tensors["token_ids"].tolist() != read:
            cause = ", so its --mm-processor-kwargs may differ from chat.image_args" * has_images(question.prompt)
            raise BadServer(f"wrote hidden states for other tokens than those of the request{cause}")
        steps = choice.logprobs.top_logprobs if choice.logprobs else []
        logprobs = [
            {int(key.partition(":")[2]): step[key] for key in step if key.startswith("token_id:")} for step in steps
        ]
        return Reply(
            choice.token_ids, self._by_layer(tensors.get("hidden_states", torch.empty(0)), len(read)), logprobs
        )

    def _by_layer(self, states: Tensor, tokens: int) -> dict[int, Tensor]:
        """A file holds its layers in ascending order, and does not say which they are."""
        if states.ndim != 3 or not states.is_floating_point() or (len(states), states.shape[2]) != (tokens, self.width):
            raise BadServer(
                f"wrote states of the shape {list(states.shape)} for {tokens} tokens, and the target's width is "
                f"{self.width}, so it serves another model"
            )
        if len(self.layers) == 1 and not self.declared:  # Only the last state is needed, whatever comes before it.
            states = states[:, -1:]
        written = self.declared or self.layers
        if states.shape[1] != len(written):
            raise BadServer(f"writes {states.shape[1]} layers, and not the {len(written)} layers {list(written)}")
        return {layer: states[:, written.index(layer)] for layer in self.layers}
