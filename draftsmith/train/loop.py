"""The one training loop. It knows no method by name."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import reduce
from itertools import islice
from operator import add
from pathlib import Path

import torch

from draftsmith.data.rows import Example
from draftsmith.distill.store import Store
from draftsmith.errors import DraftsmithError
from draftsmith.heads.base import Batch
from draftsmith.progress import log, progress_bar
from draftsmith.train.checkpoints import Checkpoints, Position
from draftsmith.train.corpus import Corpus
from draftsmith.train.interrupts import Interrupted, deferred_signals
from draftsmith.train.metrics import Metrics
from draftsmith.train.on_policy import with_student_answers
from draftsmith.train.optimizer import Optimizer
from draftsmith.train.order import global_batches, packed, rate_factor, refit, share_of, steps_for
from draftsmith.train.ranks import Ranks, whole
from draftsmith.train.trainee import Trainee

# A rank with no example of its own still runs a pass, or the others would wait for its gradients for ever.
_NOTHING = Example((0, 0), (False, False))


class Loop:
    def __init__(self, trainee: Trainee, corpus: Corpus, store: Store, ranks: Ranks, folder: Path) -> None:
        self.trainee, self.corpus, self.store, self.ranks, self.folder = trainee, corpus, store, ranks, folder
        self.recipe, self.settings = trainee.recipe, trainee.recipe.train
        self.checkpoints = Checkpoints(folder / "checkpoints", self.settings.keep_checkpoints)
        self.model = ranks.prepare(trainee)
        self.optimizer = Optimizer(trainee.parameter_groups(), self.settings.weight_decay, ranks)
        self.metrics: Metrics | None = None

    def run(self, deadline: float | None = None) -> Position:
        """Train from the last checkpoint to the end. A fresh run sizes itself to end by `deadline`, if there is one."""
        position = self._resume()
        if self.ranks.is_main:
            self.metrics = Metrics(self.folder, self.recipe, position.step)
        with closing(self.metrics) if self.metrics else nullcontext():
            if position.step == 0:
                position = self._validate(position)
            elif position.step < position.steps:
                log(f"Resuming at step {position.step:,} of {position.steps:,}.")
            timed = deadline if position.step == 0 and self.settings.steps is None else None
            position = self._train(position, timed)
        if position.steps == 0:
            self._save(position)
        return position

    def _train(self, position: Position, deadline: float | None) -> Position:
        settings, most = self.settings, position.steps
        batches = global_batches(self.corpus.training.lengths, settings.batch_tokens, self.recipe.seed)
        batches = islice(batches, position.step, None)
        began = saved = time.monotonic()
        with deferred_signals() as signals, progress_bar("Training") as show:
            while position.step < position.steps:
                figures = self._step(next(batches), position)
                position = replace(position, step=position.step + 1)
                self._log(position, figures)

                now, steps = time.monotonic(), position.steps
                if deadline is not None:
                    steps = refit(position.step, steps, most, (deadline - now) / (now - began) * position.step)
                # Clocks differ, so rank 0's decides. A signal to any rank stops them all.
                views = self.ranks.gather((steps, now - saved > settings.checkpoint_minutes * 60, list(signals)))
                (steps, overdue, _), received = views[0], [number for view in views for number in view[2]]
                position = replace(position, steps=steps)

                if validating := position.step % settings.validate_every == 0 or position.step == steps:
                    position = self._validate(position)
                if validating or overdue or received:
                    self._save(position)
                    saved = time.monotonic()
                if received:
                    raise Interrupted(received[0])
                show(position.step / steps, f"step {position.step:,} of {steps:,}, loss {figures['loss']:.3f}")
        if late := [number for numbers in self.ranks.gather(signals) for number in numbers]:  # during the last save
            raise Interrupted(late[0])
        return position

    def _step(self, indices: Sequence[int], position: Position) -> dict[str, float]:
        started = time.perf_counter()
        training = self.corpus.training
        examples = [training[at] for at in share_of(indices, training.lengths, self.ranks.rank, self.ranks.size)]
        if self.settings.on_policy:
            examples = with_student_answers(self.trainee, examples, position.step)
        groups = self._micro_batches(examples)
        counts = self.ranks.gather((len(groups), sum(sum(example.mask[1:]) for example in examples)))
        passes, supervised = max(count for count, _ in counts), sum(tokens for _, tokens in counts)

        total = 0.0
        for index, group in enumerate(groups + [[_NOTHING]] * (passes - len(groups))):
            batch = self._batch(group, seed=self.recipe.seed + 7919 * position.step)
            with self.ranks.accumulating(self.model, more_to_come=index < passes - 1):
                with self.trainee.autocast():
                    loss = self.model(batch, position.step) / supervised
                # Gradients are averaged over the ranks, and the count of tokens is already that of them all.
                (loss * self.ranks.size).backward()
            total += loss.item()
        total = sum(self.ranks.gather(total))

        norm = float(
            whole(torch.nn.utils.clip_grad_norm_(self.trainee.trained().values(), self.settings.max_grad_norm))
        )
        if not math.isfinite(total + norm):
            raise DraftsmithError(
                f"The loss or its gradient is not finite at step {position.step + 1}, so training stopped. Lower "
                "train.learning_rate, or load the target in bfloat16 or float32, and use a new --out."
            )
        for weights in self.optimizer.param_groups:
            factor = rate_factor(position.step, position.steps, self.settings.warmup_steps, weights["from_step"])
            weights["lr"] = weights["peak"] * factor
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {
            "loss": total,
            "grad_norm": norm,
            "learning_rate": self.optimizer.param_groups[0]["lr"],
            "supervised_tokens": supervised,
            "ranks": self.ranks.size,
            "tokens_per_second": sum(training.lengths[at] for at in indices) / (time.perf_counter() - started),
        }

    def _validate(self, position: Position) -> Position:
        """Every rank scores all of the validation answers, which keeps FSDP's ranks in step."""
        tallies = []
        for batch in map(self._batch, self._micro_batches(self.corpus.validation)):
            with torch.no_grad(), self.trainee.autocast():
                tallies.append(self.trainee(batch, position.step, validating=True))
        self.ranks.reshard(self.trainee)
        means = reduce(add, tallies).means()
        self._log(
            position,
            {f"validation/{name}_{at}": value for name in means for at, value in enumerate(means[name], start=1)},
        )
        by_depth = " ".join(f"{share:.3f}" for share in means["acceptance"])
        log(f"Step {position.step:,}: validation acceptance by depth {by_depth}")
        loss = self.ranks.from_main(sum(means["loss"]))
        if position.step and (position.best_loss is None or loss < position.best_loss):
            return replace(position, best_step=position.step, best_loss=loss)
        return position

    def _resume(self) -> Position:
        settings = self.settings
        if (position := self.checkpoints.position()) is None:
            steps = steps_for(settings.epochs, self.corpus.training.lengths, settings.batch_tokens, self.recipe.seed)
            return Position(0, steps if settings.steps is None else settings.steps)
        self.checkpoints.load_weights(position.step, self.trainee)
        self.checkpoints.load_optimizer(position.step, self.trainee, self.optimizer)
        return position

    def _micro_batches(self, examples: Iterable[Example]) -> list[list[Example]]:
        return list(packed(examples, lambda example: len(example.tokens), self.settings.micro_batch_tokens))

    def _batch(self, examples: Sequence[Example], seed: int = 0) -> Batch:
        return Batch.pack(examples, self.store.features(examples, self.trainee.drafter.taps), seed)

    def _save(self, position: Position) -> None:
        self.checkpoints.save(position, self.trainee, self.optimizer, self.ranks)

    def _log(self, position: Position, values: dict[str, float]) -> None:
        if self.metrics:
            self.metrics.log(position.step, values)
