"""The Probe of a model that runs eagerly."""

import tensorflow as tf

from controller.compat import graphs, keras_compat
from controller.engine.eager import digests
from controller.engine.eager.tracer import EagerTracer
from controller.engine.model import computations
from controller.engine.model.probe import CallDigests, Inputs, Probe, create_only_seeds
from controller.engine.parts import ModelParts
from controller.support import generators
from controller.types import BatchSpec


class EagerProbe(Probe):
    """Calls the model in a trial, and digests its Python in place of a graph."""

    def __init__(self, parts: ModelParts, tracer: EagerTracer) -> None:
        super().__init__(parts)
        self._tracer = tracer
        # These two are of the last call.
        self._has_drawn = False
        self._has_advanced_seeds = False

    def _prepare(self, specs: BatchSpec) -> None:
        """Does nothing, since there is nothing to trace."""

    def _is_traced(self, inputs: Inputs) -> bool:
        return True  # Its code can be digested, whether or not it runs on these inputs.

    def _has_random_outputs(self, inputs: Inputs) -> bool:
        return self._has_drawn

    def _advances_seeds(self, specs: BatchSpec) -> bool:
        return self._has_advanced_seeds

    def _digest_graph(self, specs: BatchSpec) -> CallDigests:
        platform = computations.describe_platform(self._parts)
        code = digests.of_model(self._parts)
        return CallDigests(platform=f"{platform}, eager", whole=code, limits="")

    def _outputs(self, inputs: Inputs) -> list[tf.Tensor]:
        def call() -> list[tf.Tensor]:
            for state in self._recurrent_states:
                state.assign(tf.zeros_like(state))
            return self._call_model(inputs)

        with (
            generators.in_turn(),
            generators.preserved(),
            keras_compat.seeded(0),
            tf.variable_creator_scope(create_only_seeds),
        ):
            trial = self._tracer.try_out(call)
        self._has_drawn = bool((trial.eager_ops | trial.traced_ops) & graphs.STATEFUL_RANDOM_OPS)
        self._has_advanced_seeds = any(variable.dtype.is_integer for variable in trial.written)
        return trial.result
