"""A run's output folder, which only that run may write to."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open
from xxhash import xxh3_128_hexdigest

from draftsmith.data.rows import Row
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.results import RESULTS
from draftsmith.files import (
    PARTIAL,
    Damage,
    atomic,
    exclusive,
    output_path,
    read_record,
    remove,
    write_record,
    write_text,
    writing,
)
from draftsmith.formats.folder import ADAPTER, CONFIG, HELD_OUT, RUN, WEIGHT_FILES, WEIGHTS
from draftsmith.formats.seen import save_seen
from draftsmith.legacy import run_version_1 as version_1
from draftsmith.progress import warn
from draftsmith.train.batches.corpus import Arrays, Corpus, write_corpus
from draftsmith.train.batches.image_folder import IMAGES
from draftsmith.train.recipe import Recipe, differences
from draftsmith.train.recipe_file import with_override
from draftsmith.train.tracking.metrics import METRICS
from draftsmith.train.trainee import Trainee

FORMAT_VERSION = 2
RECIPE = "recipe.yaml"
_LOCK = ".lock"
# These keys change how the work is done but not its result, so they may differ when a run is resumed.
FREE_KEYS = (
    "out",
    "engine",
    "push",
    "teacher",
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


@dataclass(frozen=True)
class _Digests:
    target: str | None
    data: str | None


@dataclass(frozen=True)
class _Record:
    """The content of `run.json`."""

    recipe: dict[str, Any]  # This is the recipe as the user gave it.
    digests: _Digests
    rows: int | None
    defaults: dict[str, Any] = field(default_factory=dict)
    corpus: str | None = None  # The corpus's checksum is set once the corpus is written.
    format_version: int = FORMAT_VERSION
    methods: list[dict[str, Any]] | None = None  # If several methods were compared, these are their standings.
    # This counts the rows left out of the corpus, in the same form as the results file.
    skipped: dict[str, Any] = field(default_factory=dict)
    # This maps each Hub dataset to its name pinned at the commit that the run reads.
    revisions: dict[str, str] = field(default_factory=dict)
    held_out: str | None = None  # The test prompts' checksum is set once they are written.
    logs: list[str] = field(default_factory=list)  # These sources may grow or rotate, so `digests` leaves them out.


class RunFolder:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        name = re.sub(r"[^\w.-]", "-", f"{Path(recipe.target).name}-{recipe.method}")
        self.path = Path("runs") / name if recipe.out is None else output_path(recipe.out)
        self.corpus, self.parts = self.path / "corpus", self.path / f"{PARTIAL}parts"
        self.has_corpus = False  # `progress` sets this if it finds an intact corpus.
        self._record = self.path / RUN
        self._revisions: dict[str, str] = {}

    @property
    def published(self) -> bool:
        return (self.path / CONFIG).exists() and not self._lost_weights()

    @property
    def finished(self) -> bool:
        return self.published and (self.path / RESULTS).exists()

    def pinned(self, earlier: "RunFolder | None") -> Recipe:
        """Return the recipe with each Hub dataset pinned to the commit that this run, or `earlier`, began with."""
        known = (earlier or self)._read().revisions if earlier or self.defaults() is not None else {}
        sources = self.recipe.data.sources
        pinned = {source.path: source.pinned(known.get(source.path)).path for source in sources}
        self._revisions = {path: name for path, name in pinned.items() if name != path}
        if not self._revisions:
            return self.recipe
        return self.recipe.with_keys(
            {"data.sources": [source.model_dump() | {"path": pinned[source.path]} for source in sources]}
        )

    def check_content(self, digests: Mapping[str, str | None]) -> None:
        """Refuse to go on training if the target or the data is not what the run was made from."""
        RunFolder(self.recipe.with_keys({"minutes": self._read().recipe["minutes"], "out": str(self.path)})).check(
            digests
        )

    def check(self, digests: Mapping[str, str | None]) -> None:
        """Refuse the folder unless it is empty, holds this same run, or holds a run with no checkpoint or drafter.

        `digests` holds the digests of the target and of the data, as far as they are known yet.
        """
        if not self._record.exists() or self._changes({}):
            self.recipe.check_limits()
        if not self._record.exists():
            was_published = all((self.path / name).exists() for name in (CONFIG, RECIPE, METRICS))
            if was_published or self.corpus.exists() or self.has_checkpoint():
                raise DraftsmithError(f"{self._record} is missing. Restore it from a copy, or choose another --out.")
            if self.path.is_file() or any(not _is_scratch(entry) for entry in self.path.glob("*")):
                raise DraftsmithError(f"{self.path} holds files that are not this run's. Choose another --out.")
        elif (changed := self._changes(digests)) and ((self.path / CONFIG).exists() or self.has_checkpoint()):
            raise DraftsmithError(
                f"{self.path} holds another run, which differs in {', '.join(changed[:5])}. Choose another --out; "
                "to go on from a finished drafter, raise its --minutes or name it in init_from."
            )

    @contextmanager
    def claimed(
        self, digests: Mapping[str, str | None], defaults: Mapping[str, Any], logs: Sequence[str] = ()
    ) -> Iterator[None]:
        with self.held():
            self.check(digests)
            for leftover in self.path.glob(f"{PARTIAL}*"):
                remove(leftover)
            known = _Digests(digests.get("target"), digests.get("data"))
            if not self._record.exists() or self._changes(digests):
                remove(self.corpus)
                recipe = self.recipe.model_dump(mode="json")
                self._write(_Record(recipe, known, None, dict(defaults), revisions=self._revisions, logs=list(logs)))
            elif (record := self._read()).format_version == 1:
                self._write(replace(record, digests=known, format_version=FORMAT_VERSION))
            yield

    def progress(self) -> tuple[bool, bool]:
        """Return whether the drafter is published, and whether the data is written.

        Only the rank that claimed the folder calls this. Work that is lost or damaged counts as not done if repeating
        it gives the same result, and is otherwise an error.
        """
        lost_prompts = self._lost_prompts()
        if self.published and not lost_prompts:
            return True, True
        if self.published and not self.has_checkpoint():
            raise DraftsmithError(f"{lost_prompts}. Restore the file from a copy, or train again with another --out.")
        if lost_prompts and (self._read().held_out or self.has_checkpoint()):
            warn(f"{lost_prompts}, so it is written again.")
        if (self.path / CONFIG).exists() and (lost := self._lost_weights()):
            if not self.has_checkpoint():
                raise DraftsmithError(
                    f"{lost}, and no checkpoint is left to rebuild the drafter from. Restore the file from a copy, or "
                    "train again with another --out."
                )
            warn(f"{lost}, so the drafter is rebuilt from its checkpoint.")
        self.has_corpus = self._corpus_is_whole()
        return False, self.has_corpus and not lost_prompts

    def defaults(self) -> dict[str, Any] | None:
        """Return the defaults that this same run chose when it began, or None if it has not begun."""
        return self._read().defaults if self._record.exists() and not self._changes({}) else None

    def logs(self) -> list[str]:
        return self._read().logs

    def has_its_data(self) -> bool:
        """Whether the run can go on without reading its sources again."""
        return self.finished or (self.corpus.exists() and not self._lost_prompts() and self._corpus_is_whole())

    def stored_defaults(self) -> dict[str, Any]:
        return self._read().defaults

    def standings(self) -> list[dict[str, Any]] | None:
        return self._read().methods

    def settle_method(self, standings: list[dict[str, Any]], defaults: Mapping[str, Any]) -> None:
        self._write(replace(self._read(), methods=standings, defaults={**defaults, "method": standings[0]["method"]}))

    def settle_defaults(self, keys: Mapping[str, Any]) -> None:
        self._write(replace(record := self._read(), defaults={**record.defaults, **keys}))

    def shorter_minutes(self) -> float | None:
        """If this same run has already finished with fewer minutes than the recipe now gives, return those minutes."""
        if not (self._record.exists() and self.finished and self._changes({}) == ["minutes"]):
            return None
        earlier = self._read().recipe["minutes"]
        return earlier if earlier and (self.recipe.minutes or 0) > earlier and not self.recipe.target_adapter else None

    @contextmanager
    def held(self) -> Iterator[None]:
        with exclusive(self.path / _LOCK, self.path):
            yield

    def extend(self, further: "RunFolder | None") -> None:
        """Record the recipe's minutes as spent. If the `further` run took over the folder, adopt its record too."""
        record = self._read()
        if further:
            own, given = further._read(), self.recipe.given().keys() - {"method"}
            keys = {key: value for key, value in further.recipe.given().items() if key not in {*given, *FREE_KEYS}}
            record = replace(own, defaults=own.defaults | keys, methods=record.methods)
        self._write(replace(record, recipe=self.recipe.model_dump(mode="json")))

    def rows(self) -> int | None:
        """Return how many rows of data the run uses, or None if that is not decided yet."""
        return self._read().rows

    def skipped(self) -> dict[str, Any]:
        return self._read().skipped

    def settle_rows(self, rows: int) -> None:
        self._write(replace(self._read(), rows=rows))

    def save_test_prompts(self, rows: Iterable[Row]) -> None:
        write_text(self.path / HELD_OUT, "".join(json.dumps(row.to_json(with_category=True)) + "\n" for row in rows))
        self._write(replace(self._read(), held_out=xxh3_128_hexdigest((self.path / HELD_OUT).read_bytes())))

    def save_corpus(self, training: Iterable[Arrays], validation: Iterable[Arrays], skipped: dict[str, Any]) -> None:
        """Write the corpus. Once a checkpoint exists, a rebuilt corpus must equal the one that it was trained on."""
        record = self._read()
        with atomic(self.corpus) as partial:
            checksum = write_corpus(partial, training, validation)
            if self.has_checkpoint() and checksum != record.corpus:
                raise DraftsmithError(
                    f"The rebuilt corpus is not the one that the checkpoints were trained on, since answers have left "
                    f"the cache or the chat template has changed. {self._restore_or_restart()}"
                )
            if (self.parts / IMAGES).exists():
                (self.parts / IMAGES).rename(partial / IMAGES)
            self._write(replace(record, corpus=checksum, skipped=skipped))
            remove(self.corpus)
        remove(self.parts)

    def publish(self, trainee: Trainee, steps: int, day: datetime) -> None:
        """Move the drafter into the folder, with a recipe that repeats this run without a time limit.

        The config is moved last, because its presence marks the drafter as published.
        """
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

        training = Corpus(self.corpus).training
        save_seen(self.path, map(training.arrays, range(len(training))), self.recipe.init_from, day)

        staging = self.path / f"{PARTIAL}drafter"
        trainee.save(staging, saw_images=(self.corpus / IMAGES).exists())
        with writing(self.path):
            for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == CONFIG):
                remove(self.path / entry.name)
                entry.rename(self.path / entry.name)
            staging.rmdir()

    def has_checkpoint(self) -> bool:
        return any(self.path.glob("checkpoints/step-*"))

    def _lost_prompts(self) -> str | None:
        """Say what is wrong with the test prompts, if anything. Earlier releases recorded no checksum for them."""
        if not (file := self.path / HELD_OUT).exists():
            return f"{file} is missing"
        content, checksum = file.read_bytes(), self._read().held_out
        is_whole = xxh3_128_hexdigest(content) == checksum if checksum else content.endswith(b"\n")
        return None if is_whole else f"{file} is damaged"

    def _lost_weights(self) -> str | None:
        """Say what is wrong with the published weights, if anything."""
        files = sorted(self.path.glob(WEIGHT_FILES)) or [self.path / WEIGHTS]
        if self.recipe.target_adapter:
            files.append(self.path / ADAPTER / "adapter_model.safetensors")
        for file in files:
            try:
                with safe_open(file, "pt"):  # Opening reads the header and checks the file's size against it.
                    pass
            except (OSError, SafetensorError):
                return f"{file} is {'damaged' if file.exists() else 'missing'}"
        return None

    def _corpus_is_whole(self) -> bool:
        record, trained = self._read(), self.has_checkpoint()
        if not (self.corpus.exists() or record.corpus or trained):
            return False
        try:
            recipe = Recipe.parse(record.recipe, str(self._record))
            version_1.migrate_corpus(self.corpus, recipe, record.rows or 0, trained)
            checksum = Corpus(self.corpus).checksum
            if record.corpus not in (None, checksum):
                raise Damage(f"{self.corpus} is not the corpus that {RUN} records")
        except Damage as damage:
            if trained and not record.corpus:
                raise DraftsmithError(
                    f"{damage.problem}, and the run has no checksum to hold a rebuilt corpus to. "
                    f"{self._restore_or_restart()}"
                ) from None
            warn(f"{damage.problem}, so the corpus is rebuilt.")
            return False
        if not record.corpus:
            self._write(replace(record, corpus=checksum))
        return True

    def _restore_or_restart(self) -> str:
        return f"Restore {self.corpus} from a copy, or train from the start with another --out."

    def _changes(self, digests: Mapping[str, str | None]) -> list[str]:
        record = self._read()
        # The stored recipe is parsed again, so that a key added by a later release takes its default.
        recorded = Recipe.parse(record.recipe, str(self._record)).model_dump(mode="json")
        if changed := differences(recorded, self.recipe.model_dump(mode="json"), FREE_KEYS):
            return changed
        if record.format_version == 1 and digests.get("data"):
            digests = {**digests, "data": self._version_1_data}
        return [f"the {name}'s content" for name in digests if digests[name] != getattr(record.digests, name)]

    @cached_property
    def _version_1_data(self) -> str:
        return version_1.data_digest(self.recipe)

    def _read(self) -> _Record:
        return read_record(self._record, FORMAT_VERSION, _Record, oldest=1)

    def _write(self, record: _Record) -> None:
        write_record(self._record, FORMAT_VERSION, record)


def _is_scratch(entry: Path) -> bool:
    return entry.name == _LOCK or entry.name.startswith(PARTIAL)
