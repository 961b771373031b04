"""What an evaluation leaves in its folder."""

import secrets
from pathlib import Path

from draftsmith.evaluate.measure import asked_for
from draftsmith.evaluate.results import Evaluation
from draftsmith.evaluate.trial import PLAIN, Trial
from draftsmith.report.page import REPORT, write_report
from draftsmith.report.spreadsheet import write_csv

BLIND_TEST, BLIND_KEY = "ab-test.csv", "ab-key.csv"


def save_outputs(folder: Path, evaluation: Evaluation, trial: Trial | None) -> None:
    """The results come last, since they mark the work as done. A failure leaves nothing in a second try's way."""
    new = [file for name in (BLIND_TEST, BLIND_KEY, REPORT) if not (file := folder / name).exists()]
    try:
        if trial and not evaluation.settings["acceptance_only"]:
            _write_blind_test(folder, trial)
        write_report(folder, evaluation)
        evaluation.save(folder)
    except BaseException:
        for file in new:
            file.unlink(missing_ok=True)
        raise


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
