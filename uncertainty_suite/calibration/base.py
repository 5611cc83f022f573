"""What calibrators, conformal predictors and thresholds share: their state, and its file."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

import numpy as np

from uncertainty_suite import quantifiers
from uncertainty_suite.core import fingerprint, trees
from uncertainty_suite.core.checks import check_seed
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.names import lookup
from uncertainty_suite.core.storage import load_state, save_state
from uncertainty_suite.metrics.reader import OutputReader, is_keras
from uncertainty_suite.quantifiers.base import QuantifierLike

_KIND, _VERSION = "calibrator", 1


@dataclass(kw_only=True, eq=False)
class Calibrator(OutputReader):
    """Learns from held-out data. Parameters are fields, and what `fit` learns ends in `_`."""

    _classes: ClassVar[dict[str, type["Calibrator"]]] = {}
    _stamp: bytes | None = field(default=None, init=False, repr=False)

    def __init_subclass__(cls) -> None:
        Calibrator._classes[cls.__name__] = cls

    def __post_init__(self) -> None:
        super().__post_init__()
        check_seed(self.seed)

    def save(self, path: PathLike) -> None:
        """Write the parameters and what was learned, but not the model, to an HDF5 file."""
        self._require_fit()
        parameters = {each.name: getattr(self, each.name) for each in fields(self) if each.init}
        del parameters["model"]
        state = {"class": type(self).__name__, "parameters": parameters, "learned": self._learned()}
        if parameters.get("quantifier") is not None:
            quantifier = quantifiers.get(parameters["quantifier"])
            state["quantifier"] = repr(quantifier)
            parameters["quantifier"] = quantifier.name if quantifiers.is_named(quantifier) else None
        save_state(path, _KIND, _VERSION, state)

    def _fitted(self) -> Self:
        self.fingerprint_ = _fingerprint(self.model)
        self._stamp = _stamp(self.model)
        return self

    def _learned(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name.endswith("_")}

    def _require_fit(self) -> None:
        if not self._learned():
            raise RuntimeError(
                f"This {type(self).__name__} is not fitted. Call fit with held-out data first."
            )
        if self._stamp is not None and _stamp(self.model) not in (None, self._stamp):
            raise ValueError(
                f"The model's weights have changed since this {type(self).__name__} was fitted, "
                "so its promises no longer hold. Call fit again."
            )


def load(path: PathLike, model: Any = None, quantifier: QuantifierLike | None = None) -> Any:
    """Open what a calibrator, conformal predictor or abstainer saved.

    Args:
        path: The file.
        model: The model that it was fitted for. Without one, it takes that model's outputs.
        quantifier: The quantifier that it was fitted with, if its name alone does not give it.
    """
    state = load_state(path, _KIND, _VERSION)
    parameters, fitted_for = state["parameters"], state["learned"]["fingerprint_"]
    if fitted_for is not None and _fingerprint(model) not in (None, fitted_for):
        raise ValueError(
            f"{path} was fitted for another model, or for this one before its weights changed, so "
            "its promises would not hold. Pass that model, or fit again."
        )
    if "quantifier" in state:
        quantifier = quantifier or parameters["quantifier"]
        if quantifier is None or repr(quantifiers.get(quantifier)) != state["quantifier"]:
            raise ValueError(
                f"{path} was fitted with the quantifier {state['quantifier']}. "
                "Pass that one to load as quantifier=."
            )
        parameters["quantifier"] = quantifier
    calibrator = lookup(state["class"], Calibrator._classes, _KIND)(**parameters, model=model)
    vars(calibrator).update(state["learned"], _stamp=_stamp(model))
    return calibrator


def _fingerprint(model: Any) -> str | None:
    """A hash of the weights; None if there is no model that shows them."""
    if hasattr(model, "fingerprint"):
        return model.fingerprint()
    weights = getattr(model, "weights", None)
    return None if weights is None else fingerprint.of_weights(weights)


def _stamp(model: Any) -> bytes | None:
    if not is_keras(model):
        return found.encode() if (found := _fingerprint(model)) else None
    from uncertainty_suite.features import identity

    return identity.stamp(model)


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
