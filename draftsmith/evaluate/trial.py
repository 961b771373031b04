"""Decoding the same cases in several ways: the same engine, dtype and prompts, interleaved in one run."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from draftsmith.decode.engine import Engine, share_memory
from draftsmith.decode.sequence import Generation
from draftsmith.evaluate.cases import Case, Cases
from draftsmith.evaluate.replay import Recording, Replayer
from draftsmith.progress import progress_bar

PLAIN = "plain"
_WARM_UP_TOKENS = 8


@dataclass
class Trial:
    """`engines` holds `PLAIN`. Each `Replayer` among them replays what the engine named `recorder` wrote."""

    engines: dict[str, Engine]
    recorder: str = PLAIN
    cases: list[Case] = field(default_factory=list)
    answers: defaultdict[str, list[Generation]] = field(default_factory=lambda: defaultdict(list))

    def run(self, cases: Cases, batch_size: int, deadline: float | None = None) -> None:
        """Decode all the cases, or as many batches as fit before `deadline`."""
        share_memory(self.engines.values())
        first = cases.pending[0]
        brief = first.request.sampling.model_copy(update={"max_new_tokens": _WARM_UP_TOKENS})
        self._answer(
            [replace(first, request=replace(first.request, prompt=first.request.prompt[-16:], sampling=brief))], 0
        )

        began, batches = time.monotonic(), 0
        with progress_bar("Measuring") as show:
            while batch := cases.take(batch_size):
                batches += 1
                answers = self._answer(batch, batches)
                cases.answered(batch, [each.new_tokens for each in answers[PLAIN]])
                self.cases += batch
                for name, generations in answers.items():
                    self.answers[name] += generations
                done, now = len(self.cases), time.monotonic()
                late = (now - began) / (deadline - began) if deadline else 0
                show(max(done / (done + len(cases.pending)), late), f"{done} answers")
                if deadline and now + (now - began) / batches > deadline:
                    break

    def _answer(self, batch: Sequence[Case], turn: int) -> dict[str, list[Generation]]:
        replayers = {name: engine for name, engine in self.engines.items() if isinstance(engine, Replayer)}
        names, answers = [name for name in self.engines if name not in replayers], {}
        # The order rotates, so that no one always runs right after the same other.
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            keep = name == self.recorder and bool(replayers)
            answers[name] = self.engines[name].run([replace(case.request, keep_features=keep) for case in batch])
        if replayers:
            recordings = [Recording.of(each, self.engines[self.recorder].taps) for each in answers[self.recorder]]
            answers |= {name: replayer.replay(recordings) for name, replayer in replayers.items()}
            for generation in answers[self.recorder]:
                generation.features = []
        return answers
