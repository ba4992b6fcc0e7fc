"""Short digests that tell whether code or data is what it was in an earlier launch.

None of them depends on a name, a comment, a folder's place or the order of the examples.

- `graphs` digests what a traced function computes. It follows the inputs through `input_forms`.
- `python_code` digests what untraced code does. It reads the code's `bytecode` without its
  `idle_code`, the `members` and `attributes` of the objects that it uses, and its `held_data`.
  `table_columns` finds which columns of a DataFrame it reads.
  `outer_variables` gives access to the globals and closures that such code changes.
- `model_code` extends that to the layers, losses and metrics of a step that runs eagerly.
- `inputs` digests a split. It finds the examples, uses those two for the code that prepares them,
  and returns a `DataFingerprint`, which is in `data` with the ways to compare two of them.
- `arguments` spells an object's settings as text, and `digests` hashes plain values for the rest.

Runs store these digests, so a change to how one is computed looks like an edit to every old run.
"""
