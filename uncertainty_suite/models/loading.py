"""Open any model that was saved."""

import zipfile
from typing import Any

import keras

from uncertainty_suite.core.files import PathLike, local_path
from uncertainty_suite.core.forks import check_not_forked
from uncertainty_suite.models import quantify  # noqa: F401  registers a layer that files hold
from uncertainty_suite.models.ensemble import LazyEnsemble
from uncertainty_suite.models.packed import PackedEnsemble
from uncertainty_suite.models.portability import portable_optimizers
from uncertainty_suite.models.predictor import Predictor
from uncertainty_suite.models.stochastic import (
    StochasticFunctional,
    StochasticModel,
    StochasticSequential,
    stochastic_from_keras,
)
from uncertainty_suite.models.traced import layer_of


def load_model(
    path: PathLike, custom_objects: dict[str, Any] | None = None, **keras_arguments: Any
) -> (
    StochasticSequential
    | StochasticFunctional
    | StochasticModel
    | PackedEnsemble
    | LazyEnsemble
    | keras.Model
):
    """Load a Keras file or an ensemble's folder, as a model that answers `predict_quantified`.

    Args:
        path: A local `.keras` or `.h5` file, or the folder of a `LazyEnsemble`.
        custom_objects: Your own classes and functions by name, as in Keras.
        **keras_arguments: For a file, `compile` and `safe_mode` of `keras.saving.load_model`. For a
            folder, the further arguments of `LazyEnsemble.load`.

    Returns:
        Our models come back as the class that was saved. A plain Keras model goes through
        `stochastic_from_keras`. Only a model that `deploy.to_keras` made stays a `keras.Model`,
        since it has its quantifiers built in.

    Raises:
        FileNotFoundError: If nothing is at `path`.
        ValueError: If the file is cut short, or of another format.
    """
    path = local_path(path)
    is_unzipped_keras_file = (path / "config.json").exists()
    if path.is_dir() and not is_unzipped_keras_file:
        keras_arguments.pop("compile", None)  # opening a folder loads no member
        return LazyEnsemble.load(path, custom_objects=custom_objects, **keras_arguments)
    if not path.exists():
        raise FileNotFoundError(
            f"Expected a .keras file or an ensemble's folder at {path}, but nothing is there."
        )
    if path.is_file() and path.suffix == ".keras" and not zipfile.is_zipfile(path):
        raise ValueError(
            f"{path} is not a whole .keras file: it is cut short or of another format. "
            "Copy or save it again."
        )
    check_not_forked()
    custom_objects = portable_optimizers(path) | dict(custom_objects or {})
    model = keras.saving.load_model(path, custom_objects, **keras_arguments)
    is_ours = isinstance(model, Predictor) or layer_of(model) is not None
    return model if is_ours else stochastic_from_keras(model)
