"""Reads the config.gin of formats 1 and 2, and finds the code that it imports."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from controller.migration import names


def with_todays_imports(text: str) -> str:
    """Returns the config with the imports of moved modules replaced. No line changes its number."""
    return re.sub(r"(?m)(?<=^import )[\w.]+", lambda match: names.module_today(match[0]), text)


def looks_cut_short(text: str) -> bool:
    """Judges a config.gin of format 1, which has no copy to be compared with.

    Losing whole lines of defaults does no harm.
    """
    return not ("# Defaults used" in text and text.endswith("\n"))


def guess_where_made(directory: str, import_folders: Sequence[str]) -> list[str]:
    """Returns where a run may have been before it was moved, which formats 1 and 2 do not say.

    Most runs are within their project, and the last import folder was the working directory.
    """
    if not import_folders or any(map(Path(directory).is_relative_to, import_folders)):
        return []
    working_directory = import_folders[-1]
    return [
        os.path.join(working_directory, os.path.relpath(directory, project))
        for project in Path(directory).parents
    ]
