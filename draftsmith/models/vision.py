"""A target's image encoder, and what images add to a pass of its language model.

The stock multimodal model runs on each image alone, up to the point where it calls its language model. What it passes
there is all that we need: the image's embeddings, its positions, and whether its tokens see each other. So a family
needs no code here, and one that passes anything else is refused.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from draftsmith.data.images.processor import Processor
from draftsmith.data.images.tokens import ImageSpan, Occurrence, occurrences
from draftsmith.errors import DraftsmithError, UnsupportedModel
from draftsmith.models.loading.multimodal import backbone_of

_UNDERSTOOD = {"inputs_embeds", "position_ids", "attention_mask", "visual_pos_masks", "deepstack_visual_embeds"}
_UNDERSTOOD |= {"cache_position", "token_type_ids", "mm_token_type_ids"}  # These only pass through.
_REMEMBERED_SHIFTS = 1 << 16


@dataclass(frozen=True)
class ImageInputs:
    """What images add to one pass over a packed row."""

    rows: Tensor  # [image tokens]: their places in the row
    embeddings: Tensor  # [image tokens, width]
    deepstack: Tensor  # [layers, image tokens, width]: Qwen3-VL adds these to the outputs of its first layers.
    offsets: Tensor | None  # [3, tokens]: with M-RoPE, each token's time, row and column, less its plain position
    ahead: Tensor | None  # [tokens]: how many later tokens each sees, where an image's tokens all see each other

    def to(self, device: torch.device | str) -> "ImageInputs":
        return replace(self, **{name: part.to(device) for name, part in vars(self).items() if part is not None})


@dataclass(frozen=True)
class _Encoded:
    embeddings: Tensor  # [span's tokens, width]
    deepstack: Tensor  # [layers, span's tokens, width]
    offsets: Tensor  # [3, span's tokens]
    is_bidirectional: bool


class EncoderRefused(UnsupportedModel):
    """The target's images cannot be encoded. Its text is not affected."""


class _Reached(Exception):
    """The stock model has called its language model, with the keywords in `args[0]`."""


class Vision:
    """`load` returns the stock model with its towers. It is called only when the first image comes."""

    def __init__(self, name: str, processor: Processor, load: Callable[[], Any], has_mrope: bool) -> None:
        self.name, self.processor, self._load, self.has_mrope = name, processor, load, has_mrope
        self._shifts: dict[str, int] = {}  # by a span's name, so that a cached prefix needs no encoder

    @cached_property
    def model(self) -> Any:
        def stop(_: Any, __: Any, keywords: dict[str, Any]) -> NoReturn:
            raise _Reached(keywords)

        try:
            with torch.inference_mode(False):
                model = self._load().eval().requires_grad_(False)
        except DraftsmithError as error:
            raise EncoderRefused(f"The image encoder cannot be loaded. {error}") from error
        backbone_of(model).register_forward_pre_hook(stop, with_kwargs=True)
        return model

    def warm_up(self, tokens: Sequence[int]) -> None:
        """Load the encoder and run it once, so that no measurement includes that."""
        self._encode(occurrences(tokens)[0].span)

    def shift(self, tokens: Sequence[int]) -> int:
        """With M-RoPE an image takes fewer positions than tokens. Return by how much these tokens' images move text."""
        ended = [found.span for found in occurrences(tokens) if found.indices.stop == found.span.length]
        return sum(map(self._shift, ended)) if self.has_mrope else 0

    def inputs(self, sequences: Sequence[Sequence[int]], starts: Sequence[int], like: Tensor) -> ImageInputs:
        """Encode the images of a row that has each of the `sequences` from its start on. `like` is an embedding."""
        total, done = sum(map(len, sequences)) - sum(starts), 0
        offsets, ahead = torch.zeros(3, total, dtype=torch.long), torch.zeros(total, dtype=torch.long)
        rows, embeddings, deepstack = list[int](), [like[:0]], list[Tensor]()
        for tokens, start in zip(sequences, starts, strict=True):
            end = done + len(tokens) - start
            offsets[:, done:end] = self.shift(tokens[:start])
            for found in occurrences(tokens[start:]):
                encoded, places = self._encode(found.span), [done + place for place in found.places]
                rows += places
                embeddings.append(encoded.embeddings[found.indices].to(like))
                deepstack.append(encoded.deepstack[:, found.indices].to(like))
                offsets[:, places] += encoded.offsets[:, found.indices]
                offsets[:, places[-1] + 1 : end] += self._shift(found.span)
                if encoded.is_bidirectional:
                    ahead[places] = _to_end_of_run(found)
            done = end
        return ImageInputs(
            torch.tensor(rows, dtype=torch.long),
            torch.cat(embeddings),
            torch.cat(deepstack, dim=1) if deepstack else like[:0, None],
            offsets if self.has_mrope else None,
            ahead if ahead.any() else None,
        ).to(like.device)

    def _shift(self, span: ImageSpan) -> int:
        if span.name not in self._shifts:
            self._encode(span)
        return self._shifts[span.name]

    @torch.no_grad()
    def _encode(self, span: ImageSpan) -> _Encoded:
        embedding = self.model.get_input_embeddings()
        given = self.processor.inputs(span.image, span.arguments).to(embedding.weight.device, embedding.weight.dtype)
        tokens, passed = given["input_ids"][0], self._passed_on(given)
        in_image, embedded = tokens == span.placeholder, passed["inputs_embeds"][0]
        if not torch.equal(embedded[~in_image], embedding(tokens[~in_image])):
            raise self._refusal("changes the embeddings of the text around an image")
        offsets = torch.zeros(3, len(tokens), dtype=torch.long)
        if (positions := passed.get("position_ids")) is not None:
            offsets += positions.reshape(-1, len(tokens))[-3:].cpu() - torch.arange(len(tokens))
        if offsets.any() and not self.has_mrope:
            raise self._refusal("gives an image positions of its own")
        if len(self._shifts) >= _REMEMBERED_SHIFTS:
            del self._shifts[next(iter(self._shifts))]
        self._shifts[span.name] = int(offsets[0, -1])
        further = passed.get("deepstack_visual_embeds")
        deepstack = torch.stack(list(further)) if further else embedded.new_zeros(0, span.length, embedded.shape[1])
        is_bidirectional = _sees_the_next(passed.get("attention_mask"), int(in_image.int().argmax()))
        return _Encoded(embedded[in_image], deepstack, offsets[:, in_image.cpu()], is_bidirectional)

    def _passed_on(self, given: Any) -> dict[str, Any]:
        passed: dict[str, Any] = {}
        try:
            self.model(**given, use_cache=False)
        except _Reached as reached:
            passed = {key: value for key, value in reached.args[0].items() if value is not None}
        tensors = {key for key, value in passed.items() if isinstance(value, Tensor | list | tuple)}
        if unknown := sorted(tensors - _UNDERSTOOD):
            raise self._refusal(f"passes {unknown[0]} to its language model")
        if "inputs_embeds" not in passed:
            raise self._refusal("does not give its language model an image as embeddings")
        return passed

    def _refusal(self, habit: str) -> EncoderRefused:
        return EncoderRefused(
            f"{self.name} {habit}, so its images cannot run here. Leave them out, or train with --endpoint."
        )


def _sees_the_next(masks: Any, place: int) -> bool:
    """Whether a token sees the one after it, in the masks that a stock model has prepared. Most prepare none."""
    mask = masks.get("full_attention") if isinstance(masks, dict) else masks
    if not (isinstance(mask, Tensor) and mask.ndim == 4):
        return False
    entry = mask[0, 0, place, place + 1]
    return bool(entry if mask.dtype == torch.bool else entry == 0)


def _to_end_of_run(found: Occurrence) -> Tensor:
    """[its tokens]: how many follow each without text in between. Crops of one image do not see each other."""
    places = torch.tensor(found.places)
    ends = places[torch.cat([places.diff() > 1, torch.tensor([True])])]
    return ends[torch.searchsorted(ends, places)] - places
