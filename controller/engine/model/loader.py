"""Loads checkpoints into a model, and checks that it is the model which they recorded."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.tensors import TensorReader
from controller.engine.eager import counters
from controller.engine.kernels.choice import Kernels
from controller.engine.model import base_weights, leftovers, outlying, probe, scored_weights
from controller.engine.model.built_model import BuiltModel
from controller.engine.model.origin import ModelOrigin
from controller.engine.model.trainer_record import TrainerRecord
from controller.engine.model.training_state import TrainingState
from controller.engine.parts import ModelParts
from controller.engine.step.first_steps import FreezeHistory
from controller.errors import ConfigError
from controller.migration import format_1_tensors
from controller.records.acceptance import Acceptance
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.records.provenance import Provenance
from controller.solver import steps
from controller.support.messages import some
from controller.task import overrides
from controller.types import Model


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoredModel:
    """A model with the weights that were scored, ready to evaluate, predict or export.

    Attributes:
      checkpoints: The one that it holds, or the several that it is the mean of.
      saved: The tensors of the last of them.
      name: Names those checkpoints in a file's name.
      title: Names them in a message.
    """

    built: BuiltModel
    origin: ModelOrigin
    checkpoints: Sequence[Checkpoint]
    saved: TensorReader
    name: str
    title: str

    @property
    def model(self) -> Model:
        return self.built.model

    @property
    def acceptance(self) -> Acceptance:
        """Holds any changes that the user accepted in order to load it."""
        return self.built.builder.data.acceptance

    def probe_afresh(self) -> str | None:
        """Returns how a new trace of the model differs from the checkpoint's probe, if it does."""
        fresh = self.built.new_probe()
        return fresh.difference_from(self.saved, renamed=self.origin.renamed_features)


class ModelLoader:
    """Loads one checkpoint after another into a `BuiltModel`."""

    _REMEDY = (
        "Use the config and code that the run was trained with, or start a new run in another "
        "--model_dir. WarmStart can carry over the weights that still fit."
    )
    _REMEDY_FOR_OUTPUTS = (
        "Its code or settings have changed, or it computes with state that is in no variable, so "
        "the recorded scores do not describe it. Undo the change, or train a new run."
    )

    def __init__(self, built: BuiltModel) -> None:
        self.built = built

    def load(self, checkpoint: Checkpoint) -> ModelOrigin:
        """Loads the weights that training goes on from. The trainer loads the optimizers."""
        return self._load(checkpoint, TensorReader.of(checkpoint))

    def load_as_scored(self, checkpoints: Sequence[Checkpoint]) -> ScoredModel:
        """Loads any moving averages in place of the weights. Of several, it takes the mean."""
        for checkpoint in checkpoints:  # The model may have been edited between any two.
            saved = TensorReader.of(checkpoint)
            origin = self._load(checkpoint, saved)
            self.require_same_model(origin)
        self._put_in_scored_weights(checkpoints, saved)

        numbers = [str(checkpoint.step) for checkpoint in checkpoints]
        name = numbers[0]
        title = ", ".join(f"ckpt-{number}" for number in numbers)
        if len(numbers) > 1:
            name = f"mean-of-{len(numbers)}-{numbers[0]}-{numbers[-1]}"
            title = f"the mean of {title}"
        if self.built.builder.data.acceptance.changes:
            name += "-changed"
        return ScoredModel(
            built=self.built,
            origin=origin,
            checkpoints=list(checkpoints),
            saved=saved,
            name=name,
            title=title,
        )

    def require_same_model(self, origin: ModelOrigin) -> None:
        """Refuses a model that does not give the outputs which its checkpoint recorded."""
        if origin.checkpoint and origin.difference:
            self.built.builder.data.acceptance.require(
                f"The model is not the one that {origin.checkpoint.prefix} recorded: "
                f"{origin.difference}.",
                self._REMEDY_FOR_OUTPUTS,
            )

    def _put_in_scored_weights(self, checkpoints: Sequence[Checkpoint], last: TensorReader) -> None:
        readers = [*map(TensorReader.of, checkpoints[:-1]), last]
        with self.built.building(), self.built.inputs_following():
            scored_weights.put_in(self.built.parts().variables, readers)

    def _load(self, checkpoint: Checkpoint, saved: TensorReader) -> ModelOrigin:
        built = self.built
        record = TrainerRecord.of(checkpoint)
        with built.building():
            built.history = FreezeHistory.of(checkpoint.step, saved, record.first_steps)
            built.first_kernels = Kernels(record.kernels)
            with built.inputs_following():
                built.builder.data.adopt(saved, record.data, Provenance.of(checkpoint))
            built.adopt_adapted(saved, lambda parts: parts.adaptable)
            parts = self._make_variables_for(checkpoint, saved, record.set_by_initialize)
            self._load_weights(parts, saved)
            built.adaptations.take(parts, saved, parts.adaptable)
            built.adaptations.require_unkept_as_before(parts, saved, built.builder.data.acceptance)
            parts.set_trainable(record.set_by_initialize)
            built.drop_stale_traces()
            self._load_outlying(checkpoint, saved)
            with contextlib.ExitStack() as cleanup:
                if built.is_for_training and counters.are_in(saved):
                    # The trainer loads them for good, once a trial has taken the first step's path.
                    cleanup.enter_context(counters.loads_undone(parts))
                counters.load(parts, saved)
                difference, renamed_features = self._compare_outputs(saved)
        base_weights.remember(parts, record.base)
        return ModelOrigin(
            checkpoint=checkpoint,
            set_by_initialize=record.set_by_initialize,
            difference=difference,
            renamed_features=renamed_features,
            base=record.base,
        )

    def _make_variables_for(
        self, checkpoint: Checkpoint, saved: TensorReader, trainable: Mapping[str, bool]
    ) -> ModelParts:
        """Makes the model's variables. If the checkpoint has more, tracing the step makes those."""
        built = self.built
        for make in (built.make_variables, lambda: built.step):
            built.parts().set_trainable(trainable)  # First, since new variables follow their layer.
            make()
            parts = built.parts()
            if format_1_tensors.applies_to(checkpoint):
                format_1_tensors.set_optimizers_apart(saved, parts.optimizers)
            if not parts.unknown_keys(saved.shapes):
                break
        return parts

    def _load_weights(self, parts: ModelParts, saved: TensorReader) -> None:
        unknown = parts.unknown_keys(saved.shapes)
        # A load does not call `initialize`, which may be what makes or fills the Task's variables.
        has_initialize = overrides(self.built.task, "initialize")
        new = {key for key in parts.variables.keys() - saved.shapes if key.startswith("task/")}
        left_out = parts.on_helpers if has_initialize else parts.on_helpers | new
        variables = {key: value for key, value in parts.variables.items() if key not in left_out}
        with self.built.inputs_following():
            saved.load(
                variables,
                all_of=("model/",),
                except_for=saved.shapes.keys() - unknown,
                remedy=self.built.adaptations.explanation + self._REMEDY,
            )
        if unknown and has_initialize:
            self.built.builder.data.acceptance.require(
                f"The Task has no place for {some(sorted(unknown), 'tensor')} of {saved.prefix}.",
                "If initialize made them, make them in __init__ or build_model instead.",
            )

    def _load_outlying(self, checkpoint: Checkpoint, saved: TensorReader) -> None:
        """Loads the variables on helper objects, and those that only the traced step leads to."""
        variables = self._find_outlying(checkpoint, saved)
        on_helpers = self.built.parts().on_helpers
        outlying.note_first_values(variables[key] for key in variables if key not in on_helpers)
        placed = self.built.parts().variables | variables
        unknown = self.built.parts().unknown_keys(saved.shapes)
        leftovers.require_none_lost(saved, placed, unknown, self.built.builder.data.acceptance)
        fitting = {key: value for key, value in variables.items() if not saved.misfit(key, value)}
        saved.load(fitting, remedy="")

    def _find_outlying(self, checkpoint: Checkpoint, saved: TensorReader) -> dict[str, tf.Variable]:
        """Returns the variables for `_load_outlying`, by their keys in this checkpoint."""
        built = self.built
        parts = built.parts()
        variables = {key: parts.variables[key] for key in sorted(parts.on_helpers)}
        has_unnamed = any(key.startswith("other/") for key in saved.shapes)
        has_training_data = built.split == TRAIN_SPLIT
        if format_1_tensors.applies_to(checkpoint):
            if not (has_unnamed and (variables or has_training_data)):
                return {}
            state = TrainingState(built.step, parts)
            return format_1_tensors.rename_unnamed(
                saved, on_helpers=variables, unnamed=state.unnamed, used=state.used
            )

        of_metrics = {key for key in saved.shapes if key.startswith("metrics/")}
        for key, variable in parts.of_metrics().items():
            if key in of_metrics:
                variables[key] = variable
        # Tracing the step needs the training data, which an export may not have at hand.
        has_unplaced = of_metrics - variables.keys() or parts.unknown_keys(saved.shapes)
        if has_unnamed or (has_training_data and has_unplaced):
            variables |= TrainingState(built.step, parts).unnamed
        return variables

    def _compare_outputs(self, saved: TensorReader) -> tuple[str | None, dict[str, str]]:
        """Returns how the outputs differ from those on record, and the features that are renamed.

        A feature may have a new name, if its weights still go with it.
        """
        built = self.built
        recorded = probe.recorded_feature_names(saved)
        renamed = built.builder.data.renamed_features(built.split) if recorded else {}
        difference = built.probe.difference_from(saved)
        if not (recorded and (renamed or difference)):
            return difference, {}

        spec = built.reader.spec
        features = spec[0] if steps.has_labels(spec) else spec
        names = set(features) if isinstance(features, Mapping) else recorded
        renamed = {old: new for old, new in renamed.items() if old in recorded and new in names}
        gone = recorded - names - renamed.keys()
        added = names - recorded - set(renamed.values())
        # With other labels, the new column may well be the old label.
        if len(gone) == len(added) == 1 and not built.builder.data.has_other_labels(built.split):
            renamed[gone.pop()] = added.pop()
        if not (renamed or (gone and added)):
            return difference, {}
        if built.probe.difference_from(saved, renamed=renamed):
            changes = [f"{old!r} is now {new!r}" for old, new in renamed.items()]
            changes += [f"{name!r} is gone" for name in sorted(gone)]
            raise ConfigError(
                f"The features have other names than in {saved.prefix}: {', '.join(changes)}. "
                "Its weights would go to other columns than they were trained on. Give the columns "
                "their old names, or start a new run in another --model_dir."
            )
        return None, renamed
