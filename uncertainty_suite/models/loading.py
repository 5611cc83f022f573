"""Open any model that was saved."""

import zipfile
from typing import Any

import keras

from uncertainty_suite.core.files import PathLike, local_path
from uncertainty_suite.core.forks import check_not_forked
from uncertainty_suite.models import quantify  # noqa: F401  files name its layer
from uncertainty_suite.models.portability import portable_optimizers
from uncertainty_suite.models.predictor import Predictor
from uncertainty_suite.models.stochastic import stochastic_from_keras
from uncertainty_suite.models.traced import layer_of


def load_model(
    path: PathLike, custom_objects: dict[str, Any] | None = None, **keras_arguments: Any
) -> Any:
    """Load one of our models, or an ensemble's folder. A plain Keras model becomes stochastic.

    What `deploy.to_keras` made comes back as it is. The other arguments are those of
    `keras.saving.load_model`.
    """
    path = local_path(path)
    if path.is_dir() and not (path / "config.json").exists():  # Keras's own unzipped format
        from uncertainty_suite.models.ensemble import LazyEnsemble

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
