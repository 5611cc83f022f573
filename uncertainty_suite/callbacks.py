"""Keras callbacks: uncertainty metrics while a model trains, and an ensemble from one run."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras.callbacks import Callback

from uncertainty_suite import quantifiers
from uncertainty_suite.core import streams
from uncertainty_suite.core.checks import check_count, check_fraction, check_seed
from uncertainty_suite.engine import internals, randomness
from uncertainty_suite.judgement import judge
from uncertainty_suite.models.ensemble.snapshots import Snapshots
from uncertainty_suite.models.keras_models import Plain
from uncertainty_suite.models.one_output import OneOutput
from uncertainty_suite.models.stochastic import as_predictor
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES, NoNoiseError, QuantifierLike

__all__ = ["Snapshots", "UncertaintyMetrics"]

# Keras's `mode` for each metric. Coverage and width have none: neither is better for being extreme.
_MODES = {"error_auroc": "max"} | dict.fromkeys(
    ("nll", "brier", "ece", "adaptive_ece", "aurc", "rmse", "crps", "interval_score"), "min"
)
_READERS_OF_LOGS = (
    keras.callbacks.CSVLogger,
    keras.callbacks.EarlyStopping,
    keras.callbacks.History,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)


class UncertaintyMetrics(Callback):
    """Logs what `us.metrics.judge` measures on validation data, at the end of each epoch.

    A classifier gets `val_nll`, `val_brier`, `val_ece`, `val_adaptive_ece`, `val_error_auroc` and
    `val_aurc`. A regressor gets `val_rmse`, `val_nll`, `val_crps`, `val_coverage`, `val_width`,
    `val_interval_score` and `val_aurc`. Training gives the same weights as without the callback.

    Keras's own callbacks, such as `EarlyStopping`, `ModelCheckpoint`, `CSVLogger` and
    `TensorBoard`, see these values wherever they stand in the list. A callback of your own that
    reads them must come after this one. `mode="auto"` maximises `val_error_auroc` and minimises
    the others. Keras refuses it for `val_coverage` and `val_width`, which have no better direction.

    `val_error_auroc` is NaN while the predictions are all right or all wrong, and every value is
    NaN once training has diverged. Any later number counts as better than NaN.

    >>> x, y = keras.ops.eye(4), [0, 1, 0, 1]
    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
    >>> model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
    >>> callbacks = [UncertaintyMetrics((x, y)), keras.callbacks.EarlyStopping("val_nll")]
    >>> history = model.fit(x, keras.ops.array(y), callbacks=callbacks, verbose=0)
    >>> list(history.history)
    ['loss', 'val_nll', 'val_brier', 'val_ece', 'val_adaptive_ece', 'val_error_auroc', 'val_aurc']

    Args:
        validation_data: `(x, y)`, or a data set of `(x, y)` batches that can be read again.
        quantifier: The one whose predictions and scores are judged. The default is `"max_softmax"`
            for a plain classifier, `"mean_softmax"` for one that gives samples, the interval for
            a `QuantileHead`, and `"std"` for any other regressor. A sampling quantifier samples
            the dropout of a plain Keras model too. With a list, the keys hold each one's usual
            name, as in `val_pcs_aurc`.
        output: Of a model with several outputs, the name or position of the one to judge. The
            labels are then that output's alone. For another, add a callback with its own `prefix`.
        prefix: What each key starts with. TensorBoard files `val_` under validation.
        num_samples: The samples of each input in each epoch, if the quantifier needs samples.
        seed: Gives every epoch the same samples, so that the values move only with the weights.
        bins, coverage, batch_size, from_logits, handles_nan: As in `judge`.
        ignore_class, multi_label, max_positions: As in `judge`, for maps and several labels.

    Raises:
        TypeError: If `validation_data` is neither a pair nor a data set that can be read again.
        ValueError: From `fit`, if the model has several outputs and none is chosen; and after the
            first epoch, if `judge` refuses the data or a key is in the logs already.
    """

    def __init__(
        self,
        validation_data: Any,
        quantifier: QuantifierLike | Sequence[QuantifierLike] | None = None,
        *,
        output: str | int | None = None,
        prefix: str = "val_",
        num_samples: int = DEFAULT_SAMPLES,
        seed: int | None = 0,
        bins: int = 15,
        coverage: float = 0.9,
        batch_size: int | None = None,
        from_logits: bool | None = None,
        handles_nan: bool = False,
        ignore_class: int | None = None,
        multi_label: bool | None = None,
        max_positions: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(prefix, str):
            raise TypeError(f"prefix must be a text such as 'val_', got {prefix!r}.")
        self._x, self._y = _inputs_and_labels(validation_data)
        self._output, self._prefix = output, prefix
        self._names_quantifiers = isinstance(quantifier, list | tuple)
        listed: Any = quantifier if self._names_quantifiers else [quantifier]
        self._quantifiers = None if quantifier is None else [*map(quantifiers.get, listed)]
        self._options: dict[str, Any] = {
            "num_samples": check_count("num_samples", num_samples),
            "seed": check_seed(seed),
            "bins": check_count("bins", bins),
            "coverage": check_fraction("coverage", coverage),
            "batch_size": batch_size,
            "from_logits": from_logits,
            "handles_nan": handles_nan,
            "ignore_class": ignore_class,
            "multi_label": multi_label,
            "max_positions": max_positions,
        }
        self._forget_the_fit()

    def on_train_begin(self, logs: Any = None) -> None:
        self._forget_the_fit()
        if self._output is None and len(getattr(self.model, "output_names", ())) > 1:
            raise ValueError(
                "UncertaintyMetrics judges one output, but the model has several. Choose one by "
                "its name or position with output=, and pass the labels of that output alone."
            )
        # Move ahead of Keras's callbacks that read the logs, which would miss our values.
        callbacks = internals.callbacks_beside(self)
        place = callbacks.index(self)
        readers = (n for n, each in enumerate(callbacks) if isinstance(each, _READERS_OF_LOGS))
        # Only callbacks that Keras has called already change their places, so its loop goes on.
        callbacks.insert(min(place, next(readers, place)), callbacks.pop(place))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs = {} if logs is None else logs
        try:
            with randomness.leaving_no_trace():
                values = self._measure()
        except ValueError as error:
            # Data that was judged before is not at fault, and the training so far is worth keeping.
            if not self._metric_of_key and math.isfinite(logs.get("loss", 0)):
                raise
            warnings.warn(
                f"UncertaintyMetrics cannot judge the model, which may have diverged: {error}",
                stacklevel=2,
            )
            values = dict.fromkeys(self._metric_of_key, math.nan)
        _check_keys_are_free(values, logs)
        logs.update(values)
        for callback in internals.callbacks_beside(self):
            if isinstance(key := getattr(callback, "monitor", None), str) and key in values:
                _guide(callback, _MODES.get(self._metric_of_key[key]), values[key])

    def on_train_end(self, logs: Any = None) -> None:
        self._forget_the_fit()

    def _forget_the_fit(self) -> None:
        self._predictor: Any = None
        self._metric_of_key: dict[str, str] = {}  # the column of `judge`'s table for each key

    def _measure(self) -> dict[str, float]:
        model = self.model  # on JAX, reading this brings the weights back from the trainer
        if self._predictor is None:
            samples = any(each.takes_samples for each in self._quantifiers or ())
            self._predictor = as_predictor(model, sampled=samples)
        table = self._judge(model).drop(columns="accuracy", errors="ignore")  # which Keras logs
        if self._quantifiers is None:
            table = table.loc[["mean_softmax"]] if "mean_softmax" in table.index else table[:1]
        values = {}
        for name, row in table.iterrows():
            start = f"{self._prefix}{name}_" if self._names_quantifiers else self._prefix
            for metric, value in row.items():
                values[start + metric], self._metric_of_key[start + metric] = float(value), metric
        return values

    def _judge(self, model: keras.Model) -> Any:
        """`judge`'s table. With no quantifier chosen, the model is sampled if that suits it."""

        def table() -> Any:
            judged = self._predictor
            if self._output is not None:
                judged = OneOutput(judged, self._output, getattr(model, "output_names", ()))
            return judge(self._x, self._y, self._quantifiers, model=judged, **self._options).table

        try:
            return table()
        except (TypeError, NoNoiseError) as error:
            if self._quantifiers is not None:
                raise
            if isinstance(error, NoNoiseError):  # one of our models, but with nothing to sample
                self._predictor = Plain(model)
            else:  # a plain regressor, whose only spread is that of its dropout
                self._predictor = as_predictor(model, sampled=True)
        return table()


def _inputs_and_labels(data: Any) -> tuple[Any, Any]:
    """The arguments for `judge`, which takes the labels of a data set from the set itself."""
    parts = data if isinstance(data, tuple | list) else [data]
    if any(isinstance(part, Iterator) for part in parts):
        raise TypeError(
            "validation_data is a generator, which the first epoch would use up. Pass (x, y), a "
            "tf.data.Dataset, a keras.utils.PyDataset or a PyTorch DataLoader."
        )
    if streams.is_stream(data):
        return data, None
    if not isinstance(data, tuple | list) or len(data) != 2:
        size = f" of {len(data)}" if isinstance(data, tuple | list) else ""
        raise TypeError(
            "validation_data must be (x, y), without weights, or a data set of (x, y) batches. "
            f"Got a {type(data).__name__}{size}."
        )
    return data[0], data[1]


def _check_keys_are_free(values: dict[str, float], logs: dict[str, Any]) -> None:
    """A training metric counts too, since Keras may log it as `val_...` in some epochs only."""
    if taken := [key for key in values if key in logs or key.removeprefix("val_") in logs]:
        raise ValueError(
            f"{taken[0]!r} also names a metric of the model or of another callback. Give "
            "UncertaintyMetrics another prefix, such as prefix='val_uncertainty_'."
        )


def _guide(callback: Any, mode: str | None, value: float) -> None:
    """Prepare a callback such as `EarlyStopping`, which monitors one of our metrics, to read it.

    Keras settles `mode="auto"` when it first reads the logs, and only for compiled metrics.
    """
    chosen = getattr(callback, "mode", None)
    if mode and chosen == "auto":
        callback.mode = mode
    elif mode and chosen in {"min", "max"} - {mode}:
        warnings.warn(
            f"{type(callback).__name__} has mode={chosen!r}, so it prefers the worse values of "
            f"{callback.monitor}. Leave mode out, or pass mode={mode!r}.",
            stacklevel=2,
        )
    if math.isnan(value):
        warnings.warn(
            f"{callback.monitor} is NaN, which {type(callback).__name__} counts as no improvement. "
            "(An error AUROC needs right and wrong predictions, and an interval has no NLL.)",
            stacklevel=2,
        )
    elif isinstance(best := getattr(callback, "best", None), float) and math.isnan(best):
        callback.best = None  # Keras takes a first NaN for the best value, which nothing beats
