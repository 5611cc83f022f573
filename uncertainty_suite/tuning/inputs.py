"""Where a data set meets a model: shapes, class numbers, pixel scaling and the FGSM attack."""

import math
from typing import Any

import keras
import numpy as np
from scipy.special import bdtr, softmax

from uncertainty_suite import engine, features
from uncertainty_suite.core import trees
from uncertainty_suite.data.datasets import Split
from uncertainty_suite.data.images import PixelRange
from uncertainty_suite.data.source import fits
from uncertainty_suite.features import Extractor

FGSM_STEP = 0.1

_CHECKED_ROWS = 500
_ATTACKED_ELEMENTS = 2**22


class AssumedScaling(UserWarning):
    """No pixel range was stated, so one was chosen."""


def in_memory(data: Any) -> bool:
    """Whether a data set's split is arrays, and not a stream."""
    return isinstance(data, Split | tuple | np.ndarray)


def row_shape(model: Any) -> tuple[int | None, ...] | None:
    """The shape of one input, if the model has a single input and declares it."""
    shapes = engine.Network.of(model).row_shapes() if isinstance(model, keras.Model) else None
    shapes = list(shapes.values()) if isinstance(shapes, dict) else shapes
    return tuple(shapes[0]) if shapes and len(shapes) == 1 else None


def image_shape(model: Any) -> Any:
    """The `(height, width, channels)` that the model takes, if it declares them."""
    shape = row_shape(model) or ()
    return (*shape, 1)[:3] if len(shape) in (2, 3) and None not in shape else None


def shaped_for(model: Any, x: Any) -> Any:
    """Flatten or unflatten rows as the model wants. Other mismatches are left for it to refuse."""
    wanted: Any = row_shape(model)
    if wanted is None or None in wanted or not isinstance(x, np.ndarray):
        return x
    flat = x.ndim == 2 or len(wanted) == 1
    if fits(x.shape[1:], wanted) or (flat and math.prod(wanted) == math.prod(x.shape[1:])):
        return x.reshape(len(x), *wanted)
    return x


def opened_on(extractor: Extractor, data: Any) -> Extractor:
    """Show the extractor the validation data, whose labels may say that outputs are logits."""
    if not extractor.is_keras:
        return extractor
    normal, kept = data.held_back("val"), getattr(data, "kept_labels", None)
    extractor.open(shaped_for(extractor.model, normal.x))
    labels = normal.y if kept is None or normal.y is None else np.searchsorted(kept, normal.y)
    return extractor.decided_by(labels)


def class_numbers(labels: np.ndarray | None, classes: int | None, data: Any) -> np.ndarray | None:
    """Labels as the model's class numbers, or None if they are not classes."""
    if labels is None or classes is None or labels.ndim != 1 or labels.dtype.kind == "f":
        return None
    kept = getattr(data, "kept_labels", None)
    if kept is not None and len(kept) == classes:  # the model has no outputs for those held out
        return np.searchsorted(kept, labels)
    if labels.dtype.kind != "i" or not 0 <= labels.min() <= labels.max() < classes:
        raise ValueError(
            f"The model has the classes 0 to {classes - 1}, but the data has the labels "
            f"{np.unique(labels)[:20]}. Number them as the model does, or name those that it was "
            "not trained on with held_out= (--held-out)."
        )
    return labels


def check_scaling(extractor: Extractor, data: Any, normal: Split) -> None:
    """Refuse pixels in [0, 1] unless labelled rows show that no other usual scale fits better."""
    remedy = (
        "Say what black and white were in training: pixel_range=(0, 255) in Python, or "
        "--pixel-range 0 255. For standardised pixels they are -mean/std and (1-mean)/std."
    )
    if normal.y is None:
        raise ValueError(f"Without class labels there is no telling the pixels' scale. {remedy}")
    sample = normal.divide(min(1, _CHECKED_ROWS / len(normal)), data.seed)[0]
    unit = data.as_images(sample.x)
    mean, spread = unit.mean(axis=(0, 1, 2)), unit.std(axis=(0, 1, 2)).clip(1e-6)
    usual = [(0, 1), (0, data.white), (-1, 1), (-mean / spread, (1 - mean) / spread)]
    scales = [PixelRange.of(ends) for ends in usual]
    x = np.concatenate([scale.from_unit(unit).reshape(sample.x.shape) for scale in scales])
    try:
        probs = extractor.extract(x, "probs").reshape(len(scales), len(sample), -1)
    except features.NotApplicable as error:
        raise ValueError(f"This model's outputs do not tell the pixels' scale. {remedy}") from error
    right = probs.argmax(axis=-1) == sample.y
    loss = -np.log(probs[:, np.arange(len(sample)), sample.y].clip(1e-30)).mean(axis=1)
    gained, lost = (right & ~right[0]).sum(axis=1), (~right & right[0]).sum(axis=1)
    more_accurate = bdtr(lost, lost + gained, 0.5) < 0.01  # a sign test
    if more_accurate.any() or loss[0] > max(3 * loss.min(), 0.1):
        evidence = "".join(
            f"\n  {scale}: accuracy {hits.mean():.1%}, log loss {value:.3g}"
            for scale, hits, value in zip(scales, right, loss, strict=True)
        )
        raise ValueError(
            f"The model does not seem to take pixels from 0 to 1. On validation data:{evidence}\n"
            + remedy
        )


def fgsm(extractor: Extractor, data: Any, normal: Split, cache: features.Activations) -> np.ndarray:
    """x + 0.1·sign ∇ₓ loss, on pixels from 0 to 1 (Goodfellow et al. 2015).

    Inputs that the model already gets wrong stay as they are.
    """
    truth = np.arange(extractor.classes) == np.asarray(normal.y)[:, None]
    if extractor.layout.logits:
        # The loss's gradient in the logits, p − truth, over 1 − p[truth]: it cannot round to zero.
        signal = "logits"
        direction = softmax(np.where(truth, -np.inf, cache["logits"]), axis=1) - truth
    else:  # a mean of several softmaxes, say: lower the true class's output
        signal = "outputs"
        direction = -1.0 * truth if extractor.layout.units > 1 else 1 - 2.0 * truth[:, 1:]
    direction[cache["predicted"] != normal.y] = 0
    attacked = np.array(normal.x, "float32")
    black, white = data.pixel_scale
    for rows in trees.slices_within(attacked, _ATTACKED_ELEMENTS):
        batch = attacked[rows]
        slope = extractor.gradient(batch, signal, direction[rows])
        sign, images = data.as_images(np.sign(slope)), data.as_images(batch)
        moved = (images + FGSM_STEP * (white - black) * sign).clip(black, white)
        np.copyto(images, moved, where=np.abs(sign) == 1)
    return attacked
