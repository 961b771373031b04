"""Decides by trial what a model supports: paged tree attention at all, then each faster way through it.

Every trial must reproduce the logits of the model's own forward pass, on the device where it will run. In half
precision that catches only gross faults, so the kernels and the graphs have sharper trials too (`trials.py`).
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.errors import DraftsmithError, UnsupportedModel, WrongResult, first_line
from draftsmith.models.attention import interface as attention
from draftsmith.models.checks import trials
from draftsmith.models.checks.outcome import Check
from draftsmith.models.fast_paths.linears import Precision, pack_linears
from draftsmith.models.hardware import compute_capability
from draftsmith.models.loading.multimodal import backbone_of
from draftsmith.models.model import CausalLM
from draftsmith.models.sizes import RECURRENT_TYPES, layer_configs
from draftsmith.options.loading import dtype_name
from draftsmith.progress import warn

TREES = "Attention over a tree, with its commit"
TRITON, FUSED, CAPTURED = "The Triton attention kernel", "The fused path through the layers", "A captured pass"

_CONTEXT_FOR_TRITON = trials.LONG_CONTEXT
_EXACT, _ROUNDED = 1e-3, 0.2  # relative errors of the logits
_REPLAYED = 0.01  # from the logits of the same pass without a graph, which runs the same kernels
_OTHER_LOGITS, _OTHER_ATTENTION = "gives other logits than the stock forward pass", "differs from dense attention"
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
        tokens = trials.ordinary(torch.tensor([_trial_tokens(model)], device=model.device), model)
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
        if not _matches(lm, lm.output(lm.forward_full(tokens.tolist()).hidden[-3:])):
            raise _refusal(
                name, config, "has a mask, a bias or an output transform of its own, which changes its logits"
            )
        if not (_matches(lm, _logits(lm)) and (lm.tolerance == _EXACT or trials.states_agree(lm))):
            reason = "gives other logits after a tree and a commit than in its own forward pass"
            raise WrongResult(*_refusal(name, config, reason).args)
        if lm.tolerance != _EXACT and not trials.attention_agrees(lm, triton=False):
            raise WrongResult(
                f"In {dtype_name(lm.dtype)}, attention over a tree gives wrong results on this device. "
                "Try --dtype float32, or another version of torch."
            )
    lm.checks.append(Check(TREES, "passed"))
    lm.triton = all(attention.supports_triton(weight.device) for weight in model.parameters())
    if lm.triton and not _passes(lm, TRITON, _triton_problem):
        lm.triton = False
    return lm


def speed_up(lm: CausalLM, precision: Precision) -> None:
    """Give a frozen model its fused layers and prepacked linear ones."""
    lm.tune(precision)
    if precision != "exact":
        lm.tolerance = _ROUNDED
    # An int8 drafter is not meant to agree, and a model that was never adopted has nothing to agree with.
    tried = lm.fused and precision != "int8" and lm.stock_logits is not None
    if tried and not _passes(lm, FUSED, _fused_problem):
        lm.fused = None
        pack_linears(lm, precision)


def can_capture(lm: CausalLM) -> bool:
    """Return whether this model's pass can be captured as a graph. That is tried only once for each model."""
    if lm.capturable is None:
        _group_experts(lm)
        lm.capturable = _passes(lm, CAPTURED, _replay_problem)
    return lm.capturable


def run_eagerly(lm: CausalLM, cause: str) -> None:
    if lm.capturable is not False:
        warn(f"{cause}. This {lm.config.model_type} model runs eagerly instead, with the same output but more slowly.")
    lm.capturable = False


def non_finite_logits(name: str, dtype: torch.dtype) -> str:
    remedy = "Its range is too small for some models: try --dtype bfloat16 or float32."
    return f"{name} gave logits that are not finite in {dtype_name(dtype)}. " + (
        remedy if dtype == torch.float16 else "Check that its weights are intact."
    )


def _trial_tokens(model: Any) -> list[int]:
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
    room = longest - 2 * len(trials.TOKENS)
    return trials.trial_tokens(min(room, _CONTEXT_FOR_TRITON) if attention.supports_triton(model.device) else 0)


def _group_experts(lm: CausalLM) -> None:
    """transformers' `auto` copies each token's experts in order to launch fewer kernels, which a graph does not need.

    Only Hopper and Blackwell have a grouped product that does not wait for the device, and only in bfloat16.
    """
    native = lm.dtype == torch.bfloat16 and compute_capability(lm.device)[0] in (9, 10)
    if native and lm.config._experts_implementation == "auto":
        lm.model.set_experts_implementation("grouped_mm")


def _passes(lm: CausalLM, name: str, problem: Callable[[CausalLM], str | None]) -> bool:
    lm.checks.append(check := Check.of(name, lambda: problem(lm)))
    if not check.passed:
        run_eagerly(lm, check.problem)
    return check.passed


def _triton_problem(lm: CausalLM) -> str | None:
    if not _matches(lm, _logits(lm)):
        return _OTHER_LOGITS
    return None if lm.tolerance == _EXACT or trials.attention_agrees(lm, triton=True) else _OTHER_ATTENTION


def _fused_problem(lm: CausalLM) -> str | None:
    if not _matches(lm, _logits(lm)):
        return _OTHER_LOGITS
    return "differs from torch in an elementwise kernel" if lm.triton and not trials.elementwise_agrees(lm) else None


def _replay_problem(lm: CausalLM) -> str | None:
    """A kernel that adds in no fixed order makes even two eager passes differ, and a replay may differ as much."""
    replayed, eager, again = _logits(lm, captured=True), _logits(lm), _logits(lm)
    if not _matches(lm, replayed):
        return _OTHER_LOGITS
    allowed = _REPLAYED * eager.norm() + 4 * (again - eager).norm()
    return None if (replayed - eager).norm() <= allowed else "gives other logits than the same pass run eagerly"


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
        return bool(lm.forward_full([trials.TOKENS[:3], trials.TOKENS[3:]]).hidden[3:].isfinite().all())


def _logits(lm: CausalLM, captured: bool = False) -> Tensor:
    """Of the trial's last three tokens: two in a tree, and one after its commit."""

    def forward(tokens: Tensor, attending: attention.Attention) -> Tensor:
        return lm.output(lm(trials.ordinary(tokens, lm.model), attending).hidden[-3:])

    tokens = _trial_tokens(lm.model)
    return trials.through_a_tree(forward, lm.new_pool(2), tokens, lm.device, lm.triton, captured)[-3:].float()


def _matches(lm: CausalLM, logits: Tensor) -> bool:
    assert lm.stock_logits is not None
    return bool((logits.to(lm.stock_logits) - lm.stock_logits).norm() <= lm.tolerance * lm.stock_logits.norm())


def _refusal(name: str, config: Any, reason: str) -> DraftsmithError:
    return UnsupportedModel(f"{name} ({config.model_type}) {reason}. docs/models.md lists the families that work.")
