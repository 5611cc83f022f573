"""Every Python snippet and every `uncertainty-suite` command in the manual runs."""

import configparser
import re
import shlex
import sys
import types
from pathlib import Path

import pytest

from uncertainty_suite import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w+)(?: title=\"(.+?)\")?\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if FENCE.search(p.read_text())], ids=lambda p: p.name
)
def test_snippets_run(page, tmp_path, monkeypatch):
    """A page is one session in an empty folder. A block with a title is a file in that folder."""
    monkeypatch.chdir(tmp_path)
    session = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", session)
    for language, title, text in FENCE.findall(page.read_text()):
        if title:
            Path(title).write_text(text)
        elif language == "python":
            exec(compile(text, page.name, "exec"), vars(session))
        elif language == "bash":
            for line in text.replace("\\\n", " ").splitlines():
                words = shlex.split(line, comments=True)
                if words[:1] == ["uncertainty-suite"]:
                    stated = re.search(r"# exits with (\d+)", line)
                    assert cli.main(words[1:]) == (int(stated[1]) if stated else 0), line


def test_the_install_without_tensorflow_names_every_other_dependency():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    required = re.findall(r"^[\w-]+", setup["options"]["install_requires"], re.MULTILINE)
    listed = re.search(r"pip install jax (.*?)\npip", PAGES[0].read_text(), re.DOTALL)[1]
    assert {*re.findall(r"[\w-]+", listed), "tensorflow"} == set(required)
