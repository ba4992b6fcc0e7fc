"""Checkpoints that share their frozen weights through hard links."""

import errno
import itertools
import json
import os
import shutil
import sys
import uuid
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.checkpoints import frozen_weights, manifest, store, tensors
from controller.checkpoints.store import CheckpointStore
from controller.errors import DamagedCheckpoint
from controller.support import files
from tests import helpers, toy
from tests.checkpoints.test_store import Killed, kill_at
from tests.helpers import contents, flip_a_byte, saved
from tests.trainers import assert_resumes_exactly, experiment_of

SIZE = 70_000  # As float32, this is more than one chunk of the comparison.
BASE = {name: np.random.RandomState(ord(name)).rand(SIZE).astype(np.float32) for name in "abc"}


@pytest.fixture(autouse=True)
def small_files_are_shared(monkeypatch):
    monkeypatch.setattr(frozen_weights, "MIN_FILE_BYTES", 100_000)


def save(step, base=BASE, keep=None, run="run"):
    """Saves as a new launch would, prunes all but the steps in `keep`, and checks the result."""
    files.make_directory(run)
    checkpoints = CheckpointStore(run)
    surplus = [] if keep is None else [old for old in checkpoints.checkpoints if old not in keep]
    values = base | {"head": np.full(2_000, step, np.float32)}
    named = {key: tf.constant(value) for key, value in values.items()}
    writer = frozen_weights.SharingWriter(named, frozen=list(base))
    checkpoint = checkpoints.save(step, writer, state={}, surplus=surplus)
    checkpoints.delete(surplus)
    reader = tf.compat.v1.train.NewCheckpointReader(checkpoint.prefix)
    assert reader.get_variable_to_shape_map().keys() == values.keys()
    for key, value in values.items():
        found = reader.get_tensor(key)
        assert (found.dtype, found.shape) == (value.dtype, value.shape)
        assert found.tobytes() == value.tobytes()
    return checkpoint


def frozen_file(step, run="run"):
    return Path(run, f"ckpt-{step}.data-00000-of-00002")


def copies(*runs):
    """Returns a letter for each checkpoint, which is the same for those that share a file."""
    paths = [frozen_file(step, run) for run in runs or ["run"] for step in saved(run)]
    inodes = [path.stat().st_ino if path.exists() else None for path in paths]
    distinct = list(dict.fromkeys(filter(None, inodes)))
    return "".join("ABCDEFGH"[distinct.index(inode)] if inode else "-" for inode in inodes)


def frozen_keys(step):
    return sorted(manifest.read_checkpoint("run", step).frozen.tensors)


def restart():
    checkpoints = CheckpointStore("run")
    newest = checkpoints.newest_intact()
    checkpoints.recover()
    return newest


@pytest.fixture
def frozen_writes(monkeypatch):
    """Lists the step of each save that has written its frozen weights."""
    steps, write = [], tensors.write_tensors

    def noting(prefix, named):
        if prefix.endswith("_temp/frozen"):
            steps.append(int(Path(prefix).parent.name[5:-5]))
        write(prefix, named)

    monkeypatch.setattr(tensors, "write_tensors", noting)
    return steps


def test_frozen_weights_are_written_twice_and_no_more(frozen_writes):
    for step in range(1, 7):
        save(step)
    assert (copies(), frozen_writes) == ("ABABAB", [1, 2])
    assert not list(Path("run").glob("*_temp"))


@pytest.mark.parametrize("checksums_collide", [False, True])
@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (0x00000000, 0x80000000, "ABC"),  # 0.0 and -0.0
        (0x7FC00000, 0x7FC00001, "ABC"),  # Two NaNs
        (0x7FC00000, 0x7FC00000, "ABA"),
    ],
)
def test_unchanged_means_bit_for_bit(
    monkeypatch, caplog, checksums_collide, position, before, after, expected
):
    if checksums_collide:
        monkeypatch.setattr(frozen_weights.google_crc32c, "value", lambda tensor: 0)
    for step, bits in enumerate([before, before, after]):
        changed = BASE["c"].copy()
        changed.view(np.uint32)[position] = bits
        save(step, BASE | {"c": changed})
    assert copies() == expected
    assert not caplog.text


@pytest.mark.parametrize(
    "other",
    [
        BASE | {"c": BASE["c"].reshape(2, -1)},
        BASE | {"c": BASE["c"].view(np.int32)},
        {"a": BASE["a"], "b": BASE["b"], "d": BASE["c"]},
    ],
)
def test_the_same_bytes_under_another_shape_type_or_key_are_not_linked(other):
    save(1), save(2), save(3, other)
    assert copies() == "ABC"


def test_each_plain_type_is_shared_and_strings_are_not():
    dtypes = frozen_weights._PLAIN_DTYPES
    named = {each.name: tf.cast(tf.range(5_000) % 7, each) for each in dtypes}
    named["text"] = tf.constant(["word"] * 5_000)
    files.make_directory("run")
    for step in range(3):
        writer = frozen_weights.SharingWriter(named, frozen=list(named))
        tensors.verify(CheckpointStore("run").save(step, writer, state={}))
    assert copies() == "ABA"
    assert set(frozen_keys(2)) == {each.name for each in dtypes}


def test_a_weight_that_keeps_changing_leaves_the_shared_file_until_it_stops(frozen_writes):
    for step in range(1, 10):
        save(step, BASE | {"b": BASE["b"] + min(step, 5)})
    assert frozen_writes == [1, 2, 3, 6, 7]
    assert (frozen_keys(5), frozen_keys(9)) == (["a", "c"], ["a", "b", "c"])


def test_a_small_weight_that_changes_now_and_then_stays_out(frozen_writes):
    for step in range(1, 11):
        save(step, BASE | {"small": np.full(2_000, step // 3, np.float32)})
    assert frozen_writes == [1, 2, 3, 4]


def test_weights_that_are_all_replaced_are_shared_again():
    for step in range(6):
        save(step, {key: value + (step >= 2) for key, value in BASE.items()})
    assert copies() == "ABCDCD"


@pytest.mark.parametrize(
    "keep",
    [
        lambda step: [],
        lambda step: [step - 1],
        lambda step: [1],
        lambda step: [2],
        lambda step: range(0, step, 2),
        lambda step: [1, 3, 5],
    ],
)
def test_any_two_checkpoints_that_stay_have_two_copies(frozen_writes, keep):
    for step in range(1, 9):
        save(step, keep=keep(step))
        assert len(set(copies())) == min(len(saved()), 2)
    assert len(frozen_writes) <= 2


@pytest.mark.parametrize("is_damaged", [False, True])
def test_pruning_between_saves_leaves_two_copies(is_damaged):
    save(1), save(2), save(3)
    if is_damaged:
        flip_a_byte(frozen_file(3))
    CheckpointStore("run").delete([2])
    assert copies() == "AB"
    assert restart().step == 3


def test_one_damaged_file_never_costs_all_checkpoints():
    for step in range(1, 5):
        save(step)
    for path in sorted(Path("run").glob("ckpt-*")):
        whole = path.read_bytes()
        flip_a_byte(path)
        assert CheckpointStore("run").newest_intact().step >= 3
        path.write_bytes(whole)


@pytest.mark.parametrize(
    "harm", [flip_a_byte, lambda path: os.truncate(path, 9), lambda path: os.truncate(path, 10**6)]
)
def test_a_damaged_file_is_not_linked_again(caplog, harm):
    save(1), save(2)
    harm(frozen_file(1))
    save(3), save(4), save(5)
    assert copies() == "ABCBC"
    assert caplog.text.count("ckpt-1.data-00000-of-00002 is damaged") == (harm is flip_a_byte)


def test_a_file_that_was_overwritten_with_the_new_weights_is_not_linked_by_its_old_index():
    other = {key: -value for key, value in BASE.items()}
    save(1), save(2, other)
    shutil.copyfile(frozen_file(2), frozen_file(1))
    tensors.verify(save(3, other))


def test_a_file_that_cannot_be_read_is_written_again(monkeypatch, caplog):
    def fail(path, values):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(frozen_weights, "_holds_exactly", fail)
    save(1), save(2), save(3)
    assert copies() == "ABC"
    assert "Input/output error" in caplog.text


@pytest.mark.parametrize(("number", "left"), [(0, [1, 3]), (1, [1, 2, 3])])
def test_a_restart_sets_aside_all_that_share_the_damage(number, left):
    for step in range(1, 5):
        save(step)
    flip_a_byte(f"run/ckpt-4.data-0000{number}-of-00002")
    assert restart().step == 3
    assert saved() == left
    save(4)
    assert len(set(copies())) == 2


def test_a_writer_lets_go_of_the_snapshot():
    tensor = tf.constant(BASE["a"])
    references = sys.getrefcount(tensor)
    files.make_directory("run")
    for step in range(3):
        writer = frozen_weights.SharingWriter({"a": tensor, "b": tf.ones(1)}, frozen=["a"])
        CheckpointStore("run").save(step, writer, state={})
        assert sys.getrefcount(tensor) == references


def test_a_changed_record_of_the_file_is_noticed():
    save(1)
    content = json.loads(Path("run/ckpt-1.json").read_text())
    content["frozen"]["index"] = content["frozen"]["index"].swapcase()
    Path("run/ckpt-1.json").write_text(json.dumps(content))
    with pytest.raises(DamagedCheckpoint):
        manifest.read_checkpoint("run", 1)


def test_a_copy_of_the_run_goes_on_with_two_of_its_files():
    save(1), save(2), save(3)
    shutil.copytree("run", "copy")
    shutil.rmtree("run")
    for step in (4, 5, 6):
        save(step, run="copy")
    assert copies("copy") == "ABCBCB"


def test_a_fork_shares_no_file_with_its_parent():
    save(1), save(2)
    files.make_directory("fork")
    store.copy(save(3), "fork", state={})
    save(4, run="fork"), save(5, run="fork")
    assert copies("run", "fork") == "ABACDC"


@pytest.mark.parametrize("number", [errno.EPERM, errno.EXDEV, errno.ENOTSUP])
def test_without_hard_links_each_checkpoint_is_written_whole(monkeypatch, number):
    def refuse(source, target):
        raise OSError(number, os.strerror(number))

    save(1), save(2)
    monkeypatch.setattr(os, "link", refuse)
    save(3), save(4)
    assert copies() == "AB--"


def test_a_file_that_can_have_no_more_links_is_written_again(monkeypatch):
    def refuse_data_files(source, target, link=os.link):
        if ".data-" in source:
            raise OSError(errno.EMLINK, "Too many links")
        link(source, target)

    monkeypatch.setattr(os, "link", refuse_data_files)
    save(1), save(2), save(3)
    assert copies() == "ABC"


def test_a_path_with_a_scheme_gets_plain_checkpoints():
    run = f"ram://{uuid.uuid4().hex}"
    for step in range(3):
        assert len(save(step, run=run).sizes) == 2
    files.remove(run)


def test_a_failed_write_leaves_the_directory_as_it_was(monkeypatch):
    def fill_the_disk(parts, prefix):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(1), save(2)
    before = contents()
    monkeypatch.setattr(tensors, "merge", fill_the_disk)
    with pytest.raises(controller.RunError, match="No space left"):
        save(3)
    assert contents() == before


@pytest.mark.parametrize(
    ("earlier", "action"),
    [
        ([1], lambda: save(4)),
        ([1, 2], lambda: save(4, keep=[1])),
        ([1, 2, 3], lambda: CheckpointStore("run").delete([2])),
    ],
    ids=["writing", "linking", "copying"],
)
def test_a_crash_at_every_file_operation_leaves_only_what_recover_clears(earlier, action):
    for operation_number in itertools.count():
        shutil.rmtree("run", ignore_errors=True)
        for step in earlier:
            save(step)
        with pytest.MonkeyPatch.context() as patch:
            kill_at(patch, operation_number)
            try:
                action()
                break
            except Killed:
                pass
        assert restart().step >= earlier[-1]
        expected = {f"ckpt-{step}.json" for step in saved()}
        for checkpoint in CheckpointStore("run").checkpoints.values():
            tensors.verify(checkpoint)
            expected |= checkpoint.sizes.keys()
        assert {path.name for path in Path("run").glob("ckpt-*")} == expected
        assert len(set(copies())) >= min(len(saved()), 2)
    assert operation_number > 8


WIDE = "Toy.width = 8000", "Toy.eval_splits = ()", "CheckpointHook.max_to_keep = None"
KERNEL = "model/blocks/0/kernel"


def train_and_save_three_times(experiment):
    trainer = experiment.build_trainer("unwritten")
    files.make_directory("run")
    for step in range(1, 4):
        trainer.train(tf.constant(1))
        CheckpointStore("run").save(step, trainer.snapshot().write, state={})
    trainer.reader.close()


def test_a_run_shares_weights_slots_and_averages_until_it_unfreezes(launch):
    solver = "Solver.freeze = ['blocks']", "Solver.unfreeze_at = 20", "Solver.ema_decay = 0.9"
    saving = "CheckpointHook.every_steps = 5", "Experiment.train_steps = 30"
    assert_resumes_exactly(launch, *WIDE, *solver, *saving)
    assert saved() == [5, 10, 13, 15, 20, 25, 30]
    assert copies() == "ABABA--"
    assert {KERNEL, f"ema/{KERNEL}", f"optimizer/momentums/of/{KERNEL}"} <= set(frozen_keys(20))
    helpers.assert_identical(
        helpers.tensors(under="ema/"), helpers.tensors("straight", under="ema/")
    )


@pytest.mark.parametrize(
    ("width", "freeze", "eager", "is_shared"),
    [
        (8000, ["blocks"], False, True),
        (8000, ["blocks"], True, True),
        (8000, [], False, False),
        (1100, ["blocks/0"], False, False),
    ],
)
def test_only_a_large_frozen_part_gets_a_file_of_its_own(width, freeze, eager, is_shared):
    experiment = experiment_of(toy.Toy(width=width), solver={"freeze": freeze}, eager=eager)
    train_and_save_three_times(experiment)
    assert copies() == ("ABA" if is_shared else "---")


def test_replicas_share_their_frozen_weights():
    strategy = tf.distribute.MirroredStrategy(["cpu:2", "cpu:3"])
    task = toy.Toy(width=8000, stochastic=False)
    experiment = experiment_of(task, solver={"freeze": ["blocks"]}, strategy=strategy)
    train_and_save_three_times(experiment)
    assert copies() == "ABA"


def test_a_fork_of_a_run_that_keeps_only_its_best_and_latest_goes_on(launch):
    settings = "Toy.width = 8000", "Solver.freeze = ['blocks']", "CheckpointHook.every_steps = 5"
    settings += "CheckpointHook.max_to_keep = 1", "CheckpointHook.at_steps = []"
    launch(*settings, "Experiment.train_steps = 20")
    launch(*settings, "Experiment.train_steps = 40", model_dir="fork", fork_from="run")
    for run in ("run", "fork"):
        assert len(set(copies(run))) == min(len(saved(run)), 2)
    shutil.rmtree("run")
    assert CheckpointStore("fork").newest_intact().frozen


def test_the_beginnings_of_fit_add_no_copy_of_a_frozen_base():
    base = keras.layers.Dense(8000, trainable=False)
    model = keras.Sequential([keras.Input([4]), base, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    for seed in range(2):
        controller.fit(model, *toy.examples(8, seed=seed), model_dir="run")
    assert set(copies("run", "run/fits", "run/fits/beginnings")) == {"A", "B"}


def test_fit_shares_a_frozen_base_with_its_best_weights_and_its_ending():
    base = keras.layers.Dense(8000, trainable=False)
    model = keras.Sequential([keras.Input([4]), base, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    stopping = keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)
    saving = controller.CheckpointHook(every_steps=2, max_to_keep=None)
    features, labels = toy.examples(16, seed=0)
    controller.fit(
        model,
        features,
        labels,
        batch_size=8,
        epochs=4,
        callbacks=[stopping],
        hooks=[saving],
        model_dir="run",
    )
    # The first checkpoint is saved before there are best weights.
    assert copies("run", "run/fits") == "ABCBC"
    assert any(key.startswith("hooks/") for key in frozen_keys(8))
    ending = helpers.tensors("run/fits", under="model/").values()
    assert sorted(map(np.ndarray.tobytes, ending)) == sorted(
        map(np.ndarray.tobytes, model.get_weights())
    )
