"""Shows what the model writes."""

import textwrap

import gin
import numpy as np
import tensorflow as tf

import controller
from tasks.language_model.text import START


@gin.configurable
class TextSamples(controller.Hook):
    """After each evaluation, puts a continuation of `prompt` into TensorBoard's Text tab."""

    def __init__(self, prompt: str = "", length: int = 200, temperature: float = 0.8) -> None:
        super().__init__()
        self._prompt = str(prompt)
        self._length = int(length)
        self._temperature = float(temperature)

    def on_start(self, state: controller.State) -> None:
        def next_logits(tokens: tf.Tensor) -> tf.Tensor:
            return tf.cast(state.model(tokens[None])[0, -1], tf.float32)

        function = tf.function(next_logits, autograph=False)
        self._next_logits = function.get_concrete_function(tf.TensorSpec([None], tf.int32))

    def on_evaluation(self, state: controller.State) -> None:
        generator = np.random.default_rng(state.step)
        tokens = [START, *self._prompt.encode()]
        for _ in range(self._length):
            logits = self._next_logits(tf.constant(tokens[-state.model.context :])).numpy()
            # The largest logit after Gumbel noise is a draw from the softmax.
            noise = self._temperature * generator.gumbel(size=len(logits))
            tokens.append(int(np.argmax(logits + noise)))
        sample = bytes(tokens[1:]).decode(errors="replace")
        # It is indented as a block of code, since TensorBoard reads Markdown.
        tf.summary.text("sample", textwrap.indent(sample, "    ", lambda line: True))
