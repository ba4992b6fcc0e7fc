"""Real worker processes on loopback."""

import json
import os
import signal
import time
from pathlib import Path

import gin
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.cluster import devices, heartbeat
from tests import toy
from tests.engine.evaluation import test_distributed
from tests.helpers import (
    AS_BY_DEFAULT,
    assert_close,
    assert_identical,
    free_ports,
    history,
    rows,
    saved,
    steps,
    tensors,
    wait_until,
)
from tests.solver import test_weights

ENDLESS = "Experiment.train_steps = 1e9"


def environments(count):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(count)]}
    tasks = ({"type": "worker", "index": n} for n in range(count))
    return [{"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})} for task in tasks]


@pytest.fixture
def cluster(spawn):
    def start(*bindings, count=2, **flags):
        return [spawn(*bindings, env=each, **flags) for each in environments(count)]

    return start


def finish(workers, code=0):
    outputs = [worker.communicate()[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [code] * len(workers), outputs
    return outputs


def test_two_workers_match_two_devices_and_one_and_resume_on_one(launch, cluster):
    digits = {"gin_file": "digits.gin"}
    same = (
        "mlp.dropout = 0",
        "Solver.learning_policy = 'constant'",
        "Solver.optimizer = 'sgd'",
        "Experiment.train_steps = 100",
    )
    workers = cluster(*same, **digits)
    launch(
        *same,
        "Experiment.train_steps = 130",
        "CheckpointHook.every_steps = 100",
        model_dir="one",
        **digits,
    )
    launch(*same, "Experiment.num_virtual_cpus = 2", model_dir="two", **digits)
    finish(workers)
    assert_close(tensors(), tensors("two"))
    assert_close(tensors(), tensors("one", step=100))
    assert "It is proven exact" in launch(mode="replay", checkpoint=50, gin_file=None).out
    assert history()[0][1] == pytest.approx(history(run="one")[0][1], abs=1e-5)
    launch(*same, "Experiment.train_steps = 130", **digits)
    assert_close(tensors(), tensors("one"))


def test_stops_and_deaths_of_either_worker_lose_nothing(cluster):
    same = (
        "Toy.feed = 'dataset'",
        "SummaryHook.every_steps = 5",
        "CheckpointHook.max_to_keep = None",
    )
    workers = cluster(*same, ENDLESS, "CheckpointHook.at_steps = []")
    wait_until(steps, *workers)
    workers[1].terminate()
    finish(workers, 128 + signal.SIGTERM)
    assert saved() == [json.loads(Path("run/run.json").read_text())["launches"][0]["last_step"]]

    for victim in (0, 1):
        before, workers = saved(), cluster(*same, ENDLESS, "CheckpointHook.every_steps = 20")
        wait_until(lambda before=before: saved() != before, *workers)
        workers[victim].kill()
        survivor = workers[1 - victim]
        output = survivor.communicate(timeout=60)[0]
        assert survivor.returncode == 1 and "Lost touch" in output, output

    length = f"Experiment.train_steps = {saved()[-1] + 20}"
    finish(cluster(*same, length))
    finish(cluster(*same, length, model_dir="straight"))
    assert_identical(tensors(), tensors("straight"))
    assert steps() == steps(run="straight")
    assert rows()[-1]["metrics"]["loss"] == pytest.approx(
        rows(run="straight")[-1]["metrics"]["loss"]
    )


def test_clock_cadences_hold_when_one_worker_lags(cluster):
    clocks = (
        "SummaryHook.every_secs = 0.1",
        "CheckpointHook.every_secs = 0.3",
        "EvalHook.every_secs = 0.2",
    )
    workers = cluster(ENDLESS, *clocks)
    wait_until(steps, *workers)
    while len(steps("validation")) < 4 and workers[0].poll() is None:
        for number in (signal.SIGSTOP, signal.SIGCONT):
            workers[1].send_signal(number)
            time.sleep(0.15)
    workers[0].send_signal(signal.SIGUSR1)
    finish(workers, 128 + signal.SIGUSR1)
    assert len(steps()) >= 4 and tensors()["optimizer/iterations"] == saved()[-1]


@pytest.mark.parametrize(
    ("predict", "code", "words"),
    [(True, 2, "Call the model instead"), (False, 1, "different values")],
)
def test_a_hook_that_would_part_the_workers_ends_them_all(cluster, predict, code, words):
    hook = (
        "Experiment.hooks = [@Meddle()]",
        f"Meddle.predict = {predict}",
        "Meddle.at_steps = [5]",
    )
    assert words in finish(cluster(*hook), code)[0] and not saved()


def test_a_weighted_loss_is_the_same_on_two_workers(launch, cluster):
    same = (
        "import tests.solver.test_weights",
        *test_weights.tagger("keras"),
        "Tagger.weights = 'rows'",
        "Solver.accumulation_steps = 2",
    )
    workers = cluster(*same)
    launch(*same, model_dir="one")
    finish(workers)
    assert_close(tensors(), tensors("one"))
    assert history()[0][1] == pytest.approx(history(run="one")[0][1], abs=1e-5)


def test_everyday_training_is_the_same_on_two_workers(launch, cluster):
    same = (
        *toy.scripted([9, *[5] * 7, 6]),
        "import tests.engine.model.test_fine_tuning",
        "Experiment.task = @WithATest()",
        "Experiment.train_steps = '4 epochs'",
        "EvalHook.every_steps = '1 epoch'",
        "Solver.ema_decay = 0.9",
        "Solver.freeze = ['blocks']",
        "Solver.unfreeze_at = '40%'",
        "Solver.log_gradient_norm = True",
        "PlateauHook.patience = 1",
    )
    workers = cluster(*same)
    launch(*same, model_dir="one")
    finish(workers)
    assert_close(tensors(under=("model/", "ema/")), tensors("one", under=("model/", "ema/")))
    for split in ("train", "test"):
        assert history(split)[0][1] == pytest.approx(history(split, "one")[0][1], abs=1e-5)
    assert rows()[0]["metrics"]["learning_rate"] == pytest.approx(0.0025)


@gin.configurable
class Unalike(test_distributed.Ranked):
    """Worker 1 has trouble with the validation split."""

    def __init__(self, trouble):
        super().__init__(feed="dataset")
        self._trouble = trouble if '"index": 1' in os.getenv("TF_CONFIG", "") else None

    def build_inputs(self, split, context):
        batches = super().build_inputs(split, context)
        if context.training or not self._trouble:
            return batches
        if self._trouble == "missing":
            raise FileNotFoundError("validation.csv")
        return batches.map(lambda features, labels: (features + 1, labels))


@pytest.mark.parametrize(
    ("count", "options"),
    [(2, {"feed": "dataset", "library": "tf_keras"}), (3, {"feed": "source"})],
)
def test_23_examples_count_as_23_on_several_workers(launch, cluster, count, options):
    task = ("import tests.engine.evaluation.test_distributed", *test_distributed.ranked(**options))
    sizes = "Experiment.batch_size = 12", "Experiment.eval_batch_size = 3"
    outputs = finish(cluster(*task, *sizes, "EvalHook.every_steps = 10", count=count))
    assert "ne device evaluates" not in outputs[0]
    test_distributed.assert_scored_rightly(launch)


@pytest.mark.parametrize(
    ("trouble", "words"),
    [("missing", "FileNotFoundError: validation.csv"), ("other", "each worker other batches")],
)
def test_the_chief_evaluates_alone_if_the_parts_would_not_add_up(launch, cluster, trouble, words):
    task = ("import tests.engine.test_multi_worker", "Experiment.task = @Unalike()")
    chief, _ = finish(cluster(*task, f"Unalike.trouble = {trouble!r}", "EvalHook.every_steps = 10"))
    assert chief.count("From now on one device evaluates") == 1 and words in chief
    test_distributed.assert_scored_rightly(launch)


@gin.configurable
class Awkward(toy.Toy):
    def __init__(self, habit):
        super().__init__(feed="dataset")
        self._habit, self.top_k = habit, tf.Variable(1, dtype=tf.int64, trainable=False)

    def build_model(self):
        (model := super().build_model()).task_top_k = [self.top_k]
        return model

    def build_inputs(self, split, context):
        batches = super().build_inputs(split, context)
        if context.training or self._habit == "hook":
            return batches
        if self._habit == "cache":
            return batches.cache("validation.cache")

        def stalling():
            yield from [toy.examples(8, 0)] * 200  # More than the trial at launch reads ahead.
            Path(f"stalled-{os.getpid()}").touch()
            time.sleep(600)

        return tf.data.Dataset.from_generator(stalling, output_signature=batches.element_spec)

    def validation_step(self, inputs, model):
        return {**super().validation_step(inputs, model), "top_k": self.top_k}


@gin.configurable
class SetTopK(controller.Hook):
    def __call__(self, state):
        for copy in state.model.task_top_k[0].values:
            copy.assign(5)


def awkward(habit):
    return (
        "import tests.engine.test_multi_worker",
        "Experiment.task = @Awkward()",
        f"Awkward.habit = {habit!r}",
    )


def test_a_variable_that_a_hook_set_on_the_chief_counts_for_every_example(cluster):
    hook = "Experiment.hooks = [@SetTopK()]", "SetTopK.at_steps = [3]"
    assert "other variables than the chief" in finish(cluster(*awkward("hook"), *hook))[0]
    assert rows("validation")[0]["metrics"]["top_k"] == 5


def test_a_cache_file_is_left_to_the_chief(cluster):
    chief, other = finish(cluster(*awkward("cache")))
    assert "only one worker can fill" in chief and "cannot evaluate" not in other


def test_a_stop_saves_while_every_worker_is_stuck_in_an_evaluation(cluster):
    workers = cluster(*awkward("stall"), "EvalHook.every_steps = 5")
    wait_until(lambda: len(list(Path().glob("stalled-*"))) == 2, *workers)
    workers[0].terminate()
    finish(workers, 128 + signal.SIGTERM)
    assert saved() == [5]


def slow_to_learn_the_exit_code():
    beat = heartbeat.Heartbeat._beat

    def slow_beat(self, secs):
        if (code := beat(self, secs)) == 0 and not Path("learnt").exists():
            time.sleep(1.5)
            Path("learnt").touch()
        return code

    heartbeat.Heartbeat._beat = slow_beat


def test_the_chief_stays_until_a_busy_worker_has_its_exit_code(spawn):
    first, second = environments(2)
    chief, other = spawn(env=first), spawn(env=second, before=slow_to_learn_the_exit_code)
    assert chief.wait(240) == 0 and Path("learnt").exists()
    assert "Lost touch" not in finish([other])[0]


def as_if_on_a_gpu():
    devices.kind_of = lambda _: "GPU"


def test_workers_with_gpus_stop_at_one_step_and_resume_exactly(spawn):
    def start(*bindings, **flags):
        same = ("Toy.feed = 'dataset'", "SummaryHook.every_secs = 1", AS_BY_DEFAULT, *bindings)
        return [spawn(*same, env=e, before=as_if_on_a_gpu, **flags) for e in environments(2)]

    workers = start(ENDLESS)
    wait_until(steps, *workers)
    workers[1].terminate()
    assert "each replica's forward pass" in finish(workers, 128 + signal.SIGTERM)[0]
    length = f"Experiment.train_steps = {saved()[-1] + 20}"
    finish(start(length))
    finish(start(length, model_dir="straight"))
    assert_identical(tensors(), tensors("straight"))


@gin.configurable
class Numbered(toy.Toy):
    """Its loss is the mean of the examples' numbers, which shows what a global batch held."""

    def __init__(self, shards_itself):
        super().__init__(stochastic=False, eval_splits=())
        self.shards_itself = shards_itself

    def build_inputs(self, split, context):
        rows = tf.data.Dataset.from_tensor_slices((np.ones((32, 4), "float32"), np.arange(32.0)))
        if self.shards_itself:
            rows = rows.shard(context.num_shards, context.shard_index)
        return rows.batch(context.batch_size)

    def build_losses(self, labels, outputs):
        return tf.cast(labels, tf.float32) + 0 * outputs[:, 0]

    def build_metrics(self, training):
        return []


@pytest.mark.parametrize("shards_itself", [True, False])
def test_workers_see_different_examples_and_none_is_left_out(cluster, shards_itself):
    task = "import tests.engine.test_multi_worker", "Experiment.task = @Numbered()"
    settings = f"Numbered.shards_itself = {shards_itself}", "SummaryHook.every_steps = 1"
    finish(
        cluster(*task, *settings, "Experiment.batch_size = 8", "Experiment.train_steps = '1 epoch'")
    )
    assert [row["metrics"]["loss"] for row in rows()] == [3.5, 11.5, 19.5, 27.5]
