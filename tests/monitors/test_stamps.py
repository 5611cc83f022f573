"""Monitors and calibrators notice the same changes of a model."""

import keras
import numpy as np
import pytest
from keras import layers

from uncertainty_suite import calibration, monitors
from uncertainty_suite.core import fingerprint


@pytest.mark.core
def test_a_change_to_one_value_of_any_small_weight_is_noticed():
    blocks = [(layers.Dense(40), layers.BatchNormalization()) for _ in range(4)]
    stack = [layer for block in blocks for layer in block]
    model = keras.Sequential([keras.Input((40,)), *stack, layers.Dense(3, "softmax")])
    x, y = np.random.default_rng(0).normal(size=(30, 40)), np.arange(30) % 3
    monitor = monitors.Energy(model).calibrate(x)
    conformal = calibration.ConformalClassifier(model=model).fit(x, y)
    for weight in model.weights:
        before = weight.numpy()
        weight.assign(before + (np.arange(before.size) == 1).reshape(before.shape))
        for call in (monitor.evaluate, conformal.predict):
            with pytest.raises(ValueError, match="weights have changed"):
                call(x)
        weight.assign(before)
    assert len(monitor.evaluate(x)) == len(conformal.predict(x)) == 30


def test_weights_of_which_none_is_small_are_read_whole():
    weight = np.zeros((200, 200))
    before = fingerprint.stamp([weight])
    weight[0, 1] = 1
    assert fingerprint.stamp([weight]) != before


def test_the_fingerprint_in_stored_calibrators_keeps_its_value():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2, "softmax")])
    model.set_weights([np.eye(2), np.arange(2)])
    fitted = calibration.Abstainer(coverage=0.5, model=model).fit_scores([1, 2])
    assert fitted.fingerprint_.startswith("f3a253bbf824c2bc60d3da7f")
