"""The reasons for which a format refuses a drafter. Each format lists those that hold for it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from draftsmith.formats.design import Design
from draftsmith.heads import METHODS
from draftsmith.heads.base import Drafter, Head, Layout, choose_taps
from draftsmith.heads.methods.native_mtp import has_mtp
from draftsmith.models.anatomy import family_of, scales_embeddings
from draftsmith.models.loading.checkpoint import lineage
from draftsmith.models.loading.target import Target

Concerns = Callable[[type[Drafter]], bool]
TargetCheck = Callable[[Any, Target], str | None]  # from a head's options and its target to what is wrong, if anything

TAPPING: tuple[Layout, ...] = "eagle3", "block"  # These layouts read the target's inner layers.


@dataclass(frozen=True)
class Refusal:
    case: str  # when it holds, for the reference
    concerns: Concerns  # the methods for which it is checked
    reason: Callable[[Design], str | None]  # the end of "… cannot run this drafter:", or None if the drafter passes
    option: str | None = None  # the option that must be off, if that is all it takes
    substitute: str | None = None  # an option that does nearly what that one does


def of_layout(*layouts: Layout) -> Concerns:
    return lambda method: method.layout in layouts


def with_option(option: str) -> Concerns:
    return lambda method: issubclass(method, Head) and option in method.Options.model_fields


def default_of(method: type[Drafter], option: str) -> Any:
    assert issubclass(method, Head)
    return getattr(method.Options.model_fields.get(option), "default", None)


def lacks(option: str, concerns: Concerns | None = None, substitute: str | None = None) -> Refusal:
    """The format cannot express the option. By default that concerns every method which has it."""
    return Refusal(
        f"`drafter.{option}` is set",
        concerns or with_option(option),
        lambda design: f"it does not support drafter.{option}" if getattr(design.options, option) else None,
        option,
        substitute,
    )


def unexportable_options() -> list[Refusal]:
    """Return a refusal for each option that a method declares no other toolkit to have."""

    def declaring(option: str) -> Concerns:
        return lambda method: option in method.unexportable

    options = dict.fromkeys(option for method in METHODS.values() for option in method.unexportable)
    return [lacks(option, declaring(option)) for option in options]


def for_target(case: str, concerns: Concerns) -> Callable[[TargetCheck], Refusal]:
    """Make a refusal of a check that needs the target. It passes for as long as the target is not known."""
    return lambda check: Refusal(
        case, concerns, lambda design: check(design.options, design.target) if design.target else None
    )


def cannot_tap(families: Collection[str], *layouts: Layout) -> Refusal:
    """The engine's code for these families cannot hand over their inner layers. Only known cases are listed."""

    def reason(design: Design) -> str | None:
        if design.target and (family := family_of(design.target.lm)) in families:
            return f"it cannot tap the layers of a {family} model for {design.method}"
        return None

    names = ", ".join(f"`{family}`" for family in sorted(families))
    return Refusal(f"The target's family is one of {names}", of_layout(*layouts), reason)


ADAPTED_TARGET = Refusal(
    "It was trained with `target_adapter`",
    lambda method: issubclass(method, Head),
    lambda design: "the drafter needs its adapter on the target" if design.adapts_target else None,
)
SEVERAL_LAYERS = Refusal(
    "`drafter.num_layers` is above 1",
    of_layout("eagle3"),
    lambda design: "it runs only one EAGLE-3 layer" if design.options.num_layers > 1 else None,
)


def mixed_causality(allows_windowed: bool) -> Refusal:
    """One switch makes all layers causal or none. Without it, some engines make the windowed layers causal."""
    choices = "all layers, none or the windowed ones" if allows_windowed else "all layers or none"

    def reason(design: Design) -> str | None:
        kinds = [design.options.attention_of(layer) for layer in range(design.options.num_layers)]
        follows_window = allows_windowed and all(bool(window) == causal for window, causal in kinds)
        is_uniform = len({causal for _, causal in kinds}) == 1
        return None if is_uniform or follows_window else f"drafter.causal_layers must be {choices}"

    return Refusal(f"`drafter.causal_layers` is other than {choices}", of_layout("block"), reason)


@for_target("The target's output layer has a bias", lambda method: issubclass(method, Head))
def output_bias(options: Any, target: Target) -> str | None:
    has_bias = target.lm.output.projection.bias is not None
    return "it would leave out the bias of the target's output layer" if has_bias else None


@for_target("The target soft-caps its logits, and `drafter.bare_matrices` is off", with_option("factored"))
def capped_logits(options: Any, target: Target) -> str | None:
    differs = target.lm.output.softcap and not options.bare_matrices
    return "it would not cap the logits, so the drafter needs drafter.bare_matrices" if differs else None


@for_target("The target scales its embeddings, as Gemma does", of_layout("eagle", "redrafter"))
def scaled_embeddings(options: Any, target: Target) -> str | None:
    return "it would not scale the embeddings as this target does" if scales_embeddings(target.lm) else None


@for_target("The target scales its embeddings, and `drafter.bare_matrices` is off", of_layout("block"))
def scaled_block_embeddings(options: Any, target: Target) -> str | None:
    differs = scales_embeddings(target.lm) and not options.bare_matrices
    return "it would not scale the embeddings, so the drafter needs drafter.bare_matrices" if differs else None


@for_target("A tap is on layer 0, or after the last layer", of_layout(*TAPPING))
def outer_taps(options: Any, target: Target) -> str | None:
    taps, last = choose_taps(target, options.taps), target.identity.num_layers
    return f"it can tap only layers 1 to {last - 1}" if taps[0] == 0 or taps[-1] == last else None


@for_target("The target has no MTP module, or is an adapter", of_layout("mtp-module"))
def no_checkpoint_for_mtp(options: Any, target: Target) -> str | None:
    if not has_mtp(target):
        return "the target has no MTP module of its own"
    if len(lineage(target.identity.pinned)) > 1:
        return "the module goes back into the target's checkpoint, and this target is an adapter: merge it first"
    return None
