"""Decoding the same cases in several ways: the same engine, dtype and prompts, interleaved in one run."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from draftsmith.decode.engine import Engine, share_memory
from draftsmith.decode.sequence import Generation, Request
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.cases import Case, Cases
from draftsmith.evaluate.replay import Recording, Replayer
from draftsmith.progress import progress_bar

PLAIN, CHAIN = "plain", "chain"
_WARM_UP_TOKENS, _FEWEST_TOKENS = 8, 16


@dataclass
class Trial:
    """`engines` holds `PLAIN`. Each `Replayer` among them replays what the engine named `recorder` wrote."""

    engines: dict[str, Engine]
    recorder: str = PLAIN
    cases: list[Case] = field(default_factory=list)
    answers: defaultdict[str, list[Generation]] = field(default_factory=lambda: defaultdict(list))

    def run(self, cases: Cases, batch_size: int, deadline: float | None = None) -> None:
        """Decode all the cases, or as many as fit before `deadline`."""
        share_memory(self.engines.values())
        first = cases.pending[0]
        brief = first.request.sampling.model_copy(update={"max_new_tokens": _WARM_UP_TOKENS})
        self._answer([replace(first.request, prompt=first.request.prompt[-16:], sampling=brief)], 0, None)

        began, batches = time.monotonic(), 0
        with progress_bar("Measuring") as show:
            while batch := cases.take(batch_size):
                batches += 1
                if not (answers := self._answer([case.request for case in batch], batches, deadline)):
                    break
                cases.answered(batch, [each.new_tokens for each in answers[PLAIN]])
                self.cases += batch
                for name, generations in answers.items():
                    self.answers[name] += generations
                done, now = len(self.cases), time.monotonic()
                late = (now - began) / max(1e-3, deadline - began) if deadline else 0
                show(max(done / (done + len(cases.pending)), late), f"{done} answers")
                if deadline and now + (now - began) / batches > deadline:
                    break

    def _answer(self, batch: Sequence[Request], turn: int, deadline: float | None) -> dict[str, list[Generation]]:
        """At the deadline, answers that are only replayed are cut short. Those that are compared are given up."""
        replayers = {name: engine for name, engine in self.engines.items() if isinstance(engine, Replayer)}
        names, answers = [name for name in self.engines if name not in replayers], {}
        # The order rotates, so that no one always runs right after the same other.
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            requests = [replace(each, keep_features=name == self.recorder and bool(replayers)) for each in batch]
            answers[name] = _decode(self.engines[name], requests, deadline, _FEWEST_TOKENS if len(names) == 1 else 0)
            if len(names) > 1 and not all(each.finish_reason for each in answers[name]):
                return {}
        if replayers:
            recordings = [Recording.of(each, self.engines[self.recorder].taps) for each in answers[self.recorder]]
            replayed = {each: each.replay(recordings) for each in set(replayers.values())}  # one may have two names
            answers |= {name: replayed[replayer] for name, replayer in replayers.items()}
            for generation in answers[self.recorder]:
                generation.features = []
        return answers


def _decode(engine: Engine, requests: Sequence[Request], deadline: float | None, fewest: int) -> list[Generation]:
    """As `Engine.run`, but it stops at the deadline once every answer has the `fewest` tokens."""
    generations = [engine.add(request) for request in requests]
    while len(engine):
        if (
            deadline
            and time.monotonic() > deadline
            and all(len(each.sources) >= fewest for each in engine.generations())
        ):
            break
        if errors := [each.error for each in engine.step() if each.error]:
            raise DraftsmithError(errors[0])
    for unfinished in engine.generations():
        engine.remove(unfinished)
    return generations
