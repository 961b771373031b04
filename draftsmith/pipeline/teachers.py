"""Which teacher a recipe asks for, and how much of the target must be loaded for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from draftsmith.distill.served.launch import Launch
from draftsmith.distill.served.teacher import ServedTeacher
from draftsmith.distill.students import CUT, StudentOptions
from draftsmith.distill.teacher import LocalTeacher, Teacher
from draftsmith.errors import DraftsmithError, UnsupportedModel
from draftsmith.evaluate.prediction.roofline import Machine
from draftsmith.heads import HEADS
from draftsmith.models.footprint import Work, has_latent_attention
from draftsmith.models.hardware import Gpu, gpu_of
from draftsmith.models.loading.in_memory import LoadedModel
from draftsmith.models.loading.outer_layers import load_outer_layers
from draftsmith.models.loading.target import Target, load_target
from draftsmith.models.model import CausalLM
from draftsmith.models.sizes import Sizes
from draftsmith.options.loading import Loading
from draftsmith.train.recipe import Recipe

SERVE_IT = (
    "If vLLM serves this model, train with --endpoint, which never loads its layers. With --dry-run, that prints the "
    "server's command (docs/served-teacher.md)."
)
_SERVER_MEMORY_SHARE = 0.9  # vLLM takes this much of its GPUs by default.


@dataclass(frozen=True)
class TeacherServer:
    """The plan for one server: the fewest GPUs of a kind that hold the target as it is stored."""

    work: Work
    machine: Machine
    kv_heads: int  # The cache can be split over no more GPUs than this.

    @classmethod
    def on(cls, gpu: Gpu, lm: CausalLM) -> Self:
        kv_heads = 1 if has_latent_attention(lm) else Sizes.of(lm).kv_heads
        return cls(work := Work.in_engine(lm), Machine(gpu).holding(work), kv_heads)

    @property
    def gpus(self) -> int:
        return self.machine.count or 1

    def sequences(self, context: int, feature_bytes: int) -> float:
        """Return how many sequences of this length it holds. Every GPU caches their hidden states too."""
        free = _SERVER_MEMORY_SHARE * self.machine.gpu.memory - self.work.weights_read() / self.gpus
        token = self.work.kv_bytes / min(self.gpus, self.kv_heads) + feature_bytes
        return free / (context * token + self.work.state_bytes / self.gpus)


def load_for(recipe: Recipe, loading: Loading, loaded_model: LoadedModel | None = None, replicas: int = 1) -> Target:
    """Load the whole target, or only its outer layers if servers run it."""
    if recipe.teacher.endpoints:
        return load_outer_layers(recipe.target, loading)
    with pointing_to_a_server():
        return load_target(loaded_model or recipe.target, loading, replicas=replicas)


@contextmanager
def pointing_to_a_server() -> Iterator[None]:
    try:
        yield
    except UnsupportedModel as refusal:
        raise DraftsmithError(f"{refusal} {SERVE_IT}") from refusal


def teacher_for(recipe: Recipe, target: Target, taps: Sequence[int]) -> Teacher:
    """Return the teacher that the recipe asks for. The caller must close it."""
    if not recipe.teacher.endpoints:
        return LocalTeacher(target)
    return ServedTeacher(launch_for(recipe, target, taps, gpu_of(target.lm.device)), recipe.teacher)


def launch_for(recipe: Recipe, target: Target, taps: Sequence[int], gpu: Gpu | None) -> Launch:
    """The servers are taken to have the same kind of GPU as the trainer."""
    data, lm = recipe.data, target.lm
    gpus = TeacherServer.on(gpu, lm).gpus if gpu else 1
    longest = min(data.max_length, lm.context_length or data.max_length)
    return Launch(target, taps, recipe.teacher.folder, longest, data.max_new_tokens, gpus, recipe.chat.image_args)


def check_teacher(recipe: Recipe, loaded_model: LoadedModel | None = None) -> None:
    """Refuse what needs the target's layers, if only servers have them."""
    if not recipe.teacher.endpoints:
        return
    loading = recipe.loading
    if loading.quantization or loading.device_map or loading.tensor_parallel_size > 1:
        raise DraftsmithError(
            "With --endpoint, the servers quantize and split the target. Remove loading.quantization, "
            "loading.device_map and loading.tensor_parallel_size, and give vLLM its own options for them."
        )
    if loaded_model:
        raise DraftsmithError("With teacher.endpoints, the servers hold the model. Name it, instead of passing it in.")
    if recipe.target_adapter:
        raise _needs_layers("target_adapter trains", "Remove it")
    if recipe.compares:
        return
    if recipe.method in HEADS and HEADS[recipe.method].needs_target_layers:
        raise _needs_layers(f"{recipe.method} is built like", "Choose another method")
    if isinstance(options := recipe.options, StudentOptions) and options.student == CUT and not recipe.init_from:
        raise _needs_layers("A cut student is made of", "Name a small model in drafter.student")


def _needs_layers(what: str, remedy: str) -> DraftsmithError:
    return DraftsmithError(
        f"{what} the target's layers, which are never loaded with --endpoint. {remedy}, or train without a server."
    )
