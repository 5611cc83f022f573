"""The batch sizes that a runner picks."""

import keras
import numpy as np
import pytest

from uncertainty_suite import engine
from uncertainty_suite.data import Source
from uncertainty_suite.engine.runner import element_budget


@pytest.mark.core
def test_a_recurrent_layer_counts_with_all_its_steps():
    model = keras.Sequential([keras.Input((16, 2)), keras.layers.GRU(64)])
    size = engine.Runner(model).batch_size(Source(np.ones((1, 16, 2))))
    assert size == element_budget() // (16 * 64)
