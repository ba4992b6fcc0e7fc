"""Parses the text of a gin file, and explains in plain words what does not parse."""

import re
import tokenize
from collections.abc import Callable

from controller.compat import gin_private
from controller.compat.gin_private import Statement
from controller.errors import ConfigError

_PYTHON_SPELLINGS = {"true": "True", "false": "False", "none": "None", "null": "None"}
# Word processors and web pages put these in place of quotes, spaces and minus signs.
_LOOKALIKES = re.compile("[\u2018\u2019\u201c\u201d\u00a0\u200b\u2212\ufeff]")


def parse(text: str, error_at: Callable[[int, str], ConfigError]) -> list[Statement]:
    """Returns the statements in the text.

    Args:
      error_at: Makes the error to raise, from a line's number and a message.
    """
    lines = text.split("\n")
    parsed: list[Statement] = []
    try:
        # The list keeps the statements from before an error, which show where that is.
        parsed.extend(gin_private.statements(text + "\n"))
    except tokenize.TokenError as error:
        number = _next_binding(lines, after=_last_line(parsed))
        raise error_at(number, "A bracket or a quote is not closed. Close it.") from error
    except SyntaxError as error:
        number = min(error.lineno or 1, len(lines))
        raise error_at(number, _explain(lines[number - 1], error.msg)) from error
    except (TypeError, ValueError, RecursionError) as error:
        message = f"Cannot read the statement here or next: {error}."
        raise error_at(_last_line(parsed) + 1, message) from error
    return parsed


def _last_line(parsed: list[Statement]) -> int:
    return parsed[-1].location.line_num if parsed else 0


def _next_binding(lines: list[str], after: int) -> int:
    """Returns the number of the next line that begins a binding, or else of the very next."""
    for number, line in enumerate(lines[after:], after + 1):
        if re.match(r"\s*[\w./]+\s*=", line):
            return number
    return after + 1


def _explain(line: str, complaint: str) -> str:
    """Returns advice for a line of which gin's parser has this complaint."""
    statement = line.partition("#")[0]
    name, equals, value = (part.strip() for part in statement.partition("="))
    if lookalike := _LOOKALIKES.search(name + value):
        return f"Replace {lookalike[0]!a} with a plain quote, space or minus sign."
    if not equals and re.fullmatch(r"include\s+[^'\"]+", name):
        return f"The path needs quotes: include {name.split(maxsplit=1)[1]!r}"
    if value.lower() in _PYTHON_SPELLINGS and value not in _PYTHON_SPELLINGS.values():
        return f"Write {_PYTHON_SPELLINGS[value.lower()]}, as in Python."
    if value.endswith(","):
        return "Remove the comma at the end."
    if re.fullmatch(r"[0-9]+([, ][0-9]+)+", value):
        return "Write a number as 10000, 10_000 or 0.5, and a list in brackets."
    if re.match(r"[0-9][0-9._e]*\s*[-+*/]", value):
        return "gin does no arithmetic: write the result, or quote it if it is text."
    if re.match(r"[^\W\d]|[/~]|\.\.?/", value):
        return f"Text needs quotes: {name} = {value!r}. A class or function needs @, a macro %."
    if "malformed node" in complaint:
        return "Text needs quotes. A class or function needs @, and a macro needs %."
    if equals and not value:
        return "The value is missing after '='."
    return f"Syntax error: {complaint.splitlines()[0]} A binding reads Name.parameter = value."
