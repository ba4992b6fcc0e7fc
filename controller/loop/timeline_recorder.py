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
    if progress.is_ending or not (conditions := trainer.conditions()):
        return None
    text = config.text() if config and trainer.can_be_replayed else None
    launch = record.launches[-1].number
    return Start(
        step=progress.step,
        launch=launch,
        config=text,
        conditions=conditions,
        inexact=trainer.inexact,
        warm_start=trainer.warm_start,
        changes=edits.describe() if edits else [],
        commit=edits.provenance.commit if edits else None,
    )


@contextlib.contextmanager
def recording_loop(trainer: Trainer, timeline: TimelineLog, progress: Progress) -> Iterator[None]:
    multiplier, variables = trainer.rates()
    timeline.note_rates(Rates(progress.step, multiplier, progress.rate_multiplier, variables))
    try:
        yield
    finally:
        for bad in trainer.bad_steps:
            timeline.append(bad)
            _log.warning("Step %s was taken back: %s", f"{bad.step:,}", bad.describe())
