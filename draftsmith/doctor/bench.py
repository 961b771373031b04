"""What every measurement runs on: the device, its limits, and a target, by default of random weights."""

import gc
import platform
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, TypeVar

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from draftsmith.doctor.figures import DeviceLimits
from draftsmith.doctor.sizes import Size
from draftsmith.doctor.timing import fastest, matmul_rate
from draftsmith.evaluate.machine import device_name
from draftsmith.models.checks.support import adopt, speed_up
from draftsmith.models.loading.identity import Identity, digest, tokenizer_digest
from draftsmith.models.loading.target import Target
from draftsmith.options.loading import Loading
from draftsmith.train.recipe import Recipe
from draftsmith.train.seeding import seed
from draftsmith.version import __version__

T = TypeVar("T")

NAME = "random-qwen3"


def random_target(config: Any, loading: Loading) -> Target:
    """Create a target on the device, and check and optimise it like a loaded one. It has no EOS to end an answer."""
    seed(0, loading.torch_device())
    with loading.torch_device():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(loading.torch_dtype())
    lm = adopt(NAME, model.requires_grad_(False))
    speed_up(lm, "exact")

    numerals = Tokenizer(models.WordLevel({str(token): token for token in range(lm.vocab_size)}, unk_token="0"))
    numerals.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=numerals, chat_template="{{ messages[-1].content }}")
    identity = Identity(
        id=NAME,
        revision=None,
        fingerprint=digest(config.to_json_string()),
        tokenizer=tokenizer_digest(tokenizer),
        hidden_size=lm.width,
        num_layers=lm.config.num_hidden_layers,
        vocab_size=lm.vocab_size,
    )
    return Target(lm, tokenizer, identity, frozenset(), loading)


class Bench:
    def __init__(self, size: Size, loading: Loading, scratch: Path) -> None:
        self.size, self.loading, self.scratch = size, loading, scratch
        self.device, self.dtype = self.loading.torch_device(), self.loading.torch_dtype()
        self._random = random.Random(0)

    @cached_property
    def target(self) -> Target:
        return random_target(Qwen3Config(**self.size.config), self.loading)

    @cached_property
    def limits(self) -> DeviceLimits:
        source, copy = torch.ones(2, self.size.buffer_bytes // 4, device=self.device)
        # Either a sum or a copy may be what saturates the memory bandwidth. A copy moves every byte twice.
        seconds = min(fastest(source.sum, self.device), fastest(lambda: copy.copy_(source), self.device) / 2)
        return DeviceLimits(source.nbytes / seconds, matmul_rate(self.size.matrix_side, self.dtype, self.device))

    @property
    def path(self) -> str:
        """The attention back end and the kind of layers that passed the checks at start-up."""
        lm = self.target.lm
        return f"{'Triton' if lm.triton else 'SDPA'}, {'fused' if lm.fused else 'stock'} layers"

    def describe(self) -> dict[str, Any]:
        name, versions = device_name(self.device), {"draftsmith": __version__, "python": platform.python_version()}
        if self.device.type == "cuda":
            name += f" ({torch.cuda.get_device_properties(self.device).total_memory / 2**30:.0f} GiB)"
            versions["CUDA"] = str(torch.version.cuda)
        for package in "torch", "triton", "transformers":
            with suppress(PackageNotFoundError):
                versions[package] = version(package)
        return {"device": name, "versions": versions, **vars(self.limits)}

    def tokens(self, count: int) -> list[int]:
        """Random tokens, which differ at each call so that no prefix is found in a cache."""
        return self._random.choices(range(self.target.lm.vocab_size), k=count)

    def recipe(self, keys: dict[str, Any]) -> Recipe:
        precision = "bf16" if self.dtype == torch.bfloat16 else "auto"
        train = {"train.vocab_share": 1.0, "train.precision": precision, "train.compile": self.size.compiles}
        return Recipe.load(None, {"target": NAME, **train, **keys})

    def repeated(self, trial: Callable[[], T], warm_ups: int = 1) -> list[T]:
        """Repeat `trial` for the allotted time and at least once. Warm-ups first compile and capture its shapes."""
        for _ in range(warm_ups):
            trial()
        deadline, results = time.monotonic() + self.size.seconds, [trial()]
        while time.monotonic() < deadline:
            results.append(trial())
        return results

    def release_memory(self) -> None:
        """Engines and their graphs are held in reference cycles, which only the garbage collector frees."""
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
