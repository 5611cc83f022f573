"""Measure the tables of docs/figures.md, and write them into it, with its plot and README's table.

    python benchmarks/figures.py --data-folder DATA [SECTION ...]

With no section named, it runs all. The sections in the group `speed` are timed, and need a machine
on which nothing else runs. Those in the group `quality` do not. Each section has a process of its
own and is written as soon as it ends, and one that fails keeps its old tables and stops no other.
With `--quick`, the sizes are tiny and the results go to copies of the files, in build/figures.
"""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import figures_page
import filelock
import harness

# For each section: its script, and the parts of the script that it runs.
SPEED = {
    "sampling": "sampling.py",
    "ensembles": "ensemble.py",
    "monitors": "monitors.py together",
    "tuning": "tuning.py",
    "drift": "drift_speed.py",
    "laplace": "last_layer.py speed",
    "sets": "decisions.py sets risk",
    "intervals": "intervals.py speed",
    "packed": "packed.py",
    "beside-keras": "beside_keras.py",
    "exported": "deployment.py",
    "adaptive": "adaptive.py digits",
    "floors": "floors.py",
}
QUALITY = {
    "auto": "auto.py resnets",
    "guard": "guard.py simulated resnet20",
    "coverage": "decisions.py coverage",
    "forecasts": "intervals.py recovery",
    "false-alarms": "drift_verdicts.py alarms run_times",
    "series": "drift_verdicts.py quiet changes tcpd",
    "accuracy": "performance.py held_out",
    "blind-spots": "monitors.py blind",
    "sources": "sources.py mnist",
    "memory": "memory.py",
}
SECTIONS = SPEED | QUALITY
GROUPS = {"speed": SPEED, "quality": QUALITY}
PAGE, README = harness.ROOT / "docs" / "figures.md", harness.ROOT / "README.md"
SCRATCH = harness.ROOT / "build" / "figures"


def machine():
    """The processor and the versions, in words."""
    processor, cores = platform.processor() or platform.machine(), os.cpu_count()
    if sys.platform == "linux":
        about, cores = Path("/proc/cpuinfo").read_text(), len(os.sched_getaffinity(0))
        if model := re.search(r"^model name\s*: (.*)", about, re.MULTILINE):
            processor = f"{model[1]}, {'with' if 'avx512f' in about else 'without'} AVX-512"
    backend = os.environ.get("KERAS_BACKEND", "tensorflow")
    packages = metadata.packages_distributions()  # TensorFlow comes under several names
    titles = {"keras": "Keras", "tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}
    versions = [f"{titles[x]} {metadata.version(packages[x][0])}" for x in ("keras", backend)]
    python = f"Python {platform.python_version()}"
    return f"{cores} cores ({processor}; {', '.join([platform.system(), python, *versions])})"


def measure(section):
    """Run a section's script, and return what it printed."""
    script, *parts = SECTIONS[section].split()
    command = [sys.executable, Path(__file__).with_name(script), *parts, *harness.flags()]
    settings = {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONIOENCODING": "utf-8"}
    done = subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | settings)
    if done.returncode:
        raise RuntimeError(f"{done.stdout[-2000:]}\n{done.stderr[-5000:]}")
    return done.stdout


def run(sections, page, readme):
    """Measure and write each section, and return those that failed."""
    failed, about = [], machine()
    for section in sections:
        start = time.perf_counter()
        try:
            output = measure(section)
            with filelock.FileLock(SCRATCH / "lock"):  # other sections may be running beside us
                figures_page.update(section, output, about, page, readme)
        except (RuntimeError, ValueError) as error:
            print(error, file=sys.stderr)
            failed.append(section)
        result = "FAILED" if section in failed else "written"
        print(f"{section}: {result} after {time.perf_counter() - start:.0f} s", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name}: {' '.join(group)}" for name, group in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="SECTION", help="a section or a group")
    harness.add_options(parser)
    options = parser.parse_args(namespace=harness.options)
    sections = [each for name in options.names or GROUPS for each in GROUPS.get(name, [name])]
    if unknown := [section for section in sections if section not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if not options.data_folder.is_dir():
        parser.error(f"there is no folder {options.data_folder}; give one with --data-folder")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    files = [PAGE, README]
    if options.quick:
        files = [Path(shutil.copy(file, SCRATCH)) for file in files]
    if failed := run(sections, *files):
        sys.exit(f"These sections failed, and keep their old tables: {' '.join(failed)}")


if __name__ == "__main__":
    main()
