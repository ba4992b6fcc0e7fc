"""`controller.fit` gives what `Model.fit` gives."""

import gin
import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
import tf_keras

import controller
from controller.compat import keras_compat
from tests.fitting import (
    assert_as_in_keras,
    assert_resumes,
    by_keras,
    by_us,
    loss_of,
    network,
    table,
)
from tests.helpers import rows

pytestmark = pytest.mark.launches
BOTH = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
X, Y = table()
HELD_OUT = table(11, seed=1)


def batches(x=X, y=Y):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(8)


def generate(x=X, y=Y):
    while True:
        for start in range(0, len(x), 8):
            yield x[start : start + 8], y[start : start + 8]


def sequence(k, x=X, y=Y):
    class Batches(k.utils.Sequence):
        def __len__(self):
            return -(-len(x) // 8)

        def __getitem__(self, index):
            return x[index * 8 :][:8], y[index * 8 :][:8]

    return Batches()


ARGUMENTS = {
    "frames": lambda k: {
        "x": pd.DataFrame(X, index=range(100, 78, -1)).astype({0: int}),
        "y": pd.Series(Y),
        "validation_split": 0.3,
        "batch_size": 4,
    },
    "class_weight": lambda k: {
        "x": X,
        "y": Y,
        "class_weight": {0: 3.0, 1: 0.5, 2: 1},
        "validation_data": HELD_OUT,
        "validation_batch_size": 4,
    },
    "sample_weight": lambda k: {
        "x": tf.constant(X, tf.float32),
        "y": Y,
        "sample_weight": np.linspace(-0.2, 2, len(X)),
        "validation_data": (*HELD_OUT, np.linspace(0, 3, 11)),
        "validation_freq": 2,
        "initial_epoch": 1,
        "epochs": 5,
    },
    "steps_over_arrays": lambda k: {
        "x": X,
        "y": Y,
        "steps_per_epoch": 4,
        "validation_data": (X, Y),
        "validation_steps": 2,
    },
    "pipeline_of_unknown_length": lambda k: {
        "x": batches().filter(lambda x, y: True),
        "class_weight": {0: 3.0, 1: 0.5, 2: 1},
        "validation_data": batches(*HELD_OUT),
        "validation_freq": [1, 3],
    },
    "endless_pipeline": lambda k: {
        "x": batches().repeat(),
        "steps_per_epoch": 4,
        "validation_data": batches(*HELD_OUT).repeat(),
        "validation_steps": 3,
    },
    "generator": lambda k: {"x": generate(X[:16], Y[:16]), "steps_per_epoch": 3},
    "py_dataset": lambda k: {"x": sequence(k), "validation_data": sequence(k, *HELD_OUT)},
}


def in_turn(names):
    """Parametrises a test by `name` and `k`, so that the two Keras libraries take turns."""
    pairs = [(name, (keras, tf_keras)[number % 2]) for number, name in enumerate(names)]
    ids = [f"{name}-{k.__name__}" for name, k in pairs]
    return pytest.mark.parametrize(("name", "k"), pairs, ids=ids)


# Each library has a PyDataset of its own, so that comes twice.
@in_turn([*ARGUMENTS, "py_dataset"])
def test_the_arguments_of_fit(name, k):
    def program(fit):
        arguments = ARGUMENTS[name](k)
        metrics = {}
        if arguments.keys() & {"class_weight", "sample_weight"}:  # Only one of these is weighted.
            metrics = {
                "metrics": ["accuracy"],
                "weighted_metrics": ["sparse_categorical_crossentropy"],
            }
        # Not Adam: tf_keras counts an iteration when it finds a pipeline's end.
        model = network(k, rate=0.1, **metrics)
        return model, fit(model, **{"epochs": 3, "shuffle": False, **arguments})

    assert_as_in_keras(program)


def test_a_validation_generator_is_scored_on_the_same_batches_each_time():
    model = network(rate=0.0)
    history = by_us(model, X, Y, epochs=3, validation_data=generate(), validation_steps=2)
    expected = loss_of(model, X[:16], Y[:16])
    assert history.history["val_loss"] == pytest.approx([expected] * 3, abs=1e-6)


@BOTH
def test_what_the_model_was_compiled_with(k):
    def program(fit):
        keras_compat.seed_everything(0)
        x = k.Input((4,), sparse=True)
        hidden = k.layers.Dense(3, "tanh", use_bias=False)(x)
        heads = k.layers.Softmax(name="a"), k.layers.Dense(1, use_bias=False, name="b")
        model = k.Model(x, [head(hidden) for head in heads])
        schedule = k.optimizers.schedules.CosineDecay(0.05, 7)
        optimizer = k.optimizers.AdamW(schedule, clipnorm=0.5, use_ema=True, ema_momentum=0.7)
        losses = ["categorical_crossentropy", k.losses.Huber(reduction="sum")]
        model.compile(
            optimizer, losses, loss_weights=[2, 0.1], metrics=[[k.metrics.F1Score()], ["mae"]]
        )
        data = scipy.sparse.csr_matrix(X * (X > 0)), [np.eye(3)[Y], X[:, :1]]
        return model, fit(model, *data, 8, 3, validation_data=data, shuffle=False)

    assert np.shape(assert_as_in_keras(program)[1]["val_a_f1_score"]) == (3, 3)


@pytest.mark.parametrize("habits", ["jit_compile and float64", "accumulation", "mixed_float16"])
def test_more_ways_to_compile(habits, capsys, request):
    request.addfinalizer(lambda: keras.config.set_floatx("float32"))
    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))
    keras.config.set_floatx("float64" if "float64" in habits else "float32")
    keras.config.set_dtype_policy(habits if habits == "mixed_float16" else keras.config.floatx())

    def program(fit):
        steps = 2 if habits == "accumulation" else None
        optimizer = keras.optimizers.Adam(0.02, gradient_accumulation_steps=steps)
        model = network(optimizer=optimizer, jit_compile="jit_compile" in habits)
        return model, fit(model, X, Y, 8, 3, shuffle=False)

    assert_resumes(program, 4, unbroken=assert_as_in_keras(program))
    assert ("XLA is on" in capsys.readouterr().out) == ("jit_compile" in habits)


def gan(k):
    class Gan(k.Model):
        def __init__(self):
            super().__init__()
            self.maker = k.Sequential([k.Input((2,)), k.layers.Dense(4, use_bias=False)])
            self.critic = k.Sequential([k.layers.Dense(1, "tanh")])
            self.noise = tf.random.Generator.from_seed(1)

        def compile(self):
            super().compile()
            self.for_maker, self.for_critic = k.optimizers.Adam(0.01), k.optimizers.SGD(0.1, 0.9)

        def train_step(self, real):
            with tf.GradientTape(persistent=True) as tape:
                fake = self.critic(self.maker(self.noise.normal([tf.shape(real)[0], 2])))
                g_loss = tf.reduce_mean(tf.nn.softplus(-fake))
                d_loss = tf.reduce_mean(tf.nn.softplus(fake) + tf.nn.softplus(-self.critic(real)))
            for optimizer, loss, part in (
                (self.for_maker, g_loss, self.maker.trainable_weights),
                (self.for_critic, d_loss, self.critic.trainable_weights),
            ):
                optimizer.apply_gradients(zip(tape.gradient(loss, part), part, strict=True))
            return {"g_loss": g_loss, "d_loss": d_loss, "steps": self.for_maker.iterations + 0}

    keras_compat.seed_everything(0)
    (model := Gan()).compile()
    return model


@BOTH
def test_a_model_with_optimizers_of_its_own_and_no_metrics(k):
    def program(fit):
        history = fit(model := gan(k), X, batch_size=8, epochs=3, shuffle=False)
        return k.Sequential([k.Input((2,)), model.maker, model.critic]), history

    assert_resumes(program, 5, unbroken=assert_as_in_keras(program))
    assert rows()[-1]["metrics"]["learning_rate/for_critic"] == pytest.approx(0.1)


def test_tf_keras_goes_by_what_was_trainable_at_compile():
    def program(fit):
        model = network(tf_keras, activation="tanh")
        model.layers[0].trainable = False
        history = fit(model, X, Y, shuffle=False)
        assert not model.layers[0].trainable
        return model, history

    assert_as_in_keras(program)


def test_each_epoch_has_every_row_once_in_an_order_that_the_scripts_seed_decides():
    def orders(seed, folder):
        seen = []

        class Watching(keras.Sequential):
            def train_step(self, data):
                tf.numpy_function(lambda x: seen.append(x[:, 0].tolist()), [data[0]], [])
                return super().train_step(data)

        keras.utils.set_random_seed(seed)
        model = Watching([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        x = np.arange(10.0)[:, None]
        by_us(model, x, x, 4, 2, model_dir=folder)
        assert list(map(len, seen)) == [4, 4, 2] * 2
        return np.concatenate(seen[:3]).tolist(), np.concatenate(seen[3:]).tolist()

    first, second = orders(1, "a")
    assert first != second and sorted(first) == sorted(second) == list(range(10))
    assert orders(1, "b") == (first, second) != orders(2, "c")


@gin.configurable
def compiled_network():
    return network()


@gin.configurable
def small_table(seed=0):
    return table(seed=seed)


AS_THE_MODEL_HAS_IT = ["Solver.learning_policy = 'poly'", "Solver.base_learning_rate = 0.001"]


def test_a_keras_task_in_gin(launch):
    bindings = [
        "Experiment.task = @KerasTask()",
        "KerasTask.model = @compiled_network",
        "KerasTask.train_data = @small_table",
        "KerasTask.validation_split = 0.25",
        "KerasTask.shuffle = False",
        "Experiment.batch_size = 6",
        "Experiment.train_steps = '2 epochs'",
        "SummaryHook.every_steps = '1 epoch'",
    ]
    assert "warning" not in launch(*bindings, *AS_THE_MODEL_HAS_IT).err
    model = network()
    logs = by_keras(model, X, Y, 6, 2, validation_split=0.25, shuffle=False).history
    assert [row["metrics"]["loss"] for row in rows()] == pytest.approx(logs["loss"], abs=1e-5)
    run = controller.Run("run")
    assert run.evaluate("latest")["validation/loss"] == pytest.approx(
        logs["val_loss"][-1], abs=1e-5
    )
    exported = tf.saved_model.load(run.export("latest"))
    np.testing.assert_allclose(exported.serve(X.astype("float32")), model(X), atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"model": keras.Sequential([keras.layers.Dense(1)])}, "is not compiled"),
        (lambda: {"model": tf_keras.Sequential()}, "is not compiled"),
        (lambda: {"workers": -1}, "workers must"),
        (lambda: {"shuffle": "rows"}, "shuffle must"),
        (lambda: {"validation_data": batches().repeat()}, "needs validation_steps"),
        (lambda: {"epoch": 3}, "no argument 'epoch'. Did you mean epochs"),
        (lambda: {"train_steps": 3}, "does not take train_steps"),
        (lambda: {"epochs": -1}, "epochs must"),
        (lambda: {"y": Y[1:]}, "equally many rows"),
        (lambda: {"x": batches()}, "leave out y"),
        (lambda: {"x": batches().repeat(), "y": None}, "needs steps_per_epoch"),
        (lambda: {"x": batches(), "y": None, "validation_split": 0.1}, "needs arrays"),
        (lambda: {"validation_split": 1.0}, "one part"),
        (lambda: {"class_weight": {"cat": 1}}, "class_weight must"),
        (lambda: {"callbacks": [print]}, "callbacks must"),
        (lambda: {"callbacks": [tf_keras.callbacks.EarlyStopping()]}, "another Keras"),
        (lambda: {"callbacks": [keras.callbacks.BackupAndRestore(".")]}, "model_dir is within"),
        (lambda: {"solver": controller.Solver(weight_decay=0.1)}, "weight decay"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_anything_is_written(changes, message, tmp_path):
    with pytest.raises(controller.ConfigError, match=message):
        by_us(**{"model": network(), "x": X, "y": Y, **changes()})
    assert not (tmp_path / "run").exists()


def test_another_backend_is_refused(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")  # No other is installed.
    with pytest.raises(controller.ConfigError, match="on its jax backend"):
        by_us(None)
