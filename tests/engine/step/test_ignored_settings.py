"""A run does what it was asked to do, or is refused."""

import keras
import pytest

import controller
from tests import toy

pytestmark = pytest.mark.launches


class Plain(toy.Toy):
    def __init__(self, **options):
        super().__init__(**{"stochastic": False, "eval_splits": (), **options})


class OwnOptimizer(Plain):
    def build_optimizer(self, model):
        return keras.optimizers.SGD()


class Delegating(Plain):
    def build_model(self):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(self.solver.build_optimizer(model), "mse")
        return model

    def build_optimizer(self, model):
        return model.optimizer

    def train_step(self, inputs, model, optimizer):
        return model.train_step(inputs)


class WithoutKernels(Plain):
    """Its layer has a dtype of its own, within a model that has none."""

    def build_model(self):
        return keras.Sequential([keras.layers.LayerNormalization(dtype="float32")])


class Aggregating(toy.Scripted):
    def validation_step(self, inputs, model):
        return {"loss": 0.0, "labels": inputs[1]}


def check(task, precision="float32", **solver):
    experiment = controller.Experiment(
        task=task,
        solver=controller.Solver(**solver),
        train_steps=1,
        batch_size=8,
        precision=precision,
        jit_compile=False,
    )
    trainer = experiment.build_trainer("run")
    experiment.require_settings_followed(trainer, experiment.build_evaluators(trainer))


@pytest.mark.parametrize(
    ("task", "settings", "words"),
    [
        (OwnOptimizer(), {"optimizer": "sgd"}, "optimizer of its own"),
        (Plain(), {"optimizer": keras.optimizers.SGD(), "warmup_steps": 1}, "without the brackets"),
        (Delegating(), {"use_gradient_clipping": True}, "use_gradient_clipping has no effect"),
        (WithoutKernels(), {"weight_decay": 0.1}, "no variable has 'kernel'"),
        (WithoutKernels(), {"precision": "bfloat16"}, "dtype of their own"),
        (Plain(stochastic=True), {"batchnorm_momentum": 0.5}, "self.solver.batch_norm"),
        (Aggregating([0]), {}, "no figure for 'accuracy'"),
    ],
)
def test_what_would_not_happen_is_refused(task, settings, words):
    with pytest.raises(controller.ConfigError, match=words):
        check(task, **settings)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (OwnOptimizer(), {"optimizer": "adamw", "adamw_weight_decay": 0.1}),
        (Delegating(), {"base_learning_rate": 0.5}),
        (Plain(), {"batchnorm_momentum": 0.5}),
        (Plain(stochastic=True), {"use_sync_batchnorm": False}),
    ],
)
def test_what_happens_all_the_same_or_has_nothing_to_act_on_is_not(task, settings, caplog):
    check(task, **settings)
    assert "no effect" not in caplog.text


def test_a_parameter_of_another_policy_gets_a_warning(caplog):
    controller.Solver(learning_policy="cosine", poly_end_learning_rate=1e-4)
    assert "poly_end_learning_rate has no effect without the 'poly' policy" in caplog.text


def test_a_run_that_has_begun_goes_on_unless_the_ignored_setting_is_new():
    def train(task, steps, rate):
        solver = controller.Solver(optimizer="adam", base_learning_rate=rate)
        settings = {"train_steps": steps, "batch_size": 8, "jit_compile": False}
        controller.train(controller.Experiment(task=task, solver=solver, **settings), "run")

    class OwnAdam(Plain):
        def build_optimizer(self, model):
            return keras.optimizers.Adam()

    train(Plain(), 1, 0.01)
    train(OwnAdam(), 2, 0.01)
    with pytest.raises(controller.ConfigError, match="base_learning_rate has no effect"):
        train(OwnAdam(), 3, 0.5)
