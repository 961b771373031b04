"""Everything that a run trains, as one module whose forward pass is the loss."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.data.rows import Example
from draftsmith.distill.students import CUT, FRESH, derive_student
from draftsmith.errors import DraftsmithError
from draftsmith.files import writing
from draftsmith.formats.folder import ADAPTER, Answers, DrafterConfig, DrafterFolder, save_drafter
from draftsmith.heads import HEADS
from draftsmith.heads.base import Drafter, Head, Prediction, default_vocab_size, frequent_tokens
from draftsmith.heads.batch import Batch, padded
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.heads.parts.unrolled import UnrolledHead
from draftsmith.models.fast_paths.arithmetic import fast_float32, prefers_bfloat16
from draftsmith.models.loading.quantization import quantization_of
from draftsmith.models.loading.target import Target
from draftsmith.models.model import CausalLM
from draftsmith.models.output import OutputLayer
from draftsmith.models.trainable import add_lora, save_lora, unfreeze
from draftsmith.train.compiling import compiled
from draftsmith.train.losses import LOSSES, forward_kl
from draftsmith.train.objective import Objective
from draftsmith.train.recipe import Recipe
from draftsmith.train.seeding import seed

_FEWEST_TRAINED_TOKENS = 8192
_HOW_IT_TRAINS = "unroll", "feature_weight", "anchor_share", "prime"  # A warm start may change these options.


class Trainee(nn.Module):
    """The drafter with fp32 master weights and, for Medusa-2, the adapted target that it reads."""

    def __init__(
        self,
        recipe: Recipe,
        target: Target,
        token_counts: Tensor | None = None,  # [vocabulary]: counts over the training answers
        calibration: Sequence[Example] = (),
        final: bool = False,
    ) -> None:
        """With `final`, build the drafter that will be saved, which has its whole draft vocabulary."""
        super().__init__()
        self.recipe, self.target = recipe, target
        seed(recipe.seed, target.lm.device)
        self.drafter, self.options = _initial_drafter(recipe, target, token_counts, calibration, final)
        self.drafter.to(target.lm.device, torch.float32)
        # peft's wrappers are needed only to save and merge. A plain dict keeps torch from registering their weights a
        # second time.
        self._peft: dict[str, Any] = {}
        if isinstance(self.drafter, DraftModel):
            self._choose_student_weights(self.drafter.lm)
        self.adapted: CausalLM | None = None
        if recipe.target_adapter:
            if quantization_of(target.lm.model.config, target.loading):
                raise DraftsmithError("target_adapter needs a target that is not quantized. Name its plain checkpoint.")
            self.adapted = CausalLM(target.lm.shallow_copy())
            self.adapted.vision = target.lm.vision
            self._peft["target"] = add_lora(self.adapted, recipe.target_adapter)
        if recipe.train.gradient_checkpointing:
            for model in self.language_models():
                model.checkpoint_gradients()

    def forward(self, batch: Batch, step: int, validating: bool = False) -> Tensor:
        """Return the summed loss, or `Objective.sums` if `validating`. Both use `forward`, so that FSDP sees them."""
        teacher, objective, drafter = batch.features.hidden, self._objective(), self.drafter
        kl_penalty: Tensor | float = 0.0
        if self.adapted and (settings := self.recipe.target_adapter) and step >= settings.heads_only_steps:
            features = self.adapted.forward_full(batch.sequences, drafter.taps)
            batch = replace(batch, features=padded(features, len(teacher)))
            if not validating:
                own = Prediction(batch.at_anchors(batch.features.hidden)[None], first=0)
                kl_penalty = settings.kl_weight / batch.anchor_share * self._kl_penalty().total(own, batch, teacher)
        predict = type(drafter).predict
        if batch.is_padded and isinstance(drafter, Head):  # A stock model runs its own forward pass, without padding.
            predict = compiled(predict)
        prediction = predict(drafter, batch, drafter.masks(batch))
        return (
            objective.sums(prediction, batch, teacher)
            if validating
            else objective.total(prediction, batch, teacher) + kl_penalty
        )

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.target.lm.device.type, torch.bfloat16, enabled=self.in_bfloat16)

    def arithmetic(self) -> AbstractContextManager[Any]:
        """Return the precision context for a whole eager step, including its backward pass and its update."""
        return nullcontext() if self.in_bfloat16 else fast_float32(self.target.lm.device, self.target.lm.width)

    @property
    def in_bfloat16(self) -> bool:
        """Whether matrix products run in bfloat16. The weights stay in fp32. On a CPU this follows the target."""
        lm = self.target.lm
        is_faster = prefers_bfloat16(lm.device, lm.width) and (lm.device.type != "cpu" or lm.dtype == torch.bfloat16)
        return self.recipe.train.in_bfloat16(by_default=is_faster)

    @property
    def narrows_teacher(self) -> bool:
        """Whether the loss needs the target's logits only over the draft vocabulary, which are far cheaper."""
        drafter = self.drafter
        if self.recipe.train.loss not in ("kl", "ce") or not isinstance(drafter, Head):
            return False
        return not drafter.options.train_output and len(drafter.vocabulary) < drafter.vocab_size

    def language_models(self) -> list[CausalLM]:
        return [part for part in self.modules() if isinstance(part, CausalLM)]

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimiser's groups. `peak` is a group's learning rate, and `from_step` is when it starts."""
        rate = self.recipe.train.learning_rate or self.drafter.learning_rate
        parts: list[tuple[nn.Module, float, int]] = [(self.drafter, rate, 0)]
        if self.adapted and (settings := self.recipe.target_adapter):
            parts.append((self.adapted, settings.learning_rate, settings.heads_only_steps))
        groups = []
        for part, peak, start in parts:
            matrices = self._muon_matrices() if part is self.drafter else set()
            for muon in True, False:
                if weights := [
                    weight for weight in part.parameters() if weight.requires_grad and (weight in matrices) == muon
                ]:
                    groups.append({"params": weights, "muon": muon, "peak": peak, "from_step": start})
        return groups

    def _muon_matrices(self) -> set[Tensor]:
        """Return the hidden linear layers' matrices. Embeddings, output matrices and vectors always use AdamW."""
        if (self.recipe.train.optimizer or self.drafter.optimizer) != "muon":
            return set()
        matrices = {part.weight for part in self.drafter.modules() if isinstance(part, nn.Linear)}
        return {*matrices} - set(self.drafter.output_parameters())

    def save(self, folder: Path, saw_images: bool = False) -> None:
        """Write the drafter folder. A student's LoRA weights are merged, so this ends its training."""
        recipe = self.recipe
        if "student" in self._peft:
            self._peft.pop("student").merge_and_unload()
        if "target" in self._peft:
            with writing(folder):
                save_lora(self._peft["target"], folder / ADAPTER, self.target.identity.id)
        config = DrafterConfig(
            method=recipe.method,
            target=self.target.identity,
            taps=self.drafter.taps,
            options=self.options,
            chat=recipe.chat,
            answers=Answers(**recipe.data.model_dump(include=set(Answers.model_fields))),
            adapts_target=self.adapted is not None,
            served_teacher=bool(recipe.teacher.endpoints),
            saw_images=saw_images,
        )
        save_drafter(folder, self.drafter, config, self.target.tokenizer)

    def _objective(self) -> Objective:
        train, temperature = self.recipe.train, self.recipe.teacher_temperature
        output, narrow = self.target.lm.output, self._narrow_output
        drafter, kind = self.drafter, type(self.drafter)
        return Objective(
            teacher_logits=lambda hidden: output(hidden).div_(temperature),
            student_logits=drafter.trained_logits,
            output_parameters=self.drafter.output_parameters(),
            vocabulary=self.drafter.vocabulary,
            loss=LOSSES[train.loss],
            depth_decay=train.depth_decay,
            chunk=train.chunk_tokens,
            narrow_teacher=narrow and (lambda hidden: narrow(hidden).div_(temperature)),
            drafted_logits=drafter.logits if kind.trained_logits is not Drafter.trained_logits else None,
            side_loss=drafter.side_loss if kind.side_loss is not Drafter.side_loss else None,
            d_pace=train.depth_weights == "d_pace",
        )

    @cached_property
    def _narrow_output(self) -> OutputLayer | None:
        """The target's output layer, restricted to the draft vocabulary if that is enough."""
        return self.target.lm.output.restricted(self.drafter.vocabulary) if self.narrows_teacher else None

    def _kl_penalty(self) -> Objective:
        """Return the KL from the original target to the adapted one, over the whole vocabulary."""
        lm = self.target.lm
        vocabulary = torch.arange(lm.vocab_size, device=lm.device)
        return Objective(
            lm.output,
            lambda hidden, _: lm.output(hidden),
            (),
            vocabulary,
            forward_kl,
            1.0,
            self.recipe.train.chunk_tokens,
        )

    def _choose_student_weights(self, student: CausalLM) -> None:
        options = self.recipe.options
        if options.lora:
            self._peft["student"] = add_lora(student, options.lora)
        else:
            unfreeze(student, embeddings=options.train_embeddings)


def _initial_drafter(
    recipe: Recipe, target: Target, counts: Tensor | None, calibration: Sequence[Example], final: bool
) -> tuple[Drafter, dict[str, Any]]:
    """Return the drafter before training, and the options to record with it."""
    options = recipe.options
    recorded = options.model_dump(mode="json")
    if recipe.init_from:
        return _warm_start(recipe, target, DrafterFolder.open(recipe.init_from, recipe.loading.trust_remote_code))
    if recipe.method in HEADS:
        size = options.draft_vocab_size or default_vocab_size(target.lm.vocab_size)
        if not (final or options.has_weights_per_token):
            # What a head learns on the more common tokens carries over to the others through the frozen output matrix.
            size = min(size, max(_FEWEST_TRAINED_TOKENS, round(size * recipe.train.vocab_share)))
        elif HEADS[recipe.method].drafts_whole_vocabulary:
            size = options.draft_vocab_size or target.lm.vocab_size
        vocabulary = frequent_tokens(torch.zeros(target.lm.vocab_size) if counts is None else counts, size)
        return HEADS[recipe.method](target, options, vocabulary), recorded
    if options.student in (CUT, FRESH):
        model, layers = derive_student(target, options, calibration)
        return DraftModel(target, CausalLM(model)), recorded | {"target_layers": layers}
    return DrafterFolder(options.student).load(target, torch.float32), recorded


def _warm_start(recipe: Recipe, target: Target, folder: DrafterFolder) -> tuple[Drafter, dict[str, Any]]:
    """Load an existing drafter to train further. It keeps its own shape and its own draft vocabulary."""
    if (method := folder.method) != recipe.method:
        raise DraftsmithError(
            f"init_from names a {method} drafter, and the method is {recipe.method}. Make them agree."
        )
    if folder.adapter:
        raise DraftsmithError(f"{folder.name} adapts its target, so init_from cannot take it. Start from plain heads.")
    recorded = folder.options | {key: value for key, value in recipe.drafter.items() if key in _HOW_IT_TRAINS}
    drafter = folder.load(target, torch.float32)
    if isinstance(drafter, UnrolledHead) and drafter.max_depth:  # It has weights for each depth, so `unroll` is fixed.
        recorded = folder.options
    if isinstance(drafter, Head):
        drafter.options = drafter.Options.parse(recorded, f"options in {folder.name}")
    shape_keys = (
        recipe.drafter.keys() if isinstance(drafter, Head) else recipe.drafter.keys() & {"layers", "intermediate_size"}
    )
    if changed := [key for key in shape_keys if recipe.drafter[key] != recorded.get(key)]:
        raise DraftsmithError(
            f"init_from keeps the shape of {folder.name}, so drafter.{changed[0]} cannot change. Remove it."
        )
    return drafter, recorded
