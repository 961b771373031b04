"""The recipe: every choice of a training run, with its default for one CPU process.

docs/recipes.md explains the keys, and `pipeline/planning/defaults.py` chooses some of them for other hardware.
"""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from draftsmith.data.chat.template import ChatOptions
from draftsmith.data.source import Source
from draftsmith.distill.students import StudentOptions
from draftsmith.errors import DraftsmithError
from draftsmith.formats.support import FormatName, options_for
from draftsmith.heads import HEADS
from draftsmith.heads.methods import draft_model
from draftsmith.models.loading.adapters import Lora
from draftsmith.options.decoding import BatchSize, Sampling
from draftsmith.options.loading import Loading
from draftsmith.schema import Schema
from draftsmith.train.losses import LossName
from draftsmith.train.recipe_file import read_recipe, with_override

AUTO = "auto"
_LARGEST = {"minutes": 365 * 24 * 60, "train.epochs": 10_000, "train.steps": 10**8, "train.batch_tokens": 2**26}
_SMALLEST_HEAD = 8  # of a new drafter: priming divides a head between matching tokens and finding positions
SELF_WRITTEN_ROWS = 2000  # when neither data nor a time budget says how many

METHODS: dict[str, type[Schema]] = {name: head.Options for name, head in HEADS.items()} | {
    draft_model.METHOD: StudentOptions
}


class Data(Schema):
    sources: list[Source] = Field(default_factory=list)
    rows: PositiveInt | None = None
    self_written: float = Field(default=0.0, ge=0, lt=1)  # the share of training prompts that the target adds to those
    top_up: bool = False  # with self-written prompts, once the sources have run out
    steer_prompts: bool = True
    answers: Literal["target", "dataset"] = "target"
    dtype: Literal["float32", "bfloat16", "float16"] | None = None  # of the target as it teaches, if not `loading`'s
    temperature: NonNegativeFloat = 0.0
    max_new_tokens: PositiveInt = 256
    max_length: int = Field(default=2048, ge=4)
    batch_size: BatchSize = 64
    validation_prompts: PositiveInt = 8
    test_prompts: PositiveInt = 24
    features: Literal["auto", "cached", "online"] = "auto"
    cache_dir: str | None = None

    @field_validator("sources", mode="before")
    @classmethod
    def _one_or_many(cls, sources: Any) -> Any:
        return [sources] if isinstance(sources, str | Mapping) else sources


class Train(Schema):
    loss: LossName = "kl"
    teacher_temperature: PositiveFloat | None = None
    vocab_share: float = Field(default=0.5, gt=0, le=1)
    depth_decay: float = Field(default=0.8, gt=0, le=1)
    depth_weights: Literal["decay", "d_pace"] = "decay"
    on_policy: float = Field(default=0.0, ge=0, le=1)
    epochs: PositiveFloat = 4
    steps: NonNegativeInt | None = None
    optimizer: Literal["adamw", "muon"] | None = None
    muon_block: PositiveInt | None = None  # the rows of a matrix that are orthogonalised together
    learning_rate: PositiveFloat | None = None
    warmup_steps: NonNegativeInt = 10
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    batch_tokens: PositiveInt = 1024
    micro_batch_tokens: PositiveInt = 2048
    chunk_tokens: PositiveInt = 256
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    compile: Literal["auto"] | bool = "auto"
    gradient_checkpointing: bool = False
    sharding: Literal["auto", "ddp", "fsdp2"] = "auto"
    validate_every: PositiveInt = 100
    checkpoint_minutes: PositiveFloat = 5
    keep_checkpoints: PositiveInt = 2
    publish: Literal["last", "best"] = "last"
    trackers: list[Literal["wandb", "tensorboard"]] = Field(default_factory=list)


class TargetAdapter(Lora):
    """Medusa-2: LoRA weights on the target, trained with the heads and held close to the original by a KL term."""

    heads_only_steps: NonNegativeInt = 100
    learning_rate: PositiveFloat = 1e-4
    kl_weight: NonNegativeFloat = 10.0


class Push(Schema):
    """Upload the drafter once it has been measured."""

    repo: str
    format: FormatName = "draftsmith"
    public: bool = False
    base_model: str | None = None


class Recipe(Schema):
    """Build one with `Recipe.load`, which reports a mistake as a `DraftsmithError`."""

    target: str = Field(min_length=1)
    method: str = "eagle3"
    minutes: PositiveFloat | None = None
    out: str | None = None
    seed: int = Field(default=0, ge=0, lt=2**32)
    init_from: str | None = None
    engine: Literal["vllm", "sglang", "llama.cpp"] | None = None
    loading: Loading = Loading()
    chat: ChatOptions = ChatOptions()
    data: Data = Data()
    drafter: dict[str, Any] = Field(default_factory=dict)
    train: Train = Train()
    target_adapter: TargetAdapter | None = None
    push: Push | None = None

    @classmethod
    def load(cls, file: str | PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read a YAML file or a bundled recipe by name, and then set dotted keys such as `train.epochs`."""
        values = read_recipe(fspath(file)) if file else {}
        for key, value in (overrides or {}).items():
            values = with_override(values, key, value)
        return cls.parse(values, f"recipe {file}" if file else "recipe")

    def given(self) -> dict[str, Any]:
        """The keys that were set, even to their defaults, with their values. Those of a section are dotted."""
        values = self.model_dump(exclude_unset=True)
        sections = {name: values.pop(name) for name in list(values) if isinstance(values[name], dict)}
        return values | {f"{name}.{key}": value for name in sections for key, value in sections[name].items()}

    def with_keys(self, keys: Mapping[str, Any]) -> Self:
        values = self.model_dump(exclude_unset=True)
        for key, value in keys.items():
            values = with_override(values, key, value)
        return self.parse(values, "recipe")

    def with_unset(self, keys: Mapping[str, Any]) -> Self:
        """Set those of the dotted keys that are not set yet."""
        given = self.given()
        return self.with_keys({key: value for key, value in keys.items() if key not in given})

    def check_limits(self) -> None:
        """Refuse what can only be a typing error. This is for new runs: a stored recipe opens whatever it holds."""
        given = self.given()
        for key, most in _LARGEST.items():
            if (given.get(key) or 0) > most:
                raise DraftsmithError(f"Invalid recipe: {key} can be {most:,} at most.")
        if isinstance(size := self.drafter.get("head_dim"), int) and size < _SMALLEST_HEAD and not self.init_from:
            raise DraftsmithError(f"Invalid recipe: drafter.head_dim must be at least {_SMALLEST_HEAD}, such as 64.")

    def for_its_engine(self) -> Self:
        """With those defaults of a new head turned off that its engine, or the format to push, cannot run."""
        names = [] if self.init_from else [self.engine, self.push.format if self.push else None]
        off = {f"drafter.{key}": value for name in names for key, value in options_for(name, self.method).items()}
        return self.with_unset(off)

    @property
    def compares(self) -> bool:
        """Whether the run chooses its method: `auto`, or several names with commas between them."""
        return self.method == AUTO or "," in self.method

    @property
    def inherits_method(self) -> bool:
        """Whether it leaves the method to the drafter in `init_from`."""
        return bool(self.init_from) and (self.method == AUTO or "method" not in self.model_fields_set)

    @property
    def named_methods(self) -> list[str]:
        return [] if self.method == AUTO else list(dict.fromkeys(map(str.strip, self.method.split(","))))

    @property
    def options(self) -> Any:
        """The `drafter` section, as the method's own typed options."""
        return METHODS[self.method].parse(self.drafter, f"drafter section for {self.method}")

    @property
    def answering(self) -> Sampling:
        """How the target writes answers. What is left unset comes from its generation config."""
        return Sampling(temperature=self.data.temperature, max_new_tokens=self.data.max_new_tokens, seed=self.seed)

    @property
    def teacher_temperature(self) -> float:
        """A head cannot model the whole distribution, and for greedy traffic does better on a sharpened one."""
        usual = min(1.0, max(0.5, self.data.temperature)) if self.method in HEADS else 1.0
        return self.train.teacher_temperature or usual

    @model_validator(mode="before")
    @classmethod
    def _needs_a_target(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and "target" not in values and values.keys() <= cls.model_fields.keys():
            raise ValueError("no target is named. Give a model's Hub id or folder with --target, or as `target:`")
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if unknown := [name for name in self.named_methods if name not in METHODS]:
            raise ValueError(f"unknown method {unknown[0]!r}. The methods are: {', '.join(METHODS)}, and {AUTO}")
        if self.inherits_method:  # the rest is checked once the run has opened that drafter
            return self
        if self.compares:
            if self.init_from or self.target_adapter:
                raise ValueError("init_from and target_adapter go with one method. Name it")
            return self
        _ = self.options
        reads_features = self.method in HEADS
        if self.train.on_policy and reads_features:
            raise ValueError(f"train.on_policy needs a drafter that can write on its own, which {self.method} cannot")
        if self.target_adapter and not reads_features:
            raise ValueError(f"target_adapter helps heads read the target, and {self.method} does not read it")
        if self.target_adapter and (self.loading.quantization or self.loading.device_map):
            raise ValueError("target_adapter needs the whole target on one device, not quantized")
        return self


def differences(first: Mapping[str, Any], second: Mapping[str, Any], ignored: Sequence[str] = ()) -> list[str]:
    """The dotted keys at which two dumped recipes differ."""
    found = []
    for key in {**first, **second}:
        one, other = first.get(key), second.get(key)
        if isinstance(one, Mapping) and isinstance(other, Mapping) and key not in ignored:
            found += [f"{key}.{inner}" for inner in differences(one, other)]
        elif one != other:
            found.append(key)
    return [key for key in found if key not in ignored]
