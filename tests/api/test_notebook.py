"""A notebook's cells, in a real kernel."""

import os
import sys
from pathlib import Path

import jupyter_client.manager
import keras
import numpy as np
import pytest

TASK = """
import gin, keras, numpy as np, controller

@gin.configurable
class Line(controller.Task):
    def build_model(self):
        return keras.Sequential([keras.layers.Dense(1)])

    def build_inputs(self, split, context):
        x = np.linspace(-1, 1, 64)[:, None]
        return controller.data.from_arrays(x, 3 * x + 1)

    def build_losses(self, labels, outputs):
        return (labels - outputs) ** 2

solver = controller.Solver(learning_policy="constant", base_learning_rate=0.02)
"""


@pytest.fixture
def run_cell(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").resolve()))
    manager, client = jupyter_client.manager.start_new_kernel(startup_timeout=240)

    def run(code, interrupt_at=None):
        """Returns the error's name, or None, and all that the cell showed."""
        shown, presses = [], [2]

        def note(message):
            content = message["content"]
            shown.append(str(content.get("data") or content.get("text") or content.get("evalue")))
            while interrupt_at and interrupt_at in shown[-1] and presses[0]:
                presses[0] -= 1
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=note, timeout=240)
        return reply["content"].get("ename"), "\n".join(shown)

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.launches
def test_it_trains_is_interrupted_resumes_plots_and_saves_a_keras_file(run_cell):
    for _ in range(2):
        error, shown = run_cell(TASK)
        assert error is None, shown
    train = "controller.train(controller.Experiment(task=Line(), solver=solver, {}), 'run')"
    error, shown = run_cell(train.format("train_steps=10**9"), interrupt_at="validation/loss")
    assert error == "KeyboardInterrupt" and "<progress value=" in shown, shown

    error, shown = run_cell("stopped = controller.Run('run'); stopped.status")
    assert "interrupted" in shown
    error, shown = run_cell(f"run = {train.format('train_steps=stopped.step + 2000')}; run")
    assert "Resuming from" in shown and "Complete at step" in shown and "<polyline" in shown, shown

    error, shown = run_cell("run.history('validation')['loss'].plot();")
    assert "image/png" in shown, shown
    error, shown = run_cell("run.load_model('best').save('best.keras')")
    assert error is None, shown
    np.testing.assert_allclose(keras.models.load_model("best.keras")(np.ones((1, 1))), 4, atol=0.05)
