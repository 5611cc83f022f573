"""Corruptions of image batches, and of tables.

Images are floats in [0, 1] of shape `(images, height, width)` or `(images, height, width,
channels)`. Each function returns a new batch of that shape, clipped to [0, 1].

The five that take a `severity` from 1 to 5 follow Hendrycks and Dietterich (2019). Their strength
grows with the image, from the paper's values for 32 pixels to those for 224.

>>> grey = np.full((8, 32, 32, 3), 0.5, "float32")
>>> round(float(gaussian_noise(grey, severity=5, seed=0).std()), 2)
0.1
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.data.images import to_grey

__all__ = [
    "IMAGE_CLASSES",
    "TABLE_CLASSES",
    "gaussian_blur",
    "gaussian_noise",
    "impulse_noise",
    "shot_noise",
    "speckle_noise",
]

Seed = int | Sequence[int] | np.random.Generator | None
P = ParamSpec("P")

_ROUNDING = 1e-4  # how far past 0 or 1 a resized or rescaled pixel may lie


def _on_images(
    corrupt: Callable[Concatenate[np.ndarray, P], np.ndarray],
) -> Callable[Concatenate[ArrayLike, P], np.ndarray]:
    """Check the batch, give it a channel axis, and clip the result."""

    @functools.wraps(corrupt)
    def checked(x: ArrayLike, *args: P.args, **kwargs: P.kwargs) -> np.ndarray:
        images = np.asarray(x)
        if images.ndim not in (3, 4):
            raise ValueError(
                f"{corrupt.__name__} needs a batch of shape (images, height, width) or (images, "
                f"height, width, channels), got {images.shape}. For one image, pass x[None]."
            )
        if images.size and not -_ROUNDING <= images.min() <= images.max() <= 1 + _ROUNDING:
            raise ValueError(
                f"{corrupt.__name__} needs pixels in [0, 1], got {images.min():g} to "
                f"{images.max():g}. Divide 8-bit pixels by 255, and normalise afterwards."
            )
        dtype = np.float64 if images.dtype == np.float64 else np.float32
        batch = images.astype(dtype, copy=False)
        result = corrupt(batch if batch.ndim == 4 else batch[..., None], *args, **kwargs)
        return result.clip(0, 1).astype(dtype, copy=False).reshape(images.shape)

    return checked


def _strength(
    x: np.ndarray, severity: int, small: Sequence[float], large: Sequence[float]
) -> float:
    """Between the paper's value for images of 32 pixels (`small`) and that for 224 (`large`)."""
    if check_count("severity", severity) > len(small):
        raise ValueError(f"severity must be 1, 2, 3, 4 or 5, got {severity}.")
    share = min(max((math.sqrt(x.shape[1] * x.shape[2]) - 32) / 192, 0), 1)
    return (1 - share) * small[severity - 1] + share * large[severity - 1]


def _normal(x: np.ndarray, seed: Seed) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(x.shape, dtype=np.float32)


def _blur(x: np.ndarray, sigma: float, radius: int, border: str) -> np.ndarray:
    return ndimage.gaussian_filter(x, sigma, radius=radius, mode=border, axes=(1, 2))


@_on_images
def gaussian_noise(x: np.ndarray, severity: int = 1, seed: Seed = None) -> np.ndarray:
    """Add noise of one strength everywhere: x + σ·N, with N standard normal.

    Args:
        x: Images in [0, 1], `(images, height, width)` or `(images, height, width, channels)`.
        severity: From 1 to 5.
        seed: Makes the noise repeatable.

    Returns:
        New images of the same shape, clipped to [0, 1].
    """
    sigma = _strength(x, severity, (0.04, 0.06, 0.08, 0.09, 0.1), (0.08, 0.12, 0.18, 0.26, 0.38))
    return x + sigma * _normal(x, seed)


@_on_images
def shot_noise(x: np.ndarray, severity: int = 1, seed: Seed = None) -> np.ndarray:
    """Add the noise of counting few photons: Poisson(λ·x)/λ.

    Args:
        x: Images in [0, 1], `(images, height, width)` or `(images, height, width, channels)`.
        severity: From 1 to 5.
        seed: Makes the noise repeatable.

    Returns:
        New images of the same shape, clipped to [0, 1].
    """
    photons = int(_strength(x, severity, (500, 250, 100, 75, 50), (60, 25, 12, 5, 3)))
    return np.random.default_rng(seed).poisson(photons * x.clip(0)) / photons


@_on_images
def impulse_noise(x: np.ndarray, severity: int = 1, seed: Seed = None) -> np.ndarray:
    """Set each value to 0 with probability q/2, and then to 1 with probability q/2.

    Args:
        x: Images in [0, 1], `(images, height, width)` or `(images, height, width, channels)`.
        severity: From 1 to 5.
        seed: Makes the noise repeatable.

    Returns:
        New images of the same shape, clipped to [0, 1].
    """
    share = _strength(x, severity, (0.01, 0.02, 0.03, 0.05, 0.07), (0.03, 0.06, 0.09, 0.17, 0.27))
    black, white = np.random.default_rng(seed).random((2, *x.shape), np.float32) < share / 2
    return np.where(white, 1, np.where(black, 0, x))


@_on_images
def speckle_noise(x: np.ndarray, severity: int = 1, seed: Seed = None) -> np.ndarray:
    """Add noise that grows with the brightness: x + c·x·N, with N standard normal.

    Args:
        x: Images in [0, 1], `(images, height, width)` or `(images, height, width, channels)`.
        severity: From 1 to 5.
        seed: Makes the noise repeatable.

    Returns:
        New images of the same shape, clipped to [0, 1].
    """
    scale = _strength(x, severity, (0.06, 0.1, 0.12, 0.16, 0.2), (0.15, 0.2, 0.35, 0.45, 0.6))
    return x + scale * x * _normal(x, seed)


@_on_images
def gaussian_blur(x: np.ndarray, severity: int = 1, seed: Seed = None) -> np.ndarray:
    """Blur with a Gaussian kernel that is 5σ wide, with black beyond the border.

    Args:
        x: Images in [0, 1], `(images, height, width)` or `(images, height, width, channels)`.
        severity: From 1 to 5.
        seed: Has no effect. It is there so that all five corruptions are called alike.

    Returns:
        New images of the same shape, clipped to [0, 1].
    """
    sigma = _strength(x, severity, (0.4, 0.6, 0.7, 0.8, 1), (1, 2, 3, 4, 6))
    return _blur(x, sigma, math.ceil(5 * sigma) // 2, "constant")


@_on_images
def add_noise(x: np.ndarray, sigma: float = 0.2, seed: Seed = None) -> np.ndarray:
    """x + σ·N, with N standard normal."""
    return x + sigma * _normal(x, seed)


@_on_images
def salt_and_pepper(x: np.ndarray, share: float = 0.1, seed: Seed = None) -> np.ndarray:
    """Turn a share of the pixels black or white, in all channels alike."""
    draw = np.random.default_rng(seed).random((*x.shape[:3], 1), np.float32)
    return np.where(draw < share / 2, 0, np.where(draw > 1 - share / 2, 1, x))


@_on_images
def contrast(x: np.ndarray, factor: float = 3.0, seed: Seed = None) -> np.ndarray:
    """g + factor·(x − g), where g is the image's mean grey level."""
    grey = to_grey(x).mean(axis=(1, 2, 3), keepdims=True)
    return grey + factor * (x - grey)


@_on_images
def soften(x: np.ndarray, sigma: float = 0.8, seed: Seed = None) -> np.ndarray:
    """Blur with a 5×5 Gaussian kernel, mirroring the image at its border."""
    return _blur(x, sigma, 2, "mirror")


@_on_images
def invert(x: np.ndarray, seed: Seed = None) -> np.ndarray:
    """1 − x."""
    return 1 - x


@_on_images
def rotate(x: np.ndarray, degrees: float = 15.0, seed: Seed = None) -> np.ndarray:
    """Turn anticlockwise about the centre, by nearest neighbours, and fill with black."""
    count, height, width, channels = x.shape
    places = np.arange(height * width).reshape(height, width)
    origin = ndimage.rotate(places, degrees, reshape=False, order=0, mode="grid-constant", cval=-1)
    turned = x.reshape(count, height * width, channels).take(origin, axis=1)
    return np.where(origin[..., None] < 0, 0, turned)


@_on_images
def brighten(x: np.ndarray, factor: float = 1.5, seed: Seed = None) -> np.ndarray:
    """factor·x."""
    return factor * x


def column_noise(x: np.ndarray, spread: np.ndarray, seed: Seed = None) -> np.ndarray:
    """x + spread·N: noise as large as each column's own standard deviation, `spread`."""
    return x + spread * _normal(x, seed)


def column_shift(x: np.ndarray, spread: np.ndarray, seed: Seed = None) -> np.ndarray:
    """x + 2·spread: every column moved up by two of its standard deviations."""
    return x + 2 * spread


IMAGE_CLASSES: dict[str, Callable[..., np.ndarray]] = {
    "Noise/Gaussian": add_noise,
    "Noise/SaltAndPepper": salt_and_pepper,
    "Perturbation/Contrast": contrast,
    "Perturbation/GaussianBlur": soften,
    "Perturbation/Invert": invert,
    "Perturbation/Rotate": rotate,
    "Perturbation/Light": brighten,
}
"""The OOD classes that are generated from images, each as `f(x, seed=...)`."""

TABLE_CLASSES: dict[str, Callable[..., np.ndarray]] = {
    "Noise/Gaussian": column_noise,
    "Perturbation/Shift": column_shift,
}
"""The OOD classes that are generated from other numbers, each as `f(x, spread, seed=...)`."""
