"""Loading models and tokenizers from a folder or the Hub."""

from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.chat.template import ChatOptions
from draftsmith.data.images.processor import Processor
from draftsmith.errors import DraftsmithError, UnsupportedModel
from draftsmith.models.checks.support import adopt, check_architecture, speed_up
from draftsmith.models.contrast import Contrast
from draftsmith.models.fast_paths.linears import fits_fp16, pack_linears
from draftsmith.models.loading.adapters import adapts_towers, hiding_adapters, merge_adapter, resize_for_adapter
from draftsmith.models.loading.checkpoint import Checkpoint, fetching, lineage, load_config, load_tokenizer
from draftsmith.models.loading.identity import (
    Identity,
    digest,
    files_digest,
    fingerprint_in_memory,
    sketch,
    tokenizer_digest,
)
from draftsmith.models.loading.in_memory import LoadedModel
from draftsmith.models.loading.multimodal import (
    auto_class,
    backbone_of,
    drop_layers,
    drop_towers,
    skeleton,
    text_only_class,
    towers_only_class,
)
from draftsmith.models.loading.processor import processor_for
from draftsmith.models.loading.weights import check_quantizer, loading_weights, require_all_loaded
from draftsmith.models.model import CausalLM
from draftsmith.models.parallel import ShardedLM, check_split, load_split
from draftsmith.models.vision import Vision
from draftsmith.options.loading import Loading, dtype_name

# A device map may hold these values, which name no device.
_PLACEMENTS = {None, "auto", "balanced", "balanced_low_0", "sequential", "disk"}


@dataclass(frozen=True)
class Target:
    """The model to speed up, frozen and ready to decode."""

    lm: CausalLM
    tokenizer: Any
    identity: Identity
    eos_ids: frozenset[int]
    loading: Loading
    contrast: Contrast | None = None
    loaded_model: LoadedModel | None = None
    served_length: int | None = None  # A server may have been started with a shorter context than the model has.
    processor: Processor | None = None  # if it takes images

    def chat(self, options: ChatOptions, longest: int | None = None, date: datetime | None = None) -> ChatFormat:
        return ChatFormat(self.tokenizer, options, longest, date, self.processor)

    @property
    def source(self) -> str | LoadedModel:
        """What to pass to `load_target` to load this target again."""
        return self.loaded_model or self.identity.pinned

    def differs_from(self, recorded: Identity, adapted: bool) -> bool:
        """Return whether this target is known to have other weights than the recorded one.

        A fingerprint that was computed from files cannot be compared with a model that was given in memory.
        """
        signs, in_memory, _ = recorded.fingerprint.partition("-")
        if in_memory:
            return self.ranks == 1 and not adapted and signs != sketch(self.lm.model)
        return not self.loaded_model and recorded.fingerprint != self.identity.fingerprint

    @property
    def ranks(self) -> int:
        """The number of ranks over which the target is tensor-parallel."""
        return self.loading.tensor_parallel_size

    @property
    def context_length(self) -> int | None:
        limits = [self.lm.context_length, self.contrast.amateur.context_length if self.contrast else None]
        return min(filter(None, [*limits, self.served_length]), default=None)

    @property
    def generation_config(self) -> Any:
        return self.lm.model.generation_config


def load_target(
    source: str | LoadedModel, loading: Loading | None = None, adapter: Path | None = None, replicas: int = 1
) -> Target:
    """Load a model or a peft adapter by id or folder, or wrap a copy of a model that is already loaded.

    `adapter` is merged in, but is left out of the identity. All the ranks load a tensor-parallel target together, as
    `replicas` copies.
    """
    loading = loading or Loading()
    if isinstance(source, str):
        name, loaded_model, tokenizer = source, None, load_tokenizer(source, loading.trust_remote_code)
        model, known = _from_files(name, tokenizer, loading, adapter is not None, replicas)
    else:
        name, loaded_model, tokenizer = source.name, source, source.tokenizer
        loading = loading if loading.device == "meta" else source.loading(loading)
        model, known = _from_memory(source, loading, adapter is not None)
    # Merged weights have more precision than a 16-bit checkpoint holds. Rounding them back keeps the target as fast as
    # it was.
    rounded = adapter is not None and all(fits_fp16(weight.detach().float()) for weight in model.parameters())
    if adapter is not None:
        model = merge_adapter(model, adapter)
    ranks = loading.tensor_parallel_size
    lm = adopt(name, model.requires_grad_(False), partial(ShardedLM, ranks=ranks) if ranks > 1 else CausalLM)
    if ranks == 1 and not loading.device_map and len({weight.device for weight in model.parameters()}) == 1:
        speed_up(lm, "fp16" if rounded else "exact")
    target = target_of(lm, tokenizer, known, loading, loaded_model)
    if target.processor:
        load = partial(_load_towers, target.source, loading, lm.model.get_input_embeddings())
        lm.vision = Vision(name, target.processor, load, has_mrope=hasattr(model.base_model, "get_rope_index"))
    return target


def _load_towers(source: str | LoadedModel, loading: Loading, embedding: Any) -> Any:
    """Load the stock model for its image encoder. It shares the target's embedding, and has no other large part."""
    if isinstance(source, str):
        whole = {"device": str(embedding.weight.device), "device_map": None, "tensor_parallel_size": 1}
        is_adapted = any(checkpoint.has_adapter and adapts_towers(checkpoint.folder) for checkpoint in lineage(source))
        # peft merges only into a whole model, for which the host has more room than the device.
        settings = loading.model_copy(update=whole | ({"device": "cpu"} if is_adapted else {}))
        model = load_model(
            source, settings.model_copy(update={"dtype": dtype_name(embedding.weight.dtype)}), layers=is_adapted
        )
    else:
        model = source.copy(loading, towers=True)
    drop_layers(model).set_output_embeddings(None)
    model.set_input_embeddings(embedding)
    if isinstance(source, str):
        model = model.to(embedding.weight.device) if is_adapted else model
    pack_linears(model, skipped=backbone_of(model))
    return model


def target_of(
    lm: CausalLM, tokenizer: Any, known: dict[str, Any], loading: Loading, loaded_model: LoadedModel | None = None
) -> Target:
    """`known` holds the parts of the identity that the model itself does not show."""
    identity = Identity(
        **known,
        tokenizer=tokenizer_digest(tokenizer),
        hidden_size=lm.width,
        num_layers=len(lm.layers) or lm.config.num_hidden_layers,
        vocab_size=lm.vocab_size,
    )
    eos_ids = _eos_ids(lm.model.generation_config.eos_token_id, tokenizer)
    given = loaded_model.processor if loaded_model else None
    processor = processor_for(identity.pinned, lm.model.config, loading.trust_remote_code, given)
    return Target(lm, tokenizer, identity, eos_ids, loading, loaded_model=loaded_model, processor=processor)


def _from_files(
    name: str, tokenizer: Any, loading: Loading, adapted: bool, replicas: int
) -> tuple[Any, dict[str, Any]]:
    checkpoints = lineage(name)
    adapted = adapted or any(checkpoint.has_adapter for checkpoint in checkpoints)
    if loading.tensor_parallel_size > 1 and (adapted or loading.device_map or loading.quantization):
        raise UnsupportedModel(
            "A tensor-parallel target cannot have an adapter, a device map or quantization. Run it in one process."
        )
    model, folders = (
        load_model(name, loading, replicas, towers=False),
        [checkpoint.folder for checkpoint in checkpoints],
    )
    if not Path(name).is_dir() and (folders[-1] / "config.json").is_file():
        # Stored runs and caches identify such a repository by its own files alone, even if it is an adapter.
        folders = folders[-1:]
    weights = None if loading.device == "meta" else files_digest(folders)  # A dry run reads no weights.
    return model, named(name, checkpoints[-1]) | {"fingerprint": digest(weights, tokenizer_digest(tokenizer))}


def named(name: str, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the id and the revision under which a drafter records this model."""
    if Path(name).is_dir():
        return {"id": str(Path(name).resolve()), "revision": None}
    return {"id": checkpoint.name, "revision": checkpoint.folder.name}


def _from_memory(source: LoadedModel, loading: Loading, adapted: bool) -> tuple[Any, dict[str, Any]]:
    check_architecture(source.name, source.model.config)
    known = {"id": source.name, "revision": source.revision, "fingerprint": ""}
    if loading.device == "meta":
        return drop_towers(skeleton(source.model.config, loading.torch_dtype(), trust_remote_code=True)), known
    check_quantizer(source.name, source.model.config)
    model = source.copy(loading, own_weights=adapted)
    return model, known | {"fingerprint": fingerprint_in_memory(model, source.tokenizer)}


def _eos_ids(configured: int | list[int] | None, tokenizer: Any) -> frozenset[int]:
    """Return the ids that end an answer.

    A chat model's config may name only the end of a document, so the tokenizer's EOS token counts too, as in vLLM.
    """
    ids = {configured} if isinstance(configured, int) else set(configured or ())
    if tokenizer.eos_token_id is not None and (configured is None or tokenizer.chat_template):
        ids.add(tokenizer.eos_token_id)
    return frozenset(ids)


def load_model(name: str, loading: Loading, replicas: int = 1, towers: bool = True, layers: bool = True) -> Any:
    """Load the stock model, with the adapter merged in if `name` is an adapter.

    A multimodal model can be saved again only if it is loaded with its `towers`. Without its `layers`, it is loaded
    for the towers alone, and an adapter is left out.
    """
    (base, *adapters), trusted = lineage(name), loading.trust_remote_code
    config = load_config(name, trusted)
    check_architecture(name, config)
    adapters = [base] * base.has_adapter + adapters if layers else []
    device = loading.torch_device()
    places = loading.device_map.values() if isinstance(loading.device_map, dict) else [loading.device_map]
    for place in set(places) - _PLACEMENTS if device.type != "meta" else ():
        Loading(device=f"cuda:{place}" if isinstance(place, int) else str(place)).torch_device()
    if device.type == "meta":
        with fetching(base.name):
            model = skeleton(config, loading.torch_dtype(), trusted)
        for adapter in adapters:
            resize_for_adapter(model, adapter.folder)
        return model if towers else drop_towers(model)
    with (
        loading_weights(name, config, loading.quantization),
        fetching(base.name),
        hiding_adapters() if base.has_adapter else nullcontext(),
    ):
        kind = auto_class(config) if towers else text_only_class(config, trusted)
        load = partial(
            (kind if layers else towers_only_class(config, trusted)).from_pretrained,
            base.name,
            revision=base.revision,
            dtype=loading.torch_dtype(),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # The loading report then names the mismatched weights.
            trust_remote_code=trusted,
            **_quantization(loading),
        )
        if (ranks := loading.tensor_parallel_size) > 1:
            check_split(name, config, ranks, replicas)
            model, report = load_split(load, device.type, ranks, replicas)
        else:
            model, report = load(device_map=loading.device_map or (None if device.type == "cpu" else device))
    require_all_loaded(name, model, report, base.folder)
    if any(weight.is_meta for weight in model.parameters()):
        raise UnsupportedModel(
            f"The device map offloads part of {name}, which must stay on its devices. Add devices, or quantize it."
        )
    for adapter in adapters:
        resize_for_adapter(model, adapter.folder)
        model = merge_adapter(model, adapter.folder)
    return model


def _quantization(loading: Loading) -> dict[str, Any]:
    if not loading.quantization:
        return {}
    from transformers.quantizers import AutoQuantizationConfig

    try:
        return {"quantization_config": AutoQuantizationConfig.from_dict(dict(loading.quantization))}
    except (TypeError, ValueError) as error:
        raise DraftsmithError(f"Invalid quantization settings: {error}") from error
