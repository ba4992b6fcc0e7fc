"""Makes a run's decisions from plain values, with no files and no TensorFlow.

- When things are due: `durations` turns "3 epochs" or "10%" into steps, and a `cadence` says at
  which steps or times one thing is due. A `schedule` combines the cadences of a run's hooks.
  `firings` counts a cadence's steps ahead of time, and `epochs` maps Keras's epochs to steps.
- What is kept: an `objective` ranks evaluations, and `retention` picks the checkpoints that stay.
- What looks wrong: `spikes` finds jumps in the loss, and `stillness` times a stall.
- `space` describes the values that a sweep may try.

The caller passes in the time and the scores, so each decision can be tested by itself.
"""
