"""What a guard says of each input."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from uncertainty_suite.core.display import as_columns, as_html, as_text
from uncertainty_suite.quantifiers.arrays import Array, is_float, only

if TYPE_CHECKING:
    import pandas as pd

REASONS = ("", "invalid", "unfamiliar", "unsure")
"""Why an input is not accepted. An exported guard gives the position in this tuple."""

Fields = dict[str, Array]
"""The fields of a verdict, as arrays or tensors, with `reason` as a code."""

_IF_UNKNOWN: dict[str, Any] = {
    "sets": True,
    "lower": -math.inf,
    "upper": math.inf,
    "ood_score": math.inf,
    "is_ood": True,
    "accepted": False,
    "reason": REASONS.index("invalid"),
}
_NAMES = np.array(REASONS)


@dataclass(frozen=True, eq=False)
class Verdict:
    """What `Guard.predict` says: arrays with one row for each input. It prints as a table.

    A classifier's verdict has `probabilities` and `sets`, and a regressor's has `lower` and
    `upper`. The other two are None.

    Args:
        prediction: The likeliest class; a 0 or 1 for each unit if multi-label; or the values. It is
            -1 or NaN for an invalid input, and at padding.
        uncertainty: Higher is less sure. One number for each input, or for each of its pixels or
            tokens. With several labels or values, it is that of the least sure one.
        ood_score: The monitor's score. Higher is less like the training data.
        is_ood: Whether the monitor raises the alarm.
        accepted: Whether the prediction may be used. A map or a sequence is accepted as a whole.
        reason: The first that applies of `"invalid"` (NaN or infinity in the input or output),
            `"unfamiliar"` (the alarm) and `"unsure"` (over the threshold of `max_error`); or `""`.
        probabilities: Calibrated, `(inputs, ..., classes)`. One sigmoid unit gives two classes, and
            several give one probability each.
        sets: For each class, whether it may be the true one; never all False. The shape is that of
            the probabilities. If multi-label, it is `(inputs, ..., units, 2)`: absent and present.
        lower, upper: The ends of each value's interval.
    """

    prediction: np.ndarray
    uncertainty: np.ndarray
    ood_score: np.ndarray
    is_ood: np.ndarray
    accepted: np.ndarray
    reason: np.ndarray
    # `| Any` in place of `| None` lets a type checker index the fields of the task at hand.
    probabilities: np.ndarray | Any = None
    sets: np.ndarray | Any = None
    lower: np.ndarray | Any = None
    upper: np.ndarray | Any = None

    @classmethod
    def from_fields(cls, fields: Fields) -> "Verdict":
        """Make a verdict from the outputs of an exported guard.

        Args:
            fields: NumPy arrays by name, with `reason` as its position in `REASONS`.

        Returns:
            The verdict, with `reason` as text.
        """
        prediction = fields["prediction"]
        prediction = prediction if is_float(prediction) else prediction.astype(int)
        return cls(**fields | {"prediction": prediction, "reason": _NAMES[fields["reason"]]})

    def to_dict(self) -> dict[str, np.ndarray]:
        """Return the fields that are not None, by name."""
        return {name: array for name, array in vars(self).items() if array is not None}

    def to_frame(self, index: Any = None) -> "pd.DataFrame":
        """Put the verdict into a table.

        Args:
            index: The rows' labels, such as the `index` of the DataFrame that was judged.

        Returns:
            A row for each input, and a column for each field. Several classes, units or values get
            a column each, as in `probabilities_2` and `sets_2`. For a map or a sequence, each cell
            holds that input's array.
        """
        import pandas as pd

        columns: dict[str, Any] = {}
        for name, array in self.to_dict().items():
            if self.uncertainty.ndim > 1 and _row_size(array) > 1:
                columns[name] = pd.Series(list(array), dtype=object).to_numpy()
            else:
                columns |= as_columns(name, array)
        return pd.DataFrame(columns, index=index)

    def __len__(self) -> int:
        return len(self.accepted)

    def __repr__(self) -> str:
        return as_text(*self._overview())

    def _repr_html_(self) -> str:
        return as_html(*self._overview())

    def _overview(self) -> tuple["pd.DataFrame", list[str]]:
        """A table of the fields that have one value for each input, and lines on all else."""
        import pandas as pd

        fields = self.to_dict()
        narrow = {name: x.reshape(-1) for name, x in fields.items() if _row_size(x) == 1}
        rejected = {reason: np.count_nonzero(self.reason == reason) for reason in REASONS[1:]}
        counts = "".join(f", {count:,} {reason}" for reason, count in rejected.items() if count)
        notes = [f"{np.count_nonzero(self.accepted):,} of {len(self):,} accepted{counts}."]
        if wide := [f".{name} {x.shape}" for name, x in fields.items() if name not in narrow]:
            notes.append(f"Not shown: {', '.join(wide)}.")
        return pd.DataFrame(narrow), notes


def _row_size(array: np.ndarray) -> int:
    return math.prod(array.shape[1:])


def blanked(fields: Fields, known: Array) -> Fields:
    """The fields, with values that claim nothing in the rows or positions that are not `known`."""
    return {
        name: only(known, x, _IF_UNKNOWN.get(name, math.nan if is_float(x) else -1))
        for name, x in fields.items()
    }
