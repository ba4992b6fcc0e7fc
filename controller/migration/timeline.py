"""Works out the timeline's starts for the launches of format 1, which kept no timeline.

Format 1 has each config that it launched with, in order, but not the steps of each.
"""

import itertools
import math
from collections.abc import Callable, Collection, Sequence

from controller.checkpoints import manifest
from controller.types import Json


def unrecorded_starts(
    directory: str,
    *,
    launches: Sequence[dict[str, Json]],
    recorded: Sequence[dict[str, Json]],
    read_configs: Callable[[], list[str | None]],
    settings_of: Callable[[str], object],
) -> list[dict[str, Json]]:
    """Returns the starts that came before the first recorded one, and that still stand.

    Args:
      launches: The launches in the journal.
      recorded: The starts in the timeline.
      read_configs: Returns the text of each config that the run has had, oldest first.
      settings_of: Returns those settings in a config's text that can shape the weights.
    """
    first_recorded = recorded[0]["launch"] if recorded else math.inf
    launches = [launch for launch in launches if launch["number"] < first_recorded]
    if not launches or (recorded and recorded[0]["step"] == 0):
        return []
    texts = _before(read_configs(), later={start["config"] for start in recorded})
    texts = _one_for_each_launch(texts, len(launches), settings_of)
    conditions = _conditions_by_launch(directory)
    starts = [
        {
            "step": launch["first_step"],
            "launch": launch["number"],
            "config": text,
            "conditions": conditions.get(launch["number"], {}),
        }
        for launch, text in zip(launches, texts, strict=True)
    ]
    # Nothing is left of a launch if a later one went back to its first step, or further.
    steps = [start["step"] for start in (*starts, *recorded[:1])]
    return [
        start
        for index, start in enumerate(starts)
        if start["step"] < min(steps[index + 1 :], default=math.inf)
    ]


def _before(texts: list[str | None], later: Collection[str | None]) -> list[str | None]:
    """Returns the configs before the first that a recorded launch had, and at least one."""
    return list(itertools.takewhile(lambda text: text not in later, texts)) or texts[:1]


def _one_for_each_launch(
    texts: list[str | None], num_launches: int, settings_of: Callable[[str], object]
) -> list[str | None]:
    """Returns the config of each launch, or None where that cannot be told."""
    first, *others = [settings_of(text or "") for text in texts]
    if all(settings == first for settings in others):
        return texts[:1] * num_launches
    if len(texts) == num_launches:
        return texts
    if num_launches == 1:
        return texts[-1:]
    unknown = [None] * (num_launches - 2)
    return [texts[0], *unknown, texts[-1]]


def _conditions_by_launch(directory: str) -> dict[int, dict[str, Json]]:
    """Returns what the checkpoints tell of the conditions that they were trained under."""
    checkpoints, _ = manifest.list_checkpoints(directory)
    conditions = {}
    for checkpoint in checkpoints:
        trainer_state = checkpoint.read_state().get("trainer") or {}
        conditions[checkpoint.launch] = {"XLA": trainer_state.get("xla") or "off"}
    return conditions
