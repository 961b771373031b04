"""This checkout's decoder beside another's, taking turns on the same prompts, plainly and with a drafter.

    git worktree add ../before c5bb173
    python -m benchmarks.baseline runs/eagle3 ../before --data spec-bench-half.jsonl

Each checkout runs in a process of its own, through the public interface. Speeds leave out the first token.
"""

import json
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import SMALL_TARGET, arguments, estimates, first_prompts, shown
from benchmarks.tables import print_table
from draftsmith.data.chat.format import ChatFormat
from draftsmith.models.loading.checkpoint import load_tokenizer

# Answers each line of its input. `python -c` imports from the working directory first.
WORKER = """
import json, sys
from draftsmith import Decoder
target, drafter, device = sys.argv[1:]
decoder = Decoder.from_pretrained(target, drafter, device=device)
for line in sys.stdin:
    prompts, options = json.loads(line)
    stats = [each.stats for each in decoder.generate_batch(prompts, batch_size=len(prompts), **options)]
    print(json.dumps([sum(getattr(each, key) for each in stats) for key in ("tokens", "decode_seconds", "rounds")]))
    sys.stdout.flush()
"""


def ask(worker: subprocess.Popen, prompts: list[list[int]], options: dict[str, float]) -> list[float]:
    print(json.dumps([prompts, options]), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline() or sys.exit("A decoder ended early."))


def main() -> None:
    parser = arguments(__doc__, limit=24)
    parser.add_argument("drafter")
    parser.add_argument("baseline", type=Path, help="the other checkout")
    parser.add_argument("--target", default=SMALL_TARGET)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--only", choices=["plain", "speculative"], help="to hold two decoders in memory, not four")
    given = parser.parse_args()
    prompts = first_prompts(given, ChatFormat(load_tokenizer(given.target)))
    drafter = str(Path(given.drafter).resolve()) if Path(given.drafter).exists() else given.drafter
    drafters = {way: name for way, name in (("plain", "none"), ("speculative", drafter)) if given.only in (None, way)}
    options = {"max_new_tokens": given.max_new_tokens, "temperature": given.temperature, "seed": 0}

    with ExitStack() as stack:
        workers, counts = {}, defaultdict(list)
        for way, name in drafters.items():
            for side, folder in ("ours", Path(__file__).parents[1]), ("baseline", given.baseline):
                command = [sys.executable, "-c", WORKER, given.target, name, given.device]
                worker = subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
                workers[way, side] = stack.enter_context(worker)
                ask(worker, [prompts[0][-16:]] * given.batch_size, options | {"max_new_tokens": 16})
        for turn, start in enumerate(range(0, len(prompts), given.batch_size)):
            for key in sorted(workers, reverse=turn % 2 == 1):
                counts[key].append(ask(workers[key], prompts[start : start + given.batch_size], options))

    speeds = {key: estimates([(tokens, seconds) for tokens, seconds, _ in each]) for key, each in counts.items()}
    lengths = {key: estimates([(tokens, rounds) for tokens, _, rounds in each])[0] for key, each in counts.items()}
    rows = [
        [
            way,
            *(f"{speeds[way, side][0]:.1f} (τ {lengths[way, side]:.2f})" for side in ("ours", "baseline")),
            shown(speeds[way, "ours"] / speeds[way, "baseline"]),
            shown(speeds[way, "ours"] / speeds["plain", "ours"]) if way != "plain" and "plain" in drafters else "",
        ]
        for way in drafters
    ]
    print_table(["decoding", "tokens/s", "the baseline's", "ratio", "over our plain"], rows)


if __name__ == "__main__":
    main()
