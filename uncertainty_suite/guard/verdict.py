"""What a guard says of each input."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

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
    """Arrays with one row for each input. Those of the other task are None.

    Attributes:
        prediction: The likeliest class; a 0 or 1 for each unit if multi-label; or the values. It is
            -1 or NaN for an invalid input, and at padding.
        uncertainty: Higher is less sure. One number for each input, or for each of its pixels or
            tokens. Of several labels or values, the least sure counts.
        ood_score, is_ood: The monitor's score, and its alarm.
        accepted: Whether the prediction may be used. It is for the whole input, as the alarm is.
        reason: The first that applies of `"invalid"` (NaN or infinity in the input or output),
            `"unfamiliar"` (the alarm) and `"unsure"` (over the threshold of `max_error`); or `""`.
        probabilities: Calibrated, `(inputs, ..., classes)`. One sigmoid unit gives two classes, and
            several give one probability each.
        sets: Booleans like the probabilities, never all False. Several sigmoid units give
            `(inputs, ..., units, 2)`, for absent and present.
        lower, upper: The ends of each value's interval.
    """

    prediction: np.ndarray
    uncertainty: np.ndarray
    ood_score: np.ndarray
    is_ood: np.ndarray
    accepted: np.ndarray
    reason: np.ndarray
    probabilities: Any = None
    sets: Any = None
    lower: Any = None
    upper: Any = None

    @classmethod
    def from_fields(cls, fields: Fields) -> "Verdict":
        """From a dict of arrays such as an exported guard returns."""
        prediction = fields["prediction"]
        prediction = prediction if is_float(prediction) else prediction.astype(int)
        return cls(**fields | {"prediction": prediction, "reason": _NAMES[fields["reason"]]})

    def __len__(self) -> int:
        return len(self.accepted)

    def to_dict(self) -> dict[str, np.ndarray]:
        """The fields that are not None, by name."""
        return {name: array for name, array in vars(self).items() if array is not None}

    def to_frame(self, index: Any = None) -> "pd.DataFrame":
        """A table with a row for each input, and a column for each field.

        Several classes, units or values get a column each, as in `probabilities_2` and `sets_2`.
        Of a map or a sequence, each cell holds the input's array.

        Args:
            index: The rows' labels, such as the `index` of the DataFrame that was judged.
        """
        import pandas as pd

        columns: dict[str, Any] = {}
        for name, array in self.to_dict().items():
            if math.prod(array.shape[1:]) == 1:
                columns[name] = array.reshape(-1)
            elif self.uncertainty.ndim > 1:
                columns[name] = pd.Series(list(array), dtype=object).to_numpy()
            else:
                for at in np.ndindex(array.shape[1:]):
                    columns["_".join(map(str, (name, *at)))] = array[:, *at]
        return pd.DataFrame(columns, index=index)


def blanked(fields: Fields, known: Array) -> Fields:
    """The fields, which claim nothing of the rows or positions that are not `known`."""
    return {
        name: only(known, x, _IF_UNKNOWN.get(name, math.nan if is_float(x) else -1))
        for name, x in fields.items()
    }
