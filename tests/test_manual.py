"""The manual's examples run, its links resolve, and its lists are whole.

docs/contributing.md says what an example may assume, and how one is marked as not run.
"""

import ast
import contextlib
import importlib
import pkgutil
import re
import shlex
import shutil
import string
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import dask
import pytest
from serving import serving
from typer.main import get_command
from typer.testing import CliRunner

import hybridsched as hs
from hybridsched import apps
from hybridsched.cli.commands import app
from hybridsched.interop import backend

REPOSITORY = Path(__file__).parents[1]
DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.glob("*.md"))]
OPTIONAL = {"jax", "quimb", "torch"}
LOCAL_SERVICE = "http://127.0.0.1:8787"
MOST_NOT_RUN = 14

FENCED = re.compile(r"^(?:<!-- not run: (.+) -->\n+)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
CAPTURED = re.compile(r"(\w+)=\$\((.*)\)(?:\s+#.*)?")


class Example(NamedTuple):
    language: str
    text: str
    line: int
    why_not_run: str | None


def examples_of(page):
    text = page.read_text("utf-8")
    return [
        Example(each[2], each[3], text.count("\n", 0, each.start(3)) + 1, each[1])
        for each in FENCED.finditer(text)
        if each[2] in ("python", "sh")
    ]


def name_of(page):
    return page.relative_to(REPOSITORY).as_posix()


class Reader:
    """Follows one page from top to bottom."""

    def __init__(self, page):
        self.page, self.skipped = page, []
        self._names, self._variables, self._unmade = {"__name__": "manual"}, {}, set()

    def python(self, text, line):
        """Of an example that lacks a package, only the other imports run."""
        tree = ast.parse("\n" * (line - 1) + text, self.page)
        modules, bound = modules_of(tree), names_bound_by(tree)
        if missing := [x for x in sorted(modules & OPTIONAL) if not find_spec(x)]:
            self.skipped.append(f"line {line} needs {', '.join(missing)}, of the extra `interop`")
            self._unmade |= bound
            tree.body = [x for x in tree.body if is_import(x) and not modules_of(x) & {*missing}]
        try:
            exec(compile(tree, self.page, "exec"), self._names)
        except NameError as error:
            if error.name not in self._unmade:
                raise
            self.skipped.append(f"line {line} needs `{error.name}` of a skipped example")
            self._unmade |= bound

    def sh(self, text, line):
        """Commands run in this process, since each new one would spend a second on imports."""
        for number, command in enumerate(text.splitlines(), line):
            captured = CAPTURED.fullmatch(command)
            words = shlex.split(captured[2] if captured else command, comments=True)
            said = self._command(words, f"{name_of(self.page)}:{number}")
            if captured:
                self._variables[captured[1]] = said.strip()

    def close(self):
        """A cluster that a failure left open would get the lazy arrays of later tests."""
        for value in self._names.values():
            if isinstance(value, hs.Cluster):
                value.close()

    def _command(self, words, place):
        if words[0] not in ("hybridsched", "curl"):
            pytest.fail(f"{place}: only hybridsched and curl can run here; mark it as not run")
        program, *arguments = [string.Template(x).substitute(self._variables) for x in words]
        if program == "hybridsched":
            done = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert done.exit_code == 0, f"{place}: {done.output}"
            return done.stdout
        if not shutil.which(program):
            self.skipped.append(f"{place} needs {program}")
            return ""
        return subprocess.check_output([program, "--fail", "--noproxy", "*", *arguments], text=True)


def is_import(node):
    return isinstance(node, ast.Import | ast.ImportFrom)


def modules_of(tree):
    return {
        (getattr(node, "module", None) or alias.name).partition(".")[0]
        for node in filter(is_import, ast.walk(tree))
        for alias in node.names
    }


def names_bound_by(tree):
    bound = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            bound.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            bound.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound.add(node.id)
    return bound


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """The current folder has a clone's data. What `adopt` does to the process is undone."""
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    shutil.copytree(REPOSITORY / "tests/data", tmp_path / "tests/data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(backend, "_defaults", dict(backend._defaults))
    yield tmp_path
    if quimb := sys.modules.get("quimb.tensor"):
        quimb.set_contract_backend(None)
        quimb.set_tensor_linop_backend(None)


def runnable(page):
    return [each for each in examples_of(page) if not each.why_not_run]


@pytest.mark.parametrize("page", [*filter(runnable, PAGES)], ids=name_of)
def test_examples_run(page, clone, monkeypatch, one_thread):
    examples, reader, url = runnable(page), Reader(page), LOCAL_SERVICE
    with contextlib.ExitStack() as stack:
        if any(LOCAL_SERVICE in each.text for each in examples):
            url = stack.enter_context(serving(clone, "--cpu-workers", "1", "--gpus", "0")).url
            stack.enter_context(dask.config.set({"hybridsched.client.url": url}))
        stack.callback(reader.close)
        for each in examples:
            getattr(reader, each.language)(each.text.replace(LOCAL_SERVICE, url), each.line)
    if reader.skipped:
        pytest.skip(f"{name_of(page)}: {'; '.join(reader.skipped)}. The other examples ran.")


def test_few_examples_are_not_run_and_those_name_real_commands_and_options():
    marked = [each for page in PAGES for each in examples_of(page) if each.why_not_run]
    assert len(marked) <= MOST_NOT_RUN
    commands = get_command(app).commands
    for each in marked:
        if each.language == "python":
            ast.parse(each.text)
        for name, rest in re.findall(
            r"(?:^|bin/|--rm )hybridsched (\w+)([^#\n]*)", each.text, re.M
        ):
            known = {option for parameter in commands[name].params for option in parameter.opts}
            assert set(re.findall(r"--[\w-]+", rest)) <= known


def prose_of(page):
    return FENCED.sub("", page.read_text("utf-8"))


def links_of(page):
    return re.findall(r"\]\((?!\w+:)([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))


def anchors_of(page):
    """As GitHub makes them."""
    anchors = []
    for heading in re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE):
        anchor = first = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in anchors:
            anchor = f"{first}-{(repeats := repeats + 1)}"
        anchors.append(anchor)
    return anchors


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    broken = []
    for link in links_of(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken


def test_the_index_has_every_page():
    index = DOCS / "README.md"
    assert {page.name for page in PAGES[1:] if page != index} <= set(links_of(index))


def listed_under(heading):
    """The names that start a linked row of the reference's section."""
    sections = prose_of(DOCS / "reference.md").split("\n## ")
    [section] = [each for each in sections if each.startswith(f"{heading}\n")]
    return set(re.findall(r"^\| \[`(\w+)`\]\(", section, re.MULTILINE))


@pytest.mark.parametrize(
    "module",
    [
        "hybridsched",
        "hybridsched.linalg",
        *(each.name for each in pkgutil.iter_modules(apps.__path__, "hybridsched.apps.")),
    ],
)
def test_the_reference_has_exactly_the_public_names(module):
    assert listed_under(f"`{module}`") == set(importlib.import_module(module).__all__)


def test_the_reference_has_exactly_the_commands():
    assert listed_under("Commands") == set(get_command(app).commands)


def test_the_page_of_limits_links_to_every_other_list_of_them():
    page = DOCS / "formats-and-limits.md"
    lists = {f"{x.name}#limits" for x in PAGES[1:] if x != page and "limits" in anchors_of(x)}
    assert lists and lists <= set(links_of(page))
