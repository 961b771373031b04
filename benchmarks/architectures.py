"""Every causal and image-text architecture of the installed transformers, at a tiny size with random weights.

    python -m benchmarks.architectures                     all of them
    python -m benchmarks.architectures qwen3_5 jamba       some

An architecture works if packed sequences get the logits of its own forward pass; if, drafting trees for itself in a
ragged batch, it decodes that pass's likeliest tokens; if the default head can be planned, built and decoded with; and
if a student can be cut from it or is refused. The script fails if any crashes or is wrong.
"""

import argparse
import json
import os
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from benchmarks.miniatures import miniature
from draftsmith import Decoder, DraftsmithError
from draftsmith.data.rows import Example
from draftsmith.distill.students import StudentOptions, derive_student
from draftsmith.errors import first_line
from draftsmith.models.checks.support import adopt, check_architecture
from draftsmith.models.loading.multimodal import auto_class, skeleton
from draftsmith.models.loading.target import load_target
from draftsmith.options.loading import Loading
from draftsmith.pipeline.planning.dry_run import Plan
from draftsmith.progress import console
from tests import tiny

WORKS, REFUSED, UNBUILT, WRONG, CRASHED = "works", "refused", "not built", "WRONG", "CRASHED"
PROMPTS = [tiny.random_tokens(45, 1), tiny.random_tokens(2, 2), tiny.random_tokens(13, 3)]
NEW_TOKENS, TOLERANCE, MOST_PARAMETERS = 10, 2e-3, 500e6
INCOMPLETE = ValueError, ImportError  # what a config raises if it has no defaults, or needs another package


class Unbuilt(Exception):
    """transformers itself cannot build or run the miniature."""


class Wrong(Exception):
    pass


def model_types() -> list[str]:
    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return sorted(names)


def build(model_type: str, folder: Path) -> Any:
    """Save the miniature. What is refused from its shapes alone needs no weights."""
    try:
        with suppress(*INCOMPLETE):
            check_architecture(model_type, transformers.AutoConfig.for_model(model_type))
        check_architecture(model_type, config := miniature(model_type))
        whole = skeleton(config, torch.float32, trust_remote_code=False)
    except DraftsmithError:
        raise
    except Exception as error:
        raise Unbuilt(first_line(error)) from error
    size = whole.num_parameters()
    adopt(model_type, whole)
    if size > MOST_PARAMETERS:
        raise Unbuilt(f"it still has {size:,} parameters")
    try:
        torch.manual_seed(0)
        model = auto_class(config).from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
        for weight in model.parameters():  # a gate that starts at zero would hide what lies behind it
            weight.data += 0.02 * torch.randn_like(weight)
        model.save_pretrained(folder)
        tiny.byte_tokenizer().save_pretrained(folder)
        model = tiny.stock(folder)
        if "input_ids" in model.forward.__code__.co_varnames or model.main_input_name == "input_ids":
            logits_of(model, PROMPTS[0])
    except Exception as error:
        raise Unbuilt(first_line(error)) from error
    return model


@torch.no_grad()
def logits_of(model: Any, tokens: list[int]) -> torch.Tensor:
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float()


@torch.no_grad()
def check(name: str, model: Any, scratch: Path) -> str:
    """Returns why no student can be cut from it, if that is so."""
    target = load_target(name, Loading(device="cpu"))
    ours, theirs = (
        target.lm.output(target.lm.forward_full(PROMPTS).hidden),
        [logits_of(model, each) for each in PROMPTS],
    )
    if (error := (ours - torch.cat(theirs)).norm(dim=1).max() / theirs[0].norm(dim=1).mean()) > TOLERANCE:
        raise Wrong(f"packed logits are off by {error:.1e}")

    method = "eagle3" if target.lm.layers else "eagle"
    footprint = Plan.of(tiny.recipe(name, scratch / "run", method=method), "h100").footprint
    footprint.needed()
    sizes = {key: value for key, value in footprint.recipe.drafter.items() if key != "unroll"}
    for drafter in name, tiny.random_head(target, scratch / "head", method, **sizes):
        decoder = Decoder.from_pretrained(name, drafter, tree_size=6, device="cpu")
        results = decoder.generate_batch(PROMPTS, batch_size=2, max_new_tokens=NEW_TOKENS, temperature=0)
        for prompt, result in zip(PROMPTS, results, strict=True):
            logits = logits_of(model, prompt + result.token_ids)[len(prompt) - 1 : -1]
            chosen = logits.gather(1, torch.tensor(result.token_ids)[:, None])[:, 0]
            if (logits.amax(dim=1) - chosen).max() > TOLERANCE * logits.std():
                raise Wrong("it decodes other tokens")
    try:
        student, _ = derive_student(target, StudentOptions(layers=2), [Example(tuple(PROMPTS[0]), (True,) * 45)])
        adopt("The student", student.eval())
    except DraftsmithError as refusal:
        return str(refusal)
    return ""


def examine(model_type: str) -> tuple[str, str]:
    """The outcome, and its cause."""
    with tempfile.TemporaryDirectory() as name:
        os.environ["DRAFTSMITH_CACHE"], folder = f"{name}/cache", Path(name) / model_type
        try:
            return WORKS, check(str(folder), build(model_type, folder), Path(name))
        except DraftsmithError as refusal:
            return REFUSED, _cause(str(refusal).replace(f"{name}/", ""))
        except Unbuilt as error:
            return UNBUILT, str(error)
        except Wrong as error:
            return WRONG, str(error)
        except Exception as error:  # noqa: BLE001  # which is what the script looks for
            place = traceback.extract_tb(error.__traceback__)[-1]
            return (
                CRASHED,
                f"{type(error).__name__}: {first_line(error)}, at {Path(place.filename).name}:{place.lineno}",
            )


def _cause(refusal: str) -> str:
    return (refusal.partition(") ")[2] or refusal).partition(". docs/")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--json", type=Path, help="Also write the outcomes here.")
    given, outcomes = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    console.quiet = True
    for model_type in given.model_types or model_types():
        outcome, cause = outcomes[model_type] = examine(model_type)
        print(f"{model_type:32}{outcome:11}{cause}", flush=True)
    if given.json:
        given.json.write_text(json.dumps(outcomes, indent=1))
    counts = Counter(outcome for outcome, _ in outcomes.values())
    print(f"transformers {transformers.__version__}:", ", ".join(f"{count} {name}" for name, count in counts.items()))
    raise SystemExit(bool(counts[WRONG] + counts[CRASHED]))


if __name__ == "__main__":
    main()
