"""Run all checks and timings for a GPU, on the back end in KERAS_BACKEND, in under eight minutes.

    python benchmarks/gpu.py

It needs pytest. Each step has a process of its own, and is stopped when its time is up.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import workloads

HERE = Path(__file__).parent
TESTS = ["stochastic/test_on_device.py", "stochastic/test_noise.py", "ensemble/test_gpu.py"]
LAWS = ["-m", "core", "-k", "sequential or subclassed", "tests/laws/test_zoo.py"]
STEPS = {  # the seconds that each may take, and its arguments for Python
    "Formulas, noise and workers": (110, ["-m", "pytest", "-q", *(f"tests/{x}" for x in TESTS)]),
    "The laws": (70, ["-m", "pytest", "-q", *LAWS]),
    "Sampling, dense": (70, [HERE / "sampling.py", "gpu_dense"]),
    "Sampling, images": (130, [HERE / "sampling.py", "gpu_images"]),
    "Workers on one card": (90, [__file__, "--workers"]),
}


def time_workers():
    """The seconds of an ensemble's first and second `fit`, with one worker and with four."""
    import keras

    import uncertainty_suite as us

    def create(member):
        model = workloads.tabular(keras)[0]
        model.compile("adam", "sparse_categorical_crossentropy")
        return model, None

    x = workloads.tabular(keras)[1]
    with tempfile.TemporaryDirectory() as folder:
        ensemble = us.models.LazyEnsemble(4, Path(folder) / "ensemble", default_num_processes=0)
        ensemble.create(create)
        for count in (1, 4):
            options = {"num_processes": count, "context": us.contexts.GpuGrowth(), "verbose": 0}

            def fit(options=options):
                ensemble.fit(x, x[:, :3].argmax(axis=1), epochs=3, **options)

            yield [count, harness.seconds(fit), harness.seconds(fit)]


def run_step(title, seconds, arguments):
    """Run Python with these arguments, and say whether it succeeded in time."""
    print(f"\n## {title}\n", flush=True)
    try:
        done = subprocess.run([sys.executable, *arguments], cwd=HERE.parent, timeout=seconds)
    except subprocess.TimeoutExpired:
        print(f"Stopped after {seconds} s.")
        return False
    return done.returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().workers:
        harness.print_table(["Workers", "First fit (s)", "Second fit (s)"], time_workers())
        sys.exit()
    has_gpu = "from uncertainty_suite.engine import backend; exit(not backend.on_accelerator())"
    if subprocess.run([sys.executable, "-c", has_gpu]).returncode:
        sys.exit("This back end sees no GPU. Install its CUDA build, or set KERAS_BACKEND.")
    failed = [title for title, step in STEPS.items() if not run_step(title, *step)]
    sys.exit(f"Failed or out of time: {', '.join(failed)}." if failed else 0)
