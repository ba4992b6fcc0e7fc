"""Imports the modules that gin files name, and finds the one that a name is missing from."""

import importlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import controller
from controller.cli.gin_files import Place
from controller.support import checks

_OUR_ROOT = Path(controller.__file__).resolve().parent.parent
FRAMEWORK_MODULES = (
    "controller.experiment",
    "controller.hooks.action",
    "controller.hooks.profile",
    "controller.interop.garden",
)


def import_all(imports: Mapping[str, Place], folders: Sequence[str]) -> None:
    # Ours first, so that a user's `random.py` or `data.py` cannot stand in for what we import.
    for module in FRAMEWORK_MODULES:
        importlib.import_module(module)
    sys.path[:0] = folders
    importlib.invalidate_caches()
    for module, place in imports.items():
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # The module is there, and its own import failed.
            raise place.error(_why_not_found(module, folders)) from error


def module_defining(selector: str, folders: Sequence[str]) -> str | None:
    owner, _, name = selector.rpartition(".")
    if "keras.optimizers" in owner:
        return "controller.solver.keras_names"
    definition = re.compile(rf"^(class|def) {re.escape(name)}\b", re.MULTILINE)
    for module, path in _modules(folders):
        if definition.search(path.read_text(errors="replace")):
            return module
    return None


def _why_not_found(module: str, folders: Sequence[str]) -> str:
    theirs = getattr(sys.modules.get("tasks"), "__file__", None)
    is_ours = module in dict(_modules([]))
    if is_ours and theirs and not Path(theirs).resolve().is_relative_to(_OUR_ROOT / "tasks"):
        return (
            f"This experiment needs Epicycle's `tasks` package, which {theirs} hides. "
            "Rename yours, or launch from another directory."
        )
    near = checks.did_you_mean(module.removesuffix(".py"), dict(_modules(folders)))
    return f"There is no module {module!r} in {', '.join(folders)} or installed. {near}"


def _modules(folders: Sequence[str]) -> Iterator[tuple[str, Path]]:
    roots = [(Path(folder), Path(folder).glob("*.py")) for folder in folders]
    roots.append((_OUR_ROOT, (_OUR_ROOT / "tasks").rglob("*.py")))
    for root, paths in roots:
        for path in sorted(filter(Path.is_file, paths)):
            module = ".".join(path.relative_to(root).with_suffix("").parts)
            yield module.removesuffix(".__init__"), path
