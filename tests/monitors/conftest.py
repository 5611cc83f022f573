from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from uncertainty_suite import features
from uncertainty_suite.features.extractor import Extractor


@pytest.fixture(scope="session")
def reference():
    """A network for digits 0 to 6, its data, and the scores that pytorch-ood 0.4.0 gives."""
    arrays = dict(np.load(Path(__file__).with_name("reference_scores.npz")))
    weights = [arrays[f"{kind}_{i}"] for i in range(3) for kind in ("kernel", "bias")]

    def build():
        dense = keras.layers.Dense
        hidden = [dense(48, "relu", name="first"), dense(24, "softplus", name="second")]
        model = keras.Sequential([keras.Input((64,)), *hidden, dense(7, "softmax", name="head")])
        model.set_weights(weights)
        return model

    def by_hand(x, edit=lambda first: first):
        """Both hidden layers and the logits, in NumPy and double precision."""
        first = edit(np.maximum(x.astype(float) @ weights[0] + weights[1], 0))
        second = np.logaddexp(0, first @ weights[2] + weights[3])
        return first, second, second @ weights[4] + weights[5]

    model = build()
    return SimpleNamespace(
        **arrays,
        model=model,
        build=build,
        by_hand=by_hand,
        weights=weights,
        extractor=Extractor.of(model),
        train=features.Activations(model, arrays["x_train"], arrays["y_train"]),
    )
