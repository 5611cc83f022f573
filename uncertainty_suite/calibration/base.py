"""What scalers, conformal predictors and abstainers share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite import quantifiers
from uncertainty_suite.calibration.labels import Labels
from uncertainty_suite.calibration.reader import Reader, check_position_options
from uncertainty_suite.calibration.running import predictor_of
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_seed
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.core.fitted import Fitted
from uncertainty_suite.metrics.layout import Layout
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES, QuantifierLike


@dataclass(kw_only=True, eq=False, repr=False)
class Calibrator(Fitted):
    """Learns from held-out data. Parameters are fields, and what `fit` learns ends in `_`.

    A subclass fits inside `with self._learning(x, labels) as (reader, labels):`, and afterwards
    reads new rows through `self._reader_of_new_rows(x)`.

    Attributes:
        model: With a model, `x` is always its inputs; without, `x` is outputs that you have. A
            stochastic model or an ensemble is sampled, and any other needs only `predict`.
        seed: Sets the masks of a sampled model, which all rows share. Without it, `fit` draws one.
        num_samples, batch_size, from_logits, handles_nan: As in `predict_quantified`.
        from_logits_: Whether `fit` took the outputs for logits.
    """

    kind = "calibrator"
    fit_call = "fit with held-out data"
    from_logits_ = False

    model: Any = None
    num_samples: int = DEFAULT_SAMPLES
    batch_size: int | None = None
    seed: int | None = None
    from_logits: bool | None = None
    handles_nan: bool = False

    def __post_init__(self) -> None:
        predictor_of(self.model)
        check_seed(self.seed)

    @property
    def samples_model(self) -> bool:
        return self.model is not None and predictor_of(self.model).gives_samples

    @contextmanager
    def _learning(self, x: Any, labels: ArrayLike | None) -> Iterator[tuple[Reader, Labels]]:
        """`fitting`, which yields a reader of `x` and its labels, and keeps what reading showed."""
        with self.fitting(x):
            self.from_logits_ = False
            reader = self._reader(x)
            yield reader, reader.with_labels(labels)
            self.from_logits_ = reader.head.are_logits
            if reader.takes_named_inputs and isinstance(self.columns_, list):
                self.columns_ = None  # the model picks its own columns, and ignores the others

    def _reader_of_new_rows(self, x: Any) -> Reader:
        """A reader of new rows, which gives each the result that it would get alone."""
        self.check_ready()
        return self._reader(self.match_columns(x))

    def _reader(self, x: Any, **options: Any) -> Reader:
        return Reader(
            x,
            self.model,
            num_samples=self.num_samples,
            batch_size=self.batch_size,
            seed=self.seed if self.seed_ is None else self.seed_,
            from_logits=self.from_logits,
            handles_nan=self.handles_nan,
            shared_masks=self.conventions.shared_masks,
            conventions=self.conventions,
            were_logits=self.from_logits_,
            **options,
        )

    def model_fingerprint(self, quick: bool = False) -> Fingerprint | None:
        if self.model is None:
            return None
        from uncertainty_suite.engine.fingerprint import fingerprint

        return fingerprint(self.model, quick)

    def _parameters_to_save(self) -> dict[str, Any]:
        parameters = super()._parameters_to_save()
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


@dataclass(kw_only=True, eq=False, repr=False)
class ClassCalibrator(Calibrator):
    """A calibrator of a classifier, which may give a class to each pixel, token or sigmoid unit.

    The labels of `fit` show which axes the outputs have, and `predict` expects the same.

    Attributes:
        ignore_class: The label of what `fit` leaves out, such as void pixels. Positions that the
            model masks as padding are left out by themselves.
        multi_label: Whether each unit is a problem of two classes. None asks the model and the
            labels.
        sampled: Whether axis 1 of an array of outputs holds samples. None asks the labels.
        max_positions: Of larger maps and sequences, `fit` keeps a random sample of so many
            positions. By default it is half a million, and fewer with over 8 classes.
    """

    layout_ = None

    ignore_class: int | None = None
    multi_label: bool | None = None
    sampled: bool | None = None
    max_positions: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_position_options(self)

    @property
    def layout(self) -> Layout:
        """The axes of the outputs that `fit` read."""
        return Layout._make(self.layout_) if self.layout_ else Layout()

    @contextmanager
    def _learning(self, x: Any, labels: ArrayLike | None) -> Iterator[tuple[Reader, Labels]]:
        with super()._learning(x, labels) as (reader, given):
            reader.fitted = None
            yield reader, given
            self.layout_ = tuple(reader.layout)

    def _no_results(self, dtype: Any, *row: int) -> np.ndarray:
        """What `predict` gives for no inputs, if it has this `row` for each position."""
        return np.empty((0, *self.layout.positions, *row), dtype)

    def _reader(self, x: Any, **options: Any) -> Reader:
        names = ("ignore_class", "multi_label", "sampled", "max_positions")
        options |= {name: getattr(self, name) for name in names}
        return super()._reader(x, fitted=self.layout_ and self.layout, **options)


def load(path: PathLike, model: Any = None, quantifier: QuantifierLike | None = None) -> Any:
    """Open what a calibrator, conformal predictor or abstainer saved.

    Args:
        path: The file.
        model: The model that it was fitted for. Without one, it takes that model's outputs.
        quantifier: The quantifier that it was fitted with, if its name alone does not give it.
    """
    return Calibrator.load(path, model, quantifier=quantifier)


def has_no_rows(x: Any) -> bool:
    """Whether `x` is an empty list, or an array or table with no rows, or several such."""
    parts = x.values() if isinstance(x, Mapping) else x[:1] if isinstance(x, list | tuple) else [x]
    return all(getattr(part, "shape", ())[:1] == (0,) for part in parts)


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
    return trees.row_slices(len(outputs), max(64, 2**16 // outputs[0].size))
