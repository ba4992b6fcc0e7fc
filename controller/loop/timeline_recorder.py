"""Puts on record what a replay needs, and the steps that a trainer took back."""

import contextlib
import logging
from collections.abc import Iterator

from controller.loop.edits import Edits
from controller.loop.progress import Progress
from controller.records.config import Config
from controller.records.journal import Journal
from controller.records.timeline import Rates, Start, TimelineLog
from controller.runners.base import Trainer

_log = logging.getLogger("epicycle")


def start_of(
    trainer: Trainer,
    record: Journal,
    progress: Progress,
    config: Config | None,
    edits: Edits | None,
) -> Start | None:
    """Returns the timeline's entry for this launch, or None if there will be nothing to replay."""
    if progress.is_ending:
        return None
    conditions = trainer.conditions()
    if not conditions:
        return None
    text = config.text() if config and trainer.can_be_replayed else None
    return Start(
        step=progress.step,
        launch=record.launches[-1].number,
        config=text,
        conditions=conditions,
        inexact=trainer.inexact,
        warm_start=trainer.warm_start,
        changes=edits.describe() if edits else [],
        commit=edits.provenance.commit if edits else None,
    )


@contextlib.contextmanager
def recording_loop(trainer: Trainer, timeline: TimelineLog, progress: Progress) -> Iterator[None]:
    """Records the rates that an inner loop begins with, and afterwards its bad steps."""
    multiplier, variables = trainer.rates()
    timeline.note_rates(Rates(progress.step, multiplier, progress.rate_multiplier, variables))
    try:
        yield
    finally:
        for bad in trainer.bad_steps:
            timeline.append(bad)
            _log.warning("Step %s was taken back: %s", f"{bad.step:,}", bad.describe())
