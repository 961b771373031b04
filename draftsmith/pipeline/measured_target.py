"""How much of its target a trained drafter needs here, and the teacher that may stand in for the rest."""

from os import PathLike, fspath

from draftsmith.decode.model_pair import ModelPair
from draftsmith.distill.served.launch import Launch
from draftsmith.distill.served.options import TeacherOptions
from draftsmith.distill.served.server import writes_hidden_states
from draftsmith.distill.served.teacher import ServedTeacher
from draftsmith.errors import DraftsmithError, UnsupportedModel
from draftsmith.evaluate.comparison import taps_of
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads import METHODS
from draftsmith.models.hardware import Hardware
from draftsmith.models.loading.checkpoint import lineage
from draftsmith.models.loading.in_memory import LoadedModel
from draftsmith.models.loading.outer_layers import load_outer_layers
from draftsmith.models.loading.shards import has_all_weights
from draftsmith.models.loading.target import Target, load_target
from draftsmith.options.loading import Loading
from draftsmith.pipeline.run.folder import RECIPE
from draftsmith.progress import log
from draftsmith.train.recipe import Recipe


def target_to_measure(
    source: str | LoadedModel | None, folder: DrafterFolder | None, loading: Loading, has_server: bool
) -> str | LoadedModel | Target | None:
    """Return what `load_pair` should get. With a server, that may be the target's outer layers alone."""
    was_served = bool(folder and folder.served_teacher)
    name = source or (folder.own_target() if folder else None)
    if not isinstance(name, str) or not (has_server or was_served) or _needs_layers(name, folder):
        return name
    if has_server and (was_served or not _runs_here(name, loading)):
        log(f"The server runs {name}, so its layers are not loaded.")
        return load_outer_layers(name, loading)
    if not (has_server or source or _runs_here(name, loading)):
        raise DraftsmithError(
            f"This drafter learnt from a server, and {name} is not ready to run here. Give --endpoint with its "
            "teacher, or with a server that runs the drafter. To load the whole target anyway, name it with --target."
        )
    return name


def target_to_export(name: str, folder: DrafterFolder, loading: Loading) -> Target:
    is_served = folder.served_teacher and not _needs_layers(name, folder)
    return load_outer_layers(name, loading) if is_served else load_target(name, loading)


def teacher_at(
    url: str, shared_dir: str | PathLike[str] | None, pair: ModelPair, *others: ModelPair
) -> ServedTeacher | None:
    """Return the server as a teacher if it writes hidden states. The caller must close it."""
    folder = pair.folder
    was_served = bool(folder and folder.served_teacher)
    if not shared_dir and was_served and folder and folder.path and (folder.path / RECIPE).is_file():
        shared_dir = Recipe.load(folder.path / RECIPE).teacher.shared_dir
    options = TeacherOptions(shared_dir=fspath(shared_dir) if shared_dir else None)
    if not writes_hidden_states(url, options.folder, is_likely=was_served or bool(shared_dir)):
        return None
    launch = Launch(pair.target, taps_of([pair, *others]), options.folder, image_args=pair.chat.options.image_args)
    return ServedTeacher(launch, options.model_copy(update={"endpoints": [url]}))


def _needs_layers(name: str, folder: DrafterFolder | None) -> bool:
    if any(checkpoint.has_adapter for checkpoint in lineage(name)):
        return True
    return bool(folder and (folder.adapter or METHODS[folder.method].needs_target_layers))


def _runs_here(name: str, loading: Loading) -> bool:
    """Whether the target's weights are on this machine, our decoder takes its family, and the device has room."""
    if not has_all_weights(lineage(name)[0]):
        return False
    try:
        weights = load_target(name, loading.shapes_only()).lm.parameters()
    except UnsupportedModel:
        return False
    is_arranged = loading.quantization or loading.device_map or loading.tensor_parallel_size > 1
    return bool(is_arranged) or sum(weight.nbytes for weight in weights) < Hardware.like(loading.torch_device()).memory
