"""The entry point of exporting."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import HFValidationError, validate_repo_id

from draftsmith.data.chat.template import ChatOptions
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.prediction.deployment import Predictor, Serving, why_no_prediction
from draftsmith.evaluate.prediction.engine_costs import why_no_drafter_helps
from draftsmith.evaluate.prediction.loads import capped, when_to_stop
from draftsmith.evaluate.replay import chain_length
from draftsmith.evaluate.result_parts import Deployment, Load
from draftsmith.evaluate.results import RESULTS, Evaluation
from draftsmith.files import atomic, output_path, read_json, removed_if_killed, share_like, write_json, write_text
from draftsmith.formats import ENGINES, FORMATS, NATIVE
from draftsmith.formats.base import Contents, Launch
from draftsmith.formats.design import Design
from draftsmith.formats.engines.base import checked_file_type
from draftsmith.formats.folder import ADAPTER, SIDECAR, DrafterConfig, DrafterFolder, config_content, forget_config
from draftsmith.formats.layouts.common import trained_tensors
from draftsmith.heads.base import Drafter, Head
from draftsmith.heads.chain import chain_logits
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.heads.methods.native_mtp import NativeMtp, checkpoint_of
from draftsmith.health.alerts import write_alerts
from draftsmith.health.expectation import Expectation
from draftsmith.hub.card import card_header, copy_licence, markdown_table, model_card
from draftsmith.hub.upload import claim_repo, upload
from draftsmith.models.loading.checkpoint import lineage
from draftsmith.models.loading.target import Target
from draftsmith.models.model import Features
from draftsmith.options.decoding import Speculation
from draftsmith.options.loading import Loading
from draftsmith.pipeline.measured_target import target_to_export
from draftsmith.pipeline.publishable import publishable_config, publishable_recipe
from draftsmith.pipeline.run.folder import RECIPE
from draftsmith.progress import log, warn, warning_once
from draftsmith.report.tables import predicted
from draftsmith.report.verdict import prediction
from draftsmith.train.recipe import Recipe

_UNMEASURED_LENGTH = 3
_PROBE_TOKENS = 24


@dataclass(frozen=True)
class Export:
    folder: Path | None
    repo: str | None
    commit: str | None
    command: str  # that runs the drafter
    oldest_engine: str | None = None  # the first release that can run it, such as "vLLM 0.22"


@warning_once()
def export_drafter(
    drafter: str | PathLike[str],
    *,
    format: str = NATIVE,
    out: str | PathLike[str] | None = None,
    push: str | None = None,
    public: bool = False,
    base_model: str | None = None,
    target: str | PathLike[str] | None = None,
    num_speculative_tokens: int | None = None,
    hardware: str | None = None,
    batch_size: int | None = None,
    file_type: str | None = None,
    drafter_file_type: str | None = None,
    **loading: Any,
) -> Export:
    """Write a drafter in a serving engine's format, to a folder, to the Hub or to both, as `draftsmith export` does.

    The printed command drafts `num_speculative_tokens`, or else the best chain for `batch_size` concurrent requests on
    `hardware`. `file_type` and `drafter_file_type` are those of the two GGUF files, for an engine that takes
    those. `loading` takes the options for loading that `Decoder.from_pretrained` does.
    """
    if format not in FORMATS:
        raise DraftsmithError(f"There is no format {format!r}. The formats are: {', '.join(FORMATS)}.")
    Speculation.parse({"num_speculative_tokens": num_speculative_tokens}, "settings")
    engine = FORMATS[format].engine
    serving = Serving(engine, hardware, batch_size, checked_file_type(engine, file_type, "--file-type"))
    drafter_file_type = checked_file_type(engine, drafter_file_type, "--drafter-file-type")
    settings = Loading.parse(loading, "loading settings")
    source = DrafterFolder.open(fspath(drafter), settings.trust_remote_code)
    name = fspath(target) if target else source.own_target()
    usual = None if push else Path("exports") / f"{Path(source.name).resolve().name}-{format}"
    folder = usual if out is None else output_path(out)
    if folder and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise DraftsmithError(f"{folder} is not empty. Choose another --out.")
    if public and not push:
        raise DraftsmithError("--public says how to push. Add --push REPO.")
    Design.of(source, None).require(format)
    if (hardware or batch_size) and not _results(source):
        raise DraftsmithError(
            f"--hardware and --batch-size choose a chain by the drafter's results, and {source.name} has none. Run "
            "`draftsmith eval --out` and `draftsmith estimate`, and give the length with --num-speculative-tokens."
        )
    check_base_model(name, base_model, pushing=push is not None)
    repo = None if push is None else claim_repo(push, public, name, base_model)
    loaded = target_to_export(name, source, settings)
    return export_loaded(
        source, loaded, format, folder, repo, base_model, serving, num_speculative_tokens, drafter_file_type
    )


def check_base_model(target: str, base_model: str | None, pushing: bool) -> None:
    if base_model is not None:
        try:
            validate_repo_id(base_model)
        except HFValidationError:
            raise DraftsmithError(f"--base-model takes a Hub id such as owner/name, not {base_model!r}.") from None
    elif pushing and Path(target).is_dir():
        raise DraftsmithError(
            f"The target {target} is a local folder. Name its Hub id with --base-model, or push.base_model in a recipe."
        )


def export_loaded(
    source: DrafterFolder,
    target: Target,
    name: str,
    folder: Path | None,
    repo: str | None,
    base_model: str | None,
    serving: Serving | None = None,
    length: int | None = None,
    drafter_file_type: str | None = None,
) -> Export:
    Design.of(source, target).require(name)
    format_, drafter = FORMATS[name], source.load(target, torch.float32)
    config = _config(source, target, base_model).model_copy(update={"taps": drafter.taps})
    if isinstance(drafter, DraftModel):
        forget_config(drafter)
    if isinstance(drafter, NativeMtp) and name != NATIVE and (checkpoint := checkpoint_of(target)):
        drafter.load_state_dict(checkpoint.rounded(trained_tensors(drafter)), strict=False)  # as it will be read back
    own = source.path if source.config else None  # other tools write files of these names too
    results = _results(source)
    recipe = Recipe.load(own / RECIPE) if own and (own / RECIPE).is_file() else None
    serving = serving or Serving(format_.engine)
    deployment, stored = _deployment(source, target, results, serving), serving.costs(target.identity.fingerprint)
    predicts = _says_prediction(results, deployment, serving)
    if warning := deployment["warning"] if deployment else why_no_drafter_helps(stored):
        warn(warning)
    # The threshold was chosen together with the length, so a length that is given is drafted whole.
    threshold = deployment["by_concurrency"][0]["min_probability"] if deployment and predicts and not length else 0.0
    schedule = deployment["schedule"] if deployment and predicts and not length else []
    length, place = _draft_length(drafter, deployment, length), repo or str(folder)
    base, adapter, rank = _base_and_adapter(target, config.target.id, is_public=repo is not None)
    engine, lengths = ENGINES[format_.engine] if format_.engine else None, {}
    if engine and drafter.layout in engine.scheduled_layouts and (engine.schedules_adapters or not adapter):
        # An engine reserves room for the longest draft, so a load that is named keeps its own length as the limit.
        lengths = capped(schedule, length if serving.batch_size else None)
        length = max(lengths.values(), default=length)
    contents = Contents(
        drafter,
        publishable_config(config) if repo else config,
        target,
        base,
        length,
        lengths,
        samples_drafts=bool(deployment and predicts and deployment["sampled_drafts"]),
    )
    launch = Launch(
        place=place,
        on_hub=bool(repo),
        adapter=adapter,
        lora_rank=rank,
        concurrency=serving.batch_size,
        gpus=deployment["cards"] if deployment else 1,
        trust_remote_code=target.loading.trust_remote_code or bool(recipe and recipe.loading.trust_remote_code),
        min_probability=threshold,
        file_type=serving.file_type or (stored[0].file_type if stored else None),
        drafter_file_type=drafter_file_type,
    )
    command = format_.command(contents, launch)
    oldest = f"{engine.title} {engine.oldest_release(contents)}" if engine else None
    advice = (
        [
            f"It needs {oldest} or later.",
            *_on_loads(schedule, contents),
            *engine.advice(contents, launch),
            *filter(None, [engine.caveat(drafter.layout, target), engine.on_images(contents)]),
        ]
        if engine
        else []
    )
    for sentence in advice:
        log(sentence)

    with ExitStack() as stack:
        janitor = stack.enter_context(ExitStack())  # outermost, so that it ends after the folder has been renamed
        staging = (
            stack.enter_context(atomic(folder.resolve()))
            if folder
            else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        janitor.enter_context(removed_if_killed(staging))
        expected = _probe(drafter, target)
        write_json(staging / SIDECAR, config_content(contents.config))
        format_.write(staging, contents)
        if expectation := (Expectation.of(results, deployment) if results else Expectation.read(source.path)):
            expectation.save(staging)
            if engine:
                write_alerts(staging, engine, expectation, length)
        if source.adapter:
            _copy_adapter(source.adapter, staging / ADAPTER, config.target.id)
        share_like(staging / SIDECAR, staging.rglob("*.safetensors"))
        notes = (
            _check(staging, drafter, expected, target)
            + ["Its adapter changes the target's output."] * config.adapts_target
        )
        notes += [" ".join(advice)] * bool(advice)
        if deployment and predicts:
            table, best = predicted(deployment), deployment["by_concurrency"][0]
            given = f" The command below drafts {length}." * (
                (length, threshold) != (best["num_speculative_tokens"], best["min_probability"])
            )
            notes[:0] = prediction(deployment) + given, markdown_table(table.headings, table.rows)
        header = card_header(target.identity.pinned, config.target.id)
        copy_licence(target.identity.pinned, staging)
        published = publishable_recipe(recipe, config.target.id) if recipe else None
        text = model_card(
            place, name, source.method, header, command, results.to_dict() if results else None, published, notes
        )
        write_text(staging / "README.md", text)
        if folder:
            stack.close()  # the folder is whole before the upload, which may fail
        return Export(folder, repo, upload(folder or staging, repo) if repo else None, command, oldest)


def _on_loads(schedule: Sequence[Load], contents: Contents) -> list[str]:
    steps = ", ".join(f"{length} from {load:,}" for load, length in contents.schedule.items())
    follows = [f"The command sets the draft length by the concurrent requests: {steps}."] * bool(steps)
    return follows + list(filter(None, [when_to_stop(schedule)]))


def _results(source: DrafterFolder) -> Evaluation | None:
    own = source.config and source.path and (source.path / RESULTS).is_file()
    return Evaluation.load(source.path) if own and source.path else None


def _base_and_adapter(target: Target, name: str, is_public: bool) -> tuple[str, str | None, int]:
    """A LoRA target's folder holds no model, so an engine is given its base model, and the adapter with its rank."""
    base, *adapters = lineage(target.identity.pinned)
    if not adapters:
        return name, None, 0
    config = read_json(adapters[-1].folder / "adapter_config.json")
    rank = max([config.get("r", 0), *(config.get("rank_pattern") or {}).values()])
    return "BASE_MODEL" if is_public and Path(base.name).is_dir() else base.name, name, rank


def _config(source: DrafterFolder, target: Target, base_model: str | None) -> DrafterConfig:
    identity = target.identity.model_copy(update={"id": base_model, "revision": None} if base_model else {})
    known: dict[str, Any] = {"method": source.method, "options": source.options, "target": identity}
    return (
        source.config.model_copy(update=known)
        if source.config
        else DrafterConfig(taps=(), chat=ChatOptions(), answers=None, **known)
    )


def _deployment(
    source: DrafterFolder, target: Target, results: Evaluation | None, serving: Serving
) -> Deployment | None:
    if not (results and results.chain):
        return None
    known = replace(results, target=target.identity.pinned, target_fingerprint=target.identity.fingerprint)
    predictor = Predictor.of(known, source, serving, target.loading.trust_remote_code)
    return predictor.deployment(serving.batch_size) if predictor.has_costs(serving.batch_size) else None


def _says_prediction(results: Evaluation | None, deployment: Deployment | None, serving: Serving) -> bool:
    """Logs the prediction for the engine, or why there is none."""
    if not serving.engine:
        return False
    reason = why_no_prediction(results) if results else "the drafter has no results of its own"
    if deployment and not reason:
        log(prediction(deployment))
        return True
    log(f"There is no predicted speedup: {reason or 'no round was timed, which `eval --endpoint` does'}.")
    return False


def _draft_length(drafter: Drafter, deployment: Deployment | None, asked: int | None) -> int:
    if asked and drafter.max_depth and asked > drafter.max_depth:
        raise DraftsmithError(f"This drafter drafts {drafter.max_depth} tokens at most. Ask for no more.")
    if asked:
        return asked
    if not deployment:
        return chain_length(drafter) if drafter.block_size else min(_UNMEASURED_LENGTH, chain_length(drafter))
    best = deployment["by_concurrency"][0]["num_speculative_tokens"]
    log(f"The best chain length is {best}, by {deployment['basis']}.")
    return best


def _copy_adapter(source: Path, destination: Path, target: str) -> None:
    config = read_json(source / "adapter_config.json") | {"base_model_name_or_path": target}
    write_json(destination / "adapter_config.json", config)
    shutil.copyfile(source / "adapter_model.safetensors", destination / "adapter_model.safetensors")


@torch.no_grad()
def _probe(drafter: Drafter, target: Target) -> torch.Tensor:
    """Return the logits [draft tokens, draft vocabulary] of two drafts. Fixed random states stand for the target's."""
    tokens = tuple(index * 37 % min(len(target.tokenizer), 1000) for index in range(_PROBE_TOKENS))
    width, seeded = target.lm.width, torch.Generator().manual_seed(0)
    states = torch.randn(len(tokens) - 1, (1 + len(drafter.taps)) * width, generator=seeded)
    features = Features(*states.to(target.lm.device, target.lm.dtype).tensor_split([width], dim=1))
    forced = tokens[1 : min(drafter.max_depth or 3, 3)]
    return torch.cat([chain_logits(drafter, tokens[: end + 1], features[:end], forced) for end in (8, len(features))])


def _check(folder: Path, original: Drafter, expected: torch.Tensor, target: Target) -> list[str]:
    """Load the export strictly, as any import is, and compare its logits. Returns what its users should know."""
    reloaded = DrafterFolder.open(str(folder), target.loading.trust_remote_code).load(target, torch.float32)
    logits = _probe(reloaded, target)
    kept = torch.isin(reloaded.vocabulary, original.vocabulary)
    if kept.sum() != expected.shape[1] or not (logits[:, kept] - expected).abs().max() <= 1e-3 * expected.abs().max():
        raise DraftsmithError("The export does not reproduce the drafter's logits, so it was discarded. This is a bug.")
    if kept.all() or (isinstance(reloaded, Head) and reloaded.options.train_output):
        return []
    caveat = (
        f"In this format it drafts over the target's whole vocabulary, not the {len(original.vocabulary):,} tokens "
        "that it was trained and measured on. That changes its acceptance: run `draftsmith eval` on the export."
    )
    warn(caveat)
    return [caveat]
