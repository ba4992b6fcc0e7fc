"""Steps and examples a second. Each contender is built and warmed up, and then they take turns."""

import contextlib
import io
import tempfile
import time

import gin

from benchmarks.speed import other_frameworks, ours, stock_orbit
from benchmarks.speed.workloads import WORKLOADS
from controller.experiment import Experiment

OURS = "Epicycle"
_CALLS_IN_A_TURN = 10  # For fit and evaluate, whose steps_per_execution follows from it.
_HOPELESS = 2.5  # A peer that takes this many times as long as the best one is not raced.
_EVALUATION_SECS = 0.3


def epicycle(name, folder):
    """Each turn resumes the run, under the real Controller with its default hooks."""
    gin.clear_config()
    gin.parse_config([*ours.bindings(name), "Experiment.train_steps = 1e9"])
    experiment = Experiment(hooks=[watch := ours.Stopwatch()])
    trainer = experiment.build_trainer(folder)
    evaluator = experiment.build_evaluators(trainer)["validation"]
    controller = experiment.build_controller(trainer, {}, folder, evaluate=False)

    def train(steps):
        controller.run(int(trainer.step) + steps)
        return watch.secs

    return train, lambda: evaluator.evaluate(-1)


def orbit(name, folder, *, jit_compile):
    controller = stock_orbit.build(WORKLOADS[name], jit_compile, folder)

    def train(steps):
        began = time.perf_counter()
        controller.train(int(controller.global_step) + steps, checkpoint_at_completion=False)
        return time.perf_counter() - began

    return train, None


def fit(name, folder, *, jit_compile):
    workload = WORKLOADS[name]
    k, model, at_once = workload.library, workload.model(), workload.steps // _CALLS_IN_A_TURN
    model.compile(
        workload.new_optimizer(),
        k.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[workload.accuracy()],
        steps_per_execution=at_once,
        jit_compile=jit_compile,
    )
    training, validation = workload.dataset("train"), workload.dataset("validation")

    def train(steps):
        """Timed from the end of one more call, which has filled the shuffle buffer."""
        ends = []
        note = k.callbacks.LambdaCallback()
        note.on_train_batch_end = lambda batch, logs=None: ends.append(time.perf_counter())
        length = at_once + steps
        model.fit(training, steps_per_epoch=length, callbacks=[note], shuffle=False, verbose=0)
        return ends[-1] - ends[0]

    return train, lambda: model.evaluate(validation, verbose=0)


def measure(name, rounds):
    """Returns each contender's steps a second in training, and examples a second in evaluation."""
    workload = WORKLOADS[name]
    examples = len(workload.data()["validation"][1])
    with contextlib.ExitStack() as cleanup:
        root = cleanup.enter_context(tempfile.TemporaryDirectory())
        cleanup.enter_context(contextlib.redirect_stdout(io.StringIO()))
        built = {OURS: epicycle(name, tempfile.mkdtemp(dir=root))}
        for title, build in {"Orbit": orbit, "Keras": fit}.items():
            for jit in (False, True):
                folder = tempfile.mkdtemp(dir=root)
                built[title + ", XLA" * jit] = build(name, folder, jit_compile=jit)
        trainers = {title: train for title, (train, _) in built.items()}
        trainers = _worth_racing(trainers, workload.steps // _CALLS_IN_A_TURN)
        trainers |= cleanup.enter_context(other_frameworks.running(name, workload.batch_size))
        evaluators = {title: _timed(each) for title, (_, each) in built.items() if each}
        return (
            _in_turns(trainers, workload.steps, rounds),
            _in_turns(_worth_racing(evaluators, examples), examples, rounds),
        )


def _timed(evaluate):
    def secs_for_one(_):
        began, passes = time.perf_counter(), 0
        while (secs := time.perf_counter() - began) < _EVALUATION_SECS:
            evaluate()
            passes += 1
        return secs / passes

    return secs_for_one


def _worth_racing(turns, amount):
    """Also warms them up."""
    secs = {title: min(turn(amount) for _ in range(2)) for title, turn in turns.items()}
    limit = _HOPELESS * min(each for title, each in secs.items() if title != OURS)
    return {title: turn for title, turn in turns.items() if title == OURS or secs[title] <= limit}


def _in_turns(turns, amount, rounds):
    rates = {title: [] for title in turns}
    for number in range(rounds):
        # Back and forth, so that none always follows the same one.
        for title in reversed(turns) if number % 2 else turns:
            rates[title].append(amount / turns[title](amount))
    return rates
