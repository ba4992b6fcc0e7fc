"""Scores gin/tabular.gin beside scikit-learn's models, on the same rows."""

import tempfile

import numpy as np
import pandas as pd
from sklearn import datasets, ensemble, linear_model, metrics, pipeline, preprocessing

import controller


def compare(name, bindings, folder):
    experiment = controller.load_experiment("tabular.gin", bindings)
    ours = controller.train(experiment, f"{folder}/{name}").test_scores
    table = experiment.task.table
    features, labels = pd.DataFrame(table.features), table.labels
    train, test = table.rows("train"), table.rows("test")
    if table.class_names:
        linear = linear_model.LogisticRegression(max_iter=1000)
        boosted = ensemble.HistGradientBoostingClassifier(random_state=0)
        found = {"Epicycle": f"{ours['test/accuracy']:.3f} / {ours['test/loss']:.3f}"}
    else:
        linear, boosted = (
            linear_model.Ridge(),
            ensemble.HistGradientBoostingRegressor(random_state=0),
        )
        found = {"Epicycle": f"{ours['test/rmse']:.1f}"}
    for model in (linear, boosted):
        fitted = pipeline.make_pipeline(preprocessing.StandardScaler(), model)
        guesses = fitted.fit(features[train], labels[train]).predict(features[test])
        score = f"{metrics.root_mean_squared_error(labels[test], guesses):.1f}"
        if table.class_names:
            loss = metrics.log_loss(labels[test], fitted.predict_proba(features[test]))
            score = f"{np.mean(guesses == labels[test]):.3f} / {loss:.3f}"
        found[type(model).__name__] = score
    return f"{name}, {test.sum()} test rows: {found}"


with tempfile.TemporaryDirectory() as folder:
    results = [compare("breast_cancer", [], folder)]
    for name in ("digits", "diabetes"):
        getattr(datasets, f"load_{name}")(as_frame=True).frame.to_csv(
            path := f"{folder}/{name}.csv"
        )
        results.append(compare(name, [f"DATA_FILE = {path!r}", "TARGET = 'target'"], folder))
print(*results, sep="\n")
