"""Decides which evaluations of one split compete with each other."""

from controller.records.logs.metrics import Scoring

# What a row says of its evaluation: `Row.data` and `Row.scoring`.
_Description = tuple[str | None, Scoring | None]


class MeasureNames:
    """Gives one name to the evaluations that scored the same examples with the same code.

    Where that cannot be told, as across an upgrade, an evaluation competes with the one before it
    unless the data is known to differ. So `note` takes them in order.
    """

    def __init__(self) -> None:
        self._names: dict[_Description, str | None] = {}
        self._last: _Description | None = None

    def note(self, data: str | None, scoring: Scoring | None) -> str | None:
        """Returns the name of the next evaluation, or None if it says nothing of its data."""
        name = self.name_for(data, scoring)
        self._last = (data, scoring)
        self._names[self._last] = name
        return name

    def name_for(self, data: str | None, scoring: Scoring | None) -> str | None:
        """Returns the name that `note` would give, and changes nothing."""
        if (data, scoring) in self._names:
            return self._names[data, scoring]
        if scoring is None:
            return data
        last = self._last
        if last and self._names[last] and _competes_with(last, data, scoring):
            return self._names[last]
        return f"{scoring.examples} {scoring.code} {scoring.model_began_at}"


def _competes_with(last: _Description, data: str | None, scoring: Scoring) -> bool:
    last_data, last_scoring = last
    if last_scoring is None:
        return last_data == data and not scoring.model_began_at
    is_other_code = last_scoring.platform == scoring.platform and last_scoring.code != scoring.code
    return (
        last_scoring.examples == scoring.examples
        and last_scoring.model_began_at == scoring.model_began_at
        and not is_other_code
    )
