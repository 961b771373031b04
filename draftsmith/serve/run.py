"""Starting the server."""

import asyncio
import ipaddress
import socket
from typing import Any

import uvicorn

from draftsmith.decode.batching.scheduler import SchedulerCounts
from draftsmith.decode.model_pair import load_pair
from draftsmith.decode.sequence import Request
from draftsmith.errors import DraftsmithError
from draftsmith.models.attention.pool import PAGE
from draftsmith.options import Options
from draftsmith.options.decoding import Sampling
from draftsmith.options.server import ServerSettings
from draftsmith.progress import log, warn
from draftsmith.serve.app import Server
from draftsmith.serve.guard import Guard
from draftsmith.serve.intake import Intake
from draftsmith.serve.memory import plan_budget
from draftsmith.serve.metrics import Metrics
from draftsmith.serve.worker import Worker

_SECONDS_TO_FINISH = 5


class _Uvicorn(uvicorn.Server):
    """On shutdown, running answers get a few seconds to finish. Those that do not then end with an error."""

    def __init__(self, server: Server) -> None:
        super().__init__(uvicorn.Config(server.app(), log_level="warning", timeout_graceful_shutdown=60))
        self.server = server

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_SECONDS_TO_FINISH, self.server.cancel_all)
        await super().shutdown(sockets)


def build_server(target: str, drafter: str, serving: ServerSettings, keywords: dict[str, Any]) -> Server:
    options = Options.of(keywords)
    if options.loading.tensor_parallel_size > 1:
        raise DraftsmithError("The server runs in one process. Split a large target with --device-map auto.")
    pair = load_pair(target, drafter, options.speculation, options.loading, options.pair_config)
    if serving.max_tpot_p99 and not (pair.drafter or pair.speculation.lookup):
        raise DraftsmithError("--max-tpot-p99 switches speculation off, and there is none. Add --speculative-model.")
    budget, context = plan_budget(pair, serving)
    guard = Guard(serving.max_tpot_p99 / 1000) if serving.max_tpot_p99 else None
    name = serving.served_model_name or target
    metrics = Metrics(name, options.speculation.num_speculative_tokens or 0)

    engine = pair.engine(serving.batch_size, budget)
    engine.run([Request([0], Sampling(max_new_tokens=2))])  # compiles the kernels before a client waits for them
    engine.scheduler.counts = SchedulerCounts()
    log(f"The KV cache holds {budget.pages * PAGE:,} tokens, and a request may have {context:,}.")
    log(f"Execution: {engine.execution}.")
    worker = Worker(engine, guard, metrics)
    return Server(worker, Intake(pair, name, context, options.sampling, serving), serving)


def run_server(target: str, drafter: str, options: dict[str, Any]) -> None:
    serving = ServerSettings.take(options, "server settings")
    with _bound(serving) as listener:  # before the model is loaded, which may take minutes
        server = build_server(target, drafter, serving, options)
        address, port = listener.getsockname()[:2]
        if not (serving.api_key or ipaddress.ip_address(address).is_loopback):
            warn("Anyone who can reach this machine can use the server. Set --api-key.")
        log(f"Serving {server.intake.name} at http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        _Uvicorn(server).run([listener])


def _bound(serving: ServerSettings) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in serving.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((serving.host, serving.port))
        listener.listen()
    except (OSError, TypeError) as error:
        listener.close()
        raise DraftsmithError(
            f"Cannot listen on {serving.host}:{serving.port}: {error}. Choose another --host or --port."
        ) from None
    return listener
