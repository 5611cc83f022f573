"""The library's stochastic models, with uncertainty-wizard's arguments."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import keras

from uncertainty_suite import models as ours
from uncertainty_suite.compat.uncertainty_wizard.models.stochastic_utils import layers
from uncertainty_suite.compat.uncertainty_wizard.models.stochastic_utils.broadcaster import (
    Broadcaster,
    in_batches,
)
from uncertainty_suite.compat.uncertainty_wizard.quantifiers import as_wanted, with_their_aliases
from uncertainty_suite.compat.uncertainty_wizard.saving import saved_as_its_base
from uncertainty_suite.core import trees
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.models import StochasticMode
from uncertainty_suite.models.keras_models import KerasPredictor
from uncertainty_suite.quantifiers import Scorer
from uncertainty_suite.quantifiers.heads import Head
from uncertainty_suite.quantifiers.result import Results

__all__ = [
    "Stochastic",
    "StochasticFunctional",
    "StochasticMode",
    "StochasticSequential",
    "layers",
    "stochastic_from_keras",
]


class Stochastic:
    """What uncertainty-wizard's stochastic models have, on top of a Keras model of ours."""

    @property
    def inner(self) -> Self:
        """The Keras model, which is this model itself."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy keeps these methods, although Keras stores the base class."""
        return _restored, super().__reduce__()

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        metrics: Any = None,
        loss_weights: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool | None = None,
        expect_deterministic: bool = False,
        **kwargs: Any,
    ) -> None:
        """As in Keras. `expect_deterministic` is not needed: sampling without noise is an error."""
        keras.Model.compile(
            self,
            optimizer,
            loss,
            metrics=metrics,
            loss_weights=loss_weights,
            weighted_metrics=weighted_metrics,
            run_eagerly=bool(run_eagerly),
            **kwargs,
        )

    def save(
        self,
        filepath: PathLike,
        overwrite: bool = True,
        include_optimizer: bool = True,
        save_format: str | None = None,
        signatures: Any = None,
        options: Any = None,
        **kwargs: Any,
    ) -> None:
        """Save a `.keras` file, or a folder with the same content if the name has another ending.

        The optimizer is always saved, and the options of TensorFlow's SavedModel have no effect.
        """
        kwargs.setdefault("zipped", Path(filepath).suffix in (".keras", ".h5"))
        model: Any = self
        KerasPredictor.save(model, filepath, overwrite, **kwargs)

    def predict_quantified(
        self,
        x: Any,
        quantifier: Any,
        sample_size: int | None = None,
        batch_size: int | None = None,
        verbose: int | str = 0,
        steps: int | None = None,
        as_confidence: bool | None = None,
        broadcaster: Broadcaster | None = None,
        return_alias_dict: bool = False,
        **options: Any,
    ) -> Results:
        """See `us.models.Predictor.predict_quantified`, to which `options` are passed on.

        A `broadcaster` draws the samples with its own settings.
        """
        model: Any = self
        quantifier = as_wanted(quantifier)
        if broadcaster is not None:
            scorer = Scorer(quantifier, as_confidence)
            samples = _broadcast(model, broadcaster, x) if scorer.needs_samples else None
            rows = in_batches(x, batch_size or broadcaster.batch_size)
            point = model.predict(rows, batch_size, verbose, steps) if scorer.needs_point else None
            heads = trees.map_leaves(lambda _: Head.UNKNOWN, point if samples is None else samples)
            results = scorer.results(scorer.score(heads, samples, point), return_alias_dict)
        else:
            results = super().predict_quantified(  # type: ignore[misc]
                x,
                quantifier,
                sample_size=sample_size,
                batch_size=batch_size,
                verbose=verbose,
                steps=steps,
                as_confidence=as_confidence,
                return_alias_dict=return_alias_dict,
                **options,
            )
        return with_their_aliases(results)


@saved_as_its_base
class StochasticSequential(Stochastic, ours.StochasticSequential):  # type: ignore[misc]
    """See `us.models.StochasticSequential`."""


@saved_as_its_base
class StochasticFunctional(Stochastic, ours.StochasticFunctional):  # type: ignore[misc]
    """See `us.models.StochasticFunctional`. It takes `(inputs, outputs, stochastic_mode, name)`."""


def stochastic_from_keras(
    model: keras.Model,
    input_tensors: Any = None,
    clone_function: Any = None,
    expect_determinism: bool = False,
    temp_weights_path: PathLike | None = None,
) -> keras.Model:
    """Return a stochastic model that shares the layers and weights of a built Keras model.

    Nothing is cloned or written, so `clone_function` and `temp_weights_path` have no effect.

    Raises:
        ValueError: If the model has nothing to sample, unless `expect_determinism`; or if
            `input_tensors` is given.
    """
    if input_tensors is not None:
        raise ValueError(
            "input_tensors cannot be used, since the model is not cloned. Pass "
            "keras.Model(input_tensors, model(input_tensors)) as the model."
        )
    stochastic = ours.stochastic_from_keras(model)
    if not expect_determinism and not stochastic.sampled_layers():
        raise ValueError(
            f"Expected a model with dropout or noise layers, but {model.name!r} has none to "
            "sample. For point quantifiers such as 'pcs', pass expect_determinism=True."
        )
    return with_their_methods(stochastic)


def with_their_methods(model: Any) -> Any:
    """Turn a model that the library has just made or loaded into its subclass from this module."""
    for subclass in (StochasticSequential, StochasticFunctional):
        if type(model) is subclass.__bases__[-1]:
            object.__setattr__(model, "__class__", subclass)
    return model


def _restored(load: Callable[..., keras.Model], arguments: tuple[Any, ...]) -> keras.Model:
    return with_their_methods(load(*arguments))


def _broadcast(model: Any, broadcaster: Broadcaster, x: Any) -> Any:
    """The samples that a broadcaster draws. Its `model.predict` gives one sample of each row."""

    def predict(
        x: Any, batch_size: int | None = None, verbose: int | str = 0, steps: int | None = None
    ) -> Any:
        samples = model.predict_samples(x, 1, batch_size, steps=steps, verbose=verbose)
        return trees.map_leaves(lambda each: each[:, 0], samples)

    outputs = broadcaster.predict(
        model=SimpleNamespace(predict=predict), inputs=broadcaster.broadcast_inputs(x=x)
    )
    return broadcaster.reshape_outputs(outputs=outputs)
