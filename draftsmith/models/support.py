"""Decides by trial what a model supports: paged tree attention at all, then each faster way through it.

Every trial must reproduce the logits of the model's own forward pass, on the device where it will run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.errors import DraftsmithError, first_line
from draftsmith.models import attention
from draftsmith.models.capture import Capturer
from draftsmith.models.linears import Precision, pack_linears
from draftsmith.models.metadata import Context
from draftsmith.models.model import CausalLM
from draftsmith.models.multimodal import backbone_of
from draftsmith.models.packing import Packing
from draftsmith.models.pool import pages_for
from draftsmith.models.sizes import RECURRENT_TYPES, layer_configs
from draftsmith.progress import warn

_TOKENS = [3, 1, 4, 1, 5, 2]
_CONTEXT_FOR_TRITON = 140  # tokens before them, so that the kernel meets several pages, whole blocks and split keys
_EXACT, _ROUNDED = 1e-3, 0.2  # relative errors of the logits
_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", *RECURRENT_TYPES, "hybrid", "mlp", "moe"}
_STATEFUL = "carries state from token to token in a way that cannot be rolled back"
_KNOWN_STATEFUL = {"jamba", "minimax", "recurrent_gemma", "zaya"}  # for where the trial that finds this cannot run
# What a short trial would not show, by the key of the config that turns it on.
_RULED_OUT = {
    "index_topk": "attends to the keys that an indexer picks, which draft trees cannot do",
    "num_codebooks": "writes its text beside streams of audio codes",
}


def check_architecture(name: str, config: Any) -> None:
    """Refuse, before its weights are fetched, a model that its config already rules out."""
    if config.is_encoder_decoder:
        raise DraftsmithError(f"{name} is an encoder-decoder model. Choose a decoder-only language model.")
    text = config.get_text_config()
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise _refusal(name, config, f"has {', '.join(sorted(others))} layers, which draft trees cannot pass through")
    for key, reason in _RULED_OUT.items():
        if getattr(layer_configs(text)[0], key, None):
            raise _refusal(name, config, reason)


@torch.inference_mode(False)
@torch.no_grad()
def adopt(name: str, model: Any, kind: Callable[[Any], CausalLM] = CausalLM) -> CausalLM:
    """Wrap `model`, or refuse it. On CUDA it attends through the Triton kernel, if that passes too."""
    config = model.config
    if not isinstance(model.get_output_embeddings(), nn.Linear):
        raise _refusal(name, config, "has no single output layer over a vocabulary of text")
    if not getattr(layer_configs(config.get_text_config())[0], "num_attention_heads", None):
        raise _refusal(name, config, "has no attention layer")
    if not backbone_of(model)._can_set_attn_implementation():
        raise _refusal(name, config, "does not use transformers' attention interface, which draft trees need")
    untried = model.device.type == "meta" or getattr(model, "is_quantized", False)
    if untried and config.get_text_config().model_type in _KNOWN_STATEFUL:
        raise _refusal(name, config, _STATEFUL)
    if model.device.type == "meta":
        return kind(model)

    model.set_attn_implementation("eager")  # the only one that applies every family's soft cap and sinks
    with _refused_if_failing(name, config, "cannot run on text alone"):
        tokens = torch.tensor([_trial_tokens(model)], device=model.device)
        expected = model(input_ids=tokens, use_cache=False).logits[0, -3:].float()
    if not expected.isfinite().all():
        raise DraftsmithError(non_finite_logits(name, model.dtype))
    lm, quantized = kind(model), getattr(model, "is_quantized", False)
    lm.stock_logits, lm.tolerance = expected, _EXACT if lm.dtype == torch.float32 and not quantized else _ROUNDED
    with _refused_if_failing(name, config, "cannot run on a packed row with our attention"):
        if not lm.cache_shapes.kv:
            raise _refusal(name, config, "has no layer that uses transformers' attention interface")
        if not (quantized or _keeps_sequences_apart(lm)):  # a quantizer may scale all tokens by the largest
            raise _refusal(name, config, _STATEFUL)
        if not _matches(lm, lm.output(lm.forward_full([_trial_tokens(model)]).hidden[-3:])):
            raise _refusal(
                name, config, "has a mask, a bias or an output transform of its own, which changes its logits"
            )
        if not _agrees(lm):
            raise _refusal(name, config, "gives other logits after a tree and a commit than in its own forward pass")
    lm.triton = all(attention.supports_triton(weight.device) for weight in model.parameters())
    if lm.triton and (problem := _problem(lm)):
        lm.triton = False
        run_eagerly(lm, f"The Triton attention kernel {problem}")
    return lm


def speed_up(lm: CausalLM, precision: Precision) -> None:
    """Give a frozen model its fused layers and prepacked linear ones."""
    lm.tune(precision)
    if precision != "exact":
        lm.tolerance = _ROUNDED
    # An int8 drafter is not meant to agree, and a model that was never adopted has nothing to agree with.
    if lm.fused and precision != "int8" and lm.stock_logits is not None and (problem := _problem(lm)):
        lm.fused = None
        pack_linears(lm, precision)
        run_eagerly(lm, f"The fused path through the layers {problem}")


def can_capture(lm: CausalLM) -> bool:
    """Tried once for each model."""
    if lm.capturable is None and (problem := _problem(lm, Capturer(lm.device))):
        run_eagerly(lm, f"A captured pass {problem}")
    lm.capturable = lm.capturable is not False
    return lm.capturable


def run_eagerly(lm: CausalLM, cause: str) -> None:
    if lm.capturable is not False:
        warn(f"{cause}. This {lm.config.model_type} model runs eagerly instead, with the same output but more slowly.")
    lm.capturable = False


def non_finite_logits(name: str, dtype: torch.dtype) -> str:
    remedy = "Its range is too small for some models: try --dtype bfloat16 or float32."
    return f"{name} gave logits that are not finite in {str(dtype).removeprefix('torch.')}. " + (
        remedy if dtype == torch.float16 else "Check that its weights are intact."
    )


def _trial_tokens(model: Any) -> list[int]:
    room = (getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31) - 2 * len(_TOKENS)
    context = min(room, _CONTEXT_FOR_TRITON) if attention.supports_triton(model.device) else 0
    return [_TOKENS[at * at % 7 % 6] for at in range(context)] + _TOKENS


def _problem(lm: CausalLM, capture: Capturer | None = None) -> str | None:
    try:
        return None if _agrees(lm, capture) else "gives other logits than the stock forward pass"
    except Exception as error:  # noqa: BLE001  # a compiler or a driver may raise anything
        return f"failed ({first_line(error)})"


@contextmanager
def _refused_if_failing(name: str, config: Any, reason: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        if isinstance(error, TypeError) and "'attention'" in str(error):
            raise _refusal(name, config, "does not pass extra arguments on to its attention function") from error
        raise _refusal(name, config, f"{reason} ({first_line(error)})") from error


def _keeps_sequences_apart(lm: CausalLM) -> bool:
    """NaN in one packed sequence must not reach the next. Unlike a tolerance, this finds the faintest state."""

    def poison(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
        return torch.cat([embedded[:, :3] * torch.nan, embedded[:, 3:]], dim=1)

    with lm.model.get_input_embeddings().register_forward_hook(poison):
        return bool(lm.forward_full([_TOKENS[:3], _TOKENS[3:]]).hidden[3:].isfinite().all())


@torch.inference_mode()
def _agrees(lm: CausalLM, capture: Capturer | None = None) -> bool:
    """A ragged prefill, a tree with a wrong branch first, a commit of the right one, and one more pass."""
    device, pool, (*prompt, first, second, third) = lm.device, lm.new_pool(2), _trial_tokens(lm.model)
    pages, known = pages_for(len(prompt) + 3), len(prompt)
    table = [range(2 * pages, 0, -2), range(1, 2 * pages, 2)]
    pool.grow(1 + 2 * pages)

    def tensor(values: Any) -> Tensor:
        return torch.tensor(values, device=device)

    empty = attention.KVCache(pool, Context.of(table, [0, 0], device), lm.triton)
    nodes, lengths = tensor([0] * 6), tensor([0, 0])
    cache = empty.at(Context(empty.context.table, lengths, slots=empty.context.slots))
    visible = tensor([[1, 0, 0], [0, 1, 0], [0, 1, 1]]).bool().expand(2, -1, -1)
    depths = tensor([[0, 0, 1]] * 2)

    def verify() -> Tensor:
        return lm.output(lm(nodes, cache.tree(visible, depths)).hidden)

    # It is captured with other tokens and lengths than it is replayed with.
    replay: Callable[[], Tensor] = capture(verify) if capture else verify
    lm(tensor([*_TOKENS[::-1], *prompt]), empty.chain(Packing([6, known], device)))
    nodes[3:], lengths[:] = tensor([2, first, second]), tensor([6, known])
    in_tree = replay()[4:].clone()
    cache.commit(tensor([[1, 2]] * 2))
    pool.commit_states(tensor([0, 1]), tensor([2, 2]))
    second_alone = empty.at(Context.of(table[1:], [known + 2], device, slots=tensor([1])))
    after = lm(tensor([third]), second_alone.chain(Packing([1], device)))
    return _matches(lm, torch.cat([in_tree, lm.output(after.hidden)]))


def _matches(lm: CausalLM, logits: Tensor) -> bool:
    assert lm.stock_logits is not None
    return bool((logits.to(lm.stock_logits) - lm.stock_logits).norm() <= lm.tolerance * lm.stock_logits.norm())


def _refusal(name: str, config: Any, reason: str) -> DraftsmithError:
    return DraftsmithError(f"{name} ({config.model_type}) {reason}. docs/models.md lists the families that work.")
