"""Finding the turns in text that a chat template has rendered."""

from dataclasses import dataclass
from typing import Self

from draftsmith.data.chat.template import ANSWER, PROBE, QUESTION, ChatTemplate
from draftsmith.data.readers.encoding import Encoder
from draftsmith.data.rows import shared_length


@dataclass(frozen=True)
class Landmarks:
    header: list[int]  # the tokens between a user's text and any answer, starting with the end of the user's turn
    prefill: list[int]  # the tokens that a prompt has after the header, such as the opening of reasoning
    stops: frozenset[int]
    closing: list[int]  # the token that ends an earlier answer, if that is not a stop token

    @classmethod
    def of(cls, template: ChatTemplate, encode: Encoder) -> Self:
        question = QUESTION | {"content": PROBE}
        asked = encode(template.probe(question, ask=True).rpartition(PROBE)[2].lstrip())
        answered = template.probe(question, ANSWER | {"content": "The"}, QUESTION, ask=True).rpartition(PROBE)[2]
        shared = shared_length(asked, encode(answered.lstrip()))
        stops = frozenset(encode(template.stop + template.call_stop)) if template.stop else frozenset()
        closing = template.leading_markers(template.after_earlier_answer)
        return cls(
            asked[:shared], asked[shared:], stops, [] if template.stop in closing else encode("".join(closing[:1]))
        )

    def mask(self, tokens: list[int]) -> tuple[bool, ...]:
        """Mark the answers' tokens. Within one answer, gpt-oss ends each channel like a turn and repeats the header."""

        def has(part: list[int], start: int) -> bool:
            return start >= 0 and tokens[start : start + len(part)] == part

        mask, begins = [], None
        for index, token in enumerate(tokens):
            if begins is None and has(self.header, index - len(self.header)):
                begins = index + len(self.prefill) * has(self.prefill, index)
            mask.append(begins is not None and index >= begins)
            if token in self.stops or ([token] == self.closing and not has(self.header, index)):
                begins = None
        return tuple(mask)
