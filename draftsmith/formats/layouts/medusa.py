"""What Medusa's two formats share: each head has an output matrix of its own."""

from torch import Tensor

from draftsmith.formats.layouts.common import Imported, trained_tensors
from draftsmith.heads.base import OWN_OUTPUT
from draftsmith.heads.methods.medusa import Medusa


def residual_blocks(head: Medusa) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in trained_tensors(head).items() if name.startswith("heads.")}


def output_matrices(head: Medusa) -> list[Tensor]:
    return [head.output_at(index).projection.weight for index in range(head.options.num_heads)]


def imported(heads: int, layers: int, blocks: dict[str, Tensor], outputs: list[Tensor]) -> Imported:
    names = [OWN_OUTPUT, *(f"later_outputs.{index}.projection.weight" for index in range(heads - 1))]
    options = {"num_heads": heads, "num_layers": layers, "train_output": bool(outputs)}
    return Imported(Medusa.name, options, blocks | dict(zip(names, outputs, strict=False)))
