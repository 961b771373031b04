"""Fixed draft sizes, interleaved with plain decoding and the controller.

    python -m benchmarks.sizes runs/eagle3 --data spec-bench-half.jsonl

The first table has trees with lookup. The second has chains, beside what the cost model predicts from the inputs that
one ordinary evaluation records. `--trees` with no size compares the controller with plain decoding alone.
"""

from benchmarks.common import accepted_length, arguments, prompt_rows, shown, speed
from benchmarks.tables import print_table
from draftsmith.decode.engine import Engine
from draftsmith.decode.model_pair import load_pair
from draftsmith.evaluate.cases import Cases
from draftsmith.evaluate.prediction.cost_model import CostModel
from draftsmith.evaluate.results import Evaluation
from draftsmith.evaluate.trial import PLAIN, Trial
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.options.loading import Loading


def main() -> None:
    parser = arguments(__doc__, limit=12)
    parser.add_argument("drafter")
    parser.add_argument("--target")
    parser.add_argument("--trees", type=int, nargs="*", default=[2, 3, 5, 8, 11])
    parser.add_argument("--chains", type=int, nargs="*", default=[1, 2, 3, 4, 5, 6])
    parser.add_argument("--results", help="the results.json to predict chains from; without it they are left out")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--batch-size", type=int, default=1)
    given = parser.parse_args()
    pair = load_pair(given.target, given.drafter, Speculation(), Loading(device=given.device))
    target, chains = pair.target, given.chains if given.results else []

    trees = {"controller": Speculation()} | {f"tree of {size}": Speculation(tree_size=size) for size in given.trees}
    settings = trees | {f"chain of {length}": Speculation(num_speculative_tokens=length) for length in chains}
    engines = {name: Engine(target, pair.drafter, drafts, given.batch_size) for name, drafts in settings.items()}
    trial = Trial({PLAIN: Engine(target, slots=given.batch_size), **engines})
    sampling = Sampling(max_new_tokens=given.max_new_tokens, temperature=given.temperature, seed=0)
    trial.run(Cases(target, pair.chat, prompt_rows(given, pair.chat), sampling, 1), given.batch_size)
    speeds = {name: speed(answers) for name, answers in trial.answers.items()}
    speedups = {name: rate / speeds[PLAIN] for name, rate in speeds.items()}

    rows = [
        [
            name,
            f"{accepted_length(trial.answers[name])[0]:.2f}",
            f"{speeds[name][0]:.1f}",
            shown(speedups[name]),
            shown(speedups["controller"] / speedups[name]),
        ]
        for name in trees
    ]
    print_table(["drafts", "τ", "tokens/s", "speedup", "controller / this"], rows)
    if chains:
        model = CostModel.measured(Evaluation.load(given.results))
        pairs = [(length, 1 / model.time_per_token(length), speedups[f"chain of {length}"]) for length in chains]
        rows = [
            [length, f"{predicted:.2f}", shown(found), f"{predicted / found[0] - 1:+.0%}"]
            for length, predicted, found in pairs
        ]
        print_table(["K", "predicted", "measured", "error"], rows)


if __name__ == "__main__":
    main()
