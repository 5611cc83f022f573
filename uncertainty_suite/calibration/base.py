"""What calibrators, conformal predictors and thresholds share: their state, and its file."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from uncertainty_suite import quantifiers
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_seed
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.core.fitted import Fitted
from uncertainty_suite.metrics.reader import OutputReader
from uncertainty_suite.quantifiers.base import QuantifierLike


@dataclass(kw_only=True, eq=False)
class Calibrator(OutputReader, Fitted):
    """Learns from held-out data. Parameters are fields, and what `fit` learns ends in `_`."""

    kind = "calibrator"
    fit_call = "fit with held-out data"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_seed(self.seed)

    def model_fingerprint(self, quick: bool = False) -> Fingerprint | None:
        if self.model is None:
            return None
        from uncertainty_suite.engine.fingerprint import fingerprint

        return fingerprint(self.model, quick)

    def _parameters_to_save(self) -> dict[str, Any]:
        parameters = self.get_parameters()
        if parameters.get("quantifier") is not None:
            quantifier = quantifiers.get(parameters["quantifier"])
            name = quantifier.name if quantifiers.is_named(quantifier) else None
            parameters["quantifier"] = {"name": name, "repr": repr(quantifier)}
        return parameters

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any], model: Any, **given: Any) -> Self:
        quantifier = given.pop("quantifier", None)
        if stored := parameters.get("quantifier"):
            parameters["quantifier"] = quantifier = quantifier or stored["name"]
            if quantifier is None or repr(quantifiers.get(quantifier)) != stored["repr"]:
                raise ValueError(
                    f"This calibrator was fitted with the quantifier {stored['repr']}. "
                    "Pass that one to load as quantifier=."
                )
        return super()._from_parameters(parameters, model, **given)


def load(path: PathLike, model: Any = None, quantifier: QuantifierLike | None = None) -> Any:
    """Open what a calibrator, conformal predictor or abstainer saved.

    Args:
        path: The file.
        model: The model that it was fitted for. Without one, it takes that model's outputs.
        quantifier: The quantifier that it was fitted with, if its name alone does not give it.
    """
    return Calibrator.load(path, model, quantifier=quantifier)


def check_classes(outputs: np.ndarray, fitted: int) -> np.ndarray:
    """Return `(inputs, classes)` outputs, if they have as many classes as at `fit`."""
    if outputs.shape[1] != fitted:
        raise ValueError(
            f"Expected outputs for {fitted} classes, as at fit, got {outputs.shape[1]}. "
            "Pass one input as a row, of shape (1, classes)."
        )
    return outputs


def row_chunks(outputs: np.ndarray) -> list[slice]:
    """Split the rows into parts whose temporaries stay in the processor's cache."""
    return trees.row_slices(len(outputs), max(64, 2**16 // outputs.shape[1]))
