"""Find the Keras model inside a model of any kind."""

from typing import Any

import keras

from uncertainty_suite.models import LazyEnsemble
from uncertainty_suite.models.derived import Derived


def keras_model_of(model: Any) -> keras.Model | None:
    """The one Keras model that a model of any kind runs; None for an ensemble of several."""
    inner = model.model if isinstance(model, Derived) else model
    return inner if isinstance(inner, keras.Model) else None


def innermost(model: Any) -> Any:
    """The Keras model or the ensemble that a model is derived from, or else the model itself."""
    return innermost(model.model) if isinstance(model, Derived) else model


def watched_model_of(model: Any) -> keras.Model | None:
    """The Keras model whose layers stand for a model of any kind. It loads an ensemble's first."""
    if isinstance(inner := innermost(model), LazyEnsemble):
        return inner.in_memory([0]).members[0]
    return inner if isinstance(inner, keras.Model) else None
