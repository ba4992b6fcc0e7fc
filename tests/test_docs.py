"""Runs the manual: its named files are written out, and its commands run in order."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import gin
import pytest

from controller.cli import gin_imports, main
from controller.compat import gin_private
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda p: p.name)
def test_the_examples_run(page):
    for _, text in blocks(page):
        if named := re.match(r"# (\w+\.(py|gin))\n", text):
            Path(named[1]).write_text(text)
    for program, *arguments in commands(page):
        gin.clear_config()
        if program == "launch.py":
            assert main.run(arguments) == 0, arguments
        else:
            runpy.run_path(program)
    assert any(Path("runs").glob("*/ckpt-*.json")) or "--mode=plan" in arguments


def test_every_parameter_is_documented_with_its_default():
    for module in (*gin_imports.FRAMEWORK_MODULES, *shipped_tasks()):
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text())
            assert anchor in [
                re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings
            ]
