"""The noise has the distribution of Keras's own, and is independent wherever it should be."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import stats

import uncertainty_suite as us


@pytest.mark.core
@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        (layers.Dropout, 0.3),
        (layers.AlphaDropout, 0.2),
        (layers.GaussianDropout, 0.3),
        (layers.GaussianNoise, 0.7),
    ],
)
def test_distribution_matches_keras(build, kind, setting):
    layer, x = kind(setting), np.full((400, 100), 1.5, "float32")
    theirs = keras.ops.convert_to_numpy(layer(x, training=True))
    ours = build((100,), layer).predict_samples(x[:20], 20, seed=0)
    assert stats.ks_2samp(ours.ravel().round(4), theirs.ravel().round(4)).pvalue > 0.001


@pytest.mark.parametrize("rate", [0.005, 0.5, 0.9])
def test_masks_are_independent_along_every_axis(build, rate):
    model = build((64,), layers.Dropout(rate))
    kept = np.stack([model.predict_samples(np.ones((64, 64)), 64, seed=s) for s in range(4)]) > 0
    noise = (kept - (1 - rate)) / np.sqrt(rate * (1 - rate))
    limit = 4.5 / np.sqrt(noise.size)
    assert abs(noise.mean()) < limit
    for axis in range(4):
        for lag in (1, 3):
            assert abs((noise * np.roll(noise, lag, axis)).mean()) < limit
    for axis in (1, 2, 3):  # counts are binomial: neither too even nor too clumped
        assert noise.sum(axis).var() / 64 == pytest.approx(1, abs=0.06)


def test_no_two_pairs_share_their_noise(build):
    samples = build((4,), layers.GaussianNoise(1.0)).predict_samples(np.zeros((3000, 4)), seed=1)
    assert len(np.unique(samples.reshape(-1, 4), axis=0)) == 3000 * 64
    assert abs(np.corrcoef(samples.reshape(-1, 4).T) - np.eye(4)).max() < 0.01


@pytest.mark.core
def test_each_layer_and_each_call_of_it_draws_anew():
    inputs, shared = keras.Input((200,)), layers.Dropout(0.5)
    model = us.models.StochasticFunctional(
        inputs, [shared(inputs), shared(inputs), layers.Dropout(0.5)(inputs)]
    )
    masks = np.reshape(model.predict_samples(np.ones((10, 200)), 16, seed=0), (3, -1))
    assert abs(np.corrcoef(masks) - np.eye(3)).max() < 0.025


@pytest.mark.core
@pytest.mark.parametrize(
    ("make", "shape", "shared_axes"),
    [
        (lambda: layers.SpatialDropout1D(0.5), (5, 32), (2,)),
        (lambda: layers.SpatialDropout2D(0.5), (3, 4, 32), (2, 3)),
        (lambda: layers.SpatialDropout2D(0.5, "channels_first"), (32, 3, 4), (3, 4)),
        (lambda: layers.SpatialDropout3D(0.5), (2, 3, 4, 32), (2, 3, 4)),
        (lambda: layers.Dropout(0.5, noise_shape=(1, None, 1)), (32, 4), (3,)),
    ],
)
def test_masks_are_shared_along_the_right_axes(build, make, shape, shared_axes):
    samples = build(shape, make()).predict_samples(np.ones((3, *shape)), 4, seed=0)
    for axis in range(samples.ndim):
        assert (np.ptp(samples, axis).max() == 0) == (axis in shared_axes)


@pytest.mark.core
def test_the_seed_decides_whatever_the_batch_size(build, rows):
    model = build((9,), layers.GaussianNoise(0.5), layers.Dropout(0.3))
    x = rows(37, 9)
    expected = model.predict_samples(x, 8, seed=5)
    for batch_size in (1, 16, 100):
        np.testing.assert_allclose(model.predict_samples(x, 8, batch_size, 5), expected, atol=1e-5)
    np.testing.assert_allclose(model.predict_samples(x, 3, seed=5), expected[:, :3], atol=1e-5)
    assert not np.allclose(model.predict_samples(x, 8, seed=6), expected)
    assert not np.allclose(model.predict_samples(x, 8), model.predict_samples(x, 8))


@pytest.mark.core
def test_every_back_end_gives_these_bits(build):
    kept = build((16,), layers.Dropout(0.5)).predict_samples(np.ones((2, 16)), 2, seed=7) > 0
    assert np.packbits(kept).tobytes().hex() == "2b1325d850062be5"
