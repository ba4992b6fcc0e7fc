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
        self._prompt, self._length, self._temperature = str(prompt), int(length), float(temperature)

    def on_start(self, state: controller.State) -> None:
        self._next_logits = tf.function(
            lambda tokens: tf.cast(state.model(tokens[None])[0, -1], tf.float32), autograph=False
        ).get_concrete_function(tf.TensorSpec([None], tf.int32))

    def on_evaluation(self, state: controller.State) -> None:
        draws, tokens = np.random.default_rng(state.step), [START, *self._prompt.encode()]
        for _ in range(self._length):
            logits = self._next_logits(tf.constant(tokens[-state.model.context :])).numpy()
            tokens.append(
                int(np.argmax(logits + self._temperature * draws.gumbel(size=len(logits))))
            )
        sample = bytes(tokens[1:]).decode(errors="replace")
        # As a block of code, since TensorBoard reads Markdown.
        tf.summary.text("sample", textwrap.indent(sample, "    ", lambda line: True))
