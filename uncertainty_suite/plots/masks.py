"""What masks find and miss."""

import numpy as np
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from uncertainty_suite.core.checks import check_count, check_fraction
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.metrics.masks import missed_shares
from uncertainty_suite.plots.canvas import finish, new_figure

_COLOURS = {"found": "tab:blue", "missed": "tab:red", "kept, but not true": "gold"}


def mask_misses(
    images: ArrayLike,
    truth: ArrayLike,
    masks: ArrayLike,
    alpha: float | None = None,
    count: int = 4,
    path: PathLike | None = None,
    *,
    ignore_class: int | None = None,
) -> Figure:
    """Draw how much of the truth the masks miss, and some images from the best to the worst.

    Args:
        images: Of shape `(inputs, height, width[, channels])`.
        truth: A 0 or 1 for each pixel.
        masks: What `RiskController.predict` gave for each pixel.
        alpha: The share that was promised, to be drawn beside the mean.
        count: How many of the images that have true pixels are shown.
        path: Where to save it, if anywhere. The suffix gives the format.
        ignore_class: The value in `truth` of what does not count.

    Returns:
        The Matplotlib figure.

    Raises:
        ValueError: If there is not one truth and one mask for each pixel.
    """
    images, truth, masks = map(np.asarray, (images, truth, masks))
    pixels = images.shape[:3]
    if images.ndim not in (3, 4) or not {truth.shape, masks.shape} <= {pixels, (*pixels, 1)}:
        raise ValueError(
            "Expected images (inputs, height, width[, channels]) with one truth and mask for each "
            f"pixel, got shapes {images.shape}, {truth.shape} and {masks.shape}. Of several "
            "classes, pass one."
        )
    truth, masks = truth.reshape(pixels), masks.reshape(pixels)
    shares = missed_shares(truth, masks, ignore_class=ignore_class)
    has_truth = (truth == 1).any(axis=(1, 2))
    order = shares.argsort(kind="stable")
    order = order[has_truth[order]] if has_truth.any() else order
    count = min(check_count("count", count), len(order))
    figure = new_figure(max(2.4 * count, 6), 3.2 + 2.4 * min(pixels[1] / pixels[2], 1.5))
    top, bottom = figure.subfigures(2, squeeze=False)[:, 0]

    axes = top.subplots()
    axes.hist(shares, bins=40, range=(0, 1), color="lightgrey")
    axes.axvline(shares.mean(), color="black", label=f"mean: {shares.mean():.1%}")
    if alpha is not None:
        promise = f"promised on average: at most {check_fraction('alpha', alpha):.1%}"
        axes.axvline(alpha, color=_COLOURS["missed"], linestyle="--", label=promise)
    axes.set(xlabel="True pixels missed", ylabel="Images", xlim=(0, 1))
    axes.set_title(f"The masks keep {masks.mean():.1%} of all pixels")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.legend(fontsize="small")

    chosen = order[np.linspace(0, len(order) - 1, count).round().astype(int)]
    for axes, i in zip(bottom.subplots(1, count, squeeze=False)[0], chosen, strict=True):
        axes.imshow(np.atleast_3d(images[i]).mean(axis=-1, dtype=float), cmap="gray")
        overlay, is_true = np.zeros((*pixels[1:], 4)), truth[i] == 1
        parts = is_true & masks[i], is_true & ~masks[i], (truth[i] == 0) & masks[i]
        for part, colour in zip(parts, _COLOURS.values(), strict=True):
            overlay[part] = to_rgba(colour, 0.75)
        axes.imshow(overlay, interpolation="nearest")
        axes.set_title(f"{shares[i]:.0%} missed", fontsize="medium")
        axes.set_axis_off()
    patches = [Patch(color=colour, label=name) for name, colour in _COLOURS.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=3, fontsize="small")
    return finish(figure, path)
