"""What an evaluation leaves in its folder."""

import secrets
from pathlib import Path

from draftsmith.evaluate.measure import asked_for
from draftsmith.evaluate.report import write_report
from draftsmith.evaluate.results import Evaluation
from draftsmith.evaluate.spreadsheet import write_csv
from draftsmith.evaluate.trial import PLAIN, Trial

BLIND_TEST, BLIND_KEY = "ab-test.csv", "ab-key.csv"


def save_outputs(folder: Path, evaluation: Evaluation, trial: Trial) -> None:
    """The results come last, since they mark the work as done."""
    if not evaluation.settings["acceptance_only"]:
        _write_blind_test(folder, trial)
    write_report(folder, evaluation)
    evaluation.save(folder)


def _write_blind_test(folder: Path, trial: Trial) -> None:
    draws, pairs, keys = secrets.SystemRandom(), [], []
    answers = {"plain": trial.answers[PLAIN], "speculative": trial.answers[asked_for(trial)]}
    for number, at in enumerate(draws.sample(range(len(trial.cases)), len(trial.cases)), start=1):
        sides = dict(zip("AB", draws.sample(list(answers), 2), strict=True))
        texts = {side: answers[kind][at].transcript.text for side, kind in sides.items()}
        pairs.append({"pair": number, "prompt": trial.cases[at].question, **texts, "preferred": ""})
        keys.append({"pair": number, **sides})
    write_csv(folder / BLIND_TEST, pairs)
    write_csv(folder / BLIND_KEY, keys)
