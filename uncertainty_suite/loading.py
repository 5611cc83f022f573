"""Open any file or folder that the library wrote."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, overload

from uncertainty_suite.core.files import PathLike, stored_kind

# For each kind of file, the package and the class whose `load` opens it.
_BASES = {
    "monitor": ("monitors", "Monitor"),
    "calibrator": ("calibration", "Calibrator"),
    "drift detector": ("drift.base", "Detector"),
    "guard": ("guard", "Guard"),
    "predictor": ("models.derived", "Derived"),
    "performance estimator": ("drift", "PerformanceEstimator"),
}

T = TypeVar("T")


class Loaded(Any):
    """The type of what `load` gives when no `kind` is stated, for editors and type checkers only.

    Which class a file holds is known only once it is opened. A union of all of them would make a
    type checker refuse nearly every attribute, so this type allows each one.
    """

    save: Callable[[PathLike], None]


# `type[T]` would make mypy refuse an abstract class, such as `Monitor`.
@overload
def load(path: PathLike, model: Any = None, *, kind: Callable[..., T], **options: Any) -> T: ...
@overload
def load(path: PathLike, model: Any = None, *, kind: None = None, **options: Any) -> Loaded: ...
def load(
    path: PathLike, model: Any = None, *, kind: Callable[..., T] | None = None, **options: Any
) -> T | Loaded:
    """Open anything that this library saved, or a Keras model.

    That is a guard, a monitor, a calibrator, a drift detector, a performance estimator, a model of
    any kind, or an ensemble's folder. A plain Keras model comes back as a stochastic one, which
    has `predict_quantified`.

    >>> import tempfile, uncertainty_suite as us
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     probs, labels = [[0.9, 0.1]] * 10, [0] * 7 + [1] * 3
    ...     us.calibration.TemperatureScaler().fit(probs, labels).save(f"{folder}/scaler.h5")
    ...     us.load(f"{folder}/scaler.h5", kind=us.calibration.TemperatureScaler)
    TemperatureScaler()

    Args:
        path: The file or folder that `save` wrote.
        model: The model that the object was fitted on, or a detector's feature extractor. Our
            files hold only a fingerprint of it, by which another model is refused.
        kind: The class that you expect, such as `us.Guard`. It is checked, and it tells your editor
            and type checker what the result is.
        **options: What a file cannot hold, since it is code: a model's `custom_objects`, or a
            calibrator's `quantifier` of your own. For a model, all are passed on to
            `keras.saving.load_model`.

    Returns:
        The object, ready for use.

    Raises:
        FileNotFoundError: If nothing is at `path`.
        TypeError: If the file needs a `model` and gets none, or the reverse; or if it holds
            something else than `kind`.
        ValueError: If the file is damaged, or belongs to another model.
    """
    if kind is not None and not isinstance(kind, type):
        raise TypeError(f"Expected a class as kind, such as us.Guard, got {kind!r}.")
    found = _open(path, model, options)
    if kind is not None and not isinstance(found, kind):
        raise TypeError(
            f"Expected a {kind.__name__} in {path}, but it holds a {type(found).__name__}. "
            "Open another file, or leave kind out."
        )
    return found


def _open(path: PathLike, model: Any, options: dict[str, Any]) -> Any:
    if not Path(path).exists():
        raise FileNotFoundError(f"Expected a saved file or folder at {path}, but nothing is there.")
    kind = stored_kind(path)
    if kind is None:
        if model is not None:
            raise TypeError(
                f"model= is for a saved guard, monitor, calibrator or detector, not for {path}. "
                "Leave it out to open a model or an ensemble."
            )
        from uncertainty_suite import deploy  # noqa: F401  a converted model's file names its layers
        from uncertainty_suite.models import load_model

        return load_model(path, **options)
    if kind not in _BASES:
        raise ValueError(
            f"Expected one of {', '.join(_BASES)} in {path}, but found: {kind}. Open it with the "
            "load method of its class, or upgrade uncertainty-suite."
        )
    package, base = _BASES[kind]  # only this one is imported, since most need no Keras
    module = importlib.import_module(f"uncertainty_suite.{package}")
    return getattr(module, base).load(path, model, **options)
