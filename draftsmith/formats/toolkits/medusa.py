"""Medusa's original format, which TGI reads too."""

import shlex

from torch import Tensor

from draftsmith.formats.base import Contents, Format, Launch
from draftsmith.formats.layouts.common import Config, Exported, Imported, Reader, renamed, widened
from draftsmith.formats.layouts.medusa import imported, output_matrices, residual_blocks
from draftsmith.heads.methods.medusa import Medusa


class OriginalMedusa(Format):
    name = "medusa"
    summary = "Medusa's original format, which TGI reads too. A token outside the draft vocabulary gets the mean logit."
    layouts = ("medusa",)
    weight_files = "medusa_lm_head.safetensors", "medusa_lm_head.pt"

    def reader(self, config: Config) -> Reader | None:
        return _read if "medusa_num_heads" in config and config.get("model_type") != "medusa" else None

    def convert(self, head: Medusa, contents: Contents) -> Exported:
        """TGI does not load the heads if the config has `architectures`."""
        layers = head.options.num_layers
        config = {
            "medusa_num_heads": head.options.num_heads,
            "medusa_num_layers": layers,
            "base_model_name_or_path": contents.config.target.id,
        }
        matrices = enumerate(output_matrices(head))
        outputs = {f"{index}.{layers}.weight": widened(matrix, head) for index, matrix in matrices}
        return Exported(config, renamed(residual_blocks(head), {"heads.": ""}) | outputs, self.weight_files[0])

    def command(self, contents: Contents, launch: Launch) -> str:
        return shlex.join(["text-generation-launcher", "--model-id", launch.place, "--speculate", str(contents.length)])


def _read(config: Config, tensors: dict[str, Tensor]) -> Imported:
    """Published configs often miscount the heads, so the tensors decide."""
    layers, heads = config["medusa_num_layers"], len({name.partition(".")[0] for name in tensors})
    outputs = [tensors.pop(name) for index in range(heads) if (name := f"{index}.{layers}.weight") in tensors]
    return imported(heads, layers, renamed(tensors, {"": "heads."}), outputs)


MEDUSA = OriginalMedusa()
