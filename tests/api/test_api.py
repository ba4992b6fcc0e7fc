"""The Python API, beside the command line that is built on it."""

import concurrent.futures
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import gin
import keras
import numpy as np
import orbit
import pytest
import tensorflow as tf

import controller
from tests import toy
from tests.helpers import ROOT, TOY, assert_close, assert_identical, history, rows, tensors

pytestmark = pytest.mark.launches


def experiment(task=None, **settings):
    """The same as tests/toy.gin."""
    solver = controller.Solver(learning_policy="constant", base_learning_rate=0.01)
    usual = {"train_steps": 30, "batch_size": 8, "solver": solver, "jit_compile": False}
    return controller.Experiment(task=task or toy.Toy(), **usual | settings)


def plain():
    """Returns the Task that is quickest to trace."""
    return toy.Toy(stochastic=False, eval_splits=())


def names(run):
    paths = (str(path.relative_to(run)) for path in Path(run).rglob("*"))
    return sorted(re.sub("tfevents.*", "", path) for path in paths)


def test_python_and_the_command_line_give_the_same_bits_and_files(trained):
    trained()
    controller.train(controller.load_experiment(TOY), "loaded")
    controller.train(experiment(), Path("made"))
    for run in ("loaded", "made"):
        assert_identical(tensors(run), tensors())
        assert names(run) == names("run") and history(run=run) == history()
    assert Path("loaded/config.gin").read_text() == Path("run/config.gin").read_text()


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_a_run_gives_its_history_models_and_scores(launch, library):
    launch(
        f"Toy.library = {library!r}", "EvalHook.every_steps = 10", "CheckpointHook.at_steps = 10"
    )
    run = controller.Run("run")
    scores = run.history("validation")
    assert (run.status, run.step, run.best_step) == ("complete", 30, scores["loss"].idxmin())
    assert scores.index.tolist() == run.checkpoints == [10, 20, 30]
    assert run.history().loc[30].to_dict() == rows()[0]["metrics"]
    assert (run.config["Toy.library"], run.config["Experiment.seed"]) == (library, 0)

    x, y = toy.examples(23, len("validation"))
    models = {step: run.load_model(step) for step in (10, 30)}
    for step, model in models.items():
        loss = np.mean(keras.losses.sparse_categorical_crossentropy(y, model(x), from_logits=True))
        assert loss == pytest.approx(scores.loc[step, "loss"], abs=1e-6)
    assert run.evaluate("latest") == scores.loc[30].add_prefix("validation/").to_dict()
    exported = tf.saved_model.load(run.export(10))
    np.testing.assert_allclose(exported.serve(x), models[10](x), atol=1e-6)


def test_reading_a_run_needs_no_tensorflow():
    program = (
        "import sys, controller; run = controller.Run(sys.argv[1]); "
        "print(run.status, run.step, run.best_step, run.checkpoints, run.config['Toy.width'], "
        "len(run.history()), '<polyline' in run._repr_html_(), 'tensorflow' in sys.modules)"
    )
    command = [sys.executable, "-c", program, ROOT / "tests/fixtures/format_1/keras"]
    printed = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True).stdout
    assert printed == "interrupted 13 10 [10, 13] 6 3 True False\n"


def test_mistakes_in_a_call_are_named():
    run = controller.train(experiment(toy.Toy(stochastic=False), train_steps=1), "run")
    for call, words in (
        (lambda: controller.Run("nowhere").status, "There is no run in"),
        (lambda: controller.Run("run").load_model(), "made in Python"),
        (lambda: run.history("valid"), "'train', 'validation', not 'valid'"),
        (lambda: run.load_model("newest"), "best, latest or a step"),
        (lambda: run.export(format="h5"), "'saved_model', 'keras'"),
        (lambda: controller.train(toy.Toy(), "other"), "must be a controller.Experiment"),
        (lambda: experiment(solver=controller.Solver(5)), "made for 5 steps"),
    ):
        with pytest.raises(controller.ConfigError, match=words):
            call()


@gin.configurable
def width(value=6):
    return value


@gin.configurable
class Late(toy.Toy):
    def build_model(self):
        return toy.network(keras, width(), stochastic=False)


def test_experiments_in_one_process_keep_their_own_bindings():
    late = ["Experiment.task = @Late()", "Experiment.train_steps = 1", "Late.eval_splits = ()"]
    loaded = {n: controller.load_experiment([TOY], [*late, f"width.value = {n}"]) for n in (2, 3)}
    loaded[6] = experiment(Late(eval_splits=()), train_steps=1)
    runs = {n: controller.train(each, f"run{n}") for n, each in loaded.items()}
    assert [run.load_model().blocks[0].units for run in runs.values()] == [2, 3, 6]
    assert not gin.config_str()


def test_a_module_is_never_taken_for_its_namesake_beside_another_gin_file():
    for name in ("a", "b"):
        Path(name).mkdir()
        Path(name, "mine.py").write_text("")
        Path(name, "mine.gin").write_text("import mine")
    controller.load_experiment([TOY, "a/mine.gin"])
    with pytest.raises(controller.ConfigError, match=r"a/mine.py is already imported, and hides"):
        controller.load_experiment([TOY, "b/mine.gin"])


def test_experiments_can_share_a_task_and_a_solver():
    task, solver = plain(), controller.Solver(learning_policy="cosine", base_learning_rate=1e-2)
    hooks = [controller.SummaryHook(at_steps=[2])]
    pair = {n: experiment(task, solver=solver, train_steps=n, hooks=hooks) for n in (4, 6)}
    rates = [
        controller.train(each, f"run{n}").history()["learning_rate"][2] for n, each in pair.items()
    ]
    assert rates == pytest.approx([0.005, 0.0075])


def test_a_second_run_that_would_inherit_state_is_refused(capsys):
    class Cooling(toy.Diary):
        def __call__(self, state):
            super().__call__(state)
            state.set_rate_multiplier(1 / len(self._kept["calls"]))

    same = experiment(toy.Gan(), train_steps=1, hooks=[Cooling(every_steps=1)])
    same.build_trainer("unused")  # It takes no step, so it leaves nothing to inherit.
    controller.train(same, "first")
    controller.train(same, "first")
    assert not capsys.readouterr().err
    with pytest.raises(controller.ConfigError, match=r"\(task/noise/state\) and Cooling's state"):
        controller.train(same, "second")


def test_a_model_that_was_made_elsewhere_is_trained_again_only_if_that_is_accepted(capsys):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])

    class Borrowing(toy.Toy):
        def build_model(self):
            return model

    run = controller.train(experiment(Borrowing(), train_steps=1), "first")
    assert not capsys.readouterr().err
    with pytest.raises(controller.ConfigError, match="would inherit 2 variables"):
        controller.train(experiment(Borrowing(), train_steps=1), "second")
    controller.train(experiment(Borrowing(), train_steps=1), "second", accept_changes=True)
    run.load_model()
    assert "did not make 2 variables" in capsys.readouterr().err


def test_the_callers_random_numbers_go_on_undisturbed():
    np.random.seed(7)
    expected = np.random.RandomState(7).random()
    controller.train(experiment(toy.Toy(stochastic=False), train_steps=1), "run").evaluate()
    assert np.random.random() == expected


def test_a_model_that_needs_its_bindings_to_be_called_is_not_handed_out(launch):
    @gin.configurable
    class Reading(toy.Toy):
        def build_model(self):
            return keras.Sequential(
                [keras.layers.Dense(2), keras.layers.Lambda(lambda x: x * width())]
            )

    launch("Experiment.task = @Reading()", "width.value = 2", "Experiment.train_steps = 1")
    gin.clear_config()
    for call in (
        controller.Run("run").load_model,
        lambda: controller.Run("run").export(format="keras"),
    ):
        with pytest.raises(controller.ConfigError, match="reads a gin binding each time"):
            call()


def test_a_signal_saves_and_raises_and_the_same_experiment_resumes(trained):
    signals = [toy.Signal(signal.SIGINT, at_steps=[13]), toy.Signal(signal.SIGTERM, at_steps=[17])]
    same = experiment(hooks=signals)
    for error, checkpoints in ((KeyboardInterrupt, [13]), (SystemExit, [13, 17])):
        with pytest.raises(error):
            controller.train(same, "run")
        run = controller.Run("run")
        assert (run.status, run.checkpoints) == ("interrupted", checkpoints)
    with concurrent.futures.ThreadPoolExecutor() as pool:  # There it can handle no signals.
        assert pool.submit(controller.train, same, "run").result().status == "complete"
    trained(model_dir="unbroken")
    assert_identical(tensors(), tensors("unbroken"))


def test_a_halted_trainer_takes_whole_loops_again():
    trainer = experiment(plain()).build_trainer("run")
    trainer.halt()
    reached = [(trainer.train(tf.constant(10)), int(trainer.step))[1] for _ in range(2)]
    assert reached == [1, 11]


def test_a_strategy_works_from_python(capsys):
    two = {"strategy": "mirrored", "num_virtual_cpus": 2}
    run = controller.train(experiment(toy.Toy(stochastic=False), **two), "two")
    assert "Training on 2 replicas" in capsys.readouterr().out
    controller.train(experiment(toy.Toy(stochastic=False)), "one")
    assert_close(tensors("two"), tensors("one"))
    assert run.evaluate()["validation/loss"] == run.history("validation")["loss"][30]
    with pytest.raises(controller.ConfigError, match="Make them in build_model"):
        controller.train(experiment(toy.Gan(), **two), "early")


def test_hooks_see_the_config_and_the_optimizer(launch):
    @gin.configurable
    class Look(controller.Hook):
        def on_end(self, state):
            seen.append(
                (state.config["Solver.base_learning_rate"], int(state.optimizer.iterations))
            )

    seen = []
    quick = "Toy.stochastic = False", "Toy.eval_splits = ()"
    launch(
        *quick, "Experiment.hooks = [@Look()]", "RATE = 0.02", "Solver.base_learning_rate = %RATE"
    )
    controller.train(experiment(plain(), hooks=[Look()], train_steps=2), "made")
    assert seen == [(0.02, 30), (0.01, 2)]


def test_a_tasks_trainer_and_evaluator_run_under_the_stock_controller(trained):
    trained("SummaryHook.every_steps = 10")
    gin.clear_config()
    trainer, loops = (again := experiment()).build_trainer("unused"), []
    stock = orbit.Controller(
        global_step=trainer.step,
        trainer=trainer,
        evaluator=again.build_evaluators(trainer)["validation"],
        steps_per_loop=10,
        train_actions=[loops.append],
    )
    assert stock.train_and_evaluate(30, eval_interval=20) == history("validation")[-1][1]
    assert loops == [metrics for _, metrics in history()]


@gin.configurable
class Scaled(toy.Toy):
    def __init__(self, forgetful=False, **options):
        super().__init__(**options)
        self.forgetful = forgetful

    def build_model(self):
        k = self.library

        class Forgetful(k.layers.Layer):
            factor = 1.0

            def call(self, x):
                return x * self.factor

        scale, own = k.layers.Normalization(), Forgetful()
        scale.adapt(toy.examples(9, 0)[0] * 3 + 1)
        own.factor = 2.0
        return k.Sequential([k.Input((4,)), scale, *[own] * self.forgetful, k.layers.Dense(2)])


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_a_keras_file_is_written_only_if_it_loads_as_the_same_model(launch, library):
    task = "Experiment.task = @Scaled()", f"Scaled.library = {library!r}"
    to_keras = {"mode": "export", "export_format": "keras"}
    launch(*task)
    assert f"Read it with {library}.models.load_model." in launch(*task, **to_keras).out
    (x, y), model = (
        toy.examples(23, 10),
        toy.LIBRARIES[library].models.load_model("run/export/30.keras"),
    )
    loss = np.mean(keras.losses.sparse_categorical_crossentropy(y, model(x), from_logits=True))
    assert loss == pytest.approx(rows("validation")[0]["metrics"]["loss"], abs=1e-6)

    launch(*task, "Scaled.forgetful = True", model_dir="other")
    result = launch(*task, "Scaled.forgetful = True", model_dir="other", expect=2, **to_keras)
    assert "get_config" in result.err and not Path("other/export").exists()


def test_the_version(capsys):
    from controller.cli import main

    assert main.run(["--version"]) == 0
    assert re.fullmatch(r"epicycle \d+\.\d+\.\d+\n", capsys.readouterr().out)


def test_the_ending_shows_each_checkpoints_own_scores(launch):
    lines = launch(*toy.scripted([0, 1, 7]), "EvalHook.at_steps = [1]").out.splitlines()
    best = lines.index("  Best checkpoint  run/ckpt-1")
    assert lines[best + 1].strip().startswith("validation/score 1 ")
    assert lines[best + 2].endswith("ckpt-30") and "validation/score 7 " in lines[best + 3]


def test_plan_takes_a_users_own_configurable_named_controller(launch):
    Path("own.py").write_text("import gin\n@gin.configurable\nclass Controller: pass")
    assert json.loads(launch("import own", mode="plan", json=True).out)["train_steps"] == 30
