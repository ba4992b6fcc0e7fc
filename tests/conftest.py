import dataclasses
import gc
import math
import os
import shutil
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gin
import hypothesis
import pytest
import tensorflow as tf

from controller.cli import main
from controller.engine.evaluation import multi_batch
from tests import forked
from tests.helpers import flags_for
from tests.storage import server

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# Devices are fixed at TensorFlow's first op, so those that any test needs are made now.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)
gin.enter_interactive_mode()  # Tests define configurables with the same names.


@dataclasses.dataclass
class Launched:
    code: int
    out: str
    err: str


def pytest_collection_modifyitems(items):
    """`make check` leaves out the tests that launch."""
    for item in items:
        if {"launch", "spawn"} & set(item.fixturenames):
            item.add_marker("launches")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    gin.clear_config()
    known = {selector for selector, _ in gin.config._REGISTRY.items()}
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module or sys).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
            for selector, _ in list(gin.config._REGISTRY.items()):
                if selector.startswith(f"{name}."):
                    gin.config._REGISTRY.pop(selector)
    for selector, configurable in list(gin.config._REGISTRY.items()):
        # A class made in one test would make its name ambiguous in another file's.
        if selector not in known and "<locals>" in configurable.wrapped.__qualname__:
            gin.config._REGISTRY.pop(selector)
    if not tf.config.get_soft_device_placement():  # Orbit's summaries for TPUs leave it off.
        tf.config.set_soft_device_placement(True)
    # TensorFlow frees a traced function the more slowly, the more of them there are.
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["by batch", "many at once"])
def each_way_of_scoring(request, monkeypatch):
    """The tests' splits are so short that they would all be scored batch by batch."""
    monkeypatch.setattr(
        multi_batch, "_MIN_BATCHES", 1 if request.param == "many at once" else math.inf
    )


@pytest.fixture
def launch(capsys):
    """Runs the command line in this process, on tests/toy.gin unless told otherwise."""

    def run(*bindings, expect=0, **flags):
        gin.clear_config()
        capsys.readouterr()
        code = main.run(flags_for(bindings, flags))
        result = Launched(code, *capsys.readouterr())
        assert code == expect, result
        return result

    return run


@pytest.fixture(scope="session")
def shared_runs():
    """By its bindings and flags, the folder of each run that `trained` has made, and its output."""
    return {}


@pytest.fixture
def trained(launch, shared_runs, tmp_path_factory):
    """Works like a first `launch`, but trains only once for all the tests that ask alike.

    Each gets a copy of the run, which it may resume or damage.
    """

    def copy(*bindings, model_dir="run", **flags):
        key = (bindings, *sorted(flags.items()))
        if key not in shared_runs:
            result = launch(*bindings, model_dir=model_dir, **flags)
            kept = shutil.copytree(model_dir, tmp_path_factory.mktemp("shared") / "run")
            shared_runs[key] = (kept, result)
            return result
        kept, result = shared_runs[key]
        shutil.copytree(kept, model_dir)
        return result

    return copy


@pytest.fixture
def spawn():
    """Starts launch.py as a real process."""
    started = []

    def start(*bindings, env=None, before=None, **flags):
        started.append(forked.Launch(flags_for(bindings, flags), env, before))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def object_store():
    with server.serving() as store:
        yield store


@pytest.fixture
def bucket(object_store, monkeypatch):
    """An empty bucket on loopback, with the environment that leads to it and to nothing else."""
    return object_store.new_bucket(monkeypatch)
