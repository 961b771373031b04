"""A run's output folder, which only that run may write to."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from draftsmith.data.rows import Example, Row
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.results import RESULTS
from draftsmith.files import PARTIAL, exclusive, read_versioned, remove, write_json, write_text, writing
from draftsmith.formats.folder import CONFIG, HELD_OUT, RUN
from draftsmith.formats.seen import save_seen
from draftsmith.train.corpus import Corpus
from draftsmith.train.recipe import Recipe, differences
from draftsmith.train.recipe_file import with_override
from draftsmith.train.trainee import Trainee

FORMAT_VERSION = 1
RECIPE = "recipe.yaml"
_LOCK = ".lock"
# These say how the work is done and not what it is, so they may change when a run is resumed.
_FREE_KEYS = (
    "out",
    "engine",
    "push",
    "loading.trust_remote_code",
    "loading.device",
    "loading.execution",
    "loading.device_map",
    "loading.tensor_parallel_size",
    *(f"data.{key}" for key in ("batch_size", "features", "cache_dir")),
    *(
        f"train.{key}"
        for key in ("micro_batch_tokens", "chunk_tokens", "gradient_checkpointing", "sharding", "compile")
    ),
    *(f"train.{key}" for key in ("checkpoint_minutes", "keep_checkpoints", "trackers")),
)


class RunFolder:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        name = re.sub(r"[^\w.-]", "-", Path(recipe.target).name)
        self.path = Path(recipe.out).expanduser() if recipe.out else Path("runs") / f"{name}-{recipe.method}"
        self.corpus = self.path / "corpus"
        self._record = self.path / RUN

    @property
    def published(self) -> bool:
        return (self.path / CONFIG).exists()

    @property
    def finished(self) -> bool:
        return self.published and (self.path / RESULTS).exists()

    def check(self, digests: Mapping[str, str | None]) -> None:
        """Refuse a folder that holds anything but this same run, or a run that has nothing to lose.

        `digests` are those of the target and the data, as far as they are known yet.
        """
        if not self._record.exists():
            if self.path.is_file() or any(not _is_scratch(entry) for entry in self.path.glob("*")):
                raise DraftsmithError(f"{self.path} holds files that are not this run's. Choose another --out.")
        elif (changed := self._changes(digests)) and (self.published or any(self.path.glob("checkpoints/step-*"))):
            raise DraftsmithError(
                f"{self.path} holds another run, which differs in {', '.join(changed[:5])}. Choose another --out; "
                "to go on from a finished drafter, name it in init_from."
            )

    @contextmanager
    def claimed(self, digests: Mapping[str, str | None], defaults: Mapping[str, Any]) -> Iterator[None]:
        with exclusive(self.path / _LOCK, self.path):
            self.check(digests)
            for leftover in self.path.glob(f"{PARTIAL}*"):
                remove(leftover)
            if not self._record.exists() or self._changes(digests):
                remove(self.corpus)
                given = self.recipe.model_dump(mode="json")
                self._write({"recipe": given, "defaults": defaults, "digests": digests, "rows": None})
            yield

    def progress(self) -> tuple[bool, bool]:
        """Whether the drafter is published, and whether the corpus is written. Only the rank that claimed it asks."""
        return self.published, self.corpus.exists()

    def defaults(self) -> dict[str, Any] | None:
        """Those that this same run chose when it began, if it has begun."""
        return self._read().get("defaults", {}) if self._record.exists() and not self._changes({}) else None

    def rows(self) -> int | None:
        """How many rows of data the run has settled on."""
        return self._read()["rows"]

    def settle_rows(self, rows: int) -> None:
        self._write(self._read() | {"rows": rows})

    def save_data(self, training: Iterable[Example], validation: Iterable[Example], test: Iterable[Row]) -> None:
        lines = (json.dumps(row.to_json(with_category=True)) + "\n" for row in test)
        write_text(self.path / HELD_OUT, "".join(lines))
        Corpus.write(self.corpus, training, validation)

    def publish(self, trainee: Trainee, steps: int) -> None:
        """Move the drafter in, its config last, with the recipe that repeats this run without a clock."""
        repeat = trainee.recipe.model_dump(mode="json")
        for key, value in {
            "minutes": None,
            "out": None,
            "push": None,
            "data.rows": self.rows(),
            "train.steps": steps,
        }.items():
            repeat = with_override(repeat, key, value)
        write_text(self.path / RECIPE, yaml.safe_dump(repeat, sort_keys=False, allow_unicode=True))

        save_seen(self.path, Corpus(self.corpus).training, self.recipe.init_from)

        staging = self.path / f"{PARTIAL}drafter"
        trainee.save(staging)
        with writing(self.path):
            for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == CONFIG):
                remove(self.path / entry.name)
                entry.rename(self.path / entry.name)
            staging.rmdir()

    def _changes(self, digests: Mapping[str, str | None]) -> list[str]:
        record = self._read()
        # Parsed again, so that a key which a later release adds counts as its default.
        recorded = Recipe.parse(record["recipe"], str(self._record)).model_dump(mode="json")
        changed = differences(recorded, self.recipe.model_dump(mode="json"), _FREE_KEYS)
        return changed or [f"the {name}'s content" for name in digests if digests[name] != record["digests"][name]]

    def _read(self) -> dict[str, Any]:
        return read_versioned(self._record, FORMAT_VERSION)

    def _write(self, record: dict[str, Any]) -> None:
        write_json(self._record, {"format_version": FORMAT_VERSION, **record})


def _is_scratch(entry: Path) -> bool:
    return entry.name == _LOCK or entry.name.startswith(PARTIAL)
