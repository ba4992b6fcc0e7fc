"""Reads gin files and their includes, before anything slow is imported."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from controller.compat import gin_private
from controller.config import syntax
from controller.errors import ConfigError
from controller.support import checks, secrets
from controller.support.text import decode_text

_MAX_BYTES = 1 << 20
_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed from a wheel, and beside it in a checkout.
SHIPPED = next(
    path for path in (_PACKAGE / "shipped_gin", _PACKAGE.parent / "gin") if path.is_dir()
)

# A block of bindings, or a string of several lines.
_NEEDS_ITS_INDENTATION = re.compile(r"^\s*[\w./]+\s*:\s*(#.*)?$|'''|\"\"\"", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class SourceLine:
    """A line of a gin file or of a flag.

    Attributes:
      is_stored: Whether it is in a run's own config, which an earlier release may have written.
    """

    source: str
    line: int
    text: str
    is_stored: bool = False

    def __str__(self) -> str:
        return f"{self.source}:{self.line}"

    def error(self, message: str) -> ConfigError:
        """Returns an error that quotes this line, with no secret in it."""
        name, _, value = self.text.partition("=")
        quoted = self.text.strip()
        # The line may not parse, so its value is judged as text.
        if secrets.masked(name.strip(), value.strip(" '\"")) == secrets.MASK:
            quoted = f"{name.strip()} = {secrets.MASK}"
        headline = f"{self}: {secrets.scrubbed(message)}".rstrip()
        return ConfigError(f"{headline}\n    {secrets.scrubbed(quoted)[:200]}")


@dataclasses.dataclass(frozen=True)
class Binding:
    """The statement `scope/selector.parameter = value`, with its names as they were written."""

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
    """The imports and bindings of any number of files and strings, in order.

    Attributes:
      folders: The folders of the user's files. Modules beside those can be imported.
    """

    def __init__(self) -> None:
        self.imports: dict[str, SourceLine] = {}
        self.bindings: list[Binding] = []
        self.folders: list[str] = []
        self._including: list[Path] = []  # The files that are being read, outermost first.

    def add_file(self, name: str, included_at: SourceLine | None = None) -> None:
        """Adds one of the user's files or a shipped one, and all that it includes."""
        if self._including:
            search_path = [self._including[-1].parent, SHIPPED, Path()]
        else:
            search_path = [Path(), SHIPPED]
        path = _find(name, search_path, included_at)
        if included_at:
            self._refuse_cycle(path, included_at)
        folder = path.resolve().parent
        if not folder.is_relative_to(SHIPPED) and str(folder) not in self.folders:
            self.folders.append(str(folder))
        self._including.append(path)
        self.add_text(read_text(path), str(path))
        self._including.pop()

    def add_text(self, text: str, source: str, *, is_stored: bool = False) -> None:
        """Adds the statements in `text`. Messages say that they are from `source`."""
        text = re.sub(r"\r\n?", "\n", text)
        if not _NEEDS_ITS_INDENTATION.search(text):
            text = re.sub(r"(?m)^[^\S\n]+", "", text)  # Python's tokenizer rejects ragged indents.
        lines = text.split("\n")

        def place(line: int) -> SourceLine:
            line = min(line, len(lines))
            return SourceLine(source, line, lines[line - 1], is_stored)

        def error_at(line: int, message: str) -> ConfigError:
            return place(line).error(message)

        for statement in syntax.parse(text, error_at):
            self._add(statement, place(statement.location.line_num))

    def add_setting(self, name: str, value: object, place: SourceLine) -> None:
        """Adds a binding whose value has been parsed already."""
        scope, _, rest = name.rpartition("/")
        selector, _, parameter = rest.rpartition(".")
        self.bindings.append(Binding(scope, selector, parameter, value, place))

    def _refuse_cycle(self, path: Path, included_at: SourceLine) -> None:
        real_paths = [including.resolve() for including in self._including]
        if path.resolve() in real_paths:
            cycle = [*self._including[real_paths.index(path.resolve()) :], path]
            names = " -> ".join(file.name for file in cycle)
            raise included_at.error(f"These files include each other: {names}. Remove one include.")

    def _add(self, statement: gin_private.Statement, place: SourceLine) -> None:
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


def _find(name: str, folders: list[Path], included_at: SourceLine | None) -> Path:
    """Returns the first file of that name in the folders, or raises an error that lists them."""
    wanted = Path(os.path.expanduser(name))
    candidates = [folder / wanted for folder in folders]
    candidates.append(SHIPPED / name.removeprefix("gin/"))
    for candidate in candidates:
        if os.path.exists(candidate) and not os.path.isdir(candidate):
            return candidate
    parents = [candidate.parent for candidate in candidates]
    neighbours = [
        str(wanted.parent / path.name)
        for parent in filter(os.path.isdir, parents)
        for path in parent.iterdir()
        if path.suffix == ".gin"
    ]
    searched = dict.fromkeys(os.path.abspath(parent) for parent in parents[:-1])
    message = f"There is no gin file {name!r}. {checks.did_you_mean(name, neighbours)}".strip()
    message += f" Looked in {' and '.join(searched)}."
    raise included_at.error(message) if included_at else ConfigError(message)


def read_text(path: Path) -> str:
    """Returns a config file's text, and refuses a file that is plainly something else."""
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
