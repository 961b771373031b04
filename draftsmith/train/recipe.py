"""The recipe: every choice of a training run, with its default for one CPU process.

The reference is generated from the descriptions here. `pipeline/planning/` chooses some of the keys for other hardware.
"""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Annotated, Any, Literal, Self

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
from draftsmith.distill.served.options import TeacherOptions
from draftsmith.distill.students import StudentOptions
from draftsmith.errors import DraftsmithError
from draftsmith.formats import ENGINES, FORMATS, NATIVE
from draftsmith.heads import HEADS, METHODS
from draftsmith.models.loading.adapters import Lora
from draftsmith.options.decoding import BatchSize, Sampling
from draftsmith.options.loading import Loading
from draftsmith.registry import alternatives, one_of
from draftsmith.schema import Schema
from draftsmith.train.losses import LossName
from draftsmith.train.recipe_file import read_recipe, with_override

AUTO = "auto"
LARGEST = {"minutes": 365 * 24 * 60, "train.epochs": 10_000, "train.steps": 10**8, "train.batch_tokens": 2**26}
SHORTEST_CONTEXT = 64
_SMALLEST_HEAD = 8  # of a new drafter: priming divides a head between matching tokens and finding positions
SELF_WRITTEN_ROWS = 2000  # when neither data nor a time budget says how many


def options_of(method: str) -> type[Schema]:
    """Return the schema of a method's `drafter` section."""
    return HEADS[method].Options if method in HEADS else StudentOptions


class Data(Schema):
    sources: list[Source] = Field(
        default_factory=list,
        description="The data to train on: files, folders or Hub datasets. Without any, the target writes its own "
        "prompts.",
    )
    rows: PositiveInt | None = Field(
        default=None,
        description="The most rows to train on. By default it is all of them. With neither sources nor `minutes` it "
        "is 2,000, or 20,000 on GPUs.",
    )
    self_written: float = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="The share of the training prompts that the target writes in addition to yours, since a drafter "
        "that learns from a few prompts of one kind is weak on all others. It becomes 0.5 in a timed run of a new "
        "drafter on fewer than 10,000 rows that are not logs. Held-out prompts still come only from your data.",
    )
    top_up: bool = Field(
        default=False,
        description="If your data runs out before `minutes` or `rows` do, the target writes all further prompts. It "
        "becomes true where `self_written` becomes 0.5.",
    )
    steer_prompts: bool = Field(
        default=True, description="Give most self-written prompts their opening words, to vary their topics."
    )
    answers: Literal["target", "dataset"] = Field(
        default="target",
        description="Whose answers to train on. The target's own are what the drafter will have to predict. "
        "Validation always uses the target's.",
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = Field(
        default=None,
        description="The target's type while it writes answers and hidden states. By default it is `loading.dtype`, "
        "or bfloat16 on a CPU that is faster in it.",
    )
    temperature: NonNegativeFloat = Field(
        default=0.0,
        description="The temperature at which the target answers. Set it to match your traffic, unless logs supply "
        "it. `eval` reuses it.",
    )
    top_p: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The top-p with which the target answers. By default it is that of the logs, or else of the "
        "target's generation config. `eval` reuses it.",
    )
    max_new_tokens: PositiveInt = Field(
        default=256,
        description="The longest answer, which `eval` reuses. Logs supply it if there are any. On GPUs it is "
        "otherwise 1,024, or 4,096 for a model that reasons, and is cut down as far as 256 until an example fits in "
        "memory and four answers in a row fit in the time.",
    )
    max_length: int = Field(
        default=2048,
        ge=4,
        description="The most tokens in a prompt and its answer. Longer prompts are skipped, and longer answers are "
        "cut. With logs or on GPUs it grows to hold the longest answer and a prompt: the logs', or else three times "
        "the answer up to 4,096, or 512 if self-written. With a longer `max_context`, it is that.",
    )
    long_share: float = Field(
        default=0.25,
        ge=0,
        le=1,
        description="With `max_context`, short conversations are also joined into long examples, until those have this "
        "share of the data's tokens or number a few hundred. The data's own long conversations count toward it.",
    )
    batch_size: BatchSize = Field(
        default=64,
        description="The answers that the target writes at once. On GPUs it is as many as the KV pool holds half- "
        "finished, up to 256.",
    )
    validation_prompts: PositiveInt = Field(
        default=8,
        description="The prompts held out for validation. With `test_prompts` they take at most a fifth of the data. "
        "It becomes 64 on GPUs, 24 when methods are compared, and 4 in a CPU run of under 5 minutes that writes its "
        "own prompts.",
    )
    test_prompts: PositiveInt = Field(
        default=24,
        description="The prompts held out for the final measurement. It becomes 64 on GPUs, unless there are "
        "`minutes` or answers above 1,024 tokens, and 12 in a CPU run of under 5 minutes that writes its own "
        "prompts.",
    )
    test_source: Source | None = Field(
        default=None,
        description="Data whose prompts are used for the final measurement, in place of a share of `sources`. Rows of "
        "`sources` with the same prompts are not trained on.",
    )
    features: Literal["auto", "cached", "online"] = Field(
        default="auto",
        description="Whether the target's hidden states are cached on disk or computed again at every step. The loss "
        "is the same. `auto` caches them if they fit in half of the free space.",
    )
    feature_dtype: Literal["auto", "float8"] = Field(
        default="auto",
        description="How cached hidden states are stored. `auto` keeps the target's type. `float8` takes half of a "
        "16-bit cache, with one scale for each token and layer.",
    )
    cache_dir: str | None = Field(
        default=None,
        description="The folder for cached answers and hidden states. By default it is `$DRAFTSMITH_CACHE`, or "
        "`~/.cache/draftsmith`.",
    )

    @field_validator("sources", mode="before")
    @classmethod
    def _one_or_many(cls, sources: Any) -> Any:
        return [sources] if isinstance(sources, str | Mapping) else sources


class Train(Schema):
    loss: LossName = Field(
        default="kl",
        description="With the teacher's p, the drafter's q and a = Σ min(p, q): `kl` is KL(p‖q), whose gradient "
        "stays strong when the drafter is far off. `ce` is −log q of the actual token, `reverse_kl` is KL(q‖p), and "
        "`js` is the Jensen-Shannon divergence. `tv` is 1 − a, `lk_log` is −log a, and `lk_hybrid` moves from `kl` "
        "to `tv` as a rises.",
    )
    teacher_temperature: PositiveFloat | None = Field(
        default=None,
        description="Below 1, it sharpens the teacher's distribution toward its top token. A head cannot model the "
        "whole distribution, and does better so on greedy traffic. By default it is `data.temperature` held between "
        "0.5 and 1, or 1 for a draft model.",
    )
    vocab_share: float = Field(
        default=0.5,
        gt=0,
        le=1,
        description="To save time, a head trains on only this most frequent share of its draft vocabulary, but on at "
        "least 8,192 tokens. What it learns carries over through the frozen output layer. A head with weights for "
        "each token trains on all of it, as does any on GPUs.",
    )
    depth_decay: float = Field(
        default=0.8,
        gt=0,
        le=1,
        description="The loss at draft depth d is weighted by this to the power d − 1, since a later token counts "
        "only if the earlier ones are accepted.",
    )
    depth_weights: Literal["decay", "d_pace"] = Field(
        default="decay",
        description="`d_pace` instead weights each depth by what it adds to that draft's expected acceptance length. "
        "Block drafters get it on GPUs.",
    )
    on_policy: float = Field(
        default=0.0, ge=0, le=1, description="The share of the answers that a draft model writes itself."
    )
    epochs: PositiveFloat = Field(
        default=4,
        description="The passes over the data. With `minutes` it is an upper limit, and becomes 8, since a few more "
        "passes are better than ending early.",
    )
    steps: NonNegativeInt | None = Field(
        default=None,
        description="Train for exactly this many steps, regardless of `epochs` and `minutes`. 0 saves the drafter "
        "without gradient training.",
    )
    optimizer: Literal["adamw", "muon"] | None = Field(
        default=None,
        description="By default it is the method's own. Muon, with which a new head learns more in the same time, "
        "updates the hidden matrices and leaves the rest to AdamW.",
    )
    muon_block: PositiveInt | None = Field(
        default=None,
        description="Muon orthogonalises this many rows of a matrix at a time, so that its work does not grow with "
        "the width. Unless you set it, it is a sixteenth of the batch, as a power of two and at least 128. `null` "
        "takes whole matrices.",
    )
    learning_rate: PositiveFloat | None = Field(
        default=None,
        description="The peak rate, which decays linearly to zero over the last 40% of the steps. By default it is "
        "the method's own × √(`batch_tokens` / 1,024) × 576 / hidden size, but never above the method's own, and it "
        "stops growing at 16,384 tokens. The rule is extrapolated from a 135M target, so halve the rate if the loss "
        "is unstable.",
    )
    warmup_steps: NonNegativeInt = Field(
        default=10,
        description="The steps over which the rate rises. On GPUs or with `minutes`, it is a twentieth of the steps, "
        "up to 100.",
    )
    weight_decay: NonNegativeFloat = Field(default=0.0, description="As in transformers' `Trainer`.")
    max_grad_norm: PositiveFloat = Field(default=1.0, description="The gradient's norm is clipped to this.")
    batch_tokens: PositiveInt = Field(
        default=1024,
        description="The batch over all ranks. A step takes whole examples until it has this many tokens. Unless you "
        "set it, it is at least the hidden size, and enough that no rank is idle. On GPUs it is chosen to give about "
        "2,000 steps, up to about 131,072 tokens.",
    )
    micro_batch_tokens: PositiveInt = Field(
        default=2048,
        description="The tokens in one pass on one rank. Gradients accumulate over the passes. On GPUs it is about "
        "8,192, as a multiple of the longest example, or less if that does not fit.",
    )
    chunk_tokens: PositiveInt = Field(
        default=256, description="The positions whose logits are in memory at once. On GPUs it is 1,024."
    )
    precision: Literal["auto", "bf16", "fp32"] = Field(
        default="auto",
        description="The type of the matrix products. `auto` takes bf16 where it is faster: on GPUs, and on CPUs "
        "with AVX512-BF16 or AMX. Master weights are always fp32.",
    )
    compile: Literal["auto"] | bool = Field(
        default="auto",
        description="Whether to compile the head and the loss. `auto` does so on CUDA if the steps would otherwise "
        "take over four minutes, which is about when compiling repays its time.",
    )
    gradient_checkpointing: bool = Field(
        default=False,
        description="Recompute activations to save memory, for draft models and Medusa-2. On GPUs it is turned on if "
        "two of the longest examples would not fit without it.",
    )
    sharding: Literal["auto", "ddp", "fsdp2"] = Field(
        default="auto",
        description="How several ranks hold the drafter. `auto` follows the accelerate config. `fsdp2` cannot go "
        "with `on_policy`.",
    )
    validate_every: PositiveInt = Field(
        default=100,
        description="The steps between validations, each of which also saves a checkpoint. On GPUs or with "
        "`minutes`, it is a tenth of the steps if that is more.",
    )
    checkpoint_minutes: PositiveFloat = Field(default=5, description="The longest time between checkpoints.")
    keep_checkpoints: PositiveInt = Field(
        default=2, description="The recent checkpoints to keep, beside the one with the best validation loss."
    )
    publish: Literal["last", "best"] = Field(default="last", description="The checkpoint that becomes the drafter.")
    trackers: list[Literal["wandb", "tensorboard"]] = Field(
        default_factory=list, description="Where the metrics go, beside `metrics.jsonl`."
    )

    def in_bfloat16(self, by_default: bool) -> bool:
        """Whether matrix products run in bfloat16. `by_default` is what `auto` means on the hardware."""
        return by_default if self.precision == "auto" else self.precision == "bf16"


class TargetAdapter(Lora):
    """Medusa-2: LoRA weights on the target, trained with the heads and held close to the original by a KL term."""

    heads_only_steps: NonNegativeInt = Field(
        default=100, description="The steps for which the heads first train alone."
    )
    learning_rate: PositiveFloat = Field(default=1e-4, description="The adapter's peak rate.")
    kl_weight: NonNegativeFloat = Field(
        default=10.0, description="The weight of the KL term that keeps the adapted target close to the original."
    )


class Push(Schema):
    """Upload the drafter once it has been measured."""

    repo: str = Field(
        description="The Hub repository. It is created before training, so that a missing permission is found at once.",
    )
    format: Annotated[str, one_of(FORMATS)] = Field(default=NATIVE, description="The format to upload.")
    public: bool = Field(default=False, description="Make the repository public.")
    base_model: str | None = Field(default=None, description="The Hub id of a target that is a local folder.")


class Recipe(Schema):
    """Build one with `Recipe.load`, which reports a mistake as a `DraftsmithError`."""

    target: str = Field(min_length=1, description="The Hub id or the folder of a model, or of a peft adapter.")
    method: str = Field(
        default="eagle3",
        description="The drafting method. With `auto`, or several names with commas between them, the run compares "
        "them and trains the best. The default learns earliest, and so accepts most after a short run.",
    )
    minutes: PositiveFloat | None = Field(default=None, description="A wall-clock budget for the whole run.")
    out: str | None = Field(
        default=None, description="The folder for the drafter and its results. By default it is `runs/TARGET-METHOD`."
    )
    seed: int = Field(default=0, ge=0, lt=2**32, description="The random seed.")
    init_from: str | None = Field(
        default=None,
        description="A drafter to start from, trained here or by another toolkit. It keeps its method, its shape and "
        "its draft vocabulary.",
    )
    engine: str | None = Field(
        default=None,
        description=f"{alternatives(ENGINES)}, or several with commas between them. The run trains a drafter that "
        "all of them can serve, and reports its predicted speedup in the first.",
    )
    max_context: int | None = Field(
        default=None,
        ge=SHORTEST_CONTEXT,
        description="The longest conversation to serve, in tokens. The run prepares the drafter for it, and reports "
        "acceptance by context up to it. Logs supply it if their conversations are long.",
    )
    loading: Loading = Field(default=Loading(), description="Where the target runs, and in what precision.")
    teacher: TeacherOptions = Field(
        default=TeacherOptions(), description="vLLM servers that run the target, in place of the trainer."
    )
    chat: ChatOptions = Field(
        default=ChatOptions(),
        description="What your traffic adds to every conversation. It applies whenever the target writes prompts or "
        "answers. The drafter records it, and `eval` and `generate` reuse it.",
    )
    data: Data = Field(default=Data(), description="The prompts, and how the target answers them.")
    drafter: dict[str, Any] = Field(default_factory=dict, description="The method's own options.")
    train: Train = Field(default=Train(), description="The loss, the optimiser and the steps.")
    target_adapter: TargetAdapter | None = Field(
        default=None, description="Medusa-2: also train a LoRA adapter on the target. This changes the target's output."
    )
    push: Push | None = Field(default=None, description="Upload the drafter once it has been measured.")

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
        for key, most in LARGEST.items():
            if (given.get(key) or 0) > most:
                raise DraftsmithError(f"Invalid recipe: {key} can be {most:,} at most.")
        if isinstance(size := self.drafter.get("head_dim"), int) and size < _SMALLEST_HEAD and not self.init_from:
            raise DraftsmithError(f"Invalid recipe: drafter.head_dim must be at least {_SMALLEST_HEAD}, such as 64.")

    def for_its_engine(self) -> Self:
        """Turn off those defaults of a new head that its engine, or the format to push, cannot run."""
        names = [] if self.init_from else self.formats
        options = (option for name in names for option in FORMATS[name].turned_off(self.method))
        return self.with_unset({f"drafter.{option}": False for option in options})

    @property
    def engines(self) -> list[str]:
        return [] if self.engine is None else list(dict.fromkeys(map(str.strip, self.engine.split(","))))

    @property
    def first_engine(self) -> str | None:
        return next(iter(self.engines), None)

    @property
    def formats(self) -> list[str]:
        """The formats that must be able to hold the drafter."""
        return self.engines + ([self.push.format] if self.push else [])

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
        return options_of(self.method).parse(self.drafter, f"drafter section for {self.method}")

    @property
    def answering(self) -> Sampling:
        """How the target writes answers. What is left unset comes from its generation config."""
        settings = self.data.model_dump(include={"temperature", "top_p", "max_new_tokens"}, exclude_none=True)
        return Sampling(**settings, seed=self.seed)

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
        if unknown := [name for name in self.engines if name not in ENGINES]:
            raise ValueError(f"unknown engine {unknown[0]!r}. The engines are: {', '.join(ENGINES)}")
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
