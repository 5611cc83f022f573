"""The batch sizes that a network picks."""

import keras
import numpy as np
import pytest

from uncertainty_suite.engine import Network
from uncertainty_suite.engine.sizes import element_budget


@pytest.mark.core
def test_a_recurrent_layer_counts_with_all_its_steps():
    model = keras.Sequential([keras.Input((64, 2)), keras.layers.GRU(128)])
    network = Network.of(model)
    size = network.batch_size(network.open(np.ones((2, 64, 2))))
    assert size == element_budget() // (64 * 128)
