"""`draftsmith export`."""

from typing import Annotated, Any

import typer

from draftsmith.cli.flags import Concurrency, Drafter, Hardware
from draftsmith.progress import log, printable


def export(
    drafter: Drafter,
    format: Annotated[
        str,
        typer.Option(
            help="draftsmith, vllm, sglang, llama.cpp, speculators, transformers, medusa, vllm-medusa or redrafter."
        ),
    ] = "draftsmith",
    out: Annotated[str | None, typer.Option(help="A new folder. Without it or --push, one under exports/.")] = None,
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Upload it to this Hub repository.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make that repository public.")] = False,
    base_model: Annotated[str | None, typer.Option(help="The Hub id of a target that is a local folder.")] = None,
    target: Annotated[str | None, typer.Option(help="The target, if the drafter does not record it.")] = None,
    num_speculative_tokens: Annotated[int | None, typer.Option(help="The chain to print; by default the best.")] = None,
    hardware: Hardware = None,
    batch_size: Concurrency = None,
    device: Annotated[str, typer.Option(help="Where the target is loaded, to check the export.")] = "auto",
    dtype: Annotated[str, typer.Option(help="The dtype that it is loaded in.")] = "auto",
    device_map: Annotated[str | None, typer.Option(help="auto splits it by layers over the GPUs.")] = None,
    quantization: Annotated[str | None, typer.Option(help="A quantization config for it, as JSON.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the target's own code.")] = False,
) -> None:
    """Write a drafter for a serving engine or the Hub, check it, and print the command that runs it."""
    from draftsmith.pipeline.export import export_drafter

    places = {"out": out, "push": push, "base_model": base_model, "target": target}
    loading = {"device": device, "dtype": dtype, "device_map": device_map, "quantization": quantization}
    chain: dict[str, Any] = {
        "num_speculative_tokens": num_speculative_tokens,
        "hardware": hardware,
        "batch_size": batch_size,
    }
    done = export_drafter(
        drafter, format=format, public=public, trust_remote_code=trust_remote_code, **loading, **places, **chain
    )
    if done.folder:
        log(f"Wrote {done.folder}, and checked that it loads and gives the same logits.")
    if done.repo:
        log(f"Pushed {done.repo}@{done.commit}.")
    print(printable(done.command))
