"""Steps a second. Every contender is built once and warmed up, and then they take turns."""

import contextlib
import io
import tempfile
import time

import gin
import keras

from benchmarks.common import launches_of
from benchmarks.speed import ours, stock_orbit, workload
from benchmarks.speed.workload import CADENCE
from controller.experiment import Experiment

TIMED_STEPS = {"mlp": 2 * CADENCE, "cnn": 200}


def experiment(model, library, hooks=()):
    gin.clear_config()
    gin.parse_config([*ours.bindings(model, library), "Experiment.train_steps = 1e9"])
    return Experiment(hooks=hooks)


def epicycle(model, library, folder):
    """Each turn resumes the run, and is timed from its first step to the end of its last hook."""
    config = experiment(model, library, [watch := ours.Stopwatch()])
    built = config.build_controller(config.build_trainer(folder), folder, evaluate=True)
    reached = [built.run(warm_up_steps(model)).step]

    def turn(steps):
        reached.append(built.run(reached[-1] + steps).step)
        return watch.secs

    return turn


def bare_loop(model, library, folder):
    """Our own step and feed in one `tf.while_loop`, with no Controller and no hooks."""
    trainer = experiment(model, library).build_trainer(folder)
    trainer.take_steps(1)
    return timed(trainer.take_steps)


def orbit(model, library, folder, *, jit_compile):
    _, train_to = stock_orbit.build(model, library, jit_compile, folder)
    reached = [0]

    def run(steps):
        reached.append(reached[-1] + steps)
        train_to(reached[-1])

    run(warm_up_steps(model))
    return timed(run)


def fit(model, library, folder, *, jit_compile, steps_per_execution):
    network, (train, validation) = workload.build_model(model, library), workload.datasets()
    network.compile(
        workload.build_optimizer(library),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[workload.accuracy(library)],
        steps_per_execution=steps_per_execution,
        jit_compile=jit_compile,
    )
    callbacks = [
        keras.callbacks.ModelCheckpoint(f"{folder}/last.weights.h5", save_weights_only=True),
        keras.callbacks.TensorBoard(folder, write_graph=False),
    ]

    def run(steps):
        per_epoch = min(steps, CADENCE)
        options = {
            "validation_data": validation,
            "callbacks": callbacks,
            "verbose": 0,
            "shuffle": False,
        }
        network.fit(train, epochs=steps // per_epoch, steps_per_epoch=per_epoch, **options)

    run(steps_per_execution)
    return timed(run)


def warm_up_steps(model):
    """The CNN's short turns end with one save and one evaluation, in every contender."""
    return CADENCE if model == "mlp" else 2


def timed(run):
    def turn(steps):
        began = time.perf_counter()
        run(steps)
        return time.perf_counter() - began

    return turn


def contenders(model):
    # XLA makes the CNN several times slower in every peer, so that setting is not their best.
    compiles = (False, True) if model == "mlp" else (False,)
    for library in workload.LIBRARIES:
        yield f"Epicycle, {library}", epicycle, library, {}
        if model == "mlp":
            yield f"Bare loop, {library}", bare_loop, library, {}
        for jit in compiles:
            yield f"Orbit, {library}{', XLA' * jit}", orbit, library, {"jit_compile": jit}
    for jit in compiles:
        options = {"jit_compile": jit, "steps_per_execution": 500 if model == "mlp" else 50}
        yield f"fit{', XLA' * jit}", fit, "keras", options


def measure(model, repeats):
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
        turns = {
            name: build(model, library, tempfile.mkdtemp(dir=root), **options)
            for name, build, library, options in contenders(model)
        }
        rates = {name: [] for name in turns}
        for number in range(repeats):
            # Back and forth, so that none always follows the same one.
            for name in reversed(turns) if number % 2 else turns:
                rates[name].append(TIMED_STEPS[model] / turns[name](TIMED_STEPS[model]))
    return rates


def timesheet(repeats, loops=5):
    """Where a loop's time goes, by the run's own account."""
    with tempfile.TemporaryDirectory() as folder:
        turn = epicycle("mlp", "keras", folder)
        for _ in range(repeats):
            turn(loops * CADENCE)
        accounts = [launch["seconds"] for launch in launches_of(folder)[1:]]
    activities = ("training", "evaluating", "saving", "other")
    return {name: [1000 * each[name] / loops for each in accounts] for name in activities}
