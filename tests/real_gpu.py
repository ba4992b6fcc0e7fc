"""What only a GPU can settle. `make test-gpu` runs it, and then benchmarks/gpu.py.

With GPU_CHECKS_ON_CPU=1 it runs on the CPU, which tries the checks and says nothing of a GPU.
"""

import os

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.cluster import devices
from tests import toy
from tests.compat import test_lookups
from tests.engine.step import test_multi_step
from tests.engine.test_multi_worker import environments, finish
from tests.engine.training.test_deterministic_ops import Upsampling
from tests.helpers import AS_BY_DEFAULT, assert_identical, history, tensors

IS_ON_CPU = os.environ.get("GPU_CHECKS_ON_CPU") == "1"
ONE_DEVICE = "Experiment.strategy = 'default'"
DETERMINISTIC = "Experiment.deterministic = True"
IMPORT = "import tests.real_gpu"
WORDS = f"Experiment.task = @{test_multi_step.Words.__name__}()"


@pytest.fixture(autouse=True)
def requires_a_gpu():
    if not (IS_ON_CPU or devices.gpus()):
        pytest.fail("These checks need a GPU, and TensorFlow sees none.", pytrace=False)


@pytest.fixture
def two_gpus():
    """The numbers of two GPUs, as CUDA_VISIBLE_DEVICES takes them."""
    if not IS_ON_CPU and len(devices.gpus()) < 2:
        pytest.skip("It needs two GPUs.")
    return (os.environ.get("CUDA_VISIBLE_DEVICES") or "0,1").split(",")[:2]


@gin.configurable
class Images(toy.Toy):
    """A network with the kernels whose sums vary most: convolutions, pooling and batch norm."""

    def build_model(self):
        layers = keras.layers
        first = [layers.Conv2D(16, 3), layers.BatchNormalization(), layers.MaxPooling2D()]
        second = [layers.Conv2D(16, 3, activation="relu"), layers.Flatten(), layers.Dropout(0.2)]
        return keras.Sequential([*first, *second, layers.Dense(2)])

    def build_inputs(self, split, context):
        images = np.random.RandomState(len(split)).normal(size=(64, 24, 24, 3)).astype(np.float32)
        return controller.data.from_arrays(images, np.arange(64) % 2)


def assert_resumes_in_a_new_process(spawn, *bindings, make_environments=lambda: [None]):
    def run(*more, model_dir, code=0):
        same = (IMPORT, DETERMINISTIC, "SummaryHook.every_steps = 10", *bindings, *more)
        workers = [spawn(*same, env=each, model_dir=model_dir) for each in make_environments()]
        outputs = finish(workers, code)
        assert IS_ON_CPU or all("GPU:0" in output for output in outputs), outputs

    run(model_dir="unbroken")
    run(*toy.stop_at(13), model_dir="run", code=143)
    run("Controller.steps_per_loop = 4", model_dir="run")
    assert_identical(tensors(), tensors("unbroken"))
    assert history() == history(run="unbroken")


@pytest.mark.parametrize(
    "bindings",
    [
        ["Experiment.task = @Images()"],
        [WORDS, "Words.body = 'gru'"],
        [WORDS, "Words.body = 'attention'", "Solver.accumulation_steps = 2"],
        ["Toy.library = 'tf_keras'", "Toy.feed = 'random'"],
    ],
)
def test_a_deterministic_run_resumes_exactly(spawn, bindings):
    assert_resumes_in_a_new_process(spawn, ONE_DEVICE, AS_BY_DEFAULT, *bindings)


def test_replicas_resume_exactly(spawn, two_gpus):
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(two_gpus)}
    virtual = ["Experiment.num_virtual_cpus = 2"] if IS_ON_CPU else []
    task = "Experiment.task = @Images()"
    assert_resumes_in_a_new_process(spawn, task, *virtual, make_environments=lambda: [environment])


def test_workers_resume_exactly_over_nccl(spawn, two_gpus):
    def with_a_gpu_each():
        pairs = zip(environments(2), two_gpus, strict=True)
        return [environment | {"CUDA_VISIBLE_DEVICES": gpu} for environment, gpu in pairs]

    assert_resumes_in_a_new_process(spawn, make_environments=with_a_gpu_each)


@pytest.mark.parametrize("jit_compile", ["False", "'auto'"])
def test_an_id_that_is_out_of_range_is_named(launch, jit_compile):
    bindings = (WORDS, "Words.bad_id = 1000", f"Experiment.jit_compile = {jit_compile}")
    assert "The id 1000 in example 37 " in launch(ONE_DEVICE, *bindings, expect=2).err


def test_an_id_is_checked_within_a_loop_and_a_condition():
    test_lookups.test_a_look_up_within_another_function_is_checked(test_lookups.deep_inside)


@pytest.mark.skipif(IS_ON_CPU, reason="A CPU has a deterministic kernel for it.")
def test_the_launch_refuses_an_op_that_the_gpu_does(launch):
    task = f"Experiment.task = @{Upsampling.__name__}()"
    assert "ResizeNearestNeighborGrad" in launch(ONE_DEVICE, DETERMINISTIC, task, expect=2).err
    with tf.device("gpu:0"), pytest.raises(tf.errors.UnimplementedError, match="deterministic"):
        tf.raw_ops.ResizeNearestNeighborGrad(grads=tf.ones([1, 4, 4, 1]), size=[2, 2])
