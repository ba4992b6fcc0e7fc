"""Makes a step's functions from one trial call each, in place of a trace."""

import contextlib
import re
from collections.abc import Callable, Iterator

import tensorflow as tf

from controller.cluster.replicas import Replicas
from controller.compat import eager_private, keras_compat
from controller.engine.eager import counters, marks, places, trials
from controller.engine.eager.function import EagerFunction, outline_of
from controller.engine.eager.trials import Trial
from controller.engine.parts import ModelParts
from controller.engine.tracer import Argument, Surroundings, Tracer
from controller.errors import ConfigError, EpicycleError
from controller.exact import held_generators, step_draws, streams
from controller.exact.stateless import EQUIVALENTS
from controller.support import generators
from controller.support.messages import describe_failure
from controller.task import Task
from controller.types import Model, Nest

_STRATEGIES_WITH_THREADS = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
)
_INDEX_OF_NO_BATCH = 2**31  # So a step is never seeded as one of a pipeline's batches is.
# What Python code raises when it is given a symbolic tensor.
_TRACING_ERRORS = (AttributeError, NotImplementedError, TypeError, ValueError)


class EagerTracer(Tracer):
    """Makes functions that call the user's code on the caller's thread, with real tensors."""

    is_eager = True

    def __init__(self, *, task: Task, model: Model, precision: str) -> None:
        self._task = task
        self._model = model
        self._precision = precision

    def trace(
        self, function: Callable[..., object], *arguments: Argument, jit_compile: bool | None = None
    ) -> EagerFunction:
        samples = [argument.sample() for argument in arguments]
        # A graph would keep this one, and so must we, since a checkpoint holds its state.
        keras_seeds = eager_private.global_seed_generator()

        def call(*values: Nest) -> Nest:
            with self._running(), eager_private.with_global_seed_generator(keras_seeds):
                return function(*values)

        trial = self.try_out(lambda: function(*samples))
        return EagerFunction(
            call=call,
            specs=tuple(argument.spec for argument in arguments),
            used=trial.used,
            written=trial.written,
            op_types=(trial.eager_ops - EQUIVALENTS.keys()) | trial.traced_ops,
            outline=outline_of(trial.used, trial.written),
            structured_outputs=tf.nest.map_structure(_spec_of, trial.result),
        )

    def within(self, function: EagerFunction, surroundings: Surroundings) -> EagerFunction:
        def call(*arguments: Nest) -> Nest:
            key = (surroundings.seed, surroundings.position(), _INDEX_OF_NO_BATCH)
            of_pytorch = [(each, streams.stream(key)) for each in held_generators.of_pytorch()]
            with (
                surroundings.settings(),
                generators.seeded(*key),
                held_generators.seeded(of_pytorch),
                step_draws.drawing_from(surroundings.draws, is_eager=True),
            ):
                return function(*arguments)

        may_write = [*surroundings.may_write(), surroundings.draws.state]
        return function.also_writing(may_write).calling(call)

    def try_out(self, function: Callable[[], Nest]) -> Trial:
        """Calls the user's code once, and undoes what it did to variables and to Python's state."""
        with self.rehearsing():
            return trials.run(function)

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        with marks.state_restored(ModelParts(self._model, self._task)), self._running():
            yield

    def keeping_counters(self) -> contextlib.AbstractContextManager[None]:
        return counters.restored(places.of_training(ModelParts(self._model, self._task)))

    @contextlib.contextmanager
    def explaining_export(self) -> Iterator[None]:
        try:
            yield
        except EpicycleError:
            raise
        except _TRACING_ERRORS as error:
            raise ConfigError(
                "The model runs eagerly, but an export has to trace it, and that failed: "
                f"{_cause_of(error)}\nWrite its layers with TensorFlow's ops alone, or "
                "export it in the format 'keras'."
            ) from error

    def op_types(self, function: EagerFunction) -> set[str]:
        return function.op_types

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with (
            keras_compat.computing_in(self._precision),
            eager_private.without_autograph(),
            eager_private.logging_ops(),
        ):
            yield


def require_one_thread(replicas: Replicas) -> None:
    """Refuses a strategy that would call the step on other threads, or only in a graph."""
    with replicas.scope():
        strategy = tf.distribute.get_strategy()
    has_threads = replicas.count > 1 or isinstance(strategy, _STRATEGIES_WITH_THREADS)
    if has_threads or replicas.kind == "TPU":
        raise ConfigError(
            f"Eager steps run on one device, and not under a {type(strategy).__name__}. Train "
            "without the strategy, or turn off Experiment.eager, the model's run_eagerly and "
            "tf.config.run_functions_eagerly.",
            setting="Experiment.eager",
        )


def _cause_of(error: Exception) -> str:
    """Returns the error in one line. AutoGraph puts that line below a stack of its own."""
    rewritten = re.findall(r"^\s*(\w+Error: .*)", str(error), re.MULTILINE)
    return rewritten[-1] if rewritten else describe_failure(error)


def _spec_of(value: object) -> tf.TypeSpec | None:
    return tf.type_spec_from_value(value) if tf.is_tensor(value) else None
