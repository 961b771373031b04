"""Decoding the same cases in several ways: the same engine, dtype and prompts, interleaved in one run."""

import gc
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from draftsmith.data.images.tokens import has_images, with_placeholders
from draftsmith.decode.engine import Engine, share_memory
from draftsmith.decode.sequence import Generation, Request
from draftsmith.distill.teacher import Writer
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.cases import Case, Cases
from draftsmith.evaluate.prediction.stopping import Drafts
from draftsmith.evaluate.replay import Recording, Replayer
from draftsmith.options.decoding import Speculation
from draftsmith.progress import progress_bar

PLAIN, CHAIN, SAMPLED = "plain", "chain", "sampled chain"
CHAINS = CHAIN, SAMPLED  # These are replayed as serving engines would draft.
_WARM_UP_TOKENS, _FEWEST_TOKENS = 8, 16


@dataclass(frozen=True)
class Setup:
    """How an engine decoded."""

    speculation: Speculation
    lookup: bool
    execution: str
    replayed: bool
    longest: int | None  # of its drafter's drafts

    @classmethod
    def of(cls, engine: Engine) -> Self:
        longest = engine.drafter.max_depth if engine.drafter else None
        return cls(engine.speculation, engine.limits.lookup, engine.execution, isinstance(engine, Replayer), longest)


@dataclass
class Trial:
    """`engines` holds `PLAIN`. Each `Replayer` among them replays what the engine named `recorder` wrote."""

    engines: Mapping[str, Writer]
    recorder: str = PLAIN
    setups: dict[str, Setup] = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)
    answers: defaultdict[str, list[Generation]] = field(default_factory=lambda: defaultdict(list))
    skipped: dict[str, Any] = field(default_factory=dict)  # as in results
    drafts: dict[Generation, Drafts] = field(default_factory=dict)  # of the replayed chains

    def run(self, cases: Cases, batch_size: int, deadline: float | None = None) -> None:
        """Decode all the cases, or as many as fit before `deadline`. Then let go of the engines and their KV pools."""
        local = {name: engine for name, engine in self.engines.items() if isinstance(engine, Engine)}
        share_memory(local.values())
        first = next((case for case in cases.pending if has_images(case.request.prompt)), cases.pending[0])
        self.skipped, vision = cases.skipped, self.engines[PLAIN].target.lm.vision
        if vision and PLAIN in local and has_images(first.request.prompt):
            vision.warm_up(first.request.prompt)
        brief = first.request.sampling.model_copy(update={"max_new_tokens": _WARM_UP_TOKENS})
        self._answer(
            [replace(first.request, prompt=with_placeholders(first.request.prompt[-16:]), sampling=brief)], 0, None
        )

        began, batches = time.monotonic(), 0
        with progress_bar("Measuring") as show:
            while batch := cases.take(batch_size):
                batches += 1
                kept, answers = self._answer([case.request for case in batch], batches, deadline)
                if not (batch := [batch[at] for at in kept]):
                    break
                cases.answered(batch, [answer.new_tokens for answer in answers[PLAIN]])
                self.cases += batch
                for name, generations in answers.items():
                    self.answers[name] += generations
                done, now = len(self.cases), time.monotonic()
                late = (now - began) / max(1e-3, deadline - began) if deadline else 0
                show(max(done / (done + len(cases.pending)), late), f"{done} answers")
                # A further batch of an untimed trial cannot be given up, and needs at least its prefill.
                if deadline and now + (now - began) / batches * self._only_replays > deadline:
                    break
        self.setups = {name: Setup.of(engine) for name, engine in local.items()}
        del local
        on_gpu, self.engines = self.engines[PLAIN].target.lm.device.type == "cuda", {}
        if on_gpu:
            gc.collect()

    @property
    def _only_replays(self) -> bool:
        """Whether one engine decodes, and the others replay its answers."""
        return sum(isinstance(engine, Replayer) for engine in self.engines.values()) == len(self.engines) - 1 > 0

    def _answer(
        self, batch: Sequence[Request], turn: int, deadline: float | None
    ) -> tuple[Sequence[int], dict[str, list[Generation]]]:
        """Which of the requests were answered, and each engine's answers to those.

        At the deadline, answers that are only replayed are cut short. Those that are compared are given up.
        """
        replayers = {name: engine for name, engine in self.engines.items() if isinstance(engine, Replayer)}
        names, answers = [name for name in self.engines if name not in replayers], {}
        kept: Sequence[int] = range(len(batch))
        cuts = self._only_replays
        # The order rotates, so that no one always runs right after the same other.
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            requests = [replace(request, keep_features=name == self.recorder and bool(replayers)) for request in batch]
            found = decode_until(self.engines[name], requests, deadline, _FEWEST_TOKENS if cuts else 0)
            kept = [at for at, answer in enumerate(found) if answer.finish_reason or (cuts and is_replayable(answer))]
            if not kept or (len(kept) < len(batch) and not cuts):
                return [], {}
            answers[name] = [found[at] for at in kept]
        if replayers:
            recordings = [Recording.of(answer, self.engines[self.recorder].taps) for answer in answers[self.recorder]]
            distinct = set(replayers.values())  # One may have two names.
            replayed = {replayer: replayer.replay(recordings) for replayer in distinct}
            answers |= {name: replayed[replayer] for name, replayer in replayers.items()}
            for replayer in replayed:
                self.drafts |= replayer.drafts
            for generation in answers[self.recorder]:
                generation.features = []
        return kept, answers


def is_replayable(answer: Generation) -> bool:
    """In a full KV pool it may not have begun, or be waiting to be computed again."""
    return bool(answer.sources) and sum(map(len, answer.features)) == len(answer.tokens) - 1


def decode_until(
    engine: Writer, requests: Sequence[Request], deadline: float | None, fewest: int = 0
) -> list[Generation]:
    """As `Engine.run`, but it stops at the deadline once every running answer has the `fewest` tokens."""
    generations = [engine.add(request) for request in requests]
    while len(engine):
        if errors := [generation.error for generation in engine.step() if generation.error]:
            raise DraftsmithError(errors[0])
        late = deadline and time.monotonic() > deadline
        running = engine.scheduler.running if isinstance(engine, Engine) else ()  # A server's answers come whole.
        if late and all(len(generation.sources) >= fewest for generation in running):
            break
    for unfinished in engine.generations():
        engine.remove(unfinished)
    return generations
