"""The checkpoint store and retention, with no Task."""

import collections
import errno
import itertools
import math
import shutil
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import controller
from controller.checkpoints import tensors as tensor_files
from controller.policy.retention import Retention
from controller.support import files, locks
from tests.helpers import contents, flip_a_byte, saved


class Killed(BaseException):
    """No cleanup code catches it, as none runs after SIGKILL."""


def kill_at(monkeypatch, operation_number):
    """Dies just before the given file operation, or half way through it if it writes."""
    count = itertools.count()

    def wrap(module, name, tear=None):
        original = getattr(module, name)

        def operation(*arguments):
            if next(count) < operation_number:
                return original(*arguments)
            if tear:
                tear(original, *arguments)
            raise Killed

        monkeypatch.setattr(module, name, operation)

    def tear_tensors(write, prefix, named):
        write(prefix, named)
        Path(f"{prefix}.index").write_bytes(b"torn")
        Path(f"{prefix}.data-00000-of-00001.tempstate123").write_bytes(b"torn")

    wrap(files, "write", lambda write, path, content: write(path, content[: len(content) // 2]))
    wrap(tensor_files, "write_tensors", tear_tensors)
    for name in ("sync", "rename", "remove", "make_directory"):
        wrap(files, name)


def state_at(step):
    return {"weights": np.full(100, step)}


@pytest.mark.launches
@pytest.mark.parametrize("earlier", [[], [1, 2]])
def test_a_crash_at_every_file_operation_leaves_a_whole_checkpoint(earlier):
    resumed = []
    for operation_number in itertools.count():
        shutil.rmtree("run", ignore_errors=True)
        for step in earlier:
            controller.save_checkpoint("run", state_at(step), step, keep=2)
        with pytest.MonkeyPatch.context() as patch:
            kill_at(patch, operation_number)
            try:
                controller.save_checkpoint("run", state_at(3), 3, keep=1)
                break
            except Killed:
                pass
        state, step = controller.load_latest_checkpoint("run") or (state_at(0), 0)
        assert (state["weights"] == step).all()
        resumed.append(step)
        if earlier:
            assert tf.train.load_variable(tf.train.latest_checkpoint("run"), "step") in (2, 3)
        controller.save_checkpoint("run", state_at(step + 1), step + 1)
        assert {path.name.split(".")[0] for path in Path("run").glob("ckpt-*")} == {
            f"ckpt-{step + 1}"
        }
    assert resumed == sorted(resumed) and set(resumed) == {max(earlier, default=0), 3}
    assert operation_number > 10


def test_files_reach_the_disk_before_the_commit_and_the_commit_before_the_prune(monkeypatch):
    controller.save_checkpoint("run", state_at(1), 1)
    done = []
    for name in ("sync", "rename"):

        def spy(*paths, name=name, original=getattr(files, name)):  # noqa: B008
            done.append((name, Path(paths[-1]).name))
            original(*paths)

        monkeypatch.setattr(files, name, spy)
    controller.save_checkpoint("run", state_at(2), 2)
    commit, prune = done.index(("rename", "ckpt-2.json")), done.index(("rename", "ckpt-1.deleting"))
    for suffix in ("index", "data-00000-of-00001", "saving"):
        assert ("sync", f"ckpt-2.{suffix}") in done[:commit]
    assert ("sync", "run") in done[commit:prune]


def test_a_failed_write_leaves_the_directory_as_it_was(monkeypatch):
    controller.save_checkpoint("run", state_at(1), 1)
    before, write = contents(), tensor_files.write_tensors

    def fill_the_disk(prefix, named):
        write(prefix, named)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tensor_files, "write_tensors", fill_the_disk)
    with pytest.raises(controller.RunError, match="No space left"):
        controller.save_checkpoint("run", state_at(2), 2)
    assert contents() == before


def test_any_nest_comes_back_as_it_went():
    point = collections.namedtuple("Point", "x y")
    state = {
        "plain": [None, True, 2**80, -0.5, math.inf, "é/\n", b"\0\xff", 1j, (), {}, [[]]],
        1: (np.float16(2), np.arange(6, dtype=np.uint8).reshape(2, 3), np.zeros((0, 2))),
        "1": collections.OrderedDict(b=np.array(["text", "é"]), a=np.datetime64("2020-01-01")),
        ("kind", 2): {"kind": "tuple", "tensor": point(np.array(1.5), np.array([np.nan]))},
    }
    controller.save_checkpoint(Path("run"), state, np.int64(2**40))
    loaded, step = controller.load_latest_checkpoint("run")
    assert (repr(loaded), step) == (repr(state), 2**40)


def test_variables_come_back_as_tensors():
    prefix = controller.save_checkpoint("run", [tf.Variable([1.0, 2.0])], tf.constant(0))
    (tensor,), _ = controller.load_latest_checkpoint("run")
    assert tensor.numpy().tolist() == tf.train.load_variable(prefix, "state/0").tolist() == [1, 2]


def test_bad_requests_change_nothing():
    assert controller.load_latest_checkpoint("run") is None
    controller.save_checkpoint("run", 1, 5)
    before = contents()
    for state, step, keep, words in [
        ({"a": [object()]}, 6, 1, "state/a/0 is a object"),
        (2, 5, 1, "already committed"),
        (2, 4, 1, "already committed"),
        (2, 6, 0, "None keeps all"),
    ]:
        with pytest.raises(controller.ConfigError, match=words):
            controller.save_checkpoint("run", state, step, keep)
    with locks.training_lock("run"), pytest.raises(controller.ConfigError, match="Another trainer"):
        controller.save_checkpoint("run", 2, 6)
    assert contents() == before


def test_damage_falls_back_and_total_damage_raises():
    for step in (1, 2):
        controller.save_checkpoint("run", state_at(step), step, keep=None)
    flip_a_byte("run/ckpt-2.data-00000-of-00001")
    assert controller.load_latest_checkpoint("run")[1] == 1
    controller.save_checkpoint("run", state_at(2), 2)
    assert saved() == [2]
    flip_a_byte("run/ckpt-2.data-00000-of-00001")
    with pytest.raises(controller.RunError, match="none is usable"):
        controller.load_latest_checkpoint("run")


def test_retention_is_a_union_with_a_reason_for_each():
    policy = Retention(2, keep_best=2, keep_every_steps=25, keep_every_secs=45, keep_unevaluated=1)
    times = {step: float(step) for step in range(10, 91, 10)}
    assert policy.reasons(times, ranked=[20, 10, 40], unevaluated=[70, 80]) == {
        10: ["keep_best", "keep_every_secs"],
        20: ["best"],
        30: ["keep_every_steps"],
        40: [],
        50: ["keep_every_steps"],
        60: ["keep_every_secs"],
        70: ["keep_unevaluated"],
        80: ["max_to_keep", "keep_every_steps"],
        90: ["latest"],
    }


@hypothesis.given(
    st.sets(st.integers(0, 200), min_size=1),
    st.builds(
        Retention,
        st.none() | st.integers(1, 4),
        st.integers(0, 3),
        st.none() | st.integers(1, 50),
        st.none() | st.integers(1, 50),
        st.just(0),
    ),
)
def test_pruning_as_it_goes_keeps_what_pruning_once_would(steps, policy):
    def survivors(among):
        ranked = sorted(among, key=lambda step: step * 37 % 101 + step / 1000)
        reasons = policy.reasons({step: float(step) for step in among}, ranked)
        return [step for step in sorted(among) if reasons[step]]

    kept = []
    for step in sorted(steps):
        kept = survivors([*kept, step])
    assert kept == survivors(steps)
    assert kept[-1] == max(steps)
