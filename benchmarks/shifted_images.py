"""Corruptions of CIFAR-10 for the estimator of accuracy, in two groups.

`CHOSEN_ON` served, on ResNet-20, to choose the estimator's recipe. `HELD_OUT` played no part.
"""

import io
from functools import partial

import numpy as np
from PIL import Image
from scipy import ndimage

from uncertainty_suite.data import corruptions


def jpeg(x, quality, seed=None):
    def coded(image):
        buffer = io.BytesIO()
        Image.fromarray((255 * image).astype("uint8")).save(buffer, "jpeg", quality=quality)
        return np.asarray(Image.open(buffer)) / 255

    return np.stack([*map(coded, x)])


def pixelate(x, side, seed=None):
    def coarse(image):
        small = Image.fromarray((255 * image).astype("uint8")).resize((side, side), Image.BOX)
        return np.asarray(small.resize(image.shape[:2], Image.BOX)) / 255

    return np.stack([*map(coarse, x)])


def motion_blur(x, length, seed=None):
    return ndimage.uniform_filter1d(x, length, axis=2)


def occlude(x, side, seed=None):
    x = x.copy()
    corners = np.random.default_rng(seed).integers(0, x.shape[1] - side, (len(x), 2))
    for image, (top, left) in zip(x, corners, strict=True):
        image[top : top + side, left : left + side] = 0.5
    return x


def fog(x, density, seed=None):
    coarse = np.random.default_rng(seed).random((len(x), 4, 4, 1))
    return (1 - density) * x + density * coarse.repeat(8, axis=1).repeat(8, axis=2)


def grey(x, share, seed=None):
    return (1 - share) * x + share * x.mean(axis=3, keepdims=True)


def levels(corrupt, *values):
    return {f"{corrupt.__name__} {value}": partial(_at, corrupt, value) for value in values}


def _at(corrupt, value, pixels):
    return (255 * corrupt(pixels / np.float32(255), value, seed=0)).astype("float32")


def _inverted(pixels):
    return 255 - pixels.astype("float32")


CHOSEN_ON = {
    **levels(corruptions.gaussian_noise, 1, 3, 5),
    **levels(corruptions.impulse_noise, 1, 3, 5),
    **levels(corruptions.gaussian_blur, 1, 3, 5),
    **levels(corruptions.contrast, 0.5, 0.2, 3.0),
    **levels(corruptions.rotate, 15),
    **levels(jpeg, 60, 20),
    **levels(grey, 1.0),
    "invert": _inverted,
}
HELD_OUT = {
    **levels(corruptions.shot_noise, 1, 3, 5),
    **levels(corruptions.speckle_noise, 1, 3, 5),
    **levels(corruptions.salt_and_pepper, 0.02, 0.1),
    **levels(corruptions.soften, 0.8),
    **levels(corruptions.brighten, 0.4, 1.8),
    **levels(pixelate, 24, 16),
    **levels(motion_blur, 3, 5),
    **levels(occlude, 14),
    **levels(fog, 0.2, 0.4),
}
