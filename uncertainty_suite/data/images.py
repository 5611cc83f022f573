"""Batches of images, `(images, height, width, channels)`: colours and sizes."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

_LUMA = np.array([[0.299], [0.587], [0.114]], "float32")  # ITU-R BT.601
_SMALLEST_SIDE = 8  # narrower rows with no channel axis are taken for series

ImageShape = tuple[int, int, int]


class PixelRange(NamedTuple):
    """The values of black and of white, each one number or one for each channel."""

    black: np.ndarray
    white: np.ndarray

    @classmethod
    def of(cls, pair: Any) -> "PixelRange":
        """Check a user's `(black, white)`."""
        ends = [np.asarray(end, "float32") for end in pair] if np.iterable(pair) else []
        if len(ends) != 2 or not (np.isfinite(ends[1] - ends[0]) & (ends[0] < ends[1])).all():
            raise ValueError(
                f"Expected the pixel range as (black, white), such as (0, 1), got {pair!r}."
            )
        return cls(*ends)

    @classmethod
    def measure(cls, images: np.ndarray) -> "PixelRange":
        """(0, 1) if that holds these images, or else each channel's extremes."""
        black, white = extremes(images)
        if black.min() >= 0 and white.max() <= 1:
            return cls.of((0, 1))
        return cls.of((black, np.where(white > black, white, black + 1.0)))

    def to_unit(self, images: np.ndarray) -> np.ndarray:
        """Map to [0, 1]. What lies outside is clipped, and NaN becomes black."""
        if not self._is_unit():
            black, span = self._for_each_pixel(images)
            images = (images - black) / span
        unit = np.fmax(images, np.float32(0))
        return np.fmin(unit, 1, out=unit)

    def from_unit(self, images: np.ndarray) -> np.ndarray:
        """Map from [0, 1]."""
        if self._is_unit():
            return images
        black, span = self._for_each_pixel(images)
        return images * span + black

    def __str__(self) -> str:
        ends = (",".join(dict.fromkeys(f"{value:.4g}" for value in end.flat)) for end in self)
        return " to ".join(ends)

    def _is_unit(self) -> bool:
        return not self.black.any() and bool((self.white == 1).all())

    def _for_each_pixel(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Black and the span to white. NumPy is slow to broadcast along a few channels."""
        ones = np.ones(images.shape[1:], "float32")
        return self.black * ones, (self.white - self.black) * ones


def extremes(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's least and greatest finite value, or 0 if it has none."""
    ends = np.stack([images.min(axis=0), images.max(axis=0)])  # far faster than all axes at once
    valid = np.ma.masked_invalid(ends if np.isfinite(ends).all() else images, copy=False)
    return valid.min(axis=(0, 1, 2)).filled(0), valid.max(axis=(0, 1, 2)).filled(0)


def image_shape_of(x: Any, stated: Any = None) -> ImageShape | None:
    """The `(height, width, channels)` of a batch of images, or None for other inputs."""
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "iuf":
        return None
    if stated is not None:
        if len(stated) not in (2, 3) or np.prod(stated) != np.prod(x.shape[1:]):
            raise ValueError(
                f"Rows of shape {x.shape[1:]} cannot be images of shape {tuple(stated)}. "
                "Give the image shape as height, width and channels."
            )
        return stated[0], stated[1], stated[2] if len(stated) == 3 else 1
    if x.ndim == 3 and min(x.shape[1:]) >= _SMALLEST_SIDE:
        return (x.shape[1], x.shape[2], 1)
    return x.shape[1:] if x.ndim == 4 and x.shape[3] <= 4 else None


def to_grey(images: np.ndarray) -> np.ndarray:
    """Return one channel: the luma of three colours, or else the mean of the channels."""
    return images @ _LUMA if images.shape[-1] == 3 else images.mean(axis=-1, keepdims=True)


def resize(images: np.ndarray, shape: ImageShape) -> np.ndarray:
    """Fit float images to `(height, width, channels)`, bilinearly and with antialiasing.

    >>> resize(np.ones((5, 32, 32, 3), "float32"), (28, 28, 1)).shape
    (5, 28, 28, 1)
    """
    height, width, channels = shape
    if images.shape[-1] != channels:
        images = to_grey(images)
    if images.shape[1:3] != (height, width):
        rows, columns = _resampler(images.shape[1], height), _resampler(images.shape[2], width)
        images = np.moveaxis(rows @ np.moveaxis(images, -1, 1) @ columns.T, 1, -1)
    return np.ascontiguousarray(np.broadcast_to(images, (len(images), *shape)), dtype="float32")


def _resampler(old: int, new: int) -> np.ndarray:
    """The `(new, old)` matrix by which Pillow resizes an axis: its effect on the identity."""
    identity = Image.fromarray(np.eye(old, dtype="float32"))
    return np.asarray(identity.resize((old, new), Image.Resampling.BILINEAR))
