"""What a serving engine says of itself, beyond its format."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from draftsmith.errors import DraftsmithError
from draftsmith.files import writing
from draftsmith.formats import ENGINES
from draftsmith.formats.base import Contents, Format, Launch
from draftsmith.formats.engines.counters import Counters, DraftCounts, Reply
from draftsmith.formats.layouts import blocks, eagle, mtp_module
from draftsmith.formats.layouts.common import Config, Reader
from draftsmith.formats.refusals import TAPPING
from draftsmith.heads.base import Head, Layout
from draftsmith.heads.methods.native_mtp import NativeMtp
from draftsmith.models.loading.target import Target
from draftsmith.registry import alternatives

ADAPTED_MODEL = "adapted"  # Requests ask for this model if the target is a LoRA adapter.
SCHEDULE, SAMPLED_DRAFTS, SEVERAL_LAYERS = "schedule", "sampled drafts", "several layers"  # in `releases`
_COUNTERS = "spec_decode_num_drafts", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens"
# No engine's code for these families can hand over their inner layers.
UNTAPPED = frozenset({"cohere", "gemma2", "gpt2", "opt", "phimoe"})
# vLLM and SGLang can tap a language model like those inside these, but their multimodal classes do not pass that on.
_UNTAPPED_WRAPPERS = frozenset(
    {"cohere2_vision", "glm4v", "idefics3", "internvl", "llava_next", "llava_onevision", "qwen2_vl", "smolvlm"}
)


class Server(Protocol):
    """A connection to a running engine."""

    def completion(self, prompt: Sequence[int], tokens: int, settings: Mapping[str, Any]) -> Any: ...

    def properties(self, route: str) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Timing:
    """How far an answer has come, by the server's own clock."""

    prefilled: int  # the prompt's tokens that were not cached
    prefill_ms: float
    written: int
    writing_ms: float
    drafted: int


class ServingEngine(Format):
    title: str  # as its makers write it
    metrics_prefix: str
    metrics_advice: str  # how to start it so that it publishes its counters
    running_gauge: str  # the metric that has the requests in progress
    counts_from_the_start: bool = True  # Otherwise its counters appear with the first request.
    # These are its releases, from the oldest, with what each added: a method, an option of a head, an option of one
    # layout as in `block.sliding_window`, or a feature of the command.
    releases: Mapping[str, Collection[str]]
    scheduled_layouts: tuple[Layout, ...] = ()  # For these it takes a draft length for each load.
    schedules_adapters: bool = True  # whether it does so for a LoRA target too
    sampled_layouts: tuple[Layout, ...] = ()  # For these it can sample drafts and verify them as a block.
    image_embedding_layouts: tuple[Layout, ...] = ()  # It gives these an image's embeddings, and others a placeholder.
    drafts_after_images: bool = False  # whether its source shows what a drafter gets at an image's positions
    serves_on_cpus: bool = False  # Otherwise a run on a CPU is taken to be bound for a GPU.
    stopping_flag: str | None = None  # that stops a draft where the drafter is unsure, if it has one
    has_file_types: bool = False  # whether it converts models to files of a chosen precision
    reports_timings: bool = False  # whether `timings` can be used

    def __init__(self) -> None:
        self.engine = self.name

    def reader(self, config: Config) -> Reader | None:
        return blocks.reader(config) or eagle.reader(config)

    def write(self, folder: Path, contents: Contents) -> None:
        if isinstance(contents.drafter, NativeMtp):
            with writing(folder):
                mtp_module.write(folder, contents.drafter, contents.target)
        else:
            super().write(folder, contents)

    def oldest_release(self, contents: Contents) -> str:
        """Return the first release whose source has all that the export and its command use."""
        head = contents.drafter
        options = head.options.model_dump() if isinstance(head, Head) else {}
        chosen = [option for option, value in options.items() if value]
        needed = {contents.method, *chosen, *(f"{head.layout}.{option}" for option in chosen)}
        uses = {SCHEDULE: contents.schedule, SAMPLED_DRAFTS: contents.samples_drafts}
        uses[SEVERAL_LAYERS] = head.layout == "eagle3" and options["num_layers"] > 1
        needed |= {feature for feature, is_used in uses.items() if is_used}
        adding = [release for release, added in self.releases.items() if needed & set(added)]
        return adding[-1] if adding else next(iter(self.releases))

    def caveat(self, layout: Layout | None, target: Target) -> str | None:
        """Say so if the engine could run such a drafter, but only once its code for this target is extended."""
        family = target.lm.model.config.model_type
        if not (self.drafts_after_images and layout in TAPPING and family in _UNTAPPED_WRAPPERS):
            return None
        return f"{self.title} cannot tap {family} models until its class for them is extended (see docs/images.md)."

    def advice(self, contents: Contents, launch: Launch) -> list[str]:
        """Return what else the user of its command should know."""
        return []

    def on_images(self, contents: Contents) -> str | None:
        """Say for which engines the drafter's inputs at an image's positions are right, if it learnt from images."""
        drafter = contents.drafter
        if not contents.config.saw_images:
            return None
        fitting = [
            engine
            for engine in ENGINES.values()
            if engine.drafts_after_images
            and drafter.layout in engine.layouts
            and (drafter.layout in engine.image_embedding_layouts) == drafter.image_embeddings
        ]
        read = "the image's embeddings" if drafter.image_embeddings else "the placeholder token"
        read = "only the target's features" if drafter.layout == "block" else read
        titles = alternatives((engine.title for engine in fitting), "and") if fitting else "no engine"
        said = f"At an image's positions it was trained to read {read}, as in {titles}."
        other = f" {self.title} gives it something else, so it may accept less after images."
        return said + other * (self not in fitting)

    def request_fields(self, settings: dict[str, Any], tokens: int) -> dict[str, Any]:
        """Translate sampling settings, for a sequence of at most `tokens`, into what means the same to this engine."""
        return settings

    def counters(self, metrics: str) -> Counters:
        return Counters.parse(metrics, self.metrics_prefix)

    def draft_counts(self, before: Counters, after: Counters) -> DraftCounts:
        """Return what the engine did between two readings. The default names are vLLM's."""
        counted = after.sums - before.sums
        return DraftCounts(*(counted[name] for name in _COUNTERS))

    def count_queries(self, window: str) -> list[str]:
        """Return the fields of `draft_counts` as PromQL, for each server over a window of time."""
        return [self.increase(name, window) for name in _COUNTERS]

    def increase(self, counter: str, window: str) -> str:
        return f"sum by (instance) (increase({self.metrics_prefix}:{counter}_total[{window}]))"

    def counts_of(self, replies: Sequence[Reply], counted: DraftCounts, server: Server) -> DraftCounts:
        """Return what the engine did for these replies, during which its counters showed `counted`."""
        return counted

    def file_type(self, name: str) -> str:
        """Check a file type that the user names, and return it in the engine's spelling."""
        raise NotImplementedError(f"{self.title} has no file types")

    def served_file_type(self, server: Server) -> str | None:
        """Return the file type of the target that a server runs."""
        return None

    def timings(self, server: Server, prompt: Sequence[int], tokens: int) -> list[Timing]:
        """Have the server write exactly `tokens` tokens, and return its timing at each."""
        raise NotImplementedError(f"{self.title} reports no timings")


def engines_with_file_types() -> list[ServingEngine]:
    return [engine for engine in ENGINES.values() if engine.has_file_types]


def checked_file_type(engine: str | None, name: str | None, flag: str) -> str | None:
    """Check the file type that the user gave with `flag`, and return it in the engine's spelling."""
    if name is None:
        return None
    if not (engine and ENGINES[engine].has_file_types):
        engines = alternatives(other.title for other in engines_with_file_types())
        raise DraftsmithError(f"{flag} is the type of a GGUF file, and so goes only with {engines}.")
    return ENGINES[engine].file_type(name)
