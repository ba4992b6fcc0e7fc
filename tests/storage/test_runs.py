"""Runs in a bucket, against the same runs on a disk."""

import itertools
import json
import re
import shutil
import signal
import time
from pathlib import Path

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.support.storage import downloads, uploader
from tests import fitting, toy
from tests.engine.test_multi_worker import environments
from tests.helpers import (
    assert_identical,
    contents,
    events,
    history,
    saved,
    served,
    tensors,
    wait_until,
)
from tests.storage.server import be_impatient

OFTEN = (
    "Toy.feed = 'dataset'",
    "CheckpointHook.every_steps = 5",
    "CheckpointHook.max_to_keep = 2",
    "SummaryHook.every_steps = 3",
    "EvalHook.every_steps = 10",
)
ENDLESS = "Experiment.train_steps = 100_000_000", "Controller.steps_per_loop = 50"


@gin.configurable
class InTheBucket(controller.Hook):
    """Has each checkpoint go up before training goes on, as when steps are slow."""

    def on_checkpoint(self, state):
        assert tf.train.load_variable(state.checkpoint, "step") == state.step
        controller.support.files.wait_for_upload(state.model_dir)


def steps_in(objects):
    matches = (re.fullmatch(r"run/ckpt-(\d+)\.json", key) for key in objects)
    return sorted(int(match[1]) for match in matches if match)


def assert_same_run(found, expected="run"):
    assert_identical(tensors(found), tensors(expected))
    for split in ("train", "validation"):
        assert history(split, found) == history(split, expected)
        assert events("loss", split, found) == events("loss", split, expected)
    names = [sorted(path.name for path in Path(run).glob("ckpt-*")) for run in (found, expected)]
    assert names[0] == names[1]
    assert not Path(found, "positions").exists() and not Path(found, "damaged").exists()


def assert_is_whole(objects):
    """Checks what must hold of a bucket at every moment."""
    steps = steps_in(objects)
    for step in steps:
        for name, size in json.loads(objects[f"run/ckpt-{step}.json"])["files"].items():
            assert len(objects[f"run/{name}"]) == size
        rows = map(json.loads, objects["run/train/metrics.jsonl"].splitlines())
        assert max(row["step"] for row in rows) >= step // 3 * 3
    for key in objects:
        if match := re.fullmatch(r"(run/ckpt-\d+)\.(index|data-.*)", key):
            assert any(match[1] + end in objects for end in (".json", ".uploading", ".deleting"))
    journal = json.loads(objects.get("run/run.json", "{}"))
    assert steps or not journal.get("has_committed")
    assert journal.get("status") != "complete" or 30 in steps
    named = re.findall(r"ckpt-(\d+)", objects.get("run/checkpoint", b"").decode())
    assert set(map(int, named)) <= set(steps)


def test_a_run_that_is_cut_off_at_any_request_is_whole_and_resumes_exactly(bucket, launch, trained):
    bindings = *OFTEN, "Experiment.hooks = [@InTheBucket()]"
    trained(*bindings)
    bucket.states = states = []
    launch(*bindings, model_dir=f"{bucket.url}/run")
    bucket.states = None
    assert_same_run(bucket.save_to("unbroken"))
    for objects in states:
        assert_is_whole(objects)
    newest = [max(steps_in(objects), default=0) for objects in states]
    assert newest == sorted(newest) and len(set(newest)) == 7

    moments = {
        "uploading": lambda keys: "run/ckpt-15.index" in keys and "run/ckpt-15.json" not in keys,
        "pruning": lambda keys: "run/ckpt-5.deleting" in keys and "run/ckpt-5.json" not in keys,
    }
    for name, is_then in moments.items():
        for key, content in next(filter(is_then, states)).items():
            if not key.endswith(".lock"):
                bucket.put(f"{name}/{key.removeprefix('run/')}", content)
        result = launch(*bindings, model_dir=f"{bucket.url}/{name}")
        assert "Resuming from s3://" in result.out and not result.err
        assert_same_run(bucket.save_to(name, prefix=name))


def test_an_early_stop_holds_if_the_upload_is_cut_off_after_its_checkpoint(bucket, launch, trained):
    bindings = *toy.BARE, "Experiment.hooks = [@Stop()]", "Stop.at_steps = [5]"
    trained(*bindings)
    bucket.fill_from("run")
    journal = json.loads(Path("run/run.json").read_text())
    earlier = journal | {"status": "running", "reason": None, "stop": None}
    bucket.put("run/run.json", json.dumps(earlier).encode())
    assert "already stopped early" in launch(*bindings, model_dir=f"{bucket.url}/run").out
    assert steps_in(bucket.objects()) == [5]


def test_each_mode_works_and_fetches_only_what_it_needs(bucket, launch, trained):
    trained(*OFTEN)
    bucket.fill_from("run")
    url = f"{bucket.url}/run"
    run, local = controller.Run(url), controller.Run("run")

    def fetched():
        keys = {
            each.key for each in bucket.requests if each.method == "GET" and ".data-" in each.key
        }
        bucket.requests.clear()
        downloads.drop(lambda copy: True)
        return sorted(int(re.search(r"ckpt-(\d+)", key)[1]) for key in keys)

    assert (run.status, run.checkpoints) == ("complete", local.checkpoints)
    assert run.history("validation").equals(local.history("validation"))
    assert url in launch(mode="status", gin_file=None, model_dir=url).out
    assert "complete" in launch(mode="compare", gin_file=None, model_dir=bucket.url).out
    assert fetched() == []

    assert run.evaluate(25)["validation/loss"] == local.evaluate(25)["validation/loss"]
    assert fetched() == [25]
    copy = bucket.save_to("copy")
    assert history("evaluations/1/validation", copy) == history("evaluations/1/validation")
    predictions = run.predict("validation").removeprefix(f"{bucket.url}/")
    assert bucket.objects()[predictions] == Path(local.predict("validation")).read_bytes()
    export = run.export().replace(url, "copy")
    assert run.replay(27).is_proven and run.blame(27)["examples"]
    bucket.save_to("copy")
    features = toy.examples(3, 0)[0]
    np.testing.assert_array_equal(served(export, features), run.load_model()(features))
    assert (
        "From step 30 to 40"
        in launch(*OFTEN, "Experiment.train_steps = 40", mode="plan", model_dir=url).out
    )

    launch(
        "Experiment.train_steps = 40",
        gin_file=None,
        model_dir=f"gs://{bucket.name}/fork",
        fork_from=url,
        checkpoint=27,
    )
    fetched()
    launch("Experiment.train_steps = 40", gin_file=None, model_dir=url)
    assert fetched() == [30]
    assert_identical(tensors(bucket.save_to("fork", "fork")), tensors(bucket.save_to("longer")))


def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_resumes(bucket, launch, trained):
    trained(*OFTEN)
    bucket.fill_from("run")
    key = "run/ckpt-30.data-00000-of-00001"
    damaged = bytes(len(bucket.objects()[key]))
    bucket.put(key, damaged)
    assert "Set ckpt-30 aside" in launch(*OFTEN, model_dir=f"{bucket.url}/run").err
    assert_identical(tensors(bucket.save_to("copy")), tensors())
    assert bucket.objects()[key.replace("run/", "run/damaged/ckpt-30.1/")] == damaged


@gin.configurable
class Outage(controller.Hook):
    """Takes the store down once step 10 is in it, and notes each later checkpoint."""

    store = None

    def __init__(self, ends_at=None):
        super().__init__()
        self.ends_at = ends_at

    def on_checkpoint(self, state):
        if state.step == 10:
            controller.support.files.wait_for_upload(state.model_dir)
            self.store.fails = lambda request: 503
        if state.step == self.ends_at:
            assert max(steps_in(self.store.objects())) == 10
            time.sleep(1.5)  # So an upload has failed.
            self.store.fails = lambda request: None


def test_steps_go_on_while_the_store_is_down(bucket, launch, trained, monkeypatch):
    trained(*OFTEN)
    monkeypatch.setattr(Outage, "store", bucket)
    outage = "Experiment.hooks = [@Outage()]", "Outage.ends_at = 30"
    result = launch(*OFTEN, *outage, model_dir=f"{bucket.url}/run")
    assert "Cannot upload" in result.err and "is up to date again" in result.out
    assert_same_run(bucket.save_to("copy"))


def test_a_store_that_stays_down_ends_the_run_and_keeps_its_checkpoints(
    bucket, launch, monkeypatch
):
    monkeypatch.setattr(Outage, "store", bucket)
    monkeypatch.setattr(uploader, "GIVE_UP_SECS", 0.1)
    bindings = *ENDLESS, "CheckpointHook.at_steps = [5, 10]", "CheckpointHook.every_steps = 500"
    result = launch(
        *bindings, "Experiment.hooks = [@Outage()]", model_dir=f"{bucket.url}/run", expect=1
    )
    assert "Could not upload to s3://" in result.err
    bucket.fails = lambda request: None
    assert controller.Run(f"{bucket.url}/run").checkpoints == [5, 10]


def test_small_files_go_together_and_no_object_is_written_too_often(bucket, launch, monkeypatch):
    monkeypatch.setattr(uploader, "PAUSE_SECS", 1.0)
    often = "SummaryHook.every_steps = 1", "CheckpointHook.every_steps = 5"
    launch(*often, "Experiment.train_steps = 200", model_dir=f"{bucket.url}/run")
    writes = [each for each in bucket.requests if each.method == "PUT" and ".lock" not in each.key]
    for _, of_one in itertools.groupby(
        sorted(writes, key=lambda each: each.key), lambda each: each.key
    ):
        assert all(gap >= 1.0 for gap in np.diff([each.time for each in of_one]))
    assert len(history(run=bucket.save_to("copy"))) == 200


def test_one_trainer_trains_and_one_that_wakes_up_late_writes_nothing(bucket, spawn):
    url = f"{bucket.url}/run"
    bindings = *toy.BARE, *ENDLESS, "CheckpointHook.every_steps = 200"

    def start():
        return spawn(*bindings, model_dir=url, before=be_impatient)

    both = [start(), start()]
    wait_until(lambda: any(each.poll() is not None for each in both))
    refused, sleeper = sorted(both, key=lambda each: each.poll() is None)
    assert refused.poll() == 2 and "Another trainer is running" in refused.output()
    wait_until(lambda: steps_in(bucket.objects()), sleeper)
    assert controller.Run(url).status == "running"

    sleeper.send_signal(signal.SIGSTOP)
    successor = start()
    wait_until(lambda: "Training" in successor.output(), successor)
    successor.terminate()
    assert successor.wait() == 128 + signal.SIGTERM
    before = bucket.objects()
    reached = json.loads(before["run/run.json"])["launches"][-1]["last_step"]
    assert max(steps_in(before)) == reached  # The stop waited for its upload.
    sleeper.send_signal(signal.SIGCONT)
    assert sleeper.wait() == 1 and "has taken over" in sleeper.output()
    assert "Traceback" not in sleeper.output()
    assert bucket.objects() == before


def test_a_separate_evaluator_scores_each_checkpoint(bucket, launch, spawn):
    url = f"{bucket.url}/run"
    evaluator = spawn(*OFTEN, mode="continuous_eval", model_dir=url, before=be_impatient)
    wait_until(lambda: "run/evaluator.json" in bucket.objects(), evaluator)
    launch(*OFTEN, mode="train", model_dir=url)
    assert evaluator.wait() == 0, evaluator.output()
    scores = controller.Run(url).history("validation")["loss"]
    assert list(scores.index) == [5, 10, 15, 20, 25, 30]
    assert controller.Run(url).best_step == scores.idxmin()
    assert "run/evaluator.json" not in bucket.objects()


def test_two_workers_need_no_shared_disk(bucket, spawn):
    def train(steps):
        bindings = *toy.BARE, f"Experiment.train_steps = {steps}"
        workers = [
            spawn(*bindings, model_dir=f"{bucket.url}/run", env=each) for each in environments(2)
        ]
        assert [worker.wait() for worker in workers] == [0, 0], [each.output() for each in workers]
        return workers[0].output()

    train(10)
    assert "Resuming from s3://" in train(20)
    assert saved(bucket.save_to("copy")) == [10, 20]


def test_a_sweep_resumes_from_its_bucket(bucket, spawn):
    def sweep(trials):
        bindings = (
            *toy.BARE,
            "Sweep.space = {'Solver.base_learning_rate': {'low': 1e-3, 'high': 0.1}}",
        )
        process = spawn(
            *bindings, f"Sweep.trials = {trials}", mode="sweep", model_dir=f"{bucket.url}/sweep"
        )
        assert process.wait() == 0, process.output()
        return process.output()

    assert "trial-000:" in sweep(1)
    output = sweep(2)
    assert "trial-000:" not in output and "2 complete" in output
    assert b"Training" in bucket.objects()["sweep/trial-001/log.txt"]


def test_fit_goes_through_its_calls_again_on_a_machine_with_an_empty_disk(bucket):
    def script(fit, **where):
        results = []
        for fold in range(2):
            model = fitting.network()
            best = keras.callbacks.ModelCheckpoint(
                "best.weights.h5", "loss", save_best_only=True, save_weights_only=True
            )
            found = fit(
                model,
                *fitting.table(seed=fold),
                batch_size=8,
                epochs=2,
                shuffle=False,
                callbacks=[best],
                **where,
            )
            model.load_weights("best.weights.h5")
            results.append([*found.history["loss"], *model.get_weights()[0].flat])
        Path("best.weights.h5").unlink()
        return results

    expected = script(fitting.by_keras)
    first = script(fitting.by_us, model_dir=f"{bucket.url}/run")
    np.testing.assert_allclose(first, expected, atol=1e-6)
    fitting.forget_this_process()
    downloads.drop(lambda copy: True)
    assert script(fitting.by_us, model_dir=f"{bucket.url}/run") == first
    assert controller.Run(f"{bucket.url}/run").step == 12


def test_fit_resumes_on_an_empty_disk_with_the_files_that_its_callbacks_had_saved(bucket):
    def script(*crashes):
        # The loss falls, so the first epoch has the highest.
        first = {"monitor": "loss", "mode": "max", "save_best_only": True}
        callbacks = [
            keras.callbacks.ModelCheckpoint(
                f"out/{name}.weights.h5", save_weights_only=True, **first
            )
            for name in ("best", "{epoch}")
        ]
        fitting.by_us(
            fitting.network(),
            *fitting.table(),
            epochs=3,
            callbacks=[*callbacks, keras.callbacks.CSVLogger("log.csv")],
            hooks=[controller.CheckpointHook(every_steps=1), fitting.CrashAfter(at_steps=crashes)],
            model_dir=f"{bucket.url}/run",
        )

    with pytest.raises(fitting.Crash):
        script(3)
    saved_before = contents("out")
    assert len(saved_before) == 2
    shutil.rmtree("out")
    Path("log.csv").unlink()
    fitting.forget_this_process()
    script()
    assert contents("out") == saved_before
    assert len(Path("log.csv").read_text().splitlines()) == 4


def test_the_weights_of_a_run_in_a_bucket_start_another(bucket, launch, trained):
    trained(*OFTEN)
    bucket.fill_from("run")
    launch(
        f"WarmStart.checkpoint = '{bucket.url}/run/ckpt-30'",
        "CheckpointHook.at_steps = [0]",
        model_dir="tuned",
    )
    weights = "model/blocks/0/"
    assert_identical(tensors("tuned", 0, under=weights), tensors("run", 30, under=weights))
