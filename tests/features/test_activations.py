"""The cache runs the network once, keeps rows aligned, and spills."""

import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers

from uncertainty_suite.features import Activation, Activations, Layers, extract

X = np.random.default_rng(0).normal(size=(9000, 4)).astype("float32")
Y = (X[:, 0] > 0).astype(int)


@pytest.fixture
def model():
    hidden = [layers.Dense(units, "relu", name=f"h{units}") for units in (8, 6)]
    return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(2, "softmax")])


def stream():
    return ((X[i : i + 700], Y[i : i + 700]) for i in range(0, len(X), 700))


def test_one_pass_serves_all_that_is_loaded_together(model):
    cache = Activations(model, X, Y)
    cache.load(Layers("all"))
    shapes = [cache[s].shape for s in ("logits", "features", Activation(0), Activation("h8"))]
    assert shapes == [(9000, 2), (9000, 6), (9000, 8), (9000, 8)] and cache.passes == 1
    cache[Activation("h8", "max")]
    assert cache.passes == 2


@pytest.mark.core
@pytest.mark.parametrize("memory_mb", [0, 0.2, 256])
def test_a_stream_is_read_once_and_serves_later_signals_from_memory_or_disk(model, memory_mb):
    with Activations(model, stream(), memory_mb=memory_mb) as cache:
        np.testing.assert_allclose(cache["features"], extract(model, X), atol=1e-5)
        np.testing.assert_allclose(cache[Activation(0)], extract(model, X, layer=0), atol=1e-5)
        np.testing.assert_array_equal(cache["inputs"], X)
        np.testing.assert_array_equal(cache["labels"], Y)
        assert len(cache) == 9000 and (cache.bytes_on_disk > 0) == (memory_mb < 1)
    with pytest.raises(ValueError, match="closed"):
        cache["features"]


def test_the_cache_refuses_a_model_that_has_been_trained_since(model):
    cache = Activations(model, X, Y)
    model.set_weights([w + 0.1 for w in model.get_weights()])
    with pytest.raises(ValueError, match="weights have changed"):
        cache["logits"]


def test_changing_a_result_does_not_change_the_cache(model):
    cache = Activations(model, X[:10])
    cache["features"][:] = -1
    assert cache["features"].min() >= 0


def test_many_images_through_a_convolutional_layer_are_pooled_in_bounded_memory():
    conv = layers.Conv2D(64, 1, name="conv")
    model = keras.Sequential([keras.Input((16, 16, 1)), conv, layers.Flatten(), layers.Dense(2)])
    images = np.random.default_rng(0).random((6000, 16, 16, 1), dtype="float32")
    tracemalloc.start()
    found = extract(model, images, layer="conv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    wanted = images.mean(axis=(1, 2)) @ conv.get_weights()[0][0, 0]
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert peak < 40e6  # the maps alone are 393 MB
