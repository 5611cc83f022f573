import numpy as np
import pytest


@pytest.fixture(scope="session")
def noisy_line():
    """Rows with the target `2 x`, plus Gaussian noise that grows with x; and that noise's std."""

    def draw(rows, seed=0):
        rng = np.random.default_rng(seed)
        x = rng.uniform(-1, 1, (rows, 1)).astype("float32")
        std = 0.1 + 0.25 * (x[:, 0] + 1)
        return x, 2 * x[:, 0] + std * rng.normal(size=rows), std

    return draw
