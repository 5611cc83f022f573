import functools
import gc
import random
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.datasets import load_digits


@pytest.fixture(scope="session")
def digits():
    """scikit-learn's 8×8 digits as rows of 64 pixels in [0, 1], shuffled and split."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = (x[order] / 16).astype("float32"), y[order]
    return SimpleNamespace(x_train=x[:1200], y_train=y[:1200], x_test=x[1200:], y_test=y[1200:])


def pytest_runtest_setup(item):
    random.seed(0)  # Keras takes the seeds of its initialisers from there
    if item.get_closest_marker("channels_first") and not keras_convolves_channels_first():
        pytest.skip("without oneDNN, this Keras has no channels-first convolution on the CPU")


@functools.cache
def keras_convolves_channels_first():
    import keras

    try:
        keras.ops.conv(
            np.ones((1, 2, 3), "float32"),
            np.ones((1, 2, 2), "float32"),
            1,
            "valid",
            "channels_first",
        )
    except Exception as error:
        if "NHWC" not in str(error):
            raise
        return False
    return True


@pytest.fixture
def run_python(tmp_path):
    """Run code in a fresh interpreter, in the test's folder, and return what it printed."""

    def run(code):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def pytest_collection_finish():
    """Tracing makes many objects, which Python would search for cycles far too often."""
    gc.freeze()
    gc.set_threshold(50_000)
