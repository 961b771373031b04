"""Writing training data against transformers' batched `generate`, and training against a plain matrix product.

    python -m benchmarks.throughput --data train-prompts.jsonl

Ours also keeps the features and stores them. The training rate counts the matrix products that torch's profiler finds
in a step's forward and backward passes, over the time of whole steps, the optimiser included. The plain product
is timed before and after them, and the faster counts.
"""

import tempfile
from pathlib import Path
from statistics import harmonic_mean

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.profiler import profile

from benchmarks.common import SMALL_TARGET, arguments, logged_steps, prompt_rows
from benchmarks.stock import stock_model
from benchmarks.tables import print_table
from benchmarks.timing import matmul_rate, timed
from draftsmith import Recipe
from draftsmith.data.chat import ChatFormat
from draftsmith.decode.engine import Engine
from draftsmith.distill.generator import DataGenerator
from draftsmith.distill.jobs import run_jobs
from draftsmith.distill.store import Store
from draftsmith.heads.batch import Batch
from draftsmith.models.loading import Target, load_target
from draftsmith.options.loading import Loading
from draftsmith.train.corpus import Corpus
from draftsmith.train.loop import Loop
from draftsmith.train.ranks import Ranks
from draftsmith.train.trainee import Trainee

STEPS, SIDE = 12, 2048


def stock_answers(target: Target, prompts: list[list[int]], length: int, batch_size: int) -> int:
    """Returns how many tokens were written, padding left out. Prompts of like length share a batch."""
    model, written, prompts = stock_model(target), 0, sorted(prompts, key=len)
    for start in range(0, len(prompts), batch_size):
        batch = [torch.tensor(prompt, device=model.device) for prompt in prompts[start : start + batch_size]]
        ids = pad_sequence(batch, batch_first=True, padding_value=-1, padding_side="left")  # Llama has no padding token
        options = {"attention_mask": (ids >= 0).long(), "max_new_tokens": length, "do_sample": False}
        for answer in model.generate(ids.clamp_min(0), **options)[:, ids.shape[1] :].tolist():
            written += next((at + 1 for at, token in enumerate(answer) if token in target.eos_ids), len(answer))
    return written


def main() -> None:
    parser = arguments(__doc__, limit=64)
    parser.add_argument("--target", default=SMALL_TARGET)
    parser.add_argument("--method", default=Recipe.model_fields["method"].default)
    parser.add_argument("--optimizer")
    given = parser.parse_args()
    target = load_target(given.target, Loading(device=given.device))
    chat, device = ChatFormat(target.tokenizer), target.lm.device
    rows = prompt_rows(given, chat)
    keys = {"target": given.target, "method": given.method, "data.max_new_tokens": given.max_new_tokens}
    recipe = Recipe.load(None, keys | {"train.steps": STEPS, "train.optimizer": given.optimizer})
    trainee, batch_size = Trainee(recipe, target), recipe.data.batch_size

    with tempfile.TemporaryDirectory() as name:
        folder, taps = Path(name), trainee.drafter.taps
        generator = DataGenerator(store := Store(target, name), chat, recipe.answering, recipe.data.max_length, taps)
        engine = Engine(target, slots=batch_size, taps=taps)
        examples, our_seconds = timed(
            lambda: [example for each in run_jobs(engine, map(generator.answer, rows)) for example in each], device
        )
        prompts = [list(example.tokens[: example.mask.index(True)]) for example in examples]
        written, their_seconds = timed(lambda: stock_answers(target, prompts, given.max_new_tokens, batch_size), device)
        ours, theirs = sum(sum(example.mask) for example in examples) / our_seconds, written / their_seconds
        print_table(
            ["answer tokens/s", "transformers", "ratio"], [[f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]]
        )

        some = examples[:16]
        with profile(with_flops=True) as profiler, trainee.autocast():
            trainee(Batch.pack(some, store.features(some, taps), trainee.drafter.anchor_share), step=0).backward()
        trainee.zero_grad()
        operations = sum(event.flops for event in profiler.key_averages() if event.key.endswith("mm"))
        per_token = operations / sum(len(example.tokens) for example in some)
        Corpus.write(folder / "corpus", some, some[:1])
        with trainee.autocast():
            dtype = torch.bfloat16 if torch.is_autocast_enabled(device.type) else torch.float32
        before = matmul_rate(SIDE, dtype, device)
        Loop(trainee, Corpus(folder / "corpus"), store, Ranks(), folder).run()
        rate = harmonic_mean(step["tokens_per_second"] for step in logged_steps(folder)[2:])
        peak = max(before, matmul_rate(SIDE, dtype, device))
        row = [f"{rate:,.0f}", f"{rate * per_token / 1e9:,.0f}", f"{peak / 1e9:,.0f}", f"{rate * per_token / peak:.0%}"]
        print_table(["training tokens/s", "GFLOP/s", "of a matrix product", "share"], [row])


if __name__ == "__main__":
    main()
