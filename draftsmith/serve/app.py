"""The server's routes, and its checks of a request's key, size and place in the queue."""

import asyncio
import hmac
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from draftsmith.data.chat.responses import ResponseReader
from draftsmith.decode import sequence
from draftsmith.options.server import ServerSettings
from draftsmith.serve.intake import Intake
from draftsmith.serve.protocol import ChatBody, CompletionBody, Refusal, StreamOptions
from draftsmith.serve.replies import FAILURES, Choice, Reply, failure_of
from draftsmith.serve.worker import Progress, Submission, Worker

B = TypeVar("B", ChatBody, CompletionBody)
_Wanted = list[tuple[sequence.Request, ResponseReader]]

# Parsing and tokenizing need up to a few hundred times a body's size in memory, so larger bodies go one at a time.
_LARGE_BODY = 2**16


class Server:
    def __init__(self, worker: Worker, intake: Intake, serving: ServerSettings) -> None:
        self.worker, self.intake, self.serving = worker, intake, serving
        self.thread = threading.Thread(target=worker.run, daemon=True)
        self.started = int(time.time())
        self._unfinished: set[Submission] = set()
        self._watchers: set[asyncio.Task[None]] = set()
        self._large_bodies = ThreadPoolExecutor(1)
        self._unread = 0  # requests whose body has arrived, and is still to be parsed

    def app(self) -> FastAPI:
        guarded = APIRouter(dependencies=[Depends(self._authorise)])
        guarded.post("/v1/chat/completions")(self.chat)
        guarded.post("/v1/completions")(self.complete)
        guarded.get("/v1/models")(self.models)
        guarded.get("/metrics")(self.metrics)
        app = FastAPI(lifespan=self._lifespan, openapi_url=None)
        app.get("/health")(self.health)
        app.include_router(guarded)
        for kind in Refusal, HTTPException, ClientDisconnect, Exception:
            app.add_exception_handler(kind, _as_response)
        return app

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody)

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody)

    async def models(self) -> dict[str, Any]:
        model = {"id": self.intake.name, "object": "model", "created": self.started, "owned_by": "draftsmith"}
        return {"object": "list", "data": [model | {"max_model_len": self.intake.context}]}

    async def metrics(self) -> Response:
        return Response(self.worker.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def health(self) -> Response:
        return Response(status_code=200 if self.thread.is_alive() else 503)

    def cancel_all(self) -> None:
        for job in self._unfinished:
            job.cancelled = True

    async def _answer(self, request: Request, kind: type[B]) -> Response:
        self._check_queue()
        if isinstance(found := await self._read(await self._body(request), kind), Refusal):
            return await _as_response(request, found)
        stream_options, wanted = found
        self._check_queue(len(wanted))

        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            changed.set()
            self._unfinished.difference_update(job for job in jobs if job.progress.finish_reason)

        async def updates() -> AsyncIterator[list[Progress]]:
            latest = [Progress()]
            while not all(answer.finish_reason for answer in latest):
                await changed.wait()
                changed.clear()
                yield (latest := [job.progress for job in jobs])

        async def watch() -> None:
            await request.receive()  # After the body, the only message is that the connection or the reply has ended.
            for job in jobs:
                job.cancelled = True

        jobs: list[Submission] = [
            Submission(asked, stream_options is not None, lambda: loop.call_soon_threadsafe(wake))
            for asked, _ in wanted
        ]
        self._unfinished.update(jobs)
        self._watchers.add(watcher := asyncio.create_task(watch()))
        watcher.add_done_callback(self._watchers.discard)
        for job in jobs:
            self.worker.inbox.put(job)

        tokenizer, chat = self.intake.pair.target.tokenizer, kind is ChatBody
        reply = Reply(
            self.intake.name, [Choice(index, *answer, tokenizer, chat) for index, answer in enumerate(wanted)]
        )
        if stream_options:
            events = reply.events(updates(), stream_options)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        async for answers in updates():
            if failure := failure_of(answers):
                return await _as_response(request, failure)
        return JSONResponse(await run_in_threadpool(reply.whole, answers))

    async def _read(self, raw: bytes, kind: type[B]) -> tuple[StreamOptions | None, _Wanted] | Refusal:
        """Parse a body in a thread, while it holds a place in the queue. Returns its stream options and its answers."""

        def read() -> tuple[StreamOptions | None, _Wanted] | Refusal:
            try:
                body = kind.read(raw)
                return body.stream_options if body.stream else None, self.intake.choices(body)
            except Refusal as refusal:
                # Its traceback would keep the parsed body in memory until the next garbage collection.
                refusal.__context__ = None
                return refusal.with_traceback(None)

        self._check_queue()
        self._unread += 1
        try:
            threads = self._large_bodies if len(raw) > _LARGE_BODY else None
            return await asyncio.get_running_loop().run_in_executor(threads, read)
        finally:
            self._unread -= 1

    def _check_queue(self, sequences: int = 1) -> None:
        if sequences > (capacity := self.serving.batch_size + self.serving.max_queue):
            raise Refusal(400, f"n is {sequences}, and the batch and the queue hold {capacity}. Ask for fewer.", "n")
        if len(self._unfinished) + self._unread + sequences > capacity:
            raise Refusal(429, "The queue is full. Try again shortly.", code="rate_limit_exceeded")

    async def _body(self, request: Request) -> bytes:
        body, limit = bytearray(), self.serving.max_body_bytes
        async for part in request.stream():
            body += part
            if len(body) > limit:
                raise Refusal(413, f"The body is larger than {limit:,} bytes.", code="request_too_large")
        return bytes(body)

    async def _authorise(self, request: Request) -> None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        key = self.serving.api_key
        if key and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode())):
            raise Refusal(401, "The API key is missing or wrong. Send it as a bearer token.", code="invalid_api_key")

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        self.thread.start()
        yield
        self.worker.inbox.put(None)
        await run_in_threadpool(self.thread.join)
        self._large_bodies.shutdown(wait=False)


async def _as_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}.")
    refusal = error if isinstance(error, Refusal) else FAILURES["error"]
    return JSONResponse(refusal.body, refusal.status, {"Retry-After": "1"} if refusal.status == 429 else None)
