"""Writing training data and training, each as a share of the machine's best rate for a plain matrix product.

    python -m benchmarks.throughput --data train-prompts.jsonl --target HuggingFaceTB/SmolLM2-1.7B-Instruct

Both use the settings that a run would choose. Writing counts two operations for each weight that a token passes, over
the time of all its work, from the first prefill until there is no prompt left to fill the batch with. Training counts
the matrix products of the forward and backward passes, over the time of whole steps. Attention and the optimiser count
as time, but not as operations. The plain product is timed in each precision before, between and after them.
"""

import tempfile
from pathlib import Path
from statistics import harmonic_mean

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.common import SMALL_TARGET, arguments, logged_steps, prompt_rows
from benchmarks.stock import stock_model
from benchmarks.tables import print_table
from draftsmith import Recipe
from draftsmith.allocator import reuse_freed_memory
from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.rows import Row
from draftsmith.decode.engine import Engine
from draftsmith.distill.generator import DataGenerator
from draftsmith.distill.jobs import run_jobs
from draftsmith.distill.store import Store
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.doctor.timing import matmul_rate, timed
from draftsmith.models.fast_paths.arithmetic import fast_float32, prefers_bfloat16
from draftsmith.models.footprint import active_weights
from draftsmith.models.loading.target import Target
from draftsmith.pipeline.planning.defaults import choose_defaults
from draftsmith.pipeline.run.targets import Targets, teaching_defaults
from draftsmith.train.batches.corpus import Corpus
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.loop import Loop
from draftsmith.train.trainee import Trainee
from draftsmith.train.trial import Arithmetic

STEPS, SIDE = 8, 2048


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


def best_rate(device: torch.device) -> float:
    """FLOP/s of the fastest of the types, and of the libraries, that a run might use."""
    with fast_float32(device, SIDE):
        rates = [matmul_rate(SIDE, torch.float32, device)]
    if prefers_bfloat16(device, SIDE):
        rates.append(matmul_rate(SIDE, torch.bfloat16, device))
    return max(rates)


def write(
    generator: DataGenerator, rows: list[Row], slots: int, taps: tuple[int, ...]
) -> tuple[list, int, float, float]:
    """The examples, and the answer tokens, operations and seconds until the batch could no longer be filled."""
    lm, engine = generator.target.lm, Engine(generator.target, slots=slots, taps=taps)
    passed, generations, examples, add = [], [], [], engine.add
    engine.add = lambda request: generations.append(add(request)) or generations[-1]

    def work() -> None:
        for finished, written in enumerate(run_jobs(engine, map(generator.answer, rows)), start=1):
            examples.extend(written)
            if finished + slots > len(rows):
                return

    with lm.register_forward_pre_hook(lambda _, given: passed.append(len(given[0]))):
        _, seconds = timed(work, lm.device)
    answered = sum(len(generation.new_tokens) for generation in generations)
    operations = 2 * (sum(passed) * active_weights(lm) + answered * lm.vocab_size * lm.width)
    return examples, answered, operations, seconds


def main() -> None:
    parser = arguments(__doc__, limit=96)
    parser.add_argument("--target", default=SMALL_TARGET)
    parser.add_argument("--method", default=Recipe.model_fields["method"].default)
    parser.add_argument("--optimizer")
    parser.add_argument("--stock", action="store_true", help="also write with transformers' batched generate")
    given = parser.parse_args()
    reuse_freed_memory()  # as `draftsmith train` does
    keys = {"target": given.target, "method": given.method, "data.max_new_tokens": given.max_new_tokens}
    keys |= {"loading.device": given.device, "train.steps": STEPS, "train.optimizer": given.optimizer}
    recipe = Recipe.load(None, keys)
    target = Targets(recipe, Ranks(), None, teaching_defaults(recipe, None, None)).teacher()
    recipe = recipe.with_unset(choose_defaults(recipe, target, 1, None))
    chat, device, trainee = ChatFormat(target.tokenizer), target.lm.device, Trainee(recipe, target)
    rows, slots, peaks = prompt_rows(given, chat), recipe.data.batch_size, [best_rate(device)]

    with tempfile.TemporaryDirectory() as name:
        folder, taps = Path(name), trainee.drafter.taps
        generator = DataGenerator(
            store := Store(LocalTeacher(target), name), chat, recipe.answering, recipe.data.max_length, taps
        )
        examples, answered, operations, seconds = write(generator, rows, slots, taps)
        peaks.append(best_rate(device))

        Corpus.write(folder / "corpus", examples, examples[:1])
        loop, updates = Loop(trainee, Corpus(folder / "corpus"), store, Ranks(), folder), []
        update = loop.optimizer.step
        loop.optimizer.step = lambda: updates.append(timed(update, device)[1])
        loop.run()
        steps = logged_steps(folder)[2:]
    share = sum(sum(example.mask) for example in examples) / sum(len(example.tokens) for example in examples)
    rate, peak = harmonic_mean(step["tokens_per_second"] for step in steps), max(*peaks, best_rate(device))
    training = rate * Arithmetic.of(trainee, share).training
    stepping = sum(step["supervised_tokens"] / share / step["tokens_per_second"] for step in steps)
    print_table(
        ["work", "tokens/s", "GFLOP/s", f"of the best rate, {peak / 1e9:,.0f}", "optimiser's share"],
        [
            [name, f"{tokens:,.0f}", f"{flops / 1e9:,.0f}", f"{flops / peak:.0%}", optimiser]
            for name, tokens, flops, optimiser in [
                ("writing answers", answered / seconds, operations / seconds, ""),
                ("training", rate, training, f"{sum(updates[2:]) / stepping:.0%}"),
            ]
        ],
    )
    if given.stock:
        prompts = [chat.first_prompt(row) for row in rows]
        written, seconds = timed(lambda: stock_answers(target, prompts, given.max_new_tokens, slots), device)
        print(f"transformers writes {written / seconds:,.0f} answer tokens/s.")


if __name__ == "__main__":
    main()
