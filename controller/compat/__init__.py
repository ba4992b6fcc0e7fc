"""Hides the details of TensorFlow, gin and the two Keras libraries from the rest of the source.

Only the modules whose names end in `_private` may use a library's private API or patch it, so an
upgrade breaks in few places. The others build on them.

- `keras_compat` gives one interface to Keras 3 and tf_keras.
- `variables` names each variable by its path from the model. Checkpoints use these names as keys.
- `adapted` reads and writes what preprocessing layers learn in `adapt`.
- `graphs` inspects traced functions. With it, `draws` finds fixed random numbers in a model, and
  `lookups` checks the ids in a step's look-ups. `calls_private` lets it see into called functions.
"""
