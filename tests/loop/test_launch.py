"""What a launch owns."""

import gc
import threading
import weakref

import gin
import pytest

import controller
from controller.compat.variables import tf_variable
from controller.loop.launch import Launch
from tests import toy


def test_the_time_limit_counts_from_when_the_launch_began():
    now = [100.0]
    launch = Launch(max_run_secs=30, clock=lambda: now[0])
    now[0] += 12
    assert launch.secs_left() == 18


def test_no_thread_outlasts_a_launch_that_fails():
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError), Launch() as launch:
        launch.enter_context(launch.stop.watching())
        launch.enter_context(launch.building())
        launch.executor("checkpoint").submit(int).result()
        started = set(threading.enumerate()) - before
        raise ZeroDivisionError
    assert {"watchdog", "checkpoint_0"} <= {thread.name for thread in started}
    assert not any(thread.is_alive() for thread in started)


def test_the_first_request_to_stop_gives_the_reason_and_each_one_hastens_it():
    launch, halts = Launch(), []
    launch.stop.on_request(lambda: halts.append(launch.stop.reason))
    assert not launch.stop.is_requested()
    launch.stop.stop_on(15)
    launch.stop.run_out_of_time()
    assert (halts, launch.stop.exit_code) == (["SIGTERM", "SIGTERM"], 143)


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_a_finished_launch_lets_go_of_the_models_variables(launch, library):
    weights = []

    @gin.configurable
    class Watch(controller.Hook):
        def on_end(self, state):
            weights.extend(weakref.ref(tf_variable(each).handle) for each in state.model.weights)

    launch(f"Toy.library = {library!r}", "Experiment.hooks = [@Watch()]")
    gc.collect()
    assert weights and not any(weight() is not None for weight in weights)
