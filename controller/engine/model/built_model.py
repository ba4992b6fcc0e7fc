"""A Task's model as `build_model` made it, with the inputs and the traces that go with it.

Vocabularies, statistics and `trainable` become constants of whatever is traced, and may have gone
into the inputs too. So both are made as late as can be, and made again if those change.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Iterator

import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.checkpoints.warm_start import require_matches
from controller.compat import adapted, keras_compat
from controller.compat.variables import tf_variable
from controller.engine.eager.predictor import EagerPredictor
from controller.engine.eager.probe import EagerProbe
from controller.engine.eager.tracer import EagerTracer
from controller.engine.evaluation.predictor import Predictor
from controller.engine.inputs.reader import Reader, TrainingReader
from controller.engine.kernels.choice import Kernels
from controller.engine.model import adaptation
from controller.engine.model.builder import Builder
from controller.engine.model.probe import Probe
from controller.engine.parts import ModelParts
from controller.engine.step.first_steps import FreezeHistory
from controller.engine.step.train_step import TrainStep
from controller.engine.tracer import Tracer
from controller.errors import ConfigError
from controller.fingerprints import python_code
from controller.records.logs.metrics import TRAIN_SPLIT
from controller.solver import steps
from controller.support import messages
from controller.task import Task, overrides
from controller.types import Model

_log = logging.getLogger("epicycle")

_ONE_AT_A_TIME = threading.RLock()  # Keras's seeds are global.


class BuiltModel:
    """Builds the model when it is made. `starting` or a `ModelLoader` then gives it its values.

    Any other code that calls the Task belongs within `building`.

    Args:
      split: For a model that is only scored, the split whose batches show what it takes. None for
        a model that is trained.

    Attributes:
      model: It is replaced if it has to be built again, around a checkpoint's vocabulary.
      is_for_training: Whether it is trained, and not only scored.
      adaptations: What has been seen of the `adapt` calls on its layers.
      history: When its variables began to train, for the next step that is traced.
      first_kernels: Those that its run began with, if it goes on from a checkpoint.
      initialize_digest: A digest of what `Task.initialize` does.
    """

    model: Model

    def __init__(self, builder: Builder, split: str | None = None) -> None:
        self.builder = builder
        self.task = builder.task
        self.split = split or TRAIN_SPLIT
        self.adaptations = adaptation.Adaptations()
        self.history = FreezeHistory()
        self.first_kernels: Kernels | None = None
        self.is_for_training = split is None
        self._repeats = messages.RepeatFilter()
        self._first_names: dict[str, str] = {}  # Building again renumbers Keras's default names.
        self._reader: Reader | None = None
        self._step: TrainStep | None = None
        self._probe: Probe | None = None
        self._constants_of_step: object = None
        self._constants_of_probe: object = None
        with self.building():
            self.build_again()
        # It is read now, since only a run's first launch calls it, and it may set attributes.
        initialize = python_code.read_methods(self.task, ["initialize"], except_of=[Task])
        self.initialize_digest = initialize.digest()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Within it, `adapt` calls are noted, and a warning is shown only once."""
        with _ONE_AT_A_TIME, self.adaptations.watching(), self._repeats.applied():
            yield

    def build_again(self) -> None:
        """Makes the inputs and the model anew."""
        self.adaptations.forget_events()
        self._make_inputs()
        self.model = self.builder.model()
        self._step = None
        self._probe = None

    def parts(self) -> ModelParts:
        """Returns the layers and the variables that the model and the Task have now."""
        parts = ModelParts(self.model, self.task)
        names = {path: layer.name for path, layer in parts.layers.items()}
        self._first_names = names | self._first_names
        return parts

    def with_layer_names(self, parts: ModelParts, keys: Iterable[str]) -> dict[str, list[str]]:
        """Returns each key with the other names that a user's pattern may know it by."""
        return parts.with_layer_names(keys, self._first_names)

    def constants(self) -> object:
        """Returns a value that is equal for as long as the traces and the inputs stay right."""
        return self.parts().constants(), self._behind_inputs()

    @property
    def reader(self) -> Reader:
        """The reader of `split`."""
        if self._reader is None:
            if self.is_for_training:
                self._reader = self.builder.training_reader(self._inputs)
            else:
                self._reader = self.builder.one_pass(self.split, self._inputs)
            if not overrides(self.task, "train_step"):
                features, labels, _ = steps.split_inputs(self._reader.sample)
                steps.require_batched(features, labels)
        return self._reader

    def training_reader(self) -> TrainingReader:
        """Returns `reader`, or for a model that is only scored, a new one of the training data."""
        if isinstance(self.reader, TrainingReader):
            return self.reader
        return self.builder.training_reader(self.builder.inputs(TRAIN_SPLIT))

    @property
    def step(self) -> TrainStep:
        """The training step, which is traced on first use."""
        if self._step is None:
            self._step = self._trace_step(self._frozen_keys())
            self._constants_of_step = self.constants()
        return self._step

    @property
    def probe(self) -> Probe:
        """What records the model's outputs in a checkpoint, and compares them with those."""
        if self._probe is None:
            self._probe = self.new_probe()
        return self._probe

    @property
    def tracer(self) -> Tracer:
        """What makes the model's steps."""
        return self.builder.tracer(self.model)

    def new_probe(self) -> Probe:
        """Returns a probe that has traced nothing yet."""
        tracer = self.tracer
        if isinstance(tracer, EagerTracer):
            return EagerProbe(self.parts(), tracer)
        return Probe(self.parts())

    def predictor(self, batches: Reader) -> Predictor:
        """Returns what computes the outputs and the losses for these batches."""
        tracer = self.tracer
        if isinstance(tracer, EagerTracer):
            return EagerPredictor(
                task=self.task, model=self.model, batches=batches, usual=self.reader, tracer=tracer
            )
        return Predictor(self.task, self.model, batches.spec, self.reader.spec)

    def drop_stale_traces(self) -> None:
        """Forgets the step and the probe, if a load has changed their constants."""
        constants = self.constants()
        if constants != self._constants_of_probe:
            self._probe = None
            self._constants_of_probe = constants
        if constants != self._constants_of_step:
            self._step = None

    def make_variables(self) -> None:
        """Makes the variables that can be made without the Task's own `train_step`."""
        parts = self.parts()
        blank = [path for path in parts.blank_layers() if path.startswith("model")]
        if blank:
            raise ConfigError(
                f"{parts.describe(blank[0])} has not been adapted. Call its adapt, or give it its "
                "vocabulary or boundaries, in build_model or initialize."
            )
        if not overrides(self.task, "train_step") and not _is_built(self.model):
            self.builder.call_once(self.model, self.reader.sample)

    def make_all_variables(self) -> None:
        """Makes every variable, by tracing the Task's own `train_step` if it has to."""
        self.make_variables()
        roots = (layer for path, layer in self.parts().layers.items() if path.count("/") < 2)
        has_unbuilt = not _is_built(self.model) or not all(layer.built for layer in roots)
        if overrides(self.task, "train_step") and has_unbuilt:
            self._trace_step(())  # Only the Task's own train_step knows how to call this model.
            self._step = None

    @contextlib.contextmanager
    def inputs_following(self) -> Iterator[None]:
        """Makes the inputs again if what may have gone into them changes within it."""

        def state() -> object:
            return adapted.digest(self.parts().adapted_tensors()), self._behind_inputs()

        before = state()
        yield
        if state() != before:
            self._make_inputs()

    def adopt_adapted(
        self,
        saved: TensorReader,
        wanted: Callable[[ModelParts], Collection[str]],
        after_building: Callable[[], None] = lambda: None,
    ) -> None:
        """Gives layers a checkpoint's vocabularies and statistics, in place of what they adapted.

        Args:
          wanted: Returns the paths of those layers.
          after_building: Called if the model had to be built again, as for another vocabulary size.
        """
        parts = self.parts()
        with self.inputs_following():
            must_build = self.adaptations.overrule(parts, saved, wanted(parts))
        if not must_build:
            return
        self.build_again()
        after_building()
        parts = self.parts()
        _ = self.reader  # Opening it shows which layers the inputs go through.
        self.adaptations.require_inputs_to_follow(parts, saved)
        self.adaptations.take(parts, saved, wanted(parts))

    def _trace_step(self, frozen: Collection[str]) -> TrainStep:
        reader = self.training_reader()
        return self.builder.make_train_step(
            self.model, reader, frozen=frozen, history=self.history, began_with=self.first_kernels
        )

    def _frozen_keys(self) -> Collection[str]:
        if not self.task.solver.freeze:
            return ()
        self.make_all_variables()
        parts = self.parts()
        keys = self.with_layer_names(parts, parts.model_weights())
        frozen = require_matches("Solver.freeze", self.task.solver.freeze, keys)
        _log.info("Solver.freeze names %s.", messages.some(sorted(frozen)))
        return frozen

    def _make_inputs(self) -> None:
        with keras_compat.noting_calls() as self._called_by_inputs:
            self._inputs = self.builder.inputs(self.split)
        self._reader = None

    def _behind_inputs(self) -> object:
        """Returns what is held out, and the weights of layers that `build_inputs` ran."""
        layers = (layer for layer in self._called_by_inputs.values() if layer.built)
        weights = (tf_variable(weight) for layer in layers for weight in layer.weights)
        variables = (weight for weight in weights if isinstance(weight, tf.Variable))
        floats = (variable for variable in variables if variable.dtype.is_floating)
        sums = [float(tf.reduce_sum(variable)) for variable in floats]
        return self.builder.data.holdouts.revision, repr(sums)


def _is_built(model: Model) -> bool:
    return bool(model.built and model.weights)
