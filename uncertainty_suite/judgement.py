"""Compare quantifiers on labelled data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.reader import Reader
from uncertainty_suite.calibration.spreads import Spread
from uncertainty_suite.core.checks import check_count, check_fraction
from uncertainty_suite.core.display import as_html, as_text, frame_of
from uncertainty_suite.metrics import classification, regression
from uncertainty_suite.metrics.by_class import class_failures, count_by_class, tabulate
from uncertainty_suite.metrics.inputs import as_targets, pick
from uncertainty_suite.metrics.layout import IGNORED
from uncertainty_suite.metrics.ranking import aurc, auroc
from uncertainty_suite.quantifiers import PredictionInterval, Quantifier, get
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES, QuantifierLike
from uncertainty_suite.quantifiers.distributions import Bounds, normal_score

if TYPE_CHECKING:
    import pandas as pd

_POINT = ("max_softmax", "pcs", "softmax_entropy", "deep_gini")
_SAMPLING = ("mean_softmax", "var_ratio", "pred_entropy", "mutual_information")


class Evidence(NamedTuple):
    """The arrays behind one row of a `Judgement`.

    Args:
        predictions: The quantifier's classes or values.
        scores: Higher is less sure, so confidences are negated. For regression, the standard
            deviation, or half the width of an interval.
        losses: Whether the class is wrong; for regression, the absolute error.
        reliability: For classes, the bins of the calibration error.
        interval: For regression, the lower and upper bounds.
        of_units: Whether `reliability` is that of sigmoid units, and not of the top probability.
    """

    predictions: np.ndarray
    scores: np.ndarray
    losses: np.ndarray
    reliability: classification.Reliability | None = None
    interval: Bounds | None = None
    of_units: bool = False

    def to_frame(self) -> "pd.DataFrame":
        """A table of each input's `prediction`, `score` and `loss`, and any `lower` and `upper`."""
        columns = {"prediction": self.predictions, "score": self.scores, "loss": self.losses}
        return frame_of(columns | (self.interval._asdict() if self.interval else {}))

    def _repr_html_(self) -> str:
        return as_html(self.to_frame())


@dataclass(frozen=True, eq=False, repr=False)
class Judgement:
    """What `judge` returns. It shows as its table, and `us.plots.judgement` draws it.

    Args:
        table: A row of metrics for each quantifier.
        evidence: The arrays behind each row, by the row's name.
        labels: The true classes or targets. For maps, these and the evidence hold the positions
            that were judged, in one axis.
        by_class: For classes, each quantifier's `us.metrics.class_table`. Its sets are the smallest
            that cover a share `coverage` of all inputs, and it accepts that share of the surest.
        failures: For each quantifier that fails some class in `by_class`, sentences that say how.
    """

    table: "pd.DataFrame"
    evidence: dict[str, Evidence]
    labels: np.ndarray
    by_class: "pd.DataFrame | None" = None
    failures: dict[str, list[str]] = field(default_factory=dict)

    @property
    def is_regression(self) -> bool:
        """Whether it judges intervals, and not classes."""
        return "rmse" in self.table

    @property
    def notes(self) -> list[str]:
        """The `failures` of the first quantifier that has any, which are shown under the table."""
        first = list(self.failures.items())[:1]
        return [f"{name}: {sentence}" for name, sentences in first for sentence in sentences]

    def to_frame(self) -> "pd.DataFrame":
        """A copy of `table`."""
        return self.table.copy()

    def __repr__(self) -> str:
        return as_text(self.table, self.notes)

    def _repr_html_(self) -> str:
        return as_html(self.table, self.notes)


def judge(
    x: Any,
    labels: ArrayLike | None = None,
    quantifiers: QuantifierLike | Sequence[QuantifierLike] | None = None,
    *,
    model: Any = None,
    bins: int = 15,
    coverage: float = 0.9,
    num_samples: int = DEFAULT_SAMPLES,
    batch_size: int | None = None,
    seed: int | None = None,
    from_logits: bool | None = None,
    handles_nan: bool = False,
    ignore_class: int | None = None,
    multi_label: bool | None = None,
    sampled: bool | None = None,
    max_positions: int | None = None,
) -> Judgement:
    """Measure how well each quantifier knows when the model is wrong, from one set of samples.

    >>> probs = [[0.9, 0.1], [0.4, 0.6], [0.2, 0.8]]
    >>> judge(probs, [0, 0, 1], "pcs").table.loc["pcs", ["accuracy", "error_auroc"]].tolist()
    [0.6666666666666666, 1.0]

    Args:
        x: The inputs of `model`. Without a model: `(inputs, classes)` probabilities, samples of
            shape `(inputs, samples, ...)`, or a regressor's `Bounds` or `(mean, std)`.
        labels: Class numbers, one-hot rows, or real targets, in the order of `x`. Leave them
            out if `x` is a data set of `(x, y)` batches.
        quantifiers: One or several, as names or objects. For classes, the default is every
            built-in quantifier that applies. It is `"std"` if some label is not a whole number
            or the model has a head or loss of regression. A `QuantileHead` is also judged by its
            interval.
        model: A model to run on `x`. A stochastic model or an ensemble is sampled.
        bins: The number of bins of the calibration errors.
        coverage: For regression, the share of targets that intervals are meant to hold. A standard
            deviation becomes the Gaussian interval of that level. For classes, the level of the
            sets in `by_class`.
        num_samples: How many samples a stochastic model draws for each input.
        batch_size: How many rows the model gets at a time.
        seed: Makes the samples repeatable.
        from_logits: Whether the outputs are logits. None asks the model's last layer and loss.
        handles_nan: Pass True if the model fills in missing inputs itself.
        ignore_class, multi_label, sampled, max_positions: For a classifier's maps, sequences and
            sigmoid units; see `us.calibration.Calibrator`. Each position or unit counts as
            an input.

    Returns:
        A `Judgement`. For classes its table has `accuracy`, `nll`, `brier`, `ece`,
        `adaptive_ece`, `error_auroc` (NaN unless some inputs are right and some wrong) and
        `aurc`. For regression it has `rmse`, `nll`, `crps`, `coverage`, `width`,
        `interval_score` and `aurc`. An interval has no `nll`, and the `crps` of its Gaussian.

    Raises:
        ValueError: If a row has NaN, the labels do not suit the outputs, or quantifiers of classes
            are mixed with those of regression.
        TypeError: If a quantifier needs samples that the model cannot give.
    """
    import pandas as pd

    check_count("bins", bins)
    check_fraction("coverage", coverage)
    reader = Reader(
        x,
        model,
        num_samples=num_samples,
        batch_size=batch_size,
        seed=seed,
        from_logits=from_logits,
        handles_nan=handles_nan,
        ignore_class=ignore_class,
        multi_label=multi_label,
        sampled=sampled,
        max_positions=max_positions,
    )
    given = reader.with_labels(labels)
    first_labels = given.some()
    if quantifiers is None:
        quantifiers = _default_quantifiers(first_labels, reader, coverage)
    named = _by_name(quantifiers)
    chosen = list(named.values())
    if chosen[0].reads == "probabilities":
        truth, rows, tables = _judge_classes(reader, chosen, bins, coverage)
        by_class = pd.concat(dict(zip(named, tables, strict=True)), names=["quantifier"])
        failures = {
            name: sentences
            for name, each in zip(named, tables, strict=True)
            if (sentences := class_failures(each, coverage))
        }
    else:
        by_class, failures = None, {}
        spreads = reader.spreads(chosen)
        truth = given.all()
        levels = [q.coverage if isinstance(q, PredictionInterval) else coverage for q in chosen]
        rows = [_judge_spread(truth, *each) for each in zip(spreads, levels, strict=True)]
    table = pd.DataFrame([row for row, _ in rows], index=pd.Index(list(named), name="quantifier"))
    evidence = dict(zip(named, (found for _, found in rows), strict=True))
    return Judgement(table, evidence, truth, by_class, failures)


def _default_quantifiers(
    labels: np.ndarray, reader: Reader, coverage: float
) -> tuple[QuantifierLike, ...]:
    if isinstance(reader.x, Bounds) and reader.model is None:
        return (PredictionInterval(coverage),)
    if reader.declared_head().levels:
        return PredictionInterval(coverage), "std"
    if (labels.dtype.kind == "f" and (labels != np.floor(labels)).any()) or reader.is_regressor():
        return ("std",)
    return _POINT + _SAMPLING if reader.has_samples() else _POINT


def _by_name(wanted: Any) -> dict[str, Quantifier]:
    """The quantifiers by the names of their rows. A name that repeats gets its position added."""
    chosen = [get(each) for each in (wanted if isinstance(wanted, list | tuple) else [wanted])]
    if len({each.reads == "probabilities" for each in chosen}) != 1:
        raise ValueError(f"Expected quantifiers all of classes or all of regression, got {chosen}.")
    named: dict[str, Quantifier] = {}
    for position, each in enumerate(chosen):
        named[f"{each.name} ({position})" if each.name in named else each.name] = each
    return named


def _judge_classes(
    reader: Reader, quantifiers: list[Quantifier], bins: int, coverage: float
) -> tuple[np.ndarray, list[tuple[dict[str, float], Evidence]], list["pd.DataFrame"]]:
    """The labels and, for each quantifier, its row of metrics, evidence and table by class."""
    classified, labels = reader.classes(quantifiers), reader.truth()
    counted: Any = slice(None)
    classes, count, multi_label = labels, max(reader.units, 2), reader.layout.multi_label
    if multi_label:  # unit u has the classes 2u and 2u + 1
        counted, count = labels != IGNORED, 2 * reader.units
        classes, labels = (labels + 2 * np.arange(reader.units))[counted], labels[counted]
    of_units = multi_label or reader.units == 1
    rows, tables, shared = [], [], {}
    for predictions, scores, probs in classified:
        if id(probs) not in shared:  # quantifiers that read the same array share its metrics
            shared[id(probs)] = _judge_probabilities(
                labels, probs[counted], of_units, bins, coverage
            )
        curve, quality, covered = shared[id(probs)]
        predictions, scores = predictions[counted], scores[counted]
        wrong = predictions != labels
        row = {
            "accuracy": float(np.mean(~wrong)),
            **quality,
            "error_auroc": auroc(wrong, scores) if 0 < wrong.mean() < 1 else np.nan,
            "aurc": aurc(wrong, scores),
        }
        rows.append((row, Evidence(predictions, scores, wrong, curve, of_units=of_units)))
        counts = count_by_class(classes, count, wrong, covered, _lowest(scores, coverage))
        tables.append(tabulate(counts, multi_label))
    return labels, rows, tables


def _judge_probabilities(
    labels: np.ndarray, probs: np.ndarray, of_units: bool, bins: int, coverage: float
) -> tuple[classification.Reliability, dict[str, float], np.ndarray]:
    """The reliability curve, the metrics, and which rows one threshold for all classes covers."""
    claimed = probs[:, 1] if of_units else probs
    curve = classification.reliability_curve(labels, claimed, bins)
    quality = {
        "nll": classification.nll(labels, probs),
        "brier": classification.brier_score(labels, probs),
        "ece": curve.error,
        "adaptive_ece": classification.calibration_error(labels, claimed, bins, True),
    }
    return curve, quality, _lowest(-pick(labels, probs), coverage)


def _lowest(scores: np.ndarray, share: float) -> np.ndarray:
    """Which scores are among the lowest `share`, or tie with those."""
    return scores <= np.quantile(scores, share, method="inverted_cdf")


def _judge_spread(
    labels: np.ndarray, spread: Spread, coverage: float
) -> tuple[dict[str, float], Evidence]:
    """A regression quantifier's row of metrics, and its evidence."""
    centre, scale, is_interval = spread
    targets = as_targets("labels", labels, centre)
    z = normal_score((1 + coverage) / 2)
    std, reach = (scale / z, scale) if is_interval else (scale, scale * z)
    interval, errors = Bounds(centre - reach, centre + reach), abs(targets - centre)
    row = {
        "rmse": float(np.sqrt(np.mean(errors**2, dtype=np.float64))),
        "nll": np.nan if is_interval else regression.gaussian_nll(targets, centre, scale),
        "crps": regression.gaussian_crps(targets, centre, std),
        "coverage": regression.interval_coverage(targets, *interval),
        "width": regression.interval_width(*interval),
        "interval_score": regression.interval_score(targets, *interval, 1 - coverage),
        "aurc": aurc(errors.ravel(), scale.ravel()),
    }
    return row, Evidence(centre, scale, errors, interval=interval)
