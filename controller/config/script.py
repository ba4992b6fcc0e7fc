"""Reads gin files and their includes, before anything slow is imported."""

import dataclasses
import os
import re
import tokenize
from pathlib import Path
from typing import Any

from controller.compat import gin_private
from controller.errors import ConfigError
from controller.support import checks, secrets
from controller.support.text import decode_text

_MAX_BYTES = 1 << 20
_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed from a wheel, and beside it in a checkout.
SHIPPED = next(
    path for path in (_PACKAGE / "shipped_gin", _PACKAGE.parent / "gin") if path.is_dir()
)

_PYTHON_SPELLINGS = {"true": "True", "false": "False", "none": "None", "null": "None"}
_NEEDS_ITS_INDENTATION = re.compile(r"^\s*[\w./]+\s*:\s*(#.*)?$|'''|\"\"\"", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class SourceLine:
    source: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.source}:{self.line}"

    def error(self, message: str) -> ConfigError:
        name, _, value = self.text.partition("=")
        line = self.text.strip()
        if secrets.masked(name.strip(), value.strip(" '\"")) == secrets.MASK:  # It may not parse.
            line = f"{name.strip()} = {secrets.MASK}"
        message, line = map(secrets.scrubbed, (message, line))
        return ConfigError(f"{self}: {message}".rstrip() + f"\n    {line[:200]}")


@dataclasses.dataclass(frozen=True)
class Binding:
    scope: str
    selector: str
    parameter: str  # Empty for a macro, which `scope` and `selector` then name.
    value: Any
    place: SourceLine

    @property
    def name(self) -> str:
        owner = "/".join(filter(None, [self.scope, self.selector]))
        return ".".join(filter(None, [owner, self.parameter]))


class Script:
    """The imports and bindings of any number of files and strings, in order."""

    def __init__(self) -> None:
        self.imports: dict[str, SourceLine] = {}
        self.bindings: list[Binding] = []
        self.folders: list[str] = []  # Of the user's files: modules beside them can be imported.
        self._including: list[Path] = []

    def add_file(self, name: str, included_at: SourceLine | None = None) -> None:
        beside = [self._including[-1].parent] if self._including else []
        path = _find(name, [*beside, SHIPPED, Path()] if beside else [Path(), SHIPPED], included_at)
        real_paths = [each.resolve() for each in self._including]
        if included_at and path.resolve() in real_paths:
            cycle = [*self._including[real_paths.index(path.resolve()) :], path]
            raise included_at.error(
                f"These files include each other: {' -> '.join(each.name for each in cycle)}. "
                "Remove one include."
            )
        folder = path.resolve().parent
        if not folder.is_relative_to(SHIPPED) and str(folder) not in self.folders:
            self.folders.append(str(folder))
        self._including.append(path)
        self.add_text(read_text(path), str(path))
        self._including.pop()

    def add_text(self, text: str, source: str) -> None:
        text = re.sub(r"\r\n?", "\n", text)
        if not _NEEDS_ITS_INDENTATION.search(text):
            text = re.sub(r"(?m)^[^\S\n]+", "", text)  # Python's tokenizer rejects ragged indents.
        lines = text.split("\n")

        def place(line: int) -> SourceLine:
            line = min(line, len(lines))
            return SourceLine(source, line, lines[line - 1])

        for statement in _parse(text, place):
            self._add(statement, place(statement.location.line_num))

    def add_setting(self, name: str, value: Any, place: SourceLine) -> None:
        scope, _, rest = name.rpartition("/")
        selector, _, parameter = rest.rpartition(".")
        self.bindings.append(Binding(scope, selector, parameter, value, place))

    def _add(self, statement: Any, place: SourceLine) -> None:
        if isinstance(statement, gin_private.IncludeStatement):
            self.add_file(statement.filename, place)
        elif isinstance(statement, gin_private.ImportStatement):
            if statement.module.startswith("__gin__"):
                raise place.error("Dynamic registration is not supported: use @gin.configurable.")
            self.imports.setdefault(statement.module, place)
        elif isinstance(statement, gin_private.BindingStatement):
            if "\N{REPLACEMENT CHARACTER}" in repr(statement.value):
                raise place.error("This value is not UTF-8. Save the file as UTF-8.")
            scope, selector, parameter, value, _ = statement
            self.bindings.append(Binding(scope, selector, parameter, value, place))


def _parse(text: str, place: Any) -> list[Any]:
    parsed: list[Any] = []
    try:
        parsed.extend(gin_private.statements(text + "\n"))
    except tokenize.TokenError as error:
        done = parsed[-1].location.line_num if parsed else 0
        rest = enumerate(text.split("\n")[done:], done + 1)
        line = next((n for n, each in rest if re.match(r"\s*[\w./]+\s*=", each)), done + 1)
        raise place(line).error("A bracket or a quote is not closed. Close it.") from error
    except SyntaxError as error:
        at = place(error.lineno or 1)
        raise at.error(_explain(at.text, error.msg)) from error
    except (TypeError, ValueError, RecursionError) as error:
        line = parsed[-1].location.line_num + 1 if parsed else 1
        raise place(line).error(f"Cannot read the statement here or next: {error}.") from error
    return parsed


def _explain(line: str, complaint: str) -> str:
    name, equals, value = (part.strip() for part in line.partition("#")[0].partition("="))
    if odd := re.search("[\u2018\u2019\u201c\u201d\u00a0\u200b\u2212\ufeff]", name + value):
        return f"Replace {odd[0]!a} with a plain quote, space or minus sign."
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


def _find(name: str, folders: list[Path], included_at: SourceLine | None) -> Path:
    wanted = Path(os.path.expanduser(name))
    candidates = [folder / wanted for folder in folders]
    candidates.append(SHIPPED / name.removeprefix("gin/"))
    for candidate in candidates:
        if os.path.exists(candidate) and not os.path.isdir(candidate):
            return candidate
    neighbours = [
        str(wanted.parent / each.name)
        for candidate in candidates
        if os.path.isdir(candidate.parent)
        for each in candidate.parent.iterdir()
        if each.suffix == ".gin"
    ]
    looked = " and ".join(dict.fromkeys(os.path.abspath(each.parent) for each in candidates[:-1]))
    message = f"There is no gin file {name!r}. {checks.did_you_mean(name, neighbours)}".strip()
    message += f" Looked in {looked}."
    raise included_at.error(message) if included_at else ConfigError(message)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > _MAX_BYTES:
        raise ConfigError(f"{path} is over 1 MiB. Is it a config? Keep data in files of its own.")
    text = decode_text(content)
    if "\0" in text:
        raise ConfigError(f"{path} is not a text file. Save it as UTF-8.")
    return text
