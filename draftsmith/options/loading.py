"""Where a model runs, in what precision, and how."""

import json
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, field_validator

from draftsmith.errors import DraftsmithError
from draftsmith.schema import Schema

if TYPE_CHECKING:
    import torch

_DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Loading(Schema):
    device: str = Field(
        default="auto", description="auto, cpu, mps, cuda or cuda:N. auto takes CUDA, else MPS, else the CPU."
    )
    dtype: Literal["auto", "float32", "float16", "bfloat16", "fp32", "fp16", "bf16"] = Field(
        default="auto",
        description="auto, float32, bfloat16 or float16. auto is float32 on a CPU, bfloat16 on CUDA GPUs that have "
        "it, and otherwise float16.",
    )
    device_map: str | dict[str, int | str] | None = Field(
        default=None, description="A transformers device map. auto splits the target's layers over the GPUs."
    )
    tensor_parallel_size: int = Field(
        default=1,
        gt=0,
        description="The number of ranks over which each of the target's layers is split. Under torchrun, commands "
        "use all of them.",
    )
    quantization: dict[str, Any] | None = Field(
        default=None, description="A transformers quantization config for the target, as JSON."
    )
    trust_remote_code: bool = Field(default=False, description="Allow a model's own code to run.")
    execution: Literal["auto", "eager", "graph"] = Field(
        default="auto",
        description="graph runs each round as one captured graph, and eager launches each operator from Python. auto "
        "is graph on CUDA.",
    )

    @field_validator("device")
    @classmethod
    def _holds_weights(cls, device: str) -> str:
        if device == "meta":
            raise ValueError("meta holds no weights. Try auto or cpu")
        return device

    @field_validator("quantization", mode="before")
    @classmethod
    def _from_a_flag(cls, settings: Any) -> Any:
        return json.loads(settings) if isinstance(settings, str) else settings

    def shapes_only(self) -> Self:
        """Options for planning, which load the whole architecture in one process without fetching any weight."""
        dtype = dtype_name(self.torch_dtype())
        return self.model_copy(update={"device": "meta", "dtype": dtype, "tensor_parallel_size": 1})

    def torch_device(self) -> "torch.device":
        import torch

        if self.device == "auto":
            found = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
            return torch.device(found)
        try:
            return torch.empty(0, device=self.device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise DraftsmithError(f"The device {self.device!r} is not available here. Try auto or cpu.") from error

    def torch_dtype(self) -> "torch.dtype":
        import torch

        if self.dtype != "auto":
            return getattr(torch, _DTYPE_NAMES.get(self.dtype, self.dtype))
        kind = self.torch_device().type
        if kind == "cpu":
            return torch.float32  # most CPUs emulate 16-bit arithmetic, several times slower
        return torch.bfloat16 if kind == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float16


def dtype_name(dtype: "torch.dtype") -> str:
    return str(dtype).removeprefix("torch.")
