"""DFlash as transformers' `generate` runs it: its built-in block drafter has the same layers under other names."""

from torch import Tensor

from draftsmith.formats import blocks
from draftsmith.formats.portable import Config, Exported, Imported, renamed, trained_tensors
from draftsmith.heads.methods.dflash import DFlash

MODEL_TYPE = "muse_glimmer_assistant"
_NAMES = {"fc.": "encoder.fc.", "hidden_norm.": "encoder.output_norm_enc."}


def write(head: DFlash) -> Exported:
    config = {
        "architectures": ["MuseGlimmerAssistantModel"],
        **blocks.block_layers(head, MODEL_TYPE),
        **blocks.block_keys(head),
        "block_size": head.options.block_size,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    return Exported(config, renamed(trained_tensors(head), _NAMES))


def read(config: Config, tensors: dict[str, Tensor]) -> Imported:
    return blocks.read_block(config, renamed(tensors, {theirs: ours for ours, theirs in _NAMES.items()}))
