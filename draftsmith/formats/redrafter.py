"""The layout of Apple's recurrent drafter."""

from torch import Tensor

from draftsmith.formats.portable import Config, Exported, Imported, renamed, require, trained_tensors, widened
from draftsmith.heads.base import OWN_OUTPUT
from draftsmith.heads.methods.redrafter import Redrafter

MODEL_TYPE = "recurrent_drafting_drafter"


def write(head: Redrafter) -> Exported:
    layers, tensors = head.options.num_layers, trained_tensors(head)
    matrix = head.output.projection.weight
    if (project := tensors.pop("project.weight", None)) is not None:
        matrix = matrix @ project
    config = {
        "model_type": MODEL_TYPE,
        "vocab_size": head.vocab_size,
        "hidden_size": matrix.shape[1] // 2,
        "exit_dim": matrix.shape[1],
        "num_draft_layers": layers,
        "rnn": True,
    }
    return Exported(
        config, renamed(tensors, {"blocks.": "lm_head."}) | {f"lm_head.{layers}.weight": widened(matrix, head)}
    )


def read(config: Config, tensors: dict[str, Tensor]) -> Imported:
    require(config["rnn"], "a ReDrafter without its RNN")
    require(config["exit_dim"] == 2 * config["hidden_size"], "an exit_dim other than twice the hidden size")
    layers = config["num_draft_layers"]
    tensors = renamed(tensors, {f"lm_head.{layers}.weight": OWN_OUTPUT, "lm_head.": "blocks."})
    return Imported("redrafter", {"num_layers": layers, "train_output": True}, tensors)
