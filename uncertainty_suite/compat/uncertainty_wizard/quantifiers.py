"""Quantifiers in uncertainty-wizard's style, where each property is a class method."""

import copy
import enum
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from uncertainty_suite import quantifiers as ours
from uncertainty_suite.quantifiers.heads import Head


class ProblemType(enum.Enum):
    """What kind of outputs a quantifier is meant for."""

    REGRESSION = enum.auto()
    CLASSIFICATION = enum.auto()


class Quantifier(ABC):
    """The base of custom quantifiers. They get the model's raw outputs, a few rows at a time."""

    @classmethod
    @abstractmethod
    def aliases(cls) -> list[str]:
        """The names by which it is found once registered."""

    @classmethod
    @abstractmethod
    def is_confidence(cls) -> bool:
        """Whether a higher score means more certain."""

    @classmethod
    @abstractmethod
    def takes_samples(cls) -> bool:
        """Whether `calculate` gets `(inputs, samples, ...)` or one output for each input."""

    @classmethod
    @abstractmethod
    def problem_type(cls) -> ProblemType:
        """What kind of outputs it is meant for."""

    @classmethod
    @abstractmethod
    def calculate(cls, nn_outputs: np.ndarray) -> tuple[Any, Any]:
        """Return predictions and scores, each with a row for each input."""

    @classmethod
    def cast_conf_or_unc(cls, as_confidence: bool | None, superv_scores: np.ndarray) -> np.ndarray:
        """Negate the scores, if they do not point the way that `as_confidence` asks for."""
        return superv_scores if as_confidence in (None, cls.is_confidence()) else -superv_scores

    def to_quantifier(self) -> ours.Quantifier:
        """The same as a `us.quantifiers.Quantifier`. `us.quantifiers.get` calls this."""
        return _Adapter(self)


class ConfidenceQuantifier(Quantifier):
    """A base for quantifiers whose higher scores mean more certain."""

    @classmethod
    def is_confidence(cls) -> bool:
        return True


class UncertaintyQuantifier(Quantifier):
    """A base for quantifiers whose higher scores mean less certain."""

    @classmethod
    def is_confidence(cls) -> bool:
        return False


class _Adapter(ours.Quantifier):
    """Shows a custom quantifier to the library."""

    def __init__(self, custom: Quantifier) -> None:
        self.custom = custom
        self.names = tuple(custom.aliases())
        self.takes_samples = bool(custom.takes_samples())
        self.is_confidence = bool(custom.is_confidence())
        self.reads = (
            "values" if custom.problem_type() is ProblemType.REGRESSION else "probabilities"
        )

    def for_head(self, head: Head) -> ours.Quantifier:
        """It gets raw outputs, since one that was written for logits must not get probabilities."""
        raw = copy.copy(self)
        raw.reads = "values"
        return raw

    @property
    def aliases(self) -> tuple[str, ...]:
        return tuple(self.names) or (type(self.custom).__name__,)

    def calculate(self, outputs: Any, /) -> tuple[Any, Any]:
        pair = self.custom.calculate(outputs)
        predictions, scores = (np.asarray(x) if isinstance(x, list) else x for x in pair)
        return predictions, scores

    def __repr__(self) -> str:
        return f"{type(self.custom).__name__}()"


class _BuiltIn(Quantifier):
    """Answers each class method from the library's quantifier `_ours`."""

    _ours: ClassVar[ours.Quantifier]

    @classmethod
    def aliases(cls) -> list[str]:
        return list(cls._ours.aliases)

    @classmethod
    def is_confidence(cls) -> bool:
        return cls._ours.is_confidence

    @classmethod
    def takes_samples(cls) -> bool:
        return cls._ours.takes_samples

    @classmethod
    def problem_type(cls) -> ProblemType:
        reads_classes = cls._ours.reads == "probabilities"
        return ProblemType.CLASSIFICATION if reads_classes else ProblemType.REGRESSION

    @classmethod
    def calculate(cls, nn_outputs: np.ndarray) -> tuple[Any, Any]:
        return ours.quantify(nn_outputs, cls._ours)

    def to_quantifier(self) -> ours.Quantifier:
        is_users_subclass = "_ours" not in vars(type(self))
        return super().to_quantifier() if is_users_subclass else self._ours


class MaxSoftmax(_BuiltIn, ConfidenceQuantifier):
    """See `us.quantifiers.MaxSoftmax`."""

    _ours = ours.MaxSoftmax()


class PredictionConfidenceScore(_BuiltIn, ConfidenceQuantifier):
    """See `us.quantifiers.PredictionConfidenceScore`."""

    _ours = ours.PredictionConfidenceScore()


class SoftmaxEntropy(_BuiltIn, UncertaintyQuantifier):
    """See `us.quantifiers.SoftmaxEntropy`."""

    _ours = ours.SoftmaxEntropy()


class DeepGini(_BuiltIn, UncertaintyQuantifier):
    """See `us.quantifiers.DeepGini`."""

    _ours = ours.DeepGini()


class VariationRatio(_BuiltIn, UncertaintyQuantifier):
    """See `us.quantifiers.VariationRatio`."""

    _ours = ours.VariationRatio()


class PredictiveEntropy(_BuiltIn, UncertaintyQuantifier):
    """See `us.quantifiers.PredictiveEntropy`."""

    _ours = ours.PredictiveEntropy()

    @classmethod
    def aliases(cls) -> list[str]:
        return [*super().aliases(), "PE"]


class MutualInformation(_BuiltIn, UncertaintyQuantifier):
    """See `us.quantifiers.MutualInformation`."""

    _ours = ours.MutualInformation()


class MeanSoftmax(_BuiltIn, ConfidenceQuantifier):
    """See `us.quantifiers.MeanSoftmax`."""

    _ours = ours.MeanSoftmax()


class StandardDeviation(_BuiltIn, UncertaintyQuantifier):
    """See `us.quantifiers.StandardDeviation`."""

    _ours = ours.StandardDeviation()


_BUILT_IN: dict[type, Any] = {type(each._ours): each for each in _BuiltIn.__subclasses__()}


class QuantifierRegistry:
    """The library's one table of names: what is registered here is known everywhere."""

    @classmethod
    def register(cls, quantifier: Quantifier) -> None:
        """Make a quantifier available by its aliases. It is a `ValueError` if one is taken."""
        new = ours.get(quantifier)  # type: ignore[arg-type]
        taken = {alias.casefold() for name in ours.names() for alias in ours.get(name).aliases}
        if clashes := [alias for alias in new.aliases if alias.casefold() in taken]:
            raise ValueError(f"The alias {clashes[0]!r} is registered already. Choose another.")
        ours.register(new)

    @classmethod
    def find(cls, alias: str) -> Any:
        """Return the quantifier with that alias, in any letter case."""
        found = ours.get(alias)
        if isinstance(found, _Adapter):
            return found.custom
        return _BUILT_IN[type(found)]() if type(found) in _BUILT_IN else found


def as_wanted(quantifier: Any) -> Any:
    """uncertainty-wizard takes any iterable of quantifiers, where the library takes a list."""
    are_several = isinstance(quantifier, Iterable) and not isinstance(quantifier, str | Mapping)
    return list(quantifier) if are_several else quantifier


def with_their_aliases(results: Any) -> Any:
    """Add to a dict of results the one key that uncertainty-wizard spells in another case."""
    has_entropy = isinstance(results, dict) and "PredictiveEntropy" in results
    return results | {"PE": results["PredictiveEntropy"]} if has_entropy else results


# uncertainty-wizard spreads these classes over submodules. Each of their names leads here.
for _name in (
    *("quantifier", "quantifier_registry", "one_shot_classifiers", "regression_quantifiers"),
    *("mean_softmax", "mutual_information", "predictive_entropy", "variation_ratio"),
):
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
