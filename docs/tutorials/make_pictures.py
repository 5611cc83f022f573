"""Run the named tutorials, and keep the pictures that they show. `make pictures` runs all three.

A report is photographed with Chromium. The variable CHROMIUM can name another Chrome binary.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from tests.snippets import TUTORIALS, picture_sources, run_page


def screenshot(report: Path) -> Path:
    """Photograph the top of a web page."""
    picture = report.with_suffix(".png")
    flags = ["--headless", "--no-sandbox", "--hide-scrollbars", "--window-size=1100,950"]
    browser = os.environ.get("CHROMIUM", "chromium")
    command = [browser, *flags, f"--screenshot={picture}", report.as_uri()]
    subprocess.run(command, check=True, capture_output=True)
    return picture


def make_pictures(page: Path) -> None:
    """Run a tutorial, and store its pictures with 256 colours, which keeps the files small."""
    with tempfile.TemporaryDirectory() as folder:
        run_page(page, folder)
        for picture, source in picture_sources(page, folder).items():
            with Image.open(screenshot(source) if source.suffix == ".html" else source) as image:
                small = image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1)
            picture.parent.mkdir(exist_ok=True)
            small.save(picture, optimize=True)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        make_pictures(TUTORIALS / f"{name}.md")
