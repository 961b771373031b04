"""The multi-token-prediction module that some checkpoints carry beside their layers, and transformers does not load.

Its tensors go by DeepSeek-V3's names here, whichever layout the checkpoint has.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import pad

from draftsmith.errors import DraftsmithError
from draftsmith.files import read_json

# The prefixes of the checkpoint's names, by ours. The first that matches counts.
_QWEN = {
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "norm.": "mtp.norm.",
    "layer.": "mtp.layers.0.",
}
_DEEPSEEK = {part: "model.layers.{}." + part for part in ("enorm.", "hnorm.", "eh_proj.")}
_DEEPSEEK |= {"norm.": "model.layers.{}.shared_head.norm.", "layer.": "model.layers.{}."}
_LAYOUTS = dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"], _QWEN)
_LAYOUTS |= dict.fromkeys(["deepseek_v3", "glm4_moe", "glm4_moe_lite"], _DEEPSEEK)
FAMILIES = tuple(_LAYOUTS)

EXPERTS = "layer.mlp.experts."
_BORROWED = "layer.embed_tokens.", "layer.shared_head.head."  # copies of the target's own
_SCALE = "_scale_inv"  # after the name of an FP8 matrix: what each of its blocks is multiplied by
_READABLE = ".weight", "bias", "_proj", _SCALE  # other quantizers add tensors of other names
_FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class MtpCheckpoint:
    folder: Path
    places: dict[str, tuple[Path, str]]  # by our name: the file, and the name there

    @classmethod
    def find(cls, folder: Path, config: Any) -> Self | None:
        """`config` is that of the language model. None unless the folder has one module that can be read."""
        layout = _LAYOUTS.get(config.model_type, {})
        prefixes = {ours: theirs.format(config.num_hidden_layers) for ours, theirs in layout.items()}
        second, places = ("mtp.layers.1.", f"model.layers.{config.num_hidden_layers + 1}."), {}
        for file in sorted(folder.glob("*.safetensors")) if layout else ():
            with safe_open(file, "pt") as tensors:
                names = tensors.keys()
            if any(name.startswith(second) for name in names):
                return None
            for name in names:
                if ours := next((ours for ours, theirs in prefixes.items() if name.startswith(theirs)), None):
                    places[ours + name.removeprefix(prefixes[ours])] = file, name
        own = {name: place for name, place in places.items() if not name.startswith(_BORROWED)}
        return cls(folder, own) if "eh_proj.weight" in own and all(name.endswith(_READABLE) for name in own) else None

    def tensors(self, experts: bool = True, expert_dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor]]:
        """In float32 if they are stored in FP8, and with the experts stacked as transformers holds them."""
        apart: defaultdict[str, dict[int, str]] = defaultdict(dict)
        for name in self.places:
            if name.endswith(_SCALE) or (name.startswith(EXPERTS) and not experts):
                continue
            if match := re.fullmatch(rf"{EXPERTS}(\d+)\.(\w+)\.weight", name):
                apart[match[2]][int(match[1])] = name
            else:
                yield name, self._weight(name)

        def stacked(part: str) -> Tensor:
            return torch.stack([self._weight(name).to(expert_dtype) for _, name in sorted(apart[part].items())])

        if apart.keys() >= {"gate_proj", "up_proj", "down_proj"}:
            yield f"{EXPERTS}gate_up_proj", torch.cat([stacked("gate_proj"), stacked("up_proj")], dim=1)
            yield f"{EXPERTS}down_proj", stacked("down_proj")

    def as_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each in the dtype of the one that it replaces, with new scales if that is FP8."""
        stored = {}
        for name, tensor in tensors.items():
            tensor = tensor.detach().cpu()
            if name + _SCALE in self.places:
                rows, columns = self._block()
                whole = pad(tensor.abs(), (0, -tensor.shape[1] % columns, 0, -tensor.shape[0] % rows))
                largest = whole.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax(dim=(1, 3))
                scales = (largest.clamp_min(1e-12) / torch.finfo(_FP8).max).to(self._read(name + _SCALE).dtype)
                stored[name + _SCALE] = scales
                tensor = (tensor / self._spread(scales, tensor)).clamp(torch.finfo(_FP8).min, torch.finfo(_FP8).max)
            stored[name] = tensor.to(self._read(name).dtype).contiguous()
        return stored

    def rounded(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What `tensors` would be after writing them back and reading them again."""
        stored = self.as_stored(tensors)
        return {name: self._scaled(stored[name], stored.get(name + _SCALE)) for name in tensors}

    def _weight(self, name: str) -> Tensor:
        tensor = self._read(name)
        if name + _SCALE in self.places:
            return self._scaled(tensor, self._read(name + _SCALE))
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            raise DraftsmithError(
                f"The MTP module in {self.folder} is quantized, and not as FP8 blocks. Use the original checkpoint."
            )
        return tensor

    def _read(self, name: str) -> Tensor:
        file, stored_name = self.places[name]
        with safe_open(file, "pt") as tensors:
            return tensors.get_tensor(stored_name)

    def _scaled(self, matrix: Tensor, scales: Tensor | None) -> Tensor:
        return matrix if scales is None else matrix.float() * self._spread(scales, matrix)

    def _spread(self, scales: Tensor, matrix: Tensor) -> Tensor:
        rows, columns = self._block()
        spread = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        return spread[: matrix.shape[0], : matrix.shape[1]]

    def _block(self) -> list[int]:
        return read_json(self.folder / "config.json")["quantization_config"]["weight_block_size"]
