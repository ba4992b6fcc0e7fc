"""Finds the settings to start a run with, by short trials that write nothing.

`tuning.tune` asks three questions: which microbatch fits in memory (`microbatch`), which learning
rate suits the model (`range_test`), and whether XLA or bfloat16 is quicker (`speed`). Those
modules hold the rules, and `trials` holds the code that trains and measures.

Each trial has a process of its own, so that it can run out of memory safely. The caller may have
run TensorFlow, and then cannot be forked. So `processes` starts a new Python, the `server`, which
forks the trials and watches their `memory`. A `recipe` lets each of them make the Experiment again,
and `pickling` takes that across, with any code that a script or a notebook has defined.

This package loads TensorFlow only in those other processes.
"""
