"""Runs the manual: its named files are written out, and its commands run in order."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import gin
import pytest

from controller.cli import main
from controller.compat import gin_private
from controller.config import imports
from tests import forked
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
CADENCE = {"every_steps", "every_secs", "at_steps"}


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())


def commands(page):
    lines = (line for kind, text in blocks(page) if kind == "sh" for line in text.splitlines())
    return [shlex.split(line)[1:] for line in lines if line.startswith("python ")]


@pytest.fixture(autouse=True)
def without_the_tests_gin_names():
    registry = gin.config._REGISTRY
    hidden = {name: registry.pop(name) for name, _ in list(registry.items()) if "tests." in name}
    yield
    for name, configurable in hidden.items():
        registry[name] = configurable


@pytest.mark.launches
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda p: p.name)
def test_the_examples_run(page, capsys):
    names = []
    for _, text in blocks(page):
        if named := re.match(r"# (\w+\.(py|gin))\n", text):
            Path(named[1]).write_text(text)
            names.append(named[1])
    for program, *arguments in commands(page):
        gin.clear_config()
        if "--mode=sweep" in arguments:  # It forks, which this process no longer can.
            process = forked.Launch(arguments)
            assert process.wait() == 0, process.output()
            print(process.output())
        elif program == "launch.py":
            assert main.run(arguments) == 0, arguments
        else:
            runpy.run_path(program)
        assert capsys.readouterr().out, (program, arguments)
    used = " ".join([*map(" ".join, commands(page)), *(text for _, text in blocks(page))])
    for name in names:  # By a command, or by a gin file's import.
        assert used.count(name) > 1 or f"import {Path(name).stem}\n" in used, name


def test_the_manual_has_examples_and_links_and_lists_every_page():
    with_commands = {page.name for page in PAGES if commands(page)}
    with_files = {page.name for page in PAGES if re.search(r"```\w+\n# \w+\.", page.read_text())}
    assert {"tasks.md", "python.md"} <= with_files <= with_commands
    assert {target for target, _ in links(PAGES[0])} >= {f"docs/{page.name}" for page in PAGES[2:]}


def test_every_parameter_is_documented_with_its_default():
    for module in (*imports.FRAMEWORK_MODULES, *shipped_tasks()):
        __import__(module)
    actual = {}
    for name in gin_private.registered_names():
        for selector in gin_private.matching_selectors(name):
            if selector.startswith(("controller.", "tasks.")):
                for parameter, default in gin_private.parameters(selector)[0].items():
                    required = default is gin.REQUIRED or default is inspect.Parameter.empty
                    if parameter not in CADENCE:
                        actual[f"{name}.{parameter}"] = "required" if required else f"`{default!r}`"
    table = re.findall(
        r"(?m)^\| `(\w+\.\w+)` \| (.+?) \|", (ROOT / "docs/parameters.md").read_text()
    )
    assert dict(table) == actual


def shipped_tasks():
    return [f"tasks.{path.parent.name}" for path in (ROOT / "tasks").glob("*/__init__.py")]


def links(page):
    return re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())


@pytest.mark.parametrize("page", [page for page in PAGES if links(page)], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [
                re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings
            ]
