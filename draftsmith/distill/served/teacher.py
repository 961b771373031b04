"""The served teacher, whose answers and hidden states come from vLLM servers in one request each."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from draftsmith.decode.sequence import Generation, Request
from draftsmith.decode.tree import TARGET
from draftsmith.distill.endpoint import RowRefused, Unreachable
from draftsmith.distill.served.checks import Signature, differing_layers, examine, probe, signature_of
from draftsmith.distill.served.launch import Launch
from draftsmith.distill.served.options import TeacherOptions
from draftsmith.distill.served.pool import Pool, described
from draftsmith.distill.served.server import Question, Reply, Server
from draftsmith.distill.served.shared_folder import BadServer, SharedFolder
from draftsmith.distill.served.signatures import name_in, read_signature, write_signature
from draftsmith.distill.teacher import Teacher, Writer
from draftsmith.errors import DraftsmithError, TeacherLost
from draftsmith.models.loading.target import Target
from draftsmith.models.model import Features
from draftsmith.progress import log, warn

SIGNATURE = "teacher.signature"
# One bad example must not end a long run, but a server that fails on more than this is at fault itself.
_FEW_REFUSALS, _REFUSED_SHARE = 20, 0.01
_SAMPLING_KEYS = {"temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}


class ServedTeacher(Teacher):
    """Building it checks the servers. At least one must be up, and every one that is up must be right."""

    is_remote = True

    def __init__(self, launch: Launch, options: TeacherOptions) -> None:
        self.launch, self.target, self._probe = launch, launch.target, probe(launch.target)
        self._signature: Signature = {}
        self._asked = self._refused = 0  # These count the examples whose features were requested.
        with ExitStack() as stack:
            stack.callback((folder := SharedFolder(launch.folder)).close)
            servers = [
                Server(url, folder, launch.layers, self.target.lm.width, self.target.processor)
                for url in options.endpoints
            ]
            self._pool = Pool(servers, self._admit, 60 * options.wait_minutes)
            stack.callback(self._pool.close)
            up = self._first_look(servers)
            self._resources = stack.pop_all()
        lengths = (server.context_length for server in up)
        self.target = replace(self.target, served_length=min(filter(None, lengths), default=None))
        # Features are made on the host, where they are cached, and in threads that should leave the device alone.
        self._norm = copy.deepcopy(self.target.lm.final_norm or torch.nn.Identity()).cpu()
        log(f"The teacher is {', '.join(server.name for server in up)}, which predicts as the target does.")
        if len(launch.layers) > 1 and (silent := [server.name for server in up if not server.declared]):
            warn(
                f"{', '.join(silent)} writes as many layers as this run needs, but nothing shows that they are "
                f"{launch.layers}. Only the last could be checked. The command that --dry-run prints declares them."
            )

    def writer(self, slots: int, taps: Sequence[int] = ()) -> Writer:
        return _ServedWriter(self.target, slots, taps, self._pool.submit, self._features, self.launch)

    def features(self, sequences: Sequence[Sequence[int]], taps: Sequence[int]) -> Sequence[Features | None]:
        asked = deque(self._pool.submit(Question(sequence)) for sequence in sequences)
        self._asked += len(sequences)
        return [self._unless_refused(asked.popleft(), taps) for _ in sequences]

    def cache_key(self, cache: Path) -> tuple[str, ...]:
        return (name_in(cache / "signatures" / self.target.identity.fingerprint, self._signature),)

    def hold_to(self, run: Path, is_resumed: bool) -> None:
        if not (is_resumed and (first := read_signature(run / SIGNATURE))):
            write_signature(run / SIGNATURE, self._signature)
        elif layers := differing_layers(first, self._signature):
            problem = f"gives other states for the layers {layers} than the one with which {run} began"
            raise self.launch.refusal("The teacher", problem)

    def close(self) -> None:
        self._resources.close()

    def _unless_refused(self, reply: Future[Reply], taps: Sequence[int]) -> Features | None:
        try:
            return self._features(reply.result(), taps)
        except RowRefused as refusal:
            self._refused += 1
            if self._refused > _FEW_REFUSALS + _REFUSED_SHARE * self._asked:
                raise TeacherLost(
                    f"The teacher has failed on {self._refused:,} of {self._asked:,} examples, last with {refusal}. "
                    "Check its context length and its dtype, and then run the same command again to resume."
                ) from None
            warn(f"The teacher failed on an example with {refusal}, so it is left out ({self._refused:,} so far).")
            return None

    def _first_look(self, servers: Sequence[Server]) -> list[Server]:
        """Return the servers that are up. The pool keeps looking for the others."""
        down = {}
        for server in servers:
            try:
                self._admit(server)
            except Unreachable as error:
                down[server] = error
            except BadServer as problem:
                raise self.launch.refusal(server.name, problem) from None
            except RowRefused as refusal:
                raise self.launch.refusal(server.name, f"refused a short prompt with {refusal}") from None
        if len(down) == len(servers):
            raise self.launch.refusal(servers[0].name, f"does not answer ({down[servers[0]].problem.rstrip('.')})")
        for server, failure in down.items():
            self._pool.lose(server, described(server, failure))
        return [server for server in servers if server not in down]

    def _admit(self, server: Server) -> None:
        """The first server is examined against the target. Any other, or one that returns, must match its states."""
        server.introduce()
        needed = self.launch.longest
        if first := self.target.served_length:  # Requests are cut to the context that the first servers had.
            needed = min(first, needed + self.launch.answer_tokens) if needed else first
        if needed and server.context_length and server.context_length < needed:
            raise BadServer(f"takes {server.context_length:,} tokens, and this run needs {needed:,}")
        reply = server.ask(self._probe)
        if not self._signature:
            examine(self.target, self._probe, reply)
            self._signature = signature_of(self._probe, reply)
        elif layers := differing_layers(self._signature, signature_of(self._probe, reply)):
            raise BadServer(
                f"gives other states for the layers {layers} than the first server did, so its model, its "
                "quantization or its layers differ"
            )

    @torch.no_grad()
    def _features(self, reply: Reply, taps: Sequence[int]) -> Features:
        dtype = self.target.lm.dtype
        # Copying lets go of the file.
        hidden = self._norm(reply.states[self.target.identity.num_layers].to(dtype, copy=True))
        tapped = torch.cat([reply.states[tap] for tap in taps], dim=1).to(dtype) if taps else hidden[:, :0]
        return Features(hidden, tapped)


class _ServedWriter:
    """Keeps up to `slots` requests open. An answer arrives whole, so a generation has no tokens until it finishes."""

    def __init__(
        self,
        target: Target,
        slots: int,
        taps: Sequence[int],
        submit: Callable[[Question], Future[Reply]],
        features: Callable[[Reply, Sequence[int]], Features],
        launch: Launch,
    ) -> None:
        self.target, self.slots, self.taps = target, slots, taps
        self._submit, self._features, self._launch = submit, features, launch
        self._open: dict[Generation, Future[Reply]] = {}
        self._waiting: deque[Generation] = deque()

    def __len__(self) -> int:
        return len(self._open) + len(self._waiting)

    def generations(self) -> list[Generation]:
        return [*self._open, *self._waiting]

    def add(self, request: Request) -> Generation:
        self._waiting.append(generation := Generation(request, self.target))
        self._fill_slots()
        return generation

    def remove(self, generation: Generation) -> None:
        if self._open.pop(generation, None) is None:
            self._waiting.remove(generation)

    def step(self) -> list[Generation]:
        """Wait for one answer. Taking them one at a time keeps only one answer's states in memory."""
        done = wait(self._open.values(), return_when=FIRST_COMPLETED).done
        # Answers that have arrived go before a failure, so that they are not lost with it.
        generation = min(
            (generation for generation, future in self._open.items() if future in done),
            key=lambda generation: self._open[generation].exception() is not None,
        )
        future = self._open.pop(generation)
        self._fill_slots()
        try:
            self._finish(generation, future.result())
        except RowRefused as refusal:
            generation.fail(f"refused by the teacher with {refusal}")
        return [generation]

    def run(self, requests: Sequence[Request]) -> list[Generation]:
        generations = [self.add(request) for request in requests]
        while len(self):
            if error := self.step()[0].error:
                raise DraftsmithError(f"A prompt was {error}. Check the server's context length and its log.")
        return generations

    def _fill_slots(self) -> None:
        while self._waiting and len(self._open) < self.slots:
            generation = self._waiting.popleft()
            request, settings = generation.request, self._settings(generation)
            question = Question(request.prompt, generation.remaining, settings, request.keep_features)
            self._open[generation] = self._submit(question)

    def _settings(self, generation: Generation) -> dict[str, Any]:
        """Every setting is sent, because vLLM would take a missing one from its own defaults."""
        sampling = generation.sampling
        stops = generation.request.stop_ids | (frozenset() if sampling.ignore_eos else self.target.eos_ids)
        settings = sampling.model_dump(include=_SAMPLING_KEYS) | {"top_k": sampling.top_k or -1}
        settings |= {"seed": generation.seed % 2**63, "stop_token_ids": sorted(stops)}
        if sampling.biases:  # The lowest bias that the API takes forbids a token.
            settings["logit_bias"] = sampling.logit_bias | dict.fromkeys(sampling.suppress_tokens, -100)
        return settings | {"ignore_eos": sampling.ignore_eos}

    def _finish(self, generation: Generation, reply: Reply) -> None:
        if not 0 <= min(reply.tokens) <= max(reply.tokens) < self.target.lm.vocab_size:
            raise RowRefused("a token that the target does not have")
        generation.extend(reply.tokens, [TARGET] * len(reply.tokens))
        if not generation.finish_reason:
            problem = f"ended an answer after {len(reply.tokens)} tokens, at the token {reply.tokens[-1]}"
            raise self._launch.refusal("The teacher", f"{problem}, where the target's own settings would go on")
        if generation.request.keep_features:
            generation.features.append(self._features(reply, self.taps)[: len(generation.tokens) - 1])
