"""Acceptance by context: the same prompts, asked after unrelated earlier turns that the target wrote.

    python -m benchmarks.context runs/first runs/second --data spec-bench-half.jsonl --earlier 500,2000,5000

Every drafter replays the same answers as a greedy chain. "Kept" is its τ − 1 over that without earlier turns, with an
interval that resamples the same prompts for both. A prompt is left out if its answer loops at any context.
"""

from benchmarks.common import accepted_length, arguments, prompt_rows, shown
from draftsmith.decode.model_pair import load_pair
from draftsmith.distill.store import Store
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.evaluate.contexts import Conversation
from draftsmith.evaluate.figures import loops
from draftsmith.evaluate.replay import Replayer, chain_length, greedy_chain
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.options.loading import Loading

BATCH_SIZE = 16


def main() -> None:
    parser = arguments(__doc__, limit=24)
    parser.add_argument("drafters", nargs="+")
    parser.add_argument("--earlier", default="500,2000,5000", help="the tokens of earlier turns, with commas")
    given = parser.parse_args()

    first = load_pair(None, given.drafters[0], Speculation(), Loading(device=given.device))
    target, chat, lengths = first.target, first.chat, [0, *map(int, given.earlier.split(","))]
    drafters = {name: load_pair(target, name, Speculation(), target.loading).drafter for name in given.drafters}
    taps = sorted({tap for drafter in drafters.values() for tap in drafter.taps})
    sampling, rows = Sampling(max_new_tokens=given.max_new_tokens), prompt_rows(given, chat)
    store = Store(LocalTeacher(target), keeps_features=False)
    conversation = Conversation.written(store, chat, sampling, taps, max(lengths), BATCH_SIZE)

    answers = {name: {length: [] for length in lengths} for name in drafters}
    replayers = {
        name: Replayer(target, drafter, greedy_chain(chain_length(drafter)), BATCH_SIZE)
        for name, drafter in drafters.items()
    }
    for length in lengths:
        for recordings in conversation.answers(rows, length, sampling):
            for name, replayer in replayers.items():
                answers[name][length] += replayer.replay(recordings)

    by_prompt = zip(*answers[given.drafters[0]].values(), strict=True)
    kept = [at for at, versions in enumerate(by_prompt) if not any(map(loops, versions))]
    print(f"{len(kept)} of {len(rows)} prompts have no answer that loops.")
    for name, by_length in answers.items():
        found = {length: accepted_length([own[at] for at in kept]) for length, own in by_length.items()}
        print(name)
        for length, values in found.items():
            share = f", kept {shown((values - 1) / (found[0] - 1))}" if length else ""
            print(f"  after {length:,} tokens: {shown(values)}{share}")


if __name__ == "__main__":
    main()
