"""Run a page of the manual as its reader would. The tests and `make pictures` both use this."""

import contextlib
import re
import shlex
import sys
import types
from pathlib import Path

from uncertainty_suite import cli

ROOT = Path(__file__).parent.parent
TUTORIALS = ROOT / "docs" / "tutorials"
FENCE = re.compile(r"^```(\w+)(?: title=\"(.+?)\")?\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_page(page, folder):
    """Run a page's snippets in order, as one script in `folder`, and return that script's module.

    A block with a title is written to a file of that name. Of a shell block, only the
    `uncertainty-suite` commands are run.
    """
    script, main = types.ModuleType("__main__"), sys.modules["__main__"]
    sys.modules["__main__"] = script
    try:
        with contextlib.chdir(folder):
            for language, title, text in FENCE.findall(page.read_text()):
                if title:
                    Path(title).write_text(text)
                elif language == "python":
                    exec(compile(text, page.name, "exec"), vars(script))
                elif language == "bash":
                    run_commands(text)
    finally:
        sys.modules["__main__"] = main
    return script


def run_commands(text):
    for line in text.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["uncertainty-suite"]:
            stated = re.search(r"# exits with (\d+)", line)
            assert cli.main(words[1:]) == (int(stated[1]) if stated else 0), line


def picture_sources(page, folder):
    """Map each picture that a tutorial shows to the image or web page that its code wrote."""
    sources = {}
    for name in re.findall(r"\]\((pictures/.+?)\)", page.read_text()):
        picture = page.parent / name
        written = [Path(folder, picture.stem + suffix) for suffix in (".png", ".html")]
        found = [path for path in written if path.exists()]
        assert found, f"{page.name} shows {name}, but its code writes nothing of that name"
        sources[picture] = found[0]
    return sources
