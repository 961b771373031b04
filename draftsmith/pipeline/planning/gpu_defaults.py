"""Sizing a run for its GPUs and its budget, from the models' shapes and the GPU's data sheet."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from draftsmith.data.records.traffic import Traffic
from draftsmith.heads import METHODS
from draftsmith.models.hardware import Gpu, Hardware
from draftsmith.pipeline.planning.budget import PHASE_SHARE
from draftsmith.pipeline.planning.memory import Footprint
from draftsmith.pipeline.planning.schedule import WANTED_STEPS, for_steps, wanted_batch
from draftsmith.pipeline.planning.shapes import PROMPT_TOKENS, Shapes, longest_example, usual_context
from draftsmith.pipeline.planning.timing import estimate_rates
from draftsmith.train.recipe import Data, Recipe

_ANSWER_TOKENS, _REASONING_TOKENS = (1024, 512, 256), (4096, 2048)  # the longest first
_ANSWERS_IN_TURN = 4  # that one place in the batch must be able to finish while writing lasts
_MOST_WRITERS = 256
_SELF_WRITTEN_ROWS = 20_000
_ROW_TOKENS = 8192  # enough to keep a GPU busy
_USUAL_BATCH = 16_384
_FILL = 0.9  # of its rows, that a step aims at. Above it, whole examples too often need another row on every rank
_SPARE_MEMORY = 0.05  # for the estimate's error


@dataclass(frozen=True)
class GpuDefaults:
    """Each method returns the recipe with more keys set, and leaves alone those that are set already."""

    shapes: Shapes
    hardware: Hardware
    gpu: Gpu
    traffic: Traffic

    def for_new_run(self, recipe: Recipe) -> Recipe:
        """Choose the longest answers, and then the largest drafter, that the time allows and the memory holds."""
        recipe = recipe.with_unset({"train.vocab_share": 1.0, "train.chunk_tokens": 1024})
        if not (recipe.data.sources or recipe.minutes):
            recipe = recipe.with_unset({"data.rows": _SELF_WRITTEN_ROWS})
        candidates = [sized for lengths in self._lengths(recipe) for sized in self._drafters(lengths)]
        timely = [sized for sized in candidates if self._writes_in_time(sized)] or candidates[-1:]
        recipe = next((sized for sized in timely if self._holds(sized, 1)), timely[0])
        return self.for_any_run(self._schedule(self._step(self._held_out(recipe))))

    def for_any_run(self, recipe: Recipe) -> Recipe:
        """Choose how the work is done, even for a resumed run. A step gets as few and as short rows as will do."""
        recipe = self._writers(recipe.with_unset({"train.chunk_tokens": 1024}))
        longest, ranks = self._longest(recipe), self._footprint(recipe).ranks
        if self.shapes.trainee(recipe).language_models() and not self._holds(recipe, 2):
            recipe = recipe.with_unset({"train.gradient_checkpointing": True})
        examples = max(2, 2 ** int(math.log2(max(1, _ROW_TOKENS / longest))))
        while examples > 1 and not self._holds(recipe, examples):
            examples //= 2
        room = (recipe.train.batch_tokens / longest + 1 / 2) / _FILL / ranks  # on each rank, in longest examples
        passes = math.ceil(room / examples)
        return recipe.with_unset({"train.micro_batch_tokens": longest * math.ceil(room / passes)})

    def _lengths(self, recipe: Recipe) -> Iterator[Recipe]:
        context = self.shapes.target.lm.context_length or 2**31
        answers = _REASONING_TOKENS * self._reasons(recipe) + _ANSWER_TOKENS
        if logged := self.traffic.answer_length(shortest := answers[-1]):
            answers = tuple(logged >> halved for halved in range(max(1, (logged // shortest).bit_length())))
        prompts = [self.traffic.prompt_tokens] * bool(self.traffic.prompt_tokens)
        for known, answer in product([*prompts, None], answers):
            sized = recipe.with_unset({"data.max_new_tokens": answer})
            answer = sized.data.max_new_tokens
            prompt = known or (min(4096, 3 * answer) if recipe.data.sources else PROMPT_TOKENS)
            length = min(context, max(Data().max_length, prompt + answer))
            yield self._writers(sized.with_unset({"data.max_length": length}))

    def _reasons(self, recipe: Recipe) -> bool:
        """Whether the chat template has a place for thoughts, which are not turned off."""
        template = str(self.shapes.target.tokenizer.chat_template)
        arguments = recipe.chat.template_args
        turned_off = any(arguments.get(key) is False for key in ("enable_thinking", "thinking"))
        return not turned_off and any(word in template for word in ("<think>", "thinking", "reasoning"))

    def _writers(self, recipe: Recipe) -> Recipe:
        """Write as many answers at once as the KV pool holds at their usual length. If they outgrow it, some wait."""
        sequences = self._footprint(recipe).sequences(usual_context(recipe, self.shapes.target.lm))
        return recipe.with_unset({"data.batch_size": min(_MOST_WRITERS, sequences // 8 * 8 or max(1, sequences))})

    def _writes_in_time(self, recipe: Recipe) -> bool:
        if not recipe.minutes or recipe.data.answers == "dataset":
            return True
        rates = estimate_rates(self._footprint(recipe), self.gpu)
        answer_seconds = recipe.data.max_new_tokens * recipe.data.batch_size / rates.write
        return _ANSWERS_IN_TURN * answer_seconds <= recipe.minutes * 60 * PHASE_SHARE

    def _drafters(self, recipe: Recipe) -> Iterator[Recipe]:
        """Yield the recipe with each of the method's sizes that the run is long enough for, the largest first."""
        sizes = () if recipe.init_from else METHODS[recipe.method].gpu_sizes
        if not sizes:
            yield recipe
        for size in sizes:
            sized = recipe.with_unset({f"drafter.{key}": value for key, value in size.options.items()})
            if block := sized.drafter.get("block_size"):  # two draft positions for each token of an answer
                sized = sized.with_unset({"drafter.anchor_share": 2 / block, "train.depth_weights": "d_pace"})
            if (self._trained_tokens(sized) or math.inf) >= size.least_tokens:
                yield sized

    def _held_out(self, recipe: Recipe) -> Recipe:
        """One sequence at a time is measured, on one GPU, so there are fewer prompts for long answers or a budget."""
        brief = recipe.data.max_new_tokens <= _ANSWER_TOKENS[0] and not recipe.minutes
        return recipe.with_unset({"data.validation_prompts": 64} | ({"data.test_prompts": 64} if brief else {}))

    def _step(self, recipe: Recipe) -> Recipe:
        """A step fills whole rows, with room on every rank for two of the longest examples or more."""
        longest, ranks = self._longest(recipe), self._footprint(recipe).ranks
        row = max(longest, recipe.train.micro_batch_tokens) if "train.micro_batch_tokens" in recipe.given() else longest
        least = ranks * row * math.ceil(2 * longest / row)
        tokens = self._trained_tokens(recipe)
        wanted = wanted_batch(self.shapes.target.lm.width, tokens) if tokens else max(_USUAL_BATCH, ranks * _ROW_TOKENS)
        room = least * 2 ** max(0, round(math.log2(wanted / least)))
        # The last example passes `batch_tokens`, by half its length on average.
        return recipe.with_unset({"train.batch_tokens": math.ceil(_FILL * room - longest / 2) - 1})

    def _schedule(self, recipe: Recipe) -> Recipe:
        """Set warm-up and validation by the estimated steps. A timed run sets them again, once it has timed itself."""
        tokens = self._trained_tokens(recipe)
        steps = recipe.train.steps or (tokens / recipe.train.batch_tokens if tokens else WANTED_STEPS)
        return recipe.with_unset(for_steps(steps))

    def _trained_tokens(self, recipe: Recipe) -> float | None:
        """Estimate the tokens trained on, over all epochs and ranks, if `minutes` or `data.rows` tell."""
        footprint, epochs, limits = self._footprint(recipe), recipe.train.epochs, []
        if recipe.data.rows:
            limits.append(epochs * recipe.data.rows * usual_context(recipe, self.shapes.target.lm))
        if recipe.minutes:
            rates = estimate_rates(footprint, self.gpu)
            seconds = recipe.minutes * 60 * PHASE_SHARE * footprint.replicas
            online = seconds / (1 / rates.prefill + 1 / rates.train)
            limits += [online, epochs * seconds * rates.write] if recipe.data.answers == "target" else [2 * online]
        return min(limits, default=None)

    def _holds(self, recipe: Recipe, examples: int) -> bool:
        """Whether a row of that many of the longest examples fits, if need be by recomputing a model's layers."""
        row = {"train.micro_batch_tokens": examples * self._longest(recipe), "train.batch_tokens": 2**31}
        trial = recipe.with_unset(row | {"train.gradient_checkpointing": examples == 1})
        return self._footprint(trial).needed() <= (1 - _SPARE_MEMORY) * self.hardware.memory

    def _longest(self, recipe: Recipe) -> int:
        return longest_example(recipe, self.shapes.target.lm)

    def _footprint(self, recipe: Recipe) -> Footprint:
        return Footprint(recipe, self.shapes.trainee(recipe), self.hardware)
