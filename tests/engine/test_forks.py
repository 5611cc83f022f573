import multiprocessing

import keras
import numpy as np
import pytest

import uncertainty_suite as us


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(keras.backend.backend() == "torch", reason="PyTorch runs after a fork")
def test_a_forked_child_gets_an_error_and_does_not_hang():
    x = np.eye(4, dtype="float32")
    stack = [
        keras.layers.Dense(4, "relu"),
        keras.layers.Dropout(0.5),
        keras.layers.Dense(2, "softmax"),
    ]
    model = us.models.StochasticSequential([keras.Input((4,)), *stack])
    monitor = us.monitors.get("msp", model)
    calls = [lambda: model.predict_quantified(x, "pcs"), lambda: monitor.get_scores(x)]

    def child():
        for call in calls:
            with pytest.raises(RuntimeError, match="spawn"):
                call()

    for call in calls:
        call()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(30)
    process.kill()
    assert process.exitcode == 0
