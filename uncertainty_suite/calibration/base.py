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
from uncertainty_suite.core.columns import columns_to_match
from uncertainty_suite.core.fingerprint import Fingerprint
from uncertainty_suite.core.fitted import Fitted
from uncertainty_suite.metrics.layout import Layout
from uncertainty_suite.quantifiers import is_named
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES


@dataclass(kw_only=True, eq=False, repr=False)
class Calibrator(Fitted):
    """The base of the scalers, the conformal predictors, `Abstainer` and `RiskController`.

    Each learns from held-out data in `fit`, and then answers for new data in `predict`. What it
    learned is in attributes that end in an underscore. Each has `save`, `get_params` and
    `set_params`, and works with `sklearn.base.clone`.

    The last four arguments exist only in the calibrators of classifiers.

    Args:
        model: With a model, `x` is always its inputs. Without one, `x` holds outputs that you
            already have. A stochastic model or an ensemble is sampled; of any other model,
            `predict` is used.
        num_samples: How many samples a stochastic model draws for each input.
        batch_size: How many rows the model gets at a time. By default it is chosen to fit the
            model's size.
        seed: Sets the dropout masks of a sampled model, which all rows share. Without a seed,
            `fit` draws one and keeps it.
        from_logits: Whether the outputs are logits. None asks the model's last layer and loss.
        handles_nan: Pass True if the model fills in missing inputs itself. Otherwise a row with
            NaN counts as unknown.
        ignore_class: The label of what `fit` leaves out, such as void pixels. Positions that the
            model masks as padding are left out without it.
        multi_label: Whether each output unit is a sigmoid with a yes or no of its own. None finds
            that out from the model and the labels.
        sampled: Whether axis 1 of an array of outputs holds samples, and not pixels or tokens.
            None finds that out from the shape of the labels.
        max_positions: Of larger maps and sequences, `fit` keeps a random sample of this many
            positions. By default it is half a million, and fewer with over 8 classes.

    Attributes:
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
        """Whether it reads the model's samples, and not its plain prediction."""
        return self.model is not None and predictor_of(self.model).gives_samples

    @contextmanager
    def _learning(self, x: Any, labels: ArrayLike | None) -> Iterator[tuple[Reader, Labels]]:
        """Surround a subclass's fit, and give it a reader of `x` and the labels.

        Afterwards it notes how the outputs were read, so that new rows are read in the same way.
        """
        with self.fitting(x):
            self.from_logits_ = False  # an earlier fit must not sway how this one reads
            reader = self._reader(x)
            yield reader, reader.with_labels(labels)
            self.from_logits_ = reader.head.are_logits
            self.columns_ = columns_to_match(self.columns_, reader.example_inputs)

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

    def _binding_settings(self) -> dict[str, Any]:
        params = self.get_params(deep=False)  # another model is noticed by its fingerprint
        return {k: v for k, v in params.items() if k not in ("model", "batch_size")}

    def _parameters_to_save(self) -> dict[str, Any]:
        parameters = super()._parameters_to_save()
        if parameters.get("quantifier") is not None:
            quantifier = quantifiers.get(parameters["quantifier"])
            name = quantifier.name if is_named(quantifier) else None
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

    The labels of `fit` show which axes the outputs have, and `predict` expects the same axes.
    `Calibrator` describes the arguments.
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
            reader.fitted_layout = None  # the new labels decide, and not an earlier fit
            yield reader, given
            self.layout_ = tuple(reader.layout)

    def _no_results(self, dtype: Any, *row: int) -> np.ndarray:
        """What `predict` returns for no inputs. `row` is the shape of one position's result."""
        return np.empty((0, *self.layout.positions, *row), dtype)

    def _reader(self, x: Any, **options: Any) -> Reader:
        names = ("ignore_class", "multi_label", "sampled", "max_positions")
        options |= {name: getattr(self, name) for name in names}
        return super()._reader(x, fitted_layout=self.layout_ and self.layout, **options)


def has_no_rows(x: Any) -> bool:
    """Whether `x` is an empty list, or an array or table with no rows, or several such."""
    parts = x.values() if isinstance(x, Mapping) else x[:1] if isinstance(x, list | tuple) else [x]
    return all(getattr(part, "shape", ())[:1] == (0,) for part in parts)


def check_classes(outputs: np.ndarray, fitted: int) -> np.ndarray:
    """Return `(inputs, classes)` outputs, after checking that `fit` saw as many classes."""
    if outputs.shape[1] != fitted:
        raise ValueError(
            f"Expected outputs for {fitted} classes, as at fit, got {outputs.shape[1]}. "
            "Pass outputs of the same model, and a single input with the shape (1, classes)."
        )
    return outputs


def row_chunks(outputs: np.ndarray) -> list[slice]:
    """Split the rows into parts whose temporaries stay in the processor's cache."""
    return trees.row_slices(len(outputs), max(64, 2**16 // outputs[0].size))
