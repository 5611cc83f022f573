"""Opens a saved detector of any class."""

from typing import Any, cast

from uncertainty_suite.core.files import PathLike
from uncertainty_suite.drift.base import BatchDetector, Detector
from uncertainty_suite.drift.online import OnlineMMDDriftDetector


def load(
    path: PathLike, feature_extractor: Any = None, reducer: Any = None
) -> BatchDetector | OnlineMMDDriftDetector:
    """Open a saved detector, which gives the results that it gave before.

    A file holds no code, so what is code must be passed again.

    Args:
        path: The file that the detector's `save` wrote.
        feature_extractor: The one that it was fitted with, unless that was an `UntrainedEncoder`.
        reducer: The one that it was made with, if that holds code: a class from outside
            scikit-learn, a function, a `FrozenEstimator`, or a call of `set_output`.

    Returns:
        A fitted detector of the class that was saved.

    Raises:
        ValueError: If the extractor or the reducer is missing or differs from that of the fit, as
            a model with other weights does.
    """
    detector = Detector.load(path, feature_extractor=feature_extractor, reducer=reducer)
    return cast(BatchDetector | OnlineMMDDriftDetector, detector)
