"""Every Python snippet and every `uncertainty-suite` command in the manual runs."""

import configparser
import re

import pytest

from .snippets import FENCE, ROOT, run_page

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if FENCE.search(p.read_text())], ids=lambda p: p.name
)
def test_snippets_run(page, tmp_path):
    run_page(page, tmp_path)


def test_the_install_without_tensorflow_names_every_other_dependency():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    required = re.findall(r"^[\w-]+", setup["options"]["install_requires"], re.MULTILINE)
    listed = re.search(r"pip install jax (.*?)\npip", PAGES[0].read_text(), re.DOTALL)[1]
    assert {*re.findall(r"[\w-]+", listed), "tensorflow"} == set(required)
