"""Compare quantifiers on labelled data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from uncertainty_suite.calibration.reader import Reader
from uncertainty_suite.calibration.spreads import Spread
from uncertainty_suite.core.checks import check_count, check_fraction
from uncertainty_suite.core.display import as_html, as_text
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
    """What lies behind one row of a judgement.

    Attributes:
        scores: Higher is less sure, so confidences are negated.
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


@dataclass(frozen=True, eq=False)
class Judgement:
    """The result of `judge`. `us.plots.judgement` draws it.

    Attributes:
        table: A row of metrics for each quantifier.
        evidence: The arrays behind each row, by the row's name.
        labels: The true classes or targets. For maps, these and the evidence hold the positions
            that were judged, in one axis.
        by_class: For classes, each quantifier's `us.metrics.class_table`, with the smallest sets
            that cover `coverage` of all inputs, and with that share of the surest accepted.
        failures: For each quantifier that fails some class there, sentences that say how.
    """

    table: "pd.DataFrame"
    evidence: dict[str, Evidence] = field(repr=False)
    labels: np.ndarray = field(repr=False)
    by_class: "pd.DataFrame | None" = field(default=None, repr=False)
    failures: dict[str, list[str]] = field(default_factory=dict, repr=False)

    @property
    def is_regression(self) -> bool:
        """Whether it judges intervals, and not classes."""
        return "rmse" in self.table

    @property
    def notes(self) -> list[str]:
        """The `failures` of the first quantifier that has any, which are shown under the table."""
        first = list(self.failures.items())[:1]
        return [f"{name}: {sentence}" for name, sentences in first for sentence in sentences]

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
        labels: Class indices, one-hot rows, or real targets, in the order of `x`. Leave them
            out if `x` is a data set of `(x, y)` batches.
        quantifiers: By default `"std"` if some label is not a whole number or the model has
            a head or loss of regression, and otherwise every quantifier of classes that applies.
            A `QuantileHead` is also judged by its interval.
        bins: The number of bins of the calibration errors.
        coverage: The level of the Gaussian intervals that standard deviations are turned into,
            and that `Bounds` are meant to have. For classes, that of the sets in `by_class`.
        ignore_class, multi_label, sampled, max_positions: For a classifier's maps, sequences and
            sigmoid units, as for the calibrators. Each position or unit counts as an input.
        model, num_samples, batch_size, seed, from_logits, handles_nan: As in `predict_quantified`.

    Returns:
        A `Judgement`. For classes its table has `accuracy`, `nll`, `brier`, `ece`,
        `adaptive_ece`, `error_auroc` (NaN unless some inputs are right and some wrong) and
        `aurc`. For regression it has `rmse`, `nll`, `crps`, `coverage`, `width`,
        `interval_score` and `aurc`. An interval has no `nll`, and the `crps` of its Gaussian.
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
    some = given.some()
    named = _by_name(_usual(some, reader, coverage) if quantifiers is None else quantifiers)
    chosen = list(named.values())
    if chosen[0].reads == "probabilities":
        truth, rows, tables = _judge_classes(reader, chosen, bins, coverage)
        by_class = pd.concat(dict(zip(named, tables, strict=True)), names=["quantifier"])
        said = zip(named, (class_failures(each, coverage) for each in tables), strict=True)
        failures = {name: sentences for name, sentences in said if sentences}
    else:
        by_class, failures = None, {}
        spreads = reader.spreads(chosen)
        truth = given.all()
        levels = [q.coverage if isinstance(q, PredictionInterval) else coverage for q in chosen]
        rows = [_judge_spread(truth, *each) for each in zip(spreads, levels, strict=True)]
    table = pd.DataFrame([row for row, _ in rows], index=pd.Index(list(named), name="quantifier"))
    evidence = dict(zip(named, (found for _, found in rows), strict=True))
    return Judgement(table, evidence, truth, by_class, failures)


def _usual(labels: np.ndarray, reader: Reader, coverage: float) -> tuple[QuantifierLike, ...]:
    if isinstance(reader.x, Bounds) and reader.model is None:
        return (PredictionInterval(coverage),)
    if reader.declared_head().levels:
        return PredictionInterval(coverage), "std"
    if (labels.dtype.kind == "f" and (labels != np.floor(labels)).any()) or reader.is_regressor():
        return ("std",)
    return _POINT + _SAMPLING if reader.has_samples() else _POINT


def _by_name(wanted: Any) -> dict[str, Quantifier]:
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
    if multi_label:
        counted, count = labels != IGNORED, 2 * reader.units
        classes, labels = (labels + 2 * np.arange(reader.units))[counted], labels[counted]
    of_units = multi_label or reader.units == 1
    rows, tables, shared = [], [], {}
    for predictions, scores, probs in classified:
        if id(probs) not in shared:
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
    """Mark that share of the scores, and those that tie with them."""
    return scores <= np.quantile(scores, share, method="inverted_cdf")


def _judge_spread(
    labels: np.ndarray, spread: Spread, coverage: float
) -> tuple[dict[str, float], Evidence]:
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
