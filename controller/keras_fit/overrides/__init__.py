"""Honours a model's own `fit`, `evaluate` and `predict`, as KerasHub's task models have them.

Each of them really runs, and `methods` puts a function of ours in the place of the Keras method
that its `super()` would reach. For `own_fit` that function trains in the run directory, for
`own_evaluate` it scores a split, and for `own_predict` it adds the model's step to an export's
graph. `given_data` holds the data as the script gave it, which is what those methods take.
"""
