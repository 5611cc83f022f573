import keras
import numpy as np
import pytest

import uncertainty_suite as us


def test_a_nan_that_the_network_swallows_gets_no_prediction_set():
    swallow = keras.layers.Lambda(lambda x: keras.ops.where(keras.ops.isnan(x), 0.0, x))
    model = keras.Sequential([keras.Input((3,)), swallow, keras.layers.Softmax()])
    x = np.random.default_rng(0).normal(size=(300, 3))
    conformal = us.calibration.ConformalClassifier(method="thr", model=model).fit(x, x.argmax(1))
    assert conformal.predict(x)[np.arange(300), x.argmax(1)].mean() == pytest.approx(0.9, abs=0.01)
    x[280, 1] = np.nan
    with pytest.raises(ValueError, match="280"):
        conformal.predict(x)
