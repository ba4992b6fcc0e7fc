"""Makes a program's random draws the same after a restart, with no change to its code.

TensorFlow's usual random ops keep their state inside a kernel, where no checkpoint can reach it.
`stateless` has, for each of them, an op that draws the same kind of values from a key.
`candidate_classes` has the distributions of the candidate samplers.

- `step_draws` puts those in a training or evaluation step as it is traced. The keys come from a
  generator, whose state is an ordinary variable.
- `stages` makes a tf.data pipeline again, with a key beside each element, a seed for each shuffle
  and a fixed order. `functions` copies each of its traced functions so that it draws from the key,
  with any data set that it has `captured`, and `identities` decides which draws must agree.
  `loaders` fixes the order in which an unseeded Keras loader has put the examples.
- `python_draws` has Python code draw from a key, also from its `held_generators`. `streams`
  answers what it asks of TensorFlow. `python_calls` does all that for each call in a pipeline.
- `scatters` has nothing to do with draws. It keeps threads from reordering a sparse update's sums.
"""
