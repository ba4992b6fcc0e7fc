"""What a summary's digest of the weights adds to the 1,000 steps of the default cadence."""

import statistics
import tempfile
import timeit

import gin
import tensorflow as tf

from benchmarks.speed import ours, workloads
from controller import Experiment

STEPS_TIMED = 100

for name in workloads.WORKLOADS:
    gin.clear_config()
    gin.parse_config([*ours.bindings(name), "Experiment.train_steps = 1e9"])
    with tempfile.TemporaryDirectory() as folder:
        trainer = Experiment().build_trainer(folder)
    digests, loops = [], []
    for _ in range(5):
        loops.append(timeit.timeit(lambda t=trainer: t.train(tf.constant(STEPS_TIMED)), number=1))
        digests.append(timeit.timeit(trainer.digest, number=1))
    digest, steps = statistics.median(digests), statistics.median(loops) * 1000 / STEPS_TIMED
    print(f"{name}: {digest * 1000:.2f} ms, or {digest / steps:.2%}", flush=True)
