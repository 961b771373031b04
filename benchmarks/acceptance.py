"""Greedy acceptance before and after training, on the same recorded answers.

    python -m benchmarks.acceptance runs/before runs/after --data runs/after/heldout.jsonl

"First position" is the share of rounds whose first draft token is accepted. With --everywhere a draft begins at every
token of the answers, and not only where a round would, which gives the same chance from about twice the evidence. Every
later drafter is compared with the first, and a difference resamples the same prompts for both.
"""

import torch

from benchmarks.common import accepted_length, arguments, estimates, record_answers, shown
from draftsmith.data.rows import Example
from draftsmith.decode.model_pair import load_pair
from draftsmith.evaluate.replay import Recording, Replayer
from draftsmith.heads.base import Drafter
from draftsmith.heads.batch import Batch
from draftsmith.options.decoding import Speculation
from draftsmith.options.loading import Loading

BATCH_SIZE = 48


@torch.no_grad()
def matches(drafter: Drafter, recording: Recording) -> tuple[int, int]:
    """How many of the answer's tokens are the drafter's first guess, and how many it could guess."""
    tokens, known = recording.tokens, len(recording.request.prompt) + 1  # the first comes with the prompt
    example = Example(tuple(tokens), tuple(at >= known for at in range(len(tokens))))
    prediction = drafter(
        batch := Batch.pack([example], recording.features_for(drafter.taps).to(drafter.vocabulary.device))
    )
    (anchors,) = batch.host.guesses(1, prediction.first)
    guesses = drafter.vocabulary[drafter.logits(prediction.states[0, anchors[anchors >= 0]]).argmax(dim=-1)]
    return int((guesses == batch.labels[anchors >= 0]).sum()), len(guesses)


def main() -> None:
    parser = arguments(__doc__, limit=None)
    parser.add_argument("drafters", nargs="+")
    parser.add_argument("--target")
    parser.add_argument("--chain", type=int, default=1)
    parser.add_argument("--everywhere", action="store_true")
    given = parser.parse_args()

    speculation = Speculation(num_speculative_tokens=given.chain)
    pairs = [load_pair(given.target, given.drafters[0], speculation, Loading(device=given.device))]
    target, chat = pairs[0].target, pairs[0].chat
    pairs += [load_pair(target, name, speculation, target.loading) for name in given.drafters[1:]]
    taps = sorted({tap for pair in pairs if pair.drafter for tap in pair.drafter.taps})
    recordings = record_answers(given, target, chat, taps, BATCH_SIZE)

    before = {}
    for name, pair in zip(given.drafters, pairs, strict=True):
        if given.everywhere:
            figures = {"first position": estimates([matches(pair.drafter, each) for each in recordings])}
        else:
            answers = Replayer(target, pair.drafter, pair.speculation, BATCH_SIZE).replay(recordings)
            firsts = [(sum(a.stats.accepted_by_position[:1]), sum(a.stats.drafted_by_position[:1])) for a in answers]
            figures = {"tokens per round": accepted_length(answers), "first position": estimates(firsts)}
        print(f"{name}: {len(recordings)} prompts", flush=True)
        for figure, values in figures.items():
            change = f", change {shown(values - before[figure], '+.4f')}" if before else ""
            print(f"  {figure}: {shown(values, '.4f')}{change}", flush=True)
        before = before or figures


if __name__ == "__main__":
    main()
