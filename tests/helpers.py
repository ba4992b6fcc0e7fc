import contextlib
import json
import socket
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

ROOT = Path(__file__).resolve().parent.parent
TOY = ROOT / "tests" / "toy.gin"
AS_BY_DEFAULT = "Experiment.jit_compile = 'auto'"  # Which toy.gin switches off.


def flags_for(bindings, flags):
    flags = {"gin_file": TOY, "model_dir": "run"} | flags
    given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    return given + [f"--gin_bindings={binding}" for binding in bindings]


def rows(split="train", run="run"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    path = Path(run, split, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line, parse_constant=refuse) for line in lines]


def steps(split="train", run="run"):
    return [row["step"] for row in rows(split, run)]


def history(split="train", run="run"):
    """The rows without times and rates."""
    return [
        (row["step"], {k: v for k, v in row["metrics"].items() if not k.endswith("_per_second")})
        for row in rows(split, run)
    ]


def saved(run="run"):
    return sorted(int(path.stem[5:]) for path in Path(run).glob("ckpt-*.json"))


def events(tag, split="train", run="run"):
    """The step of every event with this tag, as the files hold them."""
    return [
        event.step
        for path in sorted(Path(run, split).glob("events.out.tfevents.*"))
        for event in tf.compat.v1.train.summary_iterator(str(path))
        if any(value.tag == tag for value in event.summary.value)
    ]


def tensors(run="run", step=None, under=("model/", "optimizer/", "task/", "other/", "step")):
    prefix = tf.train.latest_checkpoint(str(run)) if step is None else f"{run}/ckpt-{step}"
    reader = tf.compat.v1.train.NewCheckpointReader(prefix)
    keys = reader.get_variable_to_shape_map()
    return {key: reader.get_tensor(key) for key in keys if key.startswith(under)}


def assert_identical(first, second):
    assert first and first.keys() == second.keys()
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], err_msg=key)


def assert_close(first, second, tolerance=1e-5):
    assert first and first.keys() == second.keys()
    for key in first:
        np.testing.assert_allclose(first[key], second[key], rtol=0, atol=tolerance, err_msg=key)


def assert_scored_as_in_training():
    """By the first --mode=eval."""
    again = history("validation", "run/evaluations/1")[0][1]
    assert again == pytest.approx(history("validation")[-1][1], abs=1e-6, nan_ok=True), again


def reference(name):
    """Made-up inputs, with what google-research/deeplab2 (Apache-2.0) computes for them."""
    return json.loads((ROOT / "tests/fixtures/deeplab2_reference_values.json").read_text())[name]


def contents(run="run"):
    return {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file()}


def flip_a_byte(path):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2] ^= 0xFF
    Path(path).write_bytes(content)


def free_ports(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def wait_until(condition, *processes):
    deadline = time.monotonic() + 240  # Only a guard against hanging.
    while not condition():
        for process in processes:
            assert process.poll() is None or condition(), process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def served(export, features):
    loaded = tf.saved_model.load(export)  # Its variables last only for as long as it is held.
    return loaded.serve(features)
