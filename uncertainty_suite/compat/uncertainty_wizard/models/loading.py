"""uncertainty-wizard's `load_model`."""

from pathlib import Path
from typing import Any

import keras

from uncertainty_suite import models as ours
from uncertainty_suite.compat.uncertainty_wizard.models.ensemble import LazyEnsemble
from uncertainty_suite.compat.uncertainty_wizard.models.stochastic import with_their_methods
from uncertainty_suite.core.files import PathLike


def load_model(
    path: PathLike,
    custom_objects: dict[str, Any] | None = None,
    compile: bool | None = None,
    options: Any = None,
) -> keras.Model | LazyEnsemble:
    """Load a stochastic model or an ensemble, as `us.models.load_model` does.

    `options` belong to TensorFlow's SavedModel, and have no effect.

    Raises:
        ValueError: If uncertainty-wizard itself saved the folder.
    """
    if any(Path(path, each, "saved_model.pb").is_file() for each in ("", "0")):
        raise ValueError(
            f"{path} holds a SavedModel of Keras 2, which Keras 3 cannot load as a model. With "
            "uncertainty-wizard, store get_weights() of each model; here, build it again and call "
            "set_weights()."
        )
    model = ours.load_model(path, custom_objects, compile=compile is not False)
    if isinstance(model, ours.LazyEnsemble):
        return LazyEnsemble.load(path, custom_objects=custom_objects)
    return with_their_methods(model)
