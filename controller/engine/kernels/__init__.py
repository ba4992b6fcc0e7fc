"""Runs a step with quicker kernels than Keras and TensorFlow would choose, to the same formulas.

`choice` says which kernels a run uses. While its step is traced, `batch_norm` and `updates` put one
fused op in the place of the dozens that Keras makes for a layer or a weight. That makes the graph
several times smaller, and so quicker to trace, to optimise and to run. Afterwards `tuning` hands
its convolutions and matrix products to oneDNN, and has Grappler make only the passes that pay.
"""
