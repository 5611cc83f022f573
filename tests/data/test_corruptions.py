import numpy as np
import pytest
from PIL import Image

from uncertainty_suite.data import corruptions as c
from uncertainty_suite.data.images import resize

GRADED = [c.gaussian_noise, c.shot_noise, c.impulse_noise, c.speckle_noise, c.gaussian_blur]
ALL = [*GRADED, *c.IMAGE_CLASSES.values()]


def grey(side, count=16):
    return np.full((count, side, side, 3), 0.5, "float32")


def random_images(*shape):
    return np.random.default_rng(0).random(shape, "float32")


@pytest.mark.parametrize("corrupt", ALL)
@pytest.mark.parametrize("shape", [(3, 9, 12), (3, 9, 12, 1), (3, 9, 12, 3), (0, 9, 12, 3)])
def test_keeps_shape_type_range_and_input_and_repeats_with_a_seed(corrupt, shape):
    x = random_images(*shape)
    result = corrupt(x, seed=1)
    assert (result.shape, result.dtype) == (shape, x.dtype)
    assert ((result >= 0) & (result <= 1)).all()
    np.testing.assert_array_equal(result, corrupt(x, seed=1))
    np.testing.assert_array_equal(x, random_images(*shape))


@pytest.mark.parametrize(
    ("corrupt", "side", "severity", "deviation"),
    [
        (c.gaussian_noise, 32, 2, 0.06),
        (c.gaussian_noise, 128, 2, 0.09),
        (c.gaussian_noise, 256, 2, 0.12),
        (c.shot_noise, 32, 3, (0.5 / 100) ** 0.5),
        (c.speckle_noise, 32, 5, 0.5 * 0.2),
        (c.impulse_noise, 32, 5, 0.5 * 0.07**0.5),
    ],
)
def test_strength_follows_severity_and_size(corrupt, side, severity, deviation):
    assert corrupt(grey(side), severity, seed=0).std() == pytest.approx(deviation, rel=0.03)


@pytest.mark.parametrize(
    ("blur", "sigma", "radius", "padding"),
    [
        (lambda x: c.gaussian_blur(x, 1), 0.4, 1, "constant"),
        (lambda x: c.gaussian_blur(x, 4), 0.8, 2, "constant"),
        (lambda x: c.gaussian_blur(x, 5), 1.0, 2, "constant"),
        (c.soften, 0.8, 2, "reflect"),
    ],
)
def test_blurs_match_a_direct_convolution(blur, sigma, radius, padding):
    x = random_images(1, 10, 14)
    line = np.exp(-(np.arange(-radius, radius + 1) ** 2) / (2 * sigma**2))
    kernel = np.outer(line, line) / line.sum() ** 2
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], radius, padding), kernel.shape)
    np.testing.assert_allclose(blur(x)[0], (windows * kernel).sum(axis=(2, 3)), atol=1e-6)


def test_rotation_matches_pillow():
    x = random_images(1, 28, 20)
    expected = np.asarray(Image.fromarray(x[0]).rotate(15, Image.Resampling.NEAREST))
    np.testing.assert_array_equal(c.rotate(x)[0], expected)


def test_pointwise_classes():
    x = np.array([[[0.2, 0.4], [0.5, 0.9]]])
    np.testing.assert_allclose(c.contrast(x).ravel(), [0, 0.2, 0.5, 1])
    np.testing.assert_allclose(c.invert(x).ravel(), [0.8, 0.6, 0.5, 0.1])
    np.testing.assert_allclose(c.brighten(x).ravel(), [0.3, 0.6, 0.75, 1])


def test_salt_and_pepper_hits_all_channels_of_a_tenth_of_the_pixels():
    result = c.salt_and_pepper(grey(32), seed=0)
    assert (result == result[..., :1]).all()
    assert [(result == 0).mean(), (result == 1).mean()] == pytest.approx([0.05, 0.05], abs=0.005)


@pytest.mark.parametrize(
    ("x", "severity", "message"),
    [
        (grey(8) * 255, 1, "Divide 8-bit pixels by 255"),
        (grey(8) * np.nan, 1, "got nan"),
        (np.zeros((8, 8)), 1, "For one image"),
        (grey(8), 6, "severity must be 1, 2"),
        (grey(8), 0, "severity must be at least 1"),
    ],
)
def test_bad_input_is_refused(x, severity, message):
    with pytest.raises(ValueError, match=message):
        c.gaussian_noise(x, severity)


@pytest.mark.parametrize("size", [(7, 5), (30, 41)])
def test_resizing_matches_pillow(size):
    x = random_images(2, 16, 20, 1)
    expected = Image.fromarray(x[1, ..., 0]).resize(size[::-1], Image.Resampling.BILINEAR)
    np.testing.assert_allclose(resize(x, (*size, 3))[1, ..., 2], expected, atol=1e-5)
