"""The one way to a Task's model: as a run begins, or as a checkpoint holds it.

Vocabularies, statistics and `trainable` become constants of whatever is traced. So they are put in
place first, and a trace that was made before they changed is dropped.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.tensors import TensorReader
from controller.checkpoints.warm_start import WarmStart, require_matches
from controller.compat import adapted, keras_compat
from controller.compat.variables import tf_variable
from controller.engine.inputs.feeds import Feed
from controller.engine.model import adaptation, initial_weights, probe, scored_weights
from controller.engine.model.builder import Builder
from controller.engine.model.probe import Probe
from controller.engine.model.training_state import TrainingState
from controller.engine.parts import ModelParts
from controller.engine.step.first_steps import History
from controller.engine.step.task_step import TaskStep
from controller.errors import ConfigError
from controller.fingerprints import python_code
from controller.migration import format_1_tensors
from controller.records.provenance import InitialWeights, Provenance
from controller.solver import steps
from controller.support import messages
from controller.task import Task, overrides

_log = logging.getLogger("epicycle")

_ONE_AT_A_TIME = threading.RLock()  # Keras's seeds are global.


class ModelLoader:
    """Whatever calls the Task, other than `start` and `load`, belongs within `building`.

    Args:
      split: Whose batches show what the model takes.
      open_inputs: Turns that split's inputs into a Feed or a Pass.

    Attributes:
      model: It is replaced if it has to be built again, around a checkpoint's vocabulary.
      set_by_initialize: The `trainable` flags that `Task.initialize` changed, by key.
      scored_checkpoints: What `load_as_scored` loaded.
      name, title: Of those: for a file, and for a message.
      difference: How the model differs from the one that the loaded checkpoint recorded.
      initial_weights: What a trainer's model began with, unless the process had trained it before.
      initialize_digest: Of what `Task.initialize` does.
    """

    _REMEDY = (
        "Use the config and code that the run was trained with, or start a new run in another "
        "--model_dir. WarmStart can carry over the weights that still fit."
    )
    _REMEDY_FOR_OUTPUTS = (
        "Its code or settings have changed, or it computes with state that is in no variable, so "
        "the recorded scores do not describe it. Undo the change, or train a new run."
    )

    def __init__(self, builder: Builder, split: str, open_inputs: Callable[[Any], Any]) -> None:
        self.task, self.builder = builder.task, builder
        self._split, self._open_inputs = split, open_inputs
        self._adaptations, self._repeats = adaptation.Adaptations(), messages.RepeatFilter()
        self._first_names: dict[str, str] = {}  # Building again renumbers Keras's default names.
        self._constants_of_probe: Any = None
        self.loaded: Checkpoint | None = None
        self.warm_started_from: str | None = None
        self.name = self.title = ""
        self.scored_checkpoints: list[Checkpoint] = []
        self._batches: Any = None
        self._step: TaskStep | None = None
        self._probe: Probe | None = None
        self._history = History()
        self.set_by_initialize: dict[str, bool] = {}
        self.difference: str | None = None
        self._renamed_features: dict[str, str] = {}
        self.initial_weights: InitialWeights | None = None
        with self.building():
            self._build()
        # Now, since only a run's first launch calls it, and it may set attributes.
        reading = python_code.read_methods(self.task, ["initialize"], except_of=[Task])
        self.initialize_digest = reading.digest()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with _ONE_AT_A_TIME, self._adaptations.watching(), self._repeats.applied():
            yield

    def parts(self) -> ModelParts:
        parts = ModelParts(self.model, self.task)
        self._first_names = {
            path: each.name for path, each in parts.layers.items()
        } | self._first_names
        return parts

    def constants(self) -> Any:
        """Equal for as long as what was traced, or built from the inputs, stays right."""
        return self.parts().constants(), self._behind_inputs()

    @property
    def batches(self) -> Any:
        if self._batches is None:
            self._batches = self._open_inputs(self._inputs)
            if not overrides(self.task, "train_step"):
                steps.require_batched(*steps.split_inputs(self._batches.sample)[:2])
        return self._batches

    @property
    def step(self) -> TaskStep:
        if self._step is None:
            self._step = self._trace_step(self._frozen_keys())
            self._constants_of_step = self.constants()
        return self._step

    @property
    def probe(self) -> Probe:
        if self._probe is None:
            self._probe = Probe(self.parts())
        return self._probe

    def probe_afresh(self) -> str | None:
        """How a new trace of the model differs from the loaded checkpoint's probe, if it does."""
        return Probe(self.parts()).difference_from(self._reader, renamed=self._renamed_features)

    def start(self, warm_start: WarmStart, checkpoint: Checkpoint | None) -> None:
        """Makes the model of step 0. `checkpoint` is the warm start's, if there is one."""
        with self.building():
            self._initialize()
            if checkpoint:
                self._warm_start(warm_start, TensorReader.of(checkpoint))
                self.warm_started_from = checkpoint.prefix
            self.make_variables()
            self._adaptations.refresh(self.parts())

    def load(self, checkpoint: Checkpoint) -> None:
        with self.building():
            self._load(checkpoint)

    def load_as_scored(self, checkpoints: Sequence[Checkpoint]) -> None:
        """With the moving averages in place of the weights. Of several, it takes the mean."""
        for earlier in checkpoints[:-1]:  # The model may have been edited between them.
            self.load(earlier)
            self.require_same_model()
        self.load(checkpoints[-1])
        self.require_same_model()
        self._put_in_scored_weights(checkpoints)
        steps = [str(each.step) for each in checkpoints]
        self.name = steps[0] if len(steps) == 1 else f"mean-of-{len(steps)}-{steps[0]}-{steps[-1]}"
        self.name += "-changed" * bool(self.builder.data.acceptance.changes)
        self.title = f"{'the mean of ' * (len(steps) > 1)}ckpt-{', ckpt-'.join(steps)}"
        self.scored_checkpoints = list(checkpoints)

    def require_same_model(self) -> None:
        """Refuses a model that does not give the outputs which the loaded checkpoint recorded."""
        if self.difference:
            self.builder.data.acceptance.require(
                f"The model is not the one that {self._reader.prefix} recorded: {self.difference}.",
                self._REMEDY_FOR_OUTPUTS,
            )

    def _put_in_scored_weights(self, checkpoints: Sequence[Checkpoint]) -> None:
        readers = [*map(TensorReader.of, checkpoints[:-1]), self._reader]
        with self.building(), self._inputs_following():
            scored_weights.put_in(self.parts().variables, readers)

    def _load(self, checkpoint: Checkpoint) -> None:
        reader = self._reader = TensorReader.of(checkpoint)
        saved = checkpoint.read_state().get("trainer") or {}
        self._history = History.of(checkpoint.step, reader, saved)
        self.set_by_initialize = saved.get("set_by_initialize", {})
        with self._inputs_following():
            self.builder.data.adopt(reader, saved.get("data", {}), Provenance.of(checkpoint))
        self._adopt_adapted(reader, lambda parts: parts.adaptable, self._build)
        for make in (self.make_variables, lambda: self.step):  # Tracing builds the other layers.
            self.parts().set_trainable(self.set_by_initialize)  # New variables follow their layer.
            make()
            parts = self.parts()
            if checkpoint.format == 1:
                format_1_tensors.set_optimizers_apart(reader, parts)
            if not (unknown := parts.unknown_keys(reader.shapes)):
                break
        with self._inputs_following():
            reader.load(
                {key: each for key, each in parts.variables.items() if key not in parts.on_helpers},
                all_of=("model/",),
                except_for=reader.shapes.keys() - unknown,
                remedy=self._adaptations.explanation + self._REMEDY,
            )
        if unknown:
            _log.warning(
                "The Task has no place for %s of %s, and goes on without. If it needs them, make "
                "them in __init__ or build_model, under the same names.",
                messages.some(sorted(unknown), "tensor"),
                reader.prefix,
            )
        self._adaptations.take(parts, reader, parts.adaptable)
        parts.set_trainable(self.set_by_initialize)
        if (constants := self.constants()) != self._constants_of_probe:
            self._probe, self._constants_of_probe = None, constants
        if self._step and constants != self._constants_of_step:
            self._step = None
        self._load_outlying(reader, checkpoint.format)
        self._compare_outputs(reader)
        self.loaded = checkpoint

    def _compare_outputs(self, reader: TensorReader) -> None:
        """Sets `difference`. A feature may have a new name, if its weights still go with it."""
        recorded = probe.recorded_feature_names(reader)
        renamed = self.builder.data.renamed_features(self._split) if recorded else {}
        self._renamed_features = {}
        self.difference = self.probe.difference_from(reader)
        if not (recorded and (renamed or self.difference)):
            return
        spec = self.batches.spec
        features = spec[0] if steps.has_labels(spec) else spec
        names = set(features) if isinstance(features, Mapping) else recorded
        renamed = {old: new for old, new in renamed.items() if old in recorded and new in names}
        gone, new = recorded - names - renamed.keys(), names - recorded - set(renamed.values())
        if len(gone) == len(new) == 1:
            renamed[gone.pop()] = new.pop()
        if not (renamed or (gone and new)):
            return
        self._renamed_features = renamed
        self.difference = self.probe.difference_from(reader, renamed=renamed)
        if self.difference:
            changes = [f"{old!r} is now {name!r}" for old, name in renamed.items()]
            changes += [f"{name!r} is gone" for name in sorted(gone)]
            raise ConfigError(
                f"The features have other names than in {reader.prefix}: {', '.join(changes)}. "
                "Its weights would go to other columns than they were trained on. Give the columns "
                "their old names, or start a new run in another --model_dir."
            )

    def make_variables(self) -> None:
        """Those that can be made without the Task's own train_step."""
        parts = self.parts()
        if blank := [path for path in parts.blank_layers() if path.startswith("model")]:
            raise ConfigError(
                f"{parts.describe(blank[0])} has not been adapted. Call its adapt, or give it its "
                "vocabulary or boundaries, in build_model or initialize."
            )
        if not overrides(self.task, "train_step") and not _is_built(self.model):
            self.builder.call_once(self.model, self.batches.sample)

    def warn_of_unkept_layers(self) -> None:
        self._adaptations.warn_of_unkept(self.parts())

    def _build(self) -> None:
        self._adaptations.forget_events()
        self._make_inputs()
        self.model = self.builder.model()
        self._step = self._probe = None

    def make_all_variables(self) -> None:
        self.make_variables()
        roots = (each for path, each in self.parts().layers.items() if path.count("/") < 2)
        has_unbuilt = not _is_built(self.model) or not all(each.built for each in roots)
        if overrides(self.task, "train_step") and has_unbuilt:
            self._trace_step(())  # Only the Task's own train_step knows how to call this model.
            self._step = None

    def _trace_step(self, frozen: Collection[str]) -> TaskStep:
        feed = self.batches
        if not isinstance(feed, Feed):
            feed = self.builder.feed(self.builder.inputs("train"))
        return self.builder.step(self.model, feed, frozen, self._history)

    def _frozen_keys(self) -> Collection[str]:
        if not self.task.solver.freeze:
            return ()
        self.make_all_variables()
        parts = self.parts()
        keys = parts.with_layer_names(parts.model_weights(), self._first_names)
        frozen = require_matches("Solver.freeze", self.task.solver.freeze, keys)
        _log.info("Solver.freeze names %s.", messages.some(sorted(frozen)))
        return frozen

    def _initialize(self) -> None:
        if not overrides(self.task, "initialize"):
            return
        if not self.parts().blank_layers():  # Or the model cannot be called before it is adapted.
            self.make_all_variables()
        parts = self.parts()
        trainable, settings = parts.trainable(), parts.settings()
        with self._inputs_following(), self.builder.replicas.scope():
            self.task.initialize(self.model)
        flags = (after := self.parts()).trainable()
        changed = tuple(
            f"{key}/" for key, flag in flags.items() if flag != trainable.get(key, True)
        )
        self.set_by_initialize = {k: v for k, v in flags.items() if f"{k}/".startswith(changed)}
        if lost := [
            key
            for key, value in after.settings().items()
            if settings.get(key, None if key.count("/") == 1 else value) is not value
        ]:
            raise ConfigError(
                f"initialize changed {messages.some(lost, 'setting')}. No checkpoint holds that, "
                "so a restart, eval and export would differ, since they do not call it. Do so in "
                "build_model."
            )

    @contextlib.contextmanager
    def _inputs_following(self) -> Iterator[None]:
        """Makes the inputs again if what may have gone into them changes meanwhile."""

        def state() -> Any:
            return adapted.digest(self.parts().adapted_tensors()), self._behind_inputs()

        before = state()
        yield
        if state() != before:
            self._make_inputs()

    def _make_inputs(self) -> None:
        with keras_compat.noting_calls() as self._called_by_inputs:
            self._inputs, self._batches = self.builder.inputs(self._split), None

    def _behind_inputs(self) -> Any:
        """What is held out, and the weights of layers that `build_inputs` ran, as a teacher's."""
        layers = (each for each in self._called_by_inputs.values() if each.built)
        weights = (tf_variable(weight) for layer in layers for weight in layer.weights)
        variables = (each for each in weights if isinstance(each, tf.Variable))
        sums = [float(tf.reduce_sum(each)) for each in variables if each.dtype.is_floating]
        return self.builder.data.holdouts.revision, repr(sums)

    def _warm_start(self, warm_start: WarmStart, reader: TensorReader) -> None:
        def wanted(parts: ModelParts) -> Collection[str]:
            paths = [path for path in parts.adaptable if path.startswith("model/")]
            if warm_start.takes_all:  # Then the Task's pipelines must give the same ids too.
                return parts.adaptable
            return warm_start.wanted(parts.with_layer_names(paths, self._first_names))

        def build_again() -> None:
            self._build()
            self._initialize()

        self._adopt_adapted(reader, wanted, build_again)
        self.make_all_variables()
        parts = self.parts()
        weights = parts.model_weights()
        keys = [*weights, *(key for key in parts.adapted_tensors() if key.startswith("model/"))]
        chosen = warm_start.choose(reader, parts.with_layer_names(keys, self._first_names))
        reader.load(
            {key: variable for key, variable in weights.items() if key in chosen},
            remedy=self._adaptations.explanation
            + "Leave such variables out with WarmStart.exclude.",
        )
        warm_start.report(reader, keys, chosen)
        self._adaptations.take(parts, reader, wanted(parts))
        adaptation.warn_of_vocabularies_left_out(parts, reader)
        has_same_weights = chosen == set(keys) and not parts.unknown_keys(reader.shapes)
        difference = has_same_weights and Probe(parts).difference_from(reader, is_warm_start=True)
        if difference:
            _log.warning(
                "The model is not the one that %s recorded: %s. It begins with those weights all "
                "the same.",
                *(reader.prefix, difference),
            )
        scored_weights.put_in({key: weights[key] for key in chosen & weights.keys()}, [reader])

    def _adopt_adapted(
        self,
        reader: TensorReader,
        wanted: Callable[[ModelParts], Collection[str]],
        build_again: Callable[[], None],
    ) -> None:
        parts = self.parts()
        with self._inputs_following():
            must_build = self._adaptations.overrule(parts, reader, wanted(parts))
        if must_build:
            build_again()
            parts, _ = self.parts(), self.batches
            self._adaptations.require_inputs_to_follow(parts, reader)
            self._adaptations.take(parts, reader, wanted(parts))

    def _load_outlying(self, reader: TensorReader, format_: int) -> None:
        """Variables on helper objects, and those that only the traced step leads to."""
        parts = self.parts()
        variables = {key: parts.variables[key] for key in sorted(parts.on_helpers)}
        has_unnamed = any(key.startswith("other/") for key in reader.shapes)
        if format_ == 1:
            is_needed = has_unnamed and (variables or self._split == "train")
            state = TrainingState(self.step, parts) if is_needed else None
            variables = format_1_tensors.rename_unnamed(reader, state, variables) if state else {}
        else:
            held = {key for key in reader.shapes if key.startswith("metrics/")}
            variables |= {key: each for key, each in parts.of_metrics().items() if key in held}
            # Tracing the step needs the training data, which an export may not have at hand.
            if has_unnamed or (self._split == "train" and held - variables.keys()):
                variables |= TrainingState(self.step, parts).unnamed
        initial_weights.note_first_values(variables.values())
        misfits = [key for key, variable in variables.items() if reader.misfit(key, variable)]
        reader.load({key: each for key, each in variables.items() if key not in misfits}, remedy="")
        if misfits:
            _log.warning(
                "%s has no value for %s. They start afresh.", reader.prefix, messages.some(misfits)
            )


def _is_built(model: Any) -> bool:
    return bool(model.built and model.weights)
