"""The format of Apple's recurrent drafter."""

from torch import Tensor

from draftsmith.formats.base import Contents, Format, Launch
from draftsmith.formats.layouts.common import (
    Config,
    Exported,
    Imported,
    Reader,
    renamed,
    require,
    trained_tensors,
    widened,
)
from draftsmith.formats.refusals import scaled_embeddings
from draftsmith.heads.base import OWN_OUTPUT
from draftsmith.heads.methods.redrafter import Redrafter

_MODEL_TYPE = "recurrent_drafting_drafter"


class RecurrentDrafting(Format):
    name = "redrafter"
    summary = "The format of Apple's recurrent drafter. A token outside the draft vocabulary gets the mean logit."
    layouts = ("redrafter",)
    limits = (scaled_embeddings,)

    def reader(self, config: Config) -> Reader | None:
        return _read if config.get("model_type") == _MODEL_TYPE else None

    def convert(self, head: Redrafter, contents: Contents) -> Exported:
        layers, tensors = head.options.num_layers, trained_tensors(head)
        matrix = head.output.projection.weight
        if (project := tensors.pop("project.weight", None)) is not None:
            matrix = matrix @ project
        config = {
            "model_type": _MODEL_TYPE,
            "vocab_size": head.vocab_size,
            "hidden_size": matrix.shape[1] // 2,
            "exit_dim": matrix.shape[1],
            "num_draft_layers": layers,
            "rnn": True,
        }
        output = {f"lm_head.{layers}.weight": widened(matrix, head)}
        return Exported(config, renamed(tensors, {"blocks.": "lm_head."}) | output)

    def command(self, contents: Contents, launch: Launch) -> str:
        return f"recurrent_drafting.modeling_drafter.Drafter.from_pretrained({launch.place!r})"


def _read(config: Config, tensors: dict[str, Tensor]) -> Imported:
    require(config["rnn"], "a ReDrafter without its RNN")
    require(config["exit_dim"] == 2 * config["hidden_size"], "an exit_dim other than twice the hidden size")
    layers = config["num_draft_layers"]
    tensors = renamed(tensors, {f"lm_head.{layers}.weight": OWN_OUTPUT, "lm_head.": "blocks."})
    return Imported(Redrafter.name, {"num_layers": layers, "train_output": True}, tensors)


REDRAFTER = RecurrentDrafting()
