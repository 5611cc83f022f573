"""What a model's output means, and how it becomes class probabilities."""

from collections.abc import Iterable
from enum import Enum
from typing import Any

import numpy as np

from uncertainty_suite.quantifiers.arrays import Array, SameArray, namespace, other_axes, softmax

SUM_TOLERANCE = 0.02
"""How far from 1 probabilities may sum: half precision and rounded files get this far."""

_CLASSES_LAST = "Move the classes to the last axis, with a Permute layer at the end of the model."
_REMEDY = (
    "If the outputs are logits, pass from_logits=True. If each unit is a sigmoid of its own, pass "
    "multi_label=True. For regression, use the quantifier 'std'."
)


class Head(Enum):
    """The meaning of one output's last axis.

    The library reads it from a model's last layer and loss. You need one only for `quantify` on
    the outputs of a regression head, and to write a `Predictor`. Besides the members below there is
    one for each set of quantiles: see `of_quantiles`.
    """

    SOFTMAX = "softmax"
    """Probabilities of classes that exclude each other."""
    SIGMOID = "sigmoid"
    """A probability for each unit, which is a two-class problem of its own."""
    LOGITS = "logits"
    """What a softmax would turn into probabilities."""
    SIGMOID_LOGITS = "sigmoid_logits"
    """What a sigmoid would turn into probabilities."""
    LINEAR = "linear"
    """Neither probabilities nor declared to be logits."""
    VALUES = "values"
    """A regressor's predictions, by its loss or its targets."""
    GAUSSIAN = "gaussian"
    """The means of all units, and then their standard deviations."""
    OTHER_AXIS = "other_axis"
    """Logits whose classes are not on the last axis."""
    UNKNOWN = "unknown"
    """Nothing is known. The values are read as probabilities, and refused if they are not."""

    @classmethod
    def of_quantiles(cls, levels: Iterable[float]) -> "Head":
        """The head whose last axis holds all units at the lowest level, then all at the next.

        >>> Head.of_quantiles([0.1, 0.9]).levels
        (0.1, 0.9)

        Args:
            levels: Rising levels between 0 and 1.

        Returns:
            The member for these levels. One level has no spread, and gives `VALUES`.
        """
        words = [str(float(level)) for level in levels]
        return cls(" ".join(["quantiles", *words])) if len(words) > 1 else cls.VALUES

    @classmethod
    def _missing_(cls, value: object) -> Any:
        """Members for quantiles are made on demand, as `enum.Flag` makes its combinations."""
        if not (isinstance(value, str) and value.startswith("quantiles ")):
            return None
        member = object.__new__(cls)
        member._name_, member._value_ = "QUANTILES", value
        return cls._value2member_map_.setdefault(value, member)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Head, (self.value,)

    @property
    def levels(self) -> tuple[float, ...]:
        """The levels of a head of quantiles. Other heads have none."""
        return tuple(map(float, self.value.split()[1:]))

    @property
    def has_spread(self) -> bool:
        """Whether each output says how far the target may be: a Gaussian, or quantiles."""
        return self is Head.GAUSSIAN or bool(self.levels)

    @property
    def is_regression(self) -> bool:
        """Whether the outputs are known to be about real values."""
        return self is Head.VALUES or self.has_spread

    def split(self, outputs: Array) -> list[Array]:
        """Cut the last axis of a regression head into its parts.

        Args:
            outputs: An array or tensor with this meaning.

        Returns:
            The means and the deviations, or each quantile, each of shape `(..., units)`. For any
            other head, a list of just the outputs.

        Raises:
            ValueError: If the last axis does not divide into those parts.
        """
        count = 2 if self is Head.GAUSSIAN else len(self.levels)
        if not count:
            return [outputs]
        units, rest = divmod(outputs.shape[-1], count)
        if rest:
            raise ValueError(
                f"Expected {count} columns for each unit of a head of the kind '{self.value}', got "
                f"{outputs.shape[-1]} in all. End the model with a GaussianHead or a QuantileHead "
                "that matches its loss."
            )
        return [outputs[..., part * units : (part + 1) * units] for part in range(count)]

    @property
    def are_logits(self) -> bool:
        """Whether a softmax or a sigmoid has yet to be applied."""
        return self in (Head.LOGITS, Head.SIGMOID_LOGITS)

    def decide(
        self,
        from_logits: bool | None = None,
        multi_label: bool | None = None,
        targets: np.ndarray | None = None,
        outputs: np.ndarray | None = None,
    ) -> "Head":
        """Settle what the outputs mean, given all that is known. This is decided nowhere else.

        A softmax or sigmoid in the model counts first, and is never applied twice. Then come the
        user's arguments, the model's loss, and last the targets.

        Args:
            from_logits, multi_label: What the user said, as in `predict_quantified`.
            targets: Those of a fit, which tell logits from a regressor's values.
            outputs: Some of the model's outputs, of any rows. They are needed with `targets`.

        Returns:
            The settled meaning. `LINEAR` is left if nothing decides.
        """
        if from_logits is None and targets is not None and outputs is not None:
            is_undecided = self is Head.UNKNOWN and bool(_outside_unit_range(outputs).any())
            if is_undecided or self is Head.LINEAR:
                found = _by_targets(np.asarray(targets), outputs.shape[1:])
                return found.decide(None, multi_label)
        if self in (Head.SOFTMAX, Head.SIGMOID):
            return Head.SIGMOID if multi_label else self
        if self is Head.OTHER_AXIS or self.has_spread:
            return self
        if from_logits is None:
            if self in (Head.LINEAR, Head.VALUES):
                return self
            from_logits = self is not Head.UNKNOWN
        if multi_label is None:
            multi_label = self is Head.SIGMOID_LOGITS
        if from_logits:
            return Head.SIGMOID_LOGITS if multi_label else Head.LOGITS
        return Head.SIGMOID if multi_label else Head.UNKNOWN

    def probabilities(self, outputs: SameArray) -> SameArray:
        """Turn outputs with this meaning into a distribution on the last axis.

        Args:
            outputs: An array or tensor.

        Returns:
            Probabilities. A sigmoid unit becomes the two classes `(1 − p, p)`, so k units give
            `(..., k, 2)`, and one gives `(..., 2)`.

        Raises:
            ValueError: If the outputs are not known to be about classes on the last axis.
        """
        xp = namespace(outputs)
        one_unit = outputs.shape[-1] == 1
        if self.has_spread:
            raise ValueError(
                f"Expected class probabilities, but the model is a regressor ({self.value}). "
                "Use the quantifier 'std' or 'interval'."
            )
        if self in (Head.LINEAR, Head.VALUES):
            raise ValueError(
                "Expected class probabilities, but the model ends in neither a softmax nor a "
                "sigmoid, and its loss does not say from_logits. If the outputs are logits, pass "
                "from_logits=True. For regression, use the quantifier 'std'."
            )
        if self is Head.OTHER_AXIS:
            raise ValueError(f"The model's loss has its classes on another axis. {_CLASSES_LAST}")
        if self is Head.SOFTMAX and one_unit:
            raise ValueError(
                "The model ends in a softmax over one unit, which is 1 for every input. "
                "Use a sigmoid, or two units."
            )
        logits = self.are_logits
        if self._is_unitwise(outputs):
            unit = outputs[..., 0] if one_unit else outputs
            outputs = xp.stack([xp.zeros_like(unit) if logits else 1 - unit, unit], axis=-1)
        return softmax(outputs) if logits else outputs

    def check(self, outputs: np.ndarray, first_row: int = 0) -> None:
        """Refuse outputs that should be probabilities and are not. NaN passes.

        Args:
            outputs: An array with this meaning.
            first_row: The number of its first row in the whole input, for the message.

        Raises:
            ValueError: If a value is outside [0, 1], or a distribution does not sum to 1.
        """
        if self in _PROBABILITIES:
            self._check(outputs, self._totals(outputs), first_row)

    def _extremes(self, outputs: Array) -> Array:
        """For each row, the least and greatest value and the least and greatest sum.

        A compiled program returns these four numbers, so that the outputs can be checked without
        leaving the device. It is None for a head that `check` lets pass.
        """
        if self not in _PROBABILITIES:
            return None
        xp, parts = namespace(outputs), (outputs, self._totals(outputs))
        return xp.stack([f(x, axis=other_axes(x)) for x in parts for f in (xp.min, xp.max)], axis=1)

    def _check_extremes(self, extremes: np.ndarray, first_row: int = 0) -> None:
        """`check`, given the `_extremes` of the outputs."""
        self._check(extremes[:, :2], extremes[:, 2:], first_row)

    def _totals(self, outputs: Array) -> Array:
        xp = namespace(outputs)
        if self._is_unitwise(outputs):
            return xp.ones_like(outputs[..., :1])
        return xp.sum(outputs, axis=-1, keepdims=True)

    def _check(self, outputs: np.ndarray, totals: np.ndarray, first_row: int) -> None:
        outside = _outside_unit_range(outputs)
        if outside.any():
            at = tuple(np.argwhere(outside)[0])
            raise ValueError(
                f"Expected probabilities, but row {first_row + at[0]} holds {outputs[at]:.3g}. "
                + _REMEDY
            )
        wrong = np.abs(totals - 1) > SUM_TOLERANCE
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0])
            raise ValueError(
                f"Expected probabilities on the last axis, but row {first_row + at[0]} sums to "
                f"{totals[at]:.3g}. " + (_CLASSES_LAST if self is Head.SOFTMAX else _REMEDY)
            )

    def _is_unitwise(self, outputs: Array) -> bool:
        """Whether each unit is a two-class problem of its own."""
        return self in (Head.SIGMOID, Head.SIGMOID_LOGITS) or outputs.shape[-1] == 1


_PROBABILITIES = (Head.SOFTMAX, Head.SIGMOID, Head.UNKNOWN)


def _outside_unit_range(outputs: np.ndarray) -> np.ndarray:
    return (outputs < -1e-6) | (outputs > 1 + 1e-6)


def _by_targets(targets: np.ndarray, row_shape: tuple[int, ...]) -> Head:
    """What linear outputs with rows of this shape must be, to have been trained on these."""
    if targets.dtype.kind not in "biuf" or not targets.size:
        return Head.LINEAR
    units, targets = row_shape[-1] if row_shape else 1, targets.astype(float)
    are_flags = bool(np.isin(targets, (0, 1)).all())
    if units == 1:
        return Head.SIGMOID_LOGITS if are_flags else Head.VALUES
    if targets.ndim > 1 and targets.shape[-1] == units:
        if targets.min() >= 0 and np.allclose(targets.sum(axis=-1), 1, atol=1e-3):
            return Head.LOGITS
        return Head.SIGMOID_LOGITS if are_flags else Head.VALUES
    return Head.LOGITS if np.isin(targets, np.arange(units)).all() else Head.VALUES
