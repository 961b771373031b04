"""`monitor`'s thresholds as Prometheus alert rules."""

from pathlib import Path

import yaml

from draftsmith.files import write_text
from draftsmith.formats.engines.base import ServingEngine
from draftsmith.health.expectation import BROKEN_SHARE, ENOUGH_REQUESTS, Expectation

ALERTS = "alerts.yml"
_WINDOW, _PENDING = "30m", "5m"


def write_alerts(folder: Path, engine: ServingEngine, expectation: Expectation, length: int) -> None:
    """The rules wait for as many rounds as `monitor` pools, and so have its threshold for those."""
    rounds = round(ENOUGH_REQUESTS * expectation.rounds_per_request)
    (drafts, drafted, accepted), (first, further) = engine.count_queries(_WINDOW), expectation.line(length)
    expected = f"({first - further:.4f} * {drafts} + {further:.4f} * {drafted})"
    alerts = {
        "DrafterDrifted": (expectation.least_share(rounds), "warning", "Run `draftsmith refresh` on recent logs."),
        "DrafterBroken": (BROKEN_SHARE, "critical", "Check the engine's model, version and command."),
    }
    rules = [
        {
            "alert": name,
            "expr": f"{accepted} / {expected} < {share:.3f} and {drafts} >= {rounds}",
            "for": _PENDING,
            "labels": {"severity": severity},
            "annotations": {"summary": f"The drafter has less than {share:.0%} of its recorded acceptance. {remedy}"},
        }
        for name, (share, severity, remedy) in alerts.items()
    ]
    heading = (
        "# These rules cover every server of this engine. If you run several drafters, add a label to each metric.\n"
    )
    write_text(
        folder / ALERTS,
        heading + yaml.safe_dump({"groups": [{"name": "drafter", "rules": rules}]}, sort_keys=False, width=120),
    )
