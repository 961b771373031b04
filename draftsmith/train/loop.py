"""The training loop, which all methods share. It has no branch on a method's name."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from draftsmith.distill.store import Store
from draftsmith.errors import DraftsmithError, TeacherLost
from draftsmith.models.hardware import gpu_of
from draftsmith.progress import log, progress_bar
from draftsmith.timesheet import spent_on
from draftsmith.train.batches.corpus import Corpus, Examples
from draftsmith.train.batches.feed import Feed, PackedRow, Step
from draftsmith.train.batches.on_policy import with_student_answers
from draftsmith.train.batches.order import global_batches, rate_factor, refit, steps_for
from draftsmith.train.checkpoints import Checkpoints, Position
from draftsmith.train.distributed.ranks import Ranks, gather_full
from draftsmith.train.interrupts import Interrupted, deferred_signals
from draftsmith.train.optimizer import Optimizer
from draftsmith.train.pace import FEWEST_STEPS, Pace
from draftsmith.train.tracking.callbacks import EVALUATE, SAVE, STOP, Callbacks
from draftsmith.train.tracking.curve import CURVE, fresh_steps, is_on_curve
from draftsmith.train.tracking.metrics import Log, metrics_log
from draftsmith.train.trainee import Trainee
from draftsmith.train.trial import Arithmetic, compiles, may_compile
from draftsmith.train.validation import validate


class Loop:
    def __init__(
        self,
        trainee: Trainee,
        corpus: Corpus,
        store: Store,
        ranks: Ranks,
        folder: Path,
        callbacks: Callbacks | None = None,
    ) -> None:
        self.callbacks = callbacks or Callbacks()
        self.trainee, self.corpus, self.ranks, self.folder = trainee, corpus, ranks, folder
        self.recipe, self.settings = trainee.recipe, trainee.recipe.train
        self.checkpoints = Checkpoints(folder / "checkpoints", self.settings.keep_checkpoints)

        def feed(examples: Examples, padded: bool = False) -> Feed:
            made = Feed(examples, store, trainee.drafter, ranks, self.settings.micro_batch_tokens, padded)
            made.reach = None if trainee.adapted else made.reach  # An adapted target reads the whole example again.
            return made

        training, device = corpus.training, trainee.target.lm.device
        compiling = may_compile(self.recipe, device)
        self.feed, self.validation = feed(training, compiling), feed(corpus.validation)
        if compiling:
            with spent_on("compiling"):
                self.feed = self.feed if compiles(trainee, self.feed) else feed(training)
        self.gpu = gpu_of(device)
        self.arithmetic = self.gpu and Arithmetic.of(trainee, sum(training.supervised) / sum(training.lengths))
        self.model = ranks.prepare(trainee)
        self.optimizer = Optimizer(
            trainee.parameter_groups(), self.settings.weight_decay, ranks, self.settings.muon_block, trainee.in_bfloat16
        )
        self.metrics: Log | None = None

    def run(self, deadline: float | None = None) -> Position:
        """Train from the last checkpoint to the end. A run that has no length yet sizes itself to end by `deadline`."""
        position = self._resume()
        metrics = metrics_log(self.folder, self.recipe, position.step) if self.ranks.is_main else nullcontext()
        with metrics as self.metrics:
            self.callbacks.begin(self.recipe, position, model=self.trainee.drafter, optimizer=self.optimizer)
            began = time.monotonic()
            if position.step == 0:
                position = self._validate(position)
            elif position.step < position.steps:
                log(f"Resuming at step {position.step:,} of {position.steps:,}.")
            pace = None
            if deadline is not None and position.step < FEWEST_STEPS and self.settings.steps is None:
                pace = Pace(deadline, self.settings.validate_every, pause=time.monotonic() - began)
            with self.checkpoints.in_background():
                position = self._train(position, pace)
        if position.steps == 0:
            self._save(position)
        self.callbacks.end(position)
        return position

    def _train(self, position: Position, pace: Pace | None) -> Position:
        settings, most = self.settings, position.steps
        batches = global_batches(self.feed.packer.lengths, settings.batch_tokens, self.recipe.seed)
        ahead = self.feed.steps(islice(batches, position.step, None))
        saved, fresh = time.monotonic(), fresh_steps(self.feed.packer.lengths, settings.batch_tokens)
        with closing(ahead), deferred_signals() as signals, progress_bar("Training") as show:
            while position.step < position.steps:
                began = time.monotonic()
                self.callbacks.fire("on_step_begin", position)
                arithmetic = nullcontext() if self.feed.padded else self.trainee.arithmetic()
                with self._saved_if_the_teacher_is_lost(position), spent_on("training steps"), arithmetic:
                    figures = self._step(ahead, position)
                position = replace(position, step=position.step + 1)
                self.callbacks.fire("on_step_end", position)
                self._log(position, figures)

                now, steps = time.monotonic(), position.steps
                if pace:
                    pace.steps.append(now - began)
                    if (affordable := pace.affordable(now)) is not None:
                        steps = refit(position.step, steps, most, affordable)
                # Clocks differ, so rank 0's clock decides. A signal or a callback's request on any rank applies to all
                # ranks.
                overdue = now - saved > settings.checkpoint_minutes * 60
                asked, leads = self.callbacks.requests(), self.ranks.is_main
                wishes = STOP in asked, EVALUATE in asked, SAVE in asked or (overdue and leads)
                agreed = self.ranks.highest([steps * leads, max(signals, default=0), *wishes])
                steps, received, stop, evaluate, save = agreed
                position = replace(position, steps=(steps := position.step if stop else steps))

                with self._saved_if_the_teacher_is_lost(position):
                    if validating := position.step % settings.validate_every == 0 or position.step == steps or evaluate:
                        position = self._validate(position)
                    elif is_on_curve(position.step, steps, fresh):
                        self._log_validation(position, CURVE)
                if validating or save or received:
                    self._save(position)
                    saved = time.monotonic()
                if pace and validating:
                    pace.pause = saved - now
                if received:
                    self.checkpoints.wait()
                    raise Interrupted(received)
                show(position.step / steps, f"step {position.step:,} of {steps:,}, {_described(figures)}")
            self.checkpoints.wait()
        # A signal may have arrived during the last save.
        if late := [number for numbers in self.ranks.gather(signals) for number in numbers]:
            raise Interrupted(late[0])
        return position

    @contextmanager
    def _saved_if_the_teacher_is_lost(self, position: Position) -> Iterator[None]:
        """Features are asked for before the optimiser's step, so the weights are still those of `position`."""
        try:
            yield
        except TeacherLost:
            if position.step:
                self.ranks.reshard(self.trainee)
                self._save(position)
                self.checkpoints.wait()
                log(f"Saved a checkpoint at step {position.step:,}.")
            raise

    def _step(self, steps: Iterator[Step], position: Position) -> dict[str, float]:
        """Take one optimiser step. The host reads from the device only once, after all the work is queued."""
        started, step = time.perf_counter(), next(steps)
        total = torch.zeros((), device=self.trainee.target.lm.device)
        for index, row in enumerate(step.rows):
            if self.settings.on_policy:
                row = PackedRow(with_student_answers(self.trainee, row.examples, position.step))
            batch = self.feed.batch(row, seed=self.recipe.seed + 7919 * position.step)
            with self.ranks.accumulating(self.model, more_to_come=index < len(step.rows) - 1):
                with self.trainee.autocast():
                    loss = self.model(batch, position.step) / step.supervised
                # Gradients are averaged over the ranks, but the loss is already divided by the tokens of all ranks, so
                # undo the average.
                (loss * self.ranks.size).backward()
            total += loss.detach()
        norm = gather_full(torch.nn.utils.clip_grad_norm_(self.trainee.trained().values(), self.settings.max_grad_norm))
        for weights in self.optimizer.param_groups:
            factor = rate_factor(position.step, position.steps, self.settings.warmup_steps, weights["from_step"])
            weights["lr"] = weights["peak"] * factor
        self.optimizer.step()
        self.optimizer.zero_grad()

        figures = dict(zip(("loss", "grad_norm"), torch.stack([self.ranks.sum(total), norm]).tolist(), strict=True))
        if not math.isfinite(sum(figures.values())):
            raise DraftsmithError(
                f"The loss or its gradient is not finite at step {position.step + 1}, so training stopped. Lower "
                "train.learning_rate, or load the target in bfloat16 or float32, and use a new --out."
            )
        rate = step.tokens / (time.perf_counter() - started)
        if self.gpu and self.arithmetic:
            computed = sum(row.cached is None for row in step.rows) / len(step.rows)
            flops = self.arithmetic.training + computed * self.arithmetic.features
            figures["share_of_peak"] = rate * flops / (self.ranks.size * self.gpu.flops)
        return figures | {
            "learning_rate": self.optimizer.param_groups[0]["lr"],
            "supervised_tokens": step.supervised,
            "ranks": self.ranks.size,
            "tokens_per_second": rate,
        }

    def _validate(self, position: Position) -> Position:
        means = self._log_validation(position, "validation")
        by_depth = " ".join(f"{share:.3f}" for share in means["acceptance"])
        log(f"Step {position.step:,}: validation acceptance by depth {by_depth}")
        if bottleneck := self.feed.bottleneck():
            log(bottleneck)
        loss = sum(means["loss"])
        if position.step and (position.best_loss is None or loss < position.best_loss):
            return replace(position, best_step=position.step, best_loss=loss)
        return position

    @spent_on("validation")
    def _log_validation(self, position: Position, section: str) -> dict[str, list[float]]:
        means = validate(self.trainee, self.validation, self.ranks, position.step)
        metrics = {f"{section}/{name}_{at}": value for name in means for at, value in enumerate(means[name], start=1)}
        self._log(position, metrics)
        if section != CURVE:
            self.callbacks.fire("on_evaluate", position, metrics=metrics)
        return means

    def _resume(self) -> Position:
        settings = self.settings
        if (position := self.checkpoints.position()) is None:
            steps = steps_for(settings.epochs, self.feed.packer.lengths, settings.batch_tokens, self.recipe.seed)
            return Position(0, steps if settings.steps is None else settings.steps)
        self.checkpoints.load_weights(position.step, self.trainee)
        self.checkpoints.load_optimizer(position.step, self.trainee, self.optimizer)
        return position

    @spent_on("saving")
    def _save(self, position: Position) -> None:
        self.checkpoints.save(position, self.trainee, self.optimizer, self.ranks)
        if self.callbacks.listen_to("on_save"):  # These callbacks expect to find the checkpoint on the disk.
            self.checkpoints.wait()
            self.callbacks.fire("on_save", position)

    def _log(self, position: Position, values: dict[str, float]) -> None:
        if self.metrics:
            self.metrics(position.step, values)
        self.callbacks.log(position, values)


def _described(figures: dict[str, float]) -> str:
    mfu = f" ({figures['share_of_peak']:.0%} of the GPUs' peak)" if "share_of_peak" in figures else ""
    return f"loss {figures['loss']:.3f}, {figures['tokens_per_second']:,.0f} tokens/s{mfu}"
