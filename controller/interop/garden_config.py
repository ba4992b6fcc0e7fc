"""Builds a Model Garden experiment's config, with nothing in it that would be fetched unasked."""

import fnmatch
import importlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
import yaml

from controller.errors import ConfigError
from controller.support import checks, files
from controller.support.text import decode_text

# Garden's `ExperimentConfig`, whose fields differ from one experiment to the next.
GardenConfig: TypeAlias = Any

_REMOTE = ("gs://", "http://", "https://")
# These are the errors that Garden raises for a config that it cannot use.
_COMPLAINTS = (KeyError, ValueError, TypeError, AttributeError, yaml.YAMLError, tf.errors.OpError)


def default_config(experiment: str) -> GardenConfig:
    """Returns a registered experiment's config, without its remote data and TPU settings."""
    # These take several seconds to import, and register every experiment.
    importlib.import_module("official.common.registry_imports")
    from official.core import exp_factory

    try:
        config = exp_factory.get_exp_config(checks.text("GardenTask.experiment", experiment))
    except LookupError as error:
        raise ConfigError(
            f"Model Garden has no experiment {experiment!r}. One from official.projects needs an "
            "import line for its configs.",
            setting="GardenTask.experiment",
        ) from error
    config.override(_without_others_data(config.as_dict()))
    for data in (config.task.train_data, config.task.validation_data):
        if data.get("dtype"):
            data.dtype = "float32"  # Some default to a TPU's bfloat16.
    config.task.validation_data.drop_remainder = False
    return config


def override(config: GardenConfig, setting: str, changes: Mapping[str, Any] | str | None) -> None:
    """Applies a nested dict, or text as for Garden's --params_override: 'a.b=1,c.d=2' or YAML."""
    from official.modeling import hyperparams

    try:
        hyperparams.override_params_dict(config, changes, is_strict=True)
    except _COMPLAINTS as error:
        raise ConfigError(f"Cannot apply {setting}: {error}", setting=setting) from error


def validate(config: GardenConfig) -> None:
    """Runs Garden's own checks, and raises a `ConfigError` if they fail."""
    try:
        config.validate()
    except _COMPLAINTS as error:
        raise ConfigError(f"Model Garden rejects the config: {error}") from error


def override_from_files(config: GardenConfig, paths: Sequence[str]) -> None:
    """Applies YAML files in order, as Garden's --config_file does."""
    for path in checks.as_list(paths):
        found = files.resolve(checks.text("GardenTask.config_files", path))
        if not files.exists(found):
            raise ConfigError(f"There is no file {found}.", setting="GardenTask.config_files")
        text = decode_text(files.read(found))
        try:
            changes = yaml.load(text, _Loader)
        except yaml.YAMLError as error:
            raise ConfigError(f"Cannot read {found}: {error}") from error
        override(config, "GardenTask.config_files", changes)


def point_at(config: GardenConfig, data_dir: str, patterns: Mapping[str, str]) -> None:
    """Sets each split's input path to the files in `data_dir` that match its pattern.

    Some tasks read these paths from the config. A split may be absent until it is read.
    """
    for split, pattern in patterns.items():
        paths = _matching(data_dir, pattern)
        path = paths if len(paths) > 1 else "".join(paths)  # One path, or none, is plain text.
        changes = {"input_path": path, "tfds_name": "", "tfds_split": ""}
        config.task.get(f"{split}_data").override(changes, is_strict=False)


def find_annotations(config: GardenConfig, data_dir: str) -> None:
    """Looks in `data_dir` for the experiment's default annotation file, if that is missing.

    Without one, Garden takes the truth from the records.
    """
    default = config.task.annotation_file
    if not files.exists(default):
        beside = os.path.join(files.resolve(data_dir), os.path.basename(default))
        config.task.annotation_file = beside if files.exists(beside) else ""


def require_files(data_dir: str, pattern: str) -> None:
    """Refuses a folder in which no file matches the pattern."""
    if not _matching(data_dir, pattern):
        message = f"There is no file {pattern} in {files.resolve(data_dir)}."
        raise ConfigError(message, setting="GardenTask.data_dir")


def _matching(data_dir: str, pattern: str) -> list[str]:
    folder = files.resolve(checks.text("GardenTask.data_dir", data_dir))
    if any(character in folder for character in ",*?"):
        raise ConfigError(
            f"Model Garden cannot read from {folder}: it splits paths at commas, and expands * "
            "and ?. Rename the folder.",
            setting="GardenTask.data_dir",
        )
    names = fnmatch.filter(files.list_names(folder), pattern) if files.is_directory(folder) else []
    return [os.path.join(folder, name) for name in sorted(names)]


class _Loader(yaml.SafeLoader):
    """Reads what Garden's own files hold beyond plain YAML: tuples, and floats such as 1e-4."""


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_sequence)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9][0-9_.]*[eE][-+]?[0-9]+$"), "-+0123456789"
)


def _without_others_data(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns overrides that clear remote paths, and names for TensorFlow Datasets to look up."""
    cleared: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            if inner := _without_others_data(value):
                cleared[key] = inner
        elif value and isinstance(value, str) and (value.startswith(_REMOTE) or "tfds_" in key):
            cleared[key] = ""
    return cleared
