"""What the benchmarks share: peers' environments, clocks, memory and the table of ratios.

It needs only the standard library, so that scripts in a peer's environment can import it.
"""

import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

PEERS = Path(__file__).parent / ".peers"
_RESULT = "RESULT "


def peer_python(environment, requirements, no_deps=()):
    """Install packages, once, into the named environment, and return its interpreter."""
    folder = PEERS / environment
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    record = folder / "installed.txt"
    record.touch()
    for packages, flags in ((requirements, []), (no_deps, ["--no-deps"])):
        missing = [name for name in packages if name not in record.read_text().splitlines()]
        if missing:
            subprocess.run([python, "-m", "pip", "install", "-q", *flags, *missing], check=True)
            with record.open("a") as file:
                file.writelines(f"{name}\n" for name in missing)
    return python


def wizard_python():
    """The interpreter that has uncertainty-wizard, which needs Keras 2."""
    return peer_python("wizard", ["tensorflow-cpu==2.15.1", "uncertainty-wizard==0.4.0"])


def torch_python(requirements=(), no_deps=()):
    """The interpreter that the PyTorch peers share."""
    basics = ["torch==2.13.0", "numpy", "scipy", "scikit-learn", "pandas", "tqdm"]
    return peer_python("torch", [*basics, *requirements], no_deps)


def run(script, *args, python=sys.executable):
    """Run a script in a fresh process, and return what it passed to `answer`."""
    done = subprocess.run(
        [python, script, *map(str, args)],
        capture_output=True,
        text=True,
        env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"},
    )
    if done.returncode:
        raise RuntimeError(f"{script} {args} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.rpartition(_RESULT)[2].splitlines()[0])


def answer(result):
    """Hand a JSON value back to `run`."""
    print(f"\n{_RESULT}{json.dumps(result)}")


def seconds(function):
    """Time one call."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def warm_seconds(function, repeats=3):
    """The median time of `repeats` calls, after one that is not counted."""
    function()
    return statistics.median(seconds(function) for _ in range(repeats))


def peak_megabytes():
    """The most memory that this process has held."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def verdict(ratio, target):
    """A speed-up beside its target."""
    return f"{ratio:.3g}× (target {target:g}×{'' if ratio >= target else ', missed'})"


def print_table(header, rows):
    """Print a Markdown table."""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print("|", " | ".join(cells), "|", flush=True)
