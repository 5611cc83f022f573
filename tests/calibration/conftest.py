import numpy as np
import pytest
from scipy.special import softmax


@pytest.fixture
def simulate():
    """Draw a classifier's probabilities and labels; the truth is `temperature` times less sure."""
    rng = np.random.default_rng(0)

    def draw(rows, classes=5, temperature=1.0):
        logits = 2 * rng.normal(size=(rows, classes))
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        return softmax(temperature * logits, axis=1), labels

    return draw
