"""What the benchmarks share: their command line, peers' environments, clocks and tables.

A benchmark is a script of functions that print Markdown tables, and it ends by handing them to
`main`. This module needs only the standard library, so that a peer's environment can import it.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "examples"))  # for `networks`, which the examples share with us

# For each environment of peers: what pip installs with its dependencies, and what without them.
ENVIRONMENTS = {
    "wizard": ("tensorflow-cpu==2.15.1 uncertainty-wizard==0.4.0", ""),
    "nannyml": ("nannyml==0.13.1 statsmodels", ""),
    "torch": (
        "torch==2.13.0 numpy scipy scikit-learn pandas tqdm matplotlib seaborn numba tabulate "
        "einops einconv opt_einsum torchmetrics linear_operator",
        "pytorch-ood==0.4.0 monitizer==0.0.1 torchdrift==0.1.0.post1 mindarmour==2.0.0 "
        "laplace-torch==0.5.1 curvlinops-for-pytorch==3.0.1 mapie==1.6.0 torch-uncertainty==0.13.0",
    ),
}
SPEED_LINE = "<!-- speed {} -->"  # how `print_speeds` tells figures.py of a comparison
_RESULT = "RESULT "

options = argparse.Namespace(data_folder=Path("data"), model_folder=Path("models"), quick=False)


def add_options(parser):
    """Add the flags that every benchmark takes. Parse them with `namespace=options`."""
    parser.add_argument("--data-folder", type=Path, help="holds the data sets (default: data)")
    parser.add_argument(
        "--model-folder", type=Path, help="keeps the trained networks (default: models)"
    )
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")


def flags():
    """This process's options, for the command line of another."""
    folders = [f"--data-folder={options.data_folder}", f"--model-folder={options.model_folder}"]
    return folders + ["--quick"] * options.quick


def main(*parts):
    """Run the script: the parts that its command line names, or else the first part."""
    script, named = sys.modules["__main__"], {part.__name__: part for part in parts}
    summaries = (f"  {name}: {part.__doc__.splitlines()[0]}" for name, part in named.items())
    parser = argparse.ArgumentParser(
        description=script.__doc__,
        epilog="\n".join(["parts:", *summaries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {next(iter(named))}")
    add_options(parser)
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    parser.parse_args(namespace=options)
    if unknown := [name for name in options.parts if name not in named]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(named)}")
    if options.call:
        name, *arguments = options.call
        warnings.simplefilter("ignore")  # the peers' warnings would be printed while we time them
        print(f"\n{_RESULT}{json.dumps(getattr(script, name)(*arguments))}")
        return
    for part in [named[name] for name in options.parts] or parts[:1]:
        part()


def size(full, quick):
    """The size at which to measure, or the tiny one of a run with `--quick`."""
    return quick if options.quick else full


def model_folder():
    """Where trained networks are kept. A quick run's are barely trained, so they lie apart."""
    return size(options.model_folder, options.model_folder / "quick")


def lenet(member=0):
    """The LeNet of examples/networks.py, which is trained on MNIST at its first use."""
    import networks

    return networks.trained("mnist", options.data_folder, model_folder(), member, size(None, 1280))


def peer_python(environment):
    """Install the named environment's packages, once, and return its interpreter."""
    folder = ROOT / "benchmarks" / ".peers" / environment
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    record = folder / "installed.txt"
    record.touch()
    for packages, extra in zip(ENVIRONMENTS[environment], ([], ["--no-deps"]), strict=True):
        missing = [name for name in packages.split() if name not in record.read_text().split()]
        if missing:
            pip = [python, "-m", "pip", "install", "-q", *extra]
            subprocess.run([*pip, *missing], check=True)
            with record.open("a") as file:
                file.writelines(f"{name}\n" for name in missing)
    return python


def call(function, *arguments, peer=None):
    """Call a function of the running script in a fresh process, and return its result.

    The arguments and the result travel as JSON. `peer` names the environment in which to run.
    """
    python = peer_python(peer) if peer else sys.executable
    request = json.dumps([function.__name__, *arguments])
    done = subprocess.run(
        [python, sys.modules["__main__"].__file__, *flags(), "--call", request],
        capture_output=True,
        text=True,
        env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"},
    )
    if done.returncode:
        raise RuntimeError(f"{request} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.rpartition(_RESULT)[2].splitlines()[0])


def seconds(function):
    """Time one call."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def warm_seconds(function, repeats=3):
    """The median time of `repeats` calls, after one that is not counted."""
    function()
    return statistics.median(seconds(function) for _ in range(size(repeats, 1)))


def peak_megabytes():
    """The most memory that this process has held."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def number(value):
    """Three significant digits, written out in full however large the value is."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 1000 else f"{rounded:g}"


def marked(text, met):
    """A figure, which says so if it misses its target."""
    return text if met else f"{text}, **missed**"


def print_table(header, rows):
    """Print a Markdown table. Rows that a generator makes are shown as they come."""
    print()
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        cells = (number(cell) if isinstance(cell, float) else str(cell) for cell in row)
        print("|", " | ".join(cells), "|", flush=True)


class Speed(NamedTuple):
    """Our seconds and a peer's for the same work, and the speed-up that we aim at, if any."""

    job: str
    case: str
    peer: str
    theirs: float
    ours: float
    target: float | None = None

    @property
    def ratio(self):
        return self.theirs / self.ours

    @property
    def met(self):
        return self.target is None or self.ratio >= self.target

    @property
    def verdict(self):
        """The speed-up beside its target."""
        target = "" if self.target is None else f" (target {self.target:g}×)"
        return marked(f"{number(self.ratio)}×{target}", self.met)


def duration(seconds):
    """A time, in the unit that suits it."""
    return f"{number(seconds)} s" if seconds >= 1 else f"{number(1000 * seconds)} ms"


def print_speeds(speeds, notes=None):
    """Print comparisons as a table with a row for each case.

    A case of one job may have several peers, each with its own columns. With several jobs, each
    case has one peer, which the row names. `notes` maps the titles of further columns to their
    cells. After the table come Markdown comments, from which figures.py makes the page's summary.
    """
    notes, cases = notes or {}, {}
    if len({speed.job for speed in speeds}) > 1:
        header = ["Case", "Ours", "Peer", "Its time", "Speed-up"]
        for speed in speeds:
            cells = [duration(speed.ours), speed.peer, duration(speed.theirs), speed.verdict]
            cases[f"{speed.job}: {speed.case}"] = cells
    else:
        peers = list(dict.fromkeys(speed.peer for speed in speeds))
        header = ["Case", "Ours", *(title for peer in peers for title in (peer, "Speed-up"))]
        for speed in speeds:
            cells = cases.setdefault(speed.case, [duration(speed.ours), *["", ""] * len(peers)])
            column = 1 + 2 * peers.index(speed.peer)
            cells[column : column + 2] = duration(speed.theirs), speed.verdict
    rows = zip(cases.items(), *notes.values(), strict=True)
    print_table([*header, *notes], ([case, *cells, *extra] for (case, cells), *extra in rows))
    print()
    for speed in speeds:
        print(SPEED_LINE.format(json.dumps(speed, ensure_ascii=False)))
