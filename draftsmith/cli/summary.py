"""An evaluation, as the table that `train` and `eval` end with."""

from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from draftsmith.progress import printable

if TYPE_CHECKING:
    from draftsmith.evaluate.results import Evaluation

_ROWS = {"drafter": "drafter alone", "lookup": "lookup alone", "both": "drafter + lookup"}


def print_summary(evaluation: "Evaluation") -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    settings, environment = evaluation.settings, evaluation.environment
    mode = "greedy" if evaluation.identical is not None else f"temperature {settings['temperature']}"
    prompts = f"{evaluation.prompts} {'prompt' if evaluation.prompts == 1 else 'prompts'}"
    console.print(printable(f"{evaluation.drafter} for {evaluation.target}"), style="bold")
    console.print(
        f"{prompts}, {mode}, up to {settings['max_new_tokens']} new tokens, "
        f"{environment['dtype']} on {environment['device']}\n"
    )

    table = Table("", box=None, pad_edge=False)
    for heading in "tokens/round", "accepted", "tokens/s", "speedup":
        table.add_column(heading, justify="right")
    table.add_row("plain decoding", "1.00", "", f"{evaluation.baseline_tokens_per_second:.1f}", "1.00×")
    for name, row in evaluation.by_proposer.items():
        table.add_row(
            _ROWS[name],
            f"{row['mean_accepted_length']:.2f}",
            f"{row['acceptance_rate']:.0%}",
            f"{row['tokens_per_second']:.1f}",
            f"{row['speedup']:.2f}×" if row["speedup"] else "",
        )
    console.print(table)

    if evaluation.identical is not None:
        console.print(f"\nIdentical to plain decoding: {evaluation.identical} of {evaluation.prompts}.")
    if evaluation.divergences:
        widest = max(evaluation.divergences, key=lambda divergence: divergence["logit_gap"])
        console.print(
            f"Where answers part, the two tokens' logits are at most {widest['logit_gap']:.2g} apart "
            f"(prompt {widest['prompt']}, token {widest['position']})."
        )
    if drift := evaluation.drift:
        console.print(
            f"The adapter changes the target: KL {drift['kl']:.4f} per token, and perplexity "
            f"{drift['adapted_perplexity']:.3f} against the original's {drift['original_perplexity']:.3f}."
        )
