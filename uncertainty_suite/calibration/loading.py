"""Open a saved calibrator, whatever its class."""

from typing import Any, cast

from uncertainty_suite.calibration.abstention import Abstainer
from uncertainty_suite.calibration.adaptive import AdaptiveConformal
from uncertainty_suite.calibration.base import Calibrator
from uncertainty_suite.calibration.intervals import ConformalRegressor
from uncertainty_suite.calibration.risk import RiskController
from uncertainty_suite.calibration.scalers import Scaler
from uncertainty_suite.calibration.sets import ConformalClassifier
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.quantifiers.base import QuantifierLike

AnyCalibrator = (
    Scaler
    | ConformalClassifier
    | ConformalRegressor
    | AdaptiveConformal
    | Abstainer
    | RiskController
)


def load(
    path: PathLike, model: Any = None, quantifier: QuantifierLike | None = None
) -> AnyCalibrator:
    """Open the file that a calibrator's `save` wrote.

    Args:
        path: The file.
        model: The model that it was fitted for, which the file does not hold. Without it, the
            calibrator takes that model's outputs in place of its inputs.
        quantifier: The quantifier that it was fitted with. It is needed only if a name cannot
            bring that one back, as for `PredictionInterval(0.5)` or a class of your own.

    Returns:
        The fitted calibrator, of the class that was saved.

    Raises:
        ValueError: If the file holds no calibrator, or one for another model or quantifier.
    """
    return cast(AnyCalibrator, Calibrator.load(path, model, quantifier=quantifier))
