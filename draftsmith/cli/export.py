"""`draftsmith export`."""

from typing import Annotated, Any

import typer

from draftsmith.cli.arguments import Concurrency, Drafter, FileType, Hardware, with_flags
from draftsmith.formats import FORMATS, NATIVE
from draftsmith.options.loading import Loading
from draftsmith.progress import log, printable
from draftsmith.registry import alternatives


@with_flags(Loading, "Loading the target, to check the export", without=["tensor_parallel_size", "execution"])
def export(
    drafter: Drafter,
    format: Annotated[str, typer.Option(help=f"{alternatives(FORMATS)}.")] = NATIVE,
    out: Annotated[str | None, typer.Option(help="A new folder. Without it or --push, one under exports/.")] = None,
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Upload it to this Hub repository.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make that repository public.")] = False,
    base_model: Annotated[str | None, typer.Option(help="The Hub id of a target that is a local folder.")] = None,
    target: Annotated[str | None, typer.Option(help="The target, if the drafter does not record it.")] = None,
    num_speculative_tokens: Annotated[int | None, typer.Option(help="The chain to print; by default the best.")] = None,
    hardware: Hardware = None,
    batch_size: Concurrency = None,
    file_type: FileType = None,
    drafter_file_type: Annotated[str | None, typer.Option(help="The drafter's GGUF type. By default Q8_0.")] = None,
    **flags: Any,
) -> None:
    """Write a drafter for a serving engine or the Hub, check it, and print the command that runs it."""
    from draftsmith.pipeline.export import export_drafter

    done = export_drafter(
        drafter,
        format=format,
        out=out,
        push=push,
        public=public,
        base_model=base_model,
        target=target,
        num_speculative_tokens=num_speculative_tokens,
        hardware=hardware,
        batch_size=batch_size,
        file_type=file_type,
        drafter_file_type=drafter_file_type,
        **flags,
    )
    if done.folder:
        log(f"Wrote {done.folder}, and checked that it loads and gives the same logits.")
    if done.repo:
        log(f"Pushed {done.repo}@{done.commit}.")
    print(printable(done.command))
