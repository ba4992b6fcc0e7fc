"""Imports the modules that gin files name, and finds the one that a name is missing from."""

import contextlib
import gc
import importlib
import importlib.machinery
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from controller.config.script import SourceLine
from controller.migration import names
from controller.support import checks, garbage, native_logs

_OUR_ROOT = Path(__file__).resolve().parents[2]
# Importing these registers all of our configurables, so that a gin file need import none.
FRAMEWORK_MODULES = (
    "controller.experiment",
    "controller.hooks.action",
    "controller.hooks.mlflow",
    "controller.hooks.profile",
    "controller.interop.garden",
    "controller.keras_fit.keras_task",
    "controller.sweeps.settings",
)

_searched: set[str] = set()  # The folders of the experiments that this process has loaded.


def import_tensorflow(*, show_logs: bool) -> None:
    """Imports TensorFlow and Orbit, quietly unless the user wants to see their logs."""
    if "tensorflow" in sys.modules:
        return
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if not show_logs:
        os.environ.setdefault(native_logs.LEVEL_VARIABLE, "3")
        # Model Garden trips TensorFlow's deprecation notices, which a user can do nothing about.
        logging.getLogger("tensorflow").addFilter(
            lambda record: "Instructions for updating" not in str(record.msg)
        )
    # The import makes a great many objects that last, which every full collection would walk.
    with garbage.collection_paused():
        with contextlib.nullcontext() if show_logs else native_logs.held_back():
            importlib.import_module("orbit")
        gc.freeze()


def import_shared() -> None:
    """Does the slow imports for a process that is to be forked.

    It leaves out the user's modules, which might start threads that would hang the fork.
    """
    for module in (*FRAMEWORK_MODULES, "sklearn.datasets"):
        importlib.import_module(module)


def import_all(imports: Mapping[str, SourceLine], folders: Sequence[str]) -> None:
    """Imports our modules, and then a script's, with `folders` at the front of `sys.path`."""
    # Ours first, so that a user's `random.py` or `data.py` cannot stand in for what we import.
    for module in FRAMEWORK_MODULES:
        importlib.import_module(module)
    sys.path[:] = [*folders, *(folder for folder in sys.path if folder not in folders)]
    importlib.invalidate_caches()
    for module, place in imports.items():
        _require_no_namesake(module.partition(".")[0], folders, place)
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # The module is there, and its own import failed.
            raise place.error(_why_not_found(module, folders)) from error
    _searched.update(folders)


def _require_no_namesake(name: str, folders: Sequence[str], place: SourceLine) -> None:
    """Raises if Python would hand this experiment the module that an earlier one imported."""
    loaded = getattr(sys.modules.get(name), "__file__", None)
    wanted = getattr(importlib.machinery.PathFinder.find_spec(name, folders), "origin", None)
    if not (loaded and wanted):
        return
    # A module is in its folder itself, and a package's __init__.py is one level further down.
    is_an_earlier_ones = any(str(parent) in _searched for parent in Path(loaded).parents[:2])
    if is_an_earlier_ones and Path(loaded).resolve() != Path(wanted).resolve():
        raise place.error(f"{loaded} is already imported, and hides {wanted}. Rename one.")


def module_defining(selector: str, folders: Sequence[str]) -> str | None:
    """Returns a module of the user's, or a shipped one, whose text defines that name."""
    owner, _, name = selector.rpartition(".")
    if "keras.optimizers" in owner:
        return "controller.solver.keras_names"
    definition = re.compile(rf"^(class|def) {re.escape(name)}\b", re.MULTILINE)
    for module, path in _modules(folders):
        if definition.search(path.read_text(errors="replace")):
            return module
    return None


def _why_not_found(module: str, folders: Sequence[str]) -> str:
    if names.module_today(module) != module:
        return f"{module} has moved. Remove this line: Epicycle imports its own modules."
    theirs = getattr(sys.modules.get("tasks"), "__file__", None)
    is_ours = module in dict(_modules([]))
    if is_ours and theirs and not Path(theirs).resolve().is_relative_to(_OUR_ROOT / "tasks"):
        return (
            f"This experiment needs Epicycle's `tasks` package, which {theirs} hides. "
            "Rename yours, or launch from another directory."
        )
    suggestion = checks.did_you_mean(module.removesuffix(".py"), dict(_modules(folders)))
    return f"There is no module {module!r} in {', '.join(folders)} or installed. {suggestion}"


def _modules(folders: Sequence[str]) -> Iterator[tuple[str, Path]]:
    """Yields the name and the file of each module in the folders, and of each shipped task's."""
    roots = [(Path(folder), Path(folder).glob("*.py")) for folder in folders]
    roots.append((_OUR_ROOT, (_OUR_ROOT / "tasks").rglob("*.py")))
    for root, paths in roots:
        for path in sorted(filter(Path.is_file, paths)):
            module = ".".join(path.relative_to(root).with_suffix("").parts)
            yield module.removesuffix(".__init__"), path
