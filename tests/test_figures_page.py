"""benchmarks/figures.py rewrites its own blocks of the page of figures, and nothing else."""

import importlib
import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def figures(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("figures")
    monkeypatch.setattr(module, "SCRATCH", tmp_path)
    monkeypatch.setattr(module, "machine", lambda: "an abacus")
    return module


@pytest.fixture
def files(figures, tmp_path):
    """Copies of the page and of README, with nothing between their markers."""
    copies = [Path(shutil.copy(file, tmp_path)) for file in (figures.PAGE, figures.README)]
    for file in copies:
        file.write_text(without_blocks(file), "utf-8")
    return copies


def without_blocks(file):
    blocks = re.compile(r"(<!-- begin \S+ -->\n).*?(<!-- end )", re.DOTALL)
    return blocks.sub(r"\1\2", file.read_text("utf-8"))


def test_the_page_has_one_block_for_each_section(figures):
    names = re.findall(
        r"<!-- begin (\S+) -->\s.*?<!-- end \1 -->", without_blocks(figures.PAGE), re.S
    )
    assert sorted(names) == sorted(["summary", *figures.SECTIONS])


def test_a_rerun_renews_its_own_rows_and_a_failure_stops_no_other(
    figures, files, monkeypatch, capsys
):
    harness, (page, readme) = figures.harness, files
    prose = [without_blocks(file) for file in files]
    speeds = {
        "sampling": [("Draw", "a", "Old", 6, 2, 2), ("Draw", "b", "Old", 3, 2, 2)],
        "tuning": [("Tune", "c", "Other", 5000, 1, 50), ("Tune", "d", "Other", 1, 1, None)],
    }

    def measure(section):
        if section not in speeds:
            raise RuntimeError("it crashed")
        capsys.readouterr()
        print("Epoch 1/3")
        harness.print_speeds([harness.Speed(*fields) for fields in speeds[section]])
        return capsys.readouterr().out

    monkeypatch.setattr(figures, "measure", measure)
    assert figures.run(["sampling", "drift", "tuning"], page, readme) == ["drift"]
    text, picture = page.read_text("utf-8"), page.with_suffix(".png").read_bytes()
    assert "| Draw: a; b | Old | 1.5 to 3× | 2× | **missed** in 1 of 2 |" in text
    assert "| b | 2 s | 3 s | 1.5× (target 2×), **missed** |" in text
    assert "Measured on an abacus." in text
    assert "Epoch" not in text

    speeds["sampling"] = [("Draw", "a", "Old", 8, 2, 2)]
    assert figures.run(["sampling"], page, readme) == []
    text = page.read_text("utf-8")
    assert "| Draw: a | Old | 4× | 2× | met |\n| Tune: c | Other | 5,000× | 50× | met |" in text
    assert "| b |" not in text
    assert "| Draw | Old | 4× | met |\n| Tune | Other | 5,000× | met |" in readme.read_text("utf-8")
    assert page.with_suffix(".png").read_bytes() != picture
    assert [without_blocks(file) for file in files] == prose
