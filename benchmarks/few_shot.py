"""Compares the few-shot models with an untrained embedding and with raw pixels."""

import sys
import tempfile

from common import launch, rows

DATA = {"digits": None, "Fashion-MNIST": "/usr/share/datasets/fashion-mnist"}
RAW_PIXELS = ("FewShotSetup.embedding = @raw_pixels", "Experiment.train_steps = 1")


def scores(gin_file, *bindings):
    with tempfile.TemporaryDirectory() as folder:
        launch(gin_file, folder, "EvalHook.every_steps = None", *bindings)
        return [row["metrics"] for row in rows(folder, "validation")]


for name, data_dir in DATA.items():
    data = (f"DATA_DIR = {data_dir!r}", *sys.argv[1:])
    untrained, baseline = scores("few_shot_baseline.gin", *data)
    results = {
        "Raw pixels": scores("few_shot_baseline.gin", *data, *RAW_PIXELS)[0],
        "Untrained embedding": untrained,
        "Baseline": baseline,
        "Prototypical network": scores("few_shot_prototypical.gin", *data)[-1],
    }
    for model, metrics in results.items():
        cells = (
            f"{metrics[key]:.3f} ± {metrics[key + '_ci95']:.3f}"
            for key in ("accuracy", "finetuned_accuracy")
        )
        print(f"| {name} | {model} | {' | '.join(cells)} |", flush=True)
