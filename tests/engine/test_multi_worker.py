"""Real worker processes on loopback.

Starting them is dear, so things that do not interact share a cluster.
"""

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
from tests.trainers import (
    STATE,
    UNSCORED,
    train,
)

ENDLESS = "Experiment.train_steps = 1e9"
OWN_TASKS = "import tests.engine.test_multi_worker"
RANKED = "import tests.engine.evaluation.test_distributed"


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
    same = (RANKED, *test_distributed.ranked(stochastic=False), "Solver.optimizer = 'sgd'")
    same += ("Experiment.eval_batch_size = 3",)
    workers = cluster(*same, "EvalHook.every_steps = 10")
    longer = "Experiment.train_steps = 40"
    every = "CheckpointHook.every_steps = 30", "SummaryHook.every_steps = 30"
    launch(*same, longer, *every, model_dir="one")
    task = toy.Toy(stochastic=False, eval_splits=())
    on_devices = train(task, solver={"optimizer": "sgd"}, num_virtual_cpus=2)
    assert "ne device evaluates" not in finish(workers)[0]
    assert_close(tensors(under=STATE), on_devices.final)
    assert_close(tensors(), tensors("one", step=30))
    assert history()[0][1] == pytest.approx(history(run="one")[0][1], abs=1e-5)
    test_distributed.assert_scored_rightly(history("validation")[-1][1], tensors())

    assert "It is proven exact" in launch(mode="replay", checkpoint=15, gin_file=None).out
    launch(*same, longer)
    assert_close(tensors(), tensors("one"))


def test_stops_and_deaths_of_either_worker_lose_nothing(cluster):
    same = ("Toy.feed = 'dataset'", UNSCORED, "Solver.optimizer = 'sgd'")
    same += ("SummaryHook.every_steps = 5", "CheckpointHook.max_to_keep = None")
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

    last = saved()[-1]
    finish(cluster(*same, f"Experiment.train_steps = {last}", model_dir="straight"))
    assert_identical(tensors(step=last), tensors("straight"))
    kept = [row for row in rows() if row["step"] <= last]
    assert [row["step"] for row in kept] == steps(run="straight")
    assert kept[-1]["metrics"]["loss"] == pytest.approx(rows(run="straight")[-1]["metrics"]["loss"])


def as_if_on_a_gpu():
    devices.kind_of = lambda _: "GPU"


def test_workers_with_gpus_keep_clock_cadences_while_one_lags_and_resume_exactly(spawn):
    def start(*bindings, **flags):
        same = ("Toy.feed = 'dataset'", "Toy.stochastic = False", AS_BY_DEFAULT, *bindings)
        return [spawn(*same, env=e, before=as_if_on_a_gpu, **flags) for e in environments(2)]

    clocks = ("SummaryHook.every_secs = 0.1", "CheckpointHook.every_secs = 0.3")
    workers = start(ENDLESS, *clocks, "EvalHook.every_secs = 0.2")
    wait_until(steps, *workers)
    while len(steps("validation")) < 4 and workers[0].poll() is None:
        for number in (signal.SIGSTOP, signal.SIGCONT):
            workers[1].send_signal(number)
            time.sleep(0.15)
    workers[1].send_signal(signal.SIGUSR1)
    assert "each replica's forward pass" in finish(workers, 128 + signal.SIGUSR1)[0]
    assert len(steps()) >= 4 and tensors()["optimizer/iterations"] == saved()[-1]

    length = f"Experiment.train_steps = {saved()[-1] + 20}"
    finish(start(length))
    finish(start(length, UNSCORED, model_dir="straight"))
    assert_identical(tensors(), tensors("straight"))


@gin.configurable
class Everyday(test_weights.Tagger):
    """Has a weighted loss, a test split, and a score that only gets worse."""

    test_splits = ("test",)

    def __init__(self):
        super().__init__(weights="rows")

    def build_model(self):
        table = self.library.layers.Embedding(9, 3, mask_zero=True, name="table")
        return self.library.Sequential([table, self.library.layers.Dense(3)])

    def aggregate_logs(self, state, step_logs):
        return (state or 0) + len(step_logs["labels"])

    def reduce_aggregated_logs(self, aggregated_logs, global_step=None):
        return {"score": float(global_step or 0), "examples": aggregated_logs}


def slow_to_learn_the_exit_code():
    beat = heartbeat.Heartbeat._beat

    def slow_beat(self, secs):
        if (code := beat(self, secs)) == 0 and not Path("learnt").exists():
            time.sleep(1.5)
            Path("learnt").touch()
        return code

    heartbeat.Heartbeat._beat = slow_beat


def test_everyday_training_is_the_same_on_two_workers_and_the_chief_leaves_last(launch, spawn):
    same = (
        OWN_TASKS,
        "Experiment.task = @Everyday()",
        "Experiment.best_metric = 'validation/score'",
        "Experiment.best_mode = 'min'",
        "Experiment.train_steps = '4 epochs'",
        "EvalHook.every_steps = '1 epoch'",
        "Solver.accumulation_steps = 2",
        "Solver.ema_decay = 0.9",
        "Solver.freeze = ['table']",
        "Solver.unfreeze_at = '40%'",
        "Solver.log_gradient_norm = True",
        "PlateauHook.patience = 1",
    )
    first, second = environments(2)
    chief = spawn(*same, env=first)
    other = spawn(*same, env=second, before=slow_to_learn_the_exit_code)
    launch(*same, model_dir="one")
    assert chief.wait(240) == 0 and Path("learnt").exists(), chief.output()
    assert "Lost touch" not in finish([other])[0]

    under = (*STATE, "ema/")
    assert_close(tensors(under=under), tensors("one", under=under))
    for split in ("train", "test"):
        assert history(split)[0][1] == pytest.approx(history(split, "one")[0][1], abs=1e-5)
    assert rows()[0]["metrics"]["learning_rate"] == pytest.approx(0.0025)


@gin.configurable
class Awkward(test_distributed.Ranked):
    """Its splits have the same examples, and each but "validation" has the trouble in its name."""

    def __init__(self, splits):
        super().__init__(library="tf_keras", feed="dataset", stochastic=False, eval_splits=splits)
        self.top_k = tf.Variable(1, dtype=tf.int64, trainable=False)

    def build_model(self):
        (model := super().build_model()).task_top_k = [self.top_k]
        return model

    def build_inputs(self, split, context):
        batches = super().build_inputs(split if context.training else "validation", context)
        is_worker_1 = '"index": 1' in os.environ["TF_CONFIG"]
        if split == "missing" and is_worker_1:
            raise FileNotFoundError("validation.csv")
        if split == "unalike" and is_worker_1:
            return batches.map(lambda features, labels: (features + 1, labels))
        if split == "cached":
            return batches.cache("validation.cache")
        if split == "stalling":
            return tf.data.Dataset.from_generator(stalling, output_signature=batches.element_spec)
        return batches

    def validation_step(self, inputs, model):
        return {**super().validation_step(inputs, model), "top_k": self.top_k}


def stalling():
    yield from [toy.examples(8, 0)] * 200  # More than the trial at launch reads ahead.
    Path(f"stalled-{os.getpid()}").touch()
    time.sleep(600)


def awkward(*splits):
    return OWN_TASKS, "Experiment.task = @Awkward()", f"Awkward.splits = {splits!r}"


@gin.configurable
class SetTopK(controller.Hook):
    def __call__(self, state):
        for copy in state.model.task_top_k[0].values:
            copy.assign(5)


def test_the_chief_evaluates_alone_just_where_the_parts_would_not_add_up(cluster):
    splits = "validation", "missing", "unalike", "cached"
    hook = "Experiment.hooks = [@SetTopK()]", "SetTopK.at_steps = [15]"
    each_ten = "EvalHook.every_steps = 10", "CheckpointHook.every_steps = 10"
    sizes = "Experiment.batch_size = 12", "Experiment.eval_batch_size = 3"
    chief, other, _ = finish(cluster(*awkward(*splits), *hook, *each_ten, *sizes, count=3))

    # The workers share "validation" until the hook sets a variable on the chief alone.
    causes = (
        "FileNotFoundError: validation.csv",
        "each worker other batches",
        "other variables than the chief",
    )
    warnings = [line for line in chief.splitlines() if "From now on one device evaluates" in line]
    assert len(warnings) == len(causes), chief
    assert all(cause in line for cause, line in zip(causes, warnings, strict=True)), chief
    assert "only one worker can fill" in chief and "cannot evaluate 'cached'" not in other
    for split in splits:
        assert [scores["top_k"] for _, scores in history(split)] == [1, 5, 5]
        for step, scores in history(split):
            test_distributed.assert_scored_rightly(scores, tensors(step=step))


def test_a_stop_saves_while_every_worker_is_stuck_in_an_evaluation(cluster):
    workers = cluster(
        *awkward("stalling"), "Experiment.best_metric = None", "EvalHook.every_steps = 5"
    )
    wait_until(lambda: len(list(Path().glob("stalled-*"))) == 2, *workers)
    workers[0].terminate()
    finish(workers, 128 + signal.SIGTERM)
    assert saved() == [5]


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


@pytest.mark.parametrize(
    ("shards_itself", "predict", "code", "words"),
    [(True, True, 2, "Call the model instead"), (False, False, 1, "different values")],
)
def test_workers_share_out_the_examples_until_a_hook_that_would_part_them_ends_them_all(
    cluster, shards_itself, predict, code, words
):
    task = OWN_TASKS, "Experiment.task = @Numbered()", f"Numbered.shards_itself = {shards_itself}"
    hook = "Experiment.hooks = [@Meddle()]", f"Meddle.predict = {predict}", "Meddle.at_steps = [5]"
    length = "Experiment.train_steps = '1.25 epochs'"  # That is 5 steps.
    chief, _ = finish(cluster(*task, *hook, length, "SummaryHook.every_steps = 1"), code)
    assert [row["metrics"]["loss"] for row in rows()[:4]] == [3.5, 11.5, 19.5, 27.5]
    assert words in chief and not saved() and steps()[-1] <= 5


def test_a_replay_of_three_workers_says_why_it_differs(launch, cluster):
    finish(cluster("Experiment.batch_size = 6", UNSCORED, count=3))
    refused = launch(mode="replay", checkpoint=15, gin_file=None, expect=1)
    assert "added up the gradients of 3 replicas in another order" in refused.err
