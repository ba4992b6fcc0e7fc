"""Reads the steps that `inspect` is asked for, and hands its report to a Python program."""

import logging
import re
from typing import TYPE_CHECKING

from controller.display import inspection, notebook
from controller.display.console import printing_messages
from controller.errors import ConfigError
from controller.support import checks
from controller.types import Json

if TYPE_CHECKING:
    import pandas as pd

_log = logging.getLogger("epicycle")


def parse_steps(checkpoint: str | None) -> tuple[int | None, int | None]:
    """Returns the first and the last step that `--checkpoint` names, as in "150" or "100-150"."""
    if checkpoint is None:
        return None, None
    match = re.fullmatch("(?:ckpt-)?([0-9]+)(?:[-:]([0-9]+))?", checkpoint)
    if not match:
        raise checks.reject("--checkpoint", checkpoint, "a step, or a range such as 100-150")
    return int(match[1]), int(match[2] or match[1])


def checked_steps(first: object, last: object) -> tuple[int | None, int | None]:
    """Returns the first and the last step, either of which may be None."""
    first = checks.optional_integer("The first step to inspect", first)
    last = checks.optional_integer("The last step to inspect", last)
    if first and last and first > last:
        raise ConfigError(f"The first step to inspect, {first:,}, is after the last, {last:,}.")
    return first, last


def show_findings(report: dict[str, Json]) -> None:
    """Prints the findings. In a notebook it draws the plots too."""
    if notebook.is_running():
        from IPython import display

        display.display(display.HTML(inspection.render_html(report)))
        return
    with printing_messages():
        _log.info("%s", inspection.render_findings(report))


def as_frame(report: dict[str, Json]) -> "pd.DataFrame":
    """Returns the figures by step and layer, with the rest of the report in `attrs`."""
    import pandas as pd

    frame = pd.DataFrame(report["figures"]).set_index(["step", "layer"])
    frame.attrs = {name: value for name, value in report.items() if name != "figures"}
    return frame
