"""`draftsmith serve`."""

from importlib.util import find_spec
from typing import Annotated, Any

import typer

from draftsmith.cli.arguments import with_decoding_flags, with_flags, with_pair_flags
from draftsmith.errors import DraftsmithError
from draftsmith.options.server import ServerSettings
from draftsmith.progress import log


@with_pair_flags
@with_decoding_flags
@with_flags(ServerSettings, "Server")
def serve(
    target: Annotated[str, typer.Argument(help="The Hub id or the folder of the model to serve.")],
    speculative_model: Annotated[str | None, typer.Option(help="A drafter, as `eval` takes it.")] = None,
    speculative_config: Annotated[str | None, typer.Option(help="The same, as vLLM's JSON.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="DRAFTSMITH_API_KEY", help="Require this bearer token.")] = None,
    use_v2_block_manager: Annotated[bool, typer.Option("--use-v2-block-manager", help="Has no effect.")] = False,
    **flags: Any,
) -> None:
    """Serve a target and its drafter behind an OpenAI-compatible API."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise DraftsmithError("The server needs more packages. Install them with `pip install 'draftsmith[serve]'`.")
    from draftsmith.serve.run import run_server
    from draftsmith.serve.speculative_config import with_speculative_config

    if use_v2_block_manager:
        log("--use-v2-block-manager has no effect: the KV cache is always paged.")
    run_server(target, *with_speculative_config(speculative_config, speculative_model, flags | {"api_key": api_key}))
