"""The images that a model is most and least sure of."""

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.plots.canvas import finish, literal, new_figure


def certainty_gallery(
    images: ArrayLike,
    predictions: ArrayLike,
    uncertainties: ArrayLike,
    labels: ArrayLike | None = None,
    count: int = 10,
    path: PathLike | None = None,
) -> Figure:
    """Show the most certain images above the least certain ones.

    Args:
        images: Of shape `(inputs, height, width[, channels])`.
        predictions: The class of each image, which is written above it.
        uncertainties: A score for each image. Higher must mean less sure, and NaN is least sure.
        labels: The true classes. A wrong prediction is then red, with the truth beside it.
        count: How many images each row shows.
        path: Where to save it, if anywhere. The suffix gives the format.

    Returns:
        The Matplotlib figure.

    Raises:
        ValueError: If there is not one prediction, score and label for each image.
    """
    images, predictions, scores = map(np.asarray, (images, predictions, uncertainties))
    truth = predictions if labels is None else np.ravel(labels)
    shapes = {predictions.shape, scores.shape, truth.shape}
    if images.ndim not in (3, 4) or shapes != {images.shape[:1]}:
        raise ValueError(
            "Expected images (inputs, height, width[, channels]) and one prediction, score and "
            f"label for each; got shapes {images.shape}, {predictions.shape}, {scores.shape} and "
            f"{truth.shape}."
        )
    count = min(check_count("count", count), len(images))
    order = np.argsort(scores, kind="stable")
    figure = new_figure(max(0.9 * count, 3), 3.3)
    groups = {"Most certain": order[:count], "Least certain": order[::-1][:count]}
    panels = figure.subfigures(2, squeeze=False)[:, 0]
    for panel, (title, chosen) in zip(panels, groups.items(), strict=True):
        panel.suptitle(title, x=0.005, ha="left", fontweight="bold")
        for axes, i in zip(panel.subplots(1, count, squeeze=False)[0], chosen, strict=True):
            image = np.nan_to_num(images[i].astype(float))
            axes.imshow((image - image.min()) / (np.ptp(image) or 1), cmap="gray_r")
            wrong = predictions[i] != truth[i]
            caption = f"{predictions[i]} (is {truth[i]})" if wrong else predictions[i]
            axes.set_title(literal(caption), color="tab:red" if wrong else "black", fontsize=10)
            axes.set(xticks=[], yticks=[], xlabel=f"{scores[i]:.2f}")
    return finish(figure, path)
