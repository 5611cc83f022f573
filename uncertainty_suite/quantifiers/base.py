"""What a quantifier is, and the table of their names."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from uncertainty_suite.core.registry import Registry
from uncertainty_suite.quantifiers.arrays import Array
from uncertainty_suite.quantifiers.heads import Head

DEFAULT_SAMPLES = 64
"""How many samples of each input are drawn, unless `num_samples` says otherwise."""


class NoNoiseError(ValueError):
    """Samples were asked of a model in which nothing is random."""


class Quantifier(ABC):
    """A formula from a model's outputs to a prediction and a score.

    A subclass sets the attributes that differ from the defaults, and writes `calculate`:

    >>> import uncertainty_suite as us
    >>> class Spread(Quantifier):
    ...     is_confidence = True
    ...
    ...     def calculate(self, probs):
    ...         return probs.argmax(axis=-1), probs.max(axis=-1) - probs.min(axis=-1)
    >>> us.quantify([[0.25, 0.75]], Spread())
    Quantified(predictions=array([1]), scores=array([0.5]))

    Attributes:
        names: What it is called once registered. The class name is a name too.
        takes_samples: Whether it reads `(inputs, samples, ...)` or one output for each input.
        min_samples: The fewest samples from which the score means anything.
        needs_noise: Whether its samples must differ, since it has no other source of doubt.
        is_confidence: Whether a higher score means more certain.
        is_variance: Whether a regression score is a variance, and not a standard deviation.
        reads: `"probabilities"` gets a distribution on the last axis, whatever the model's head.
            `"values"` gets one output as it is, and `"outputs"` all of them in their structure.
    """

    names: Sequence[str] = ()
    takes_samples: bool = False
    min_samples: int = 2
    needs_noise: bool = True
    is_confidence: bool = False
    is_variance: bool | None = None
    reads: Literal["probabilities", "values", "outputs"] = "probabilities"

    @abstractmethod
    def calculate(self, outputs: Array, /) -> tuple[Array, Array]:
        """Return predictions and scores, each with the inputs on the first axis."""

    def for_head(self, head: Head) -> "Quantifier":
        """The quantifier that reads outputs with this meaning. Most read all alike."""
        return self

    @property
    def aliases(self) -> tuple[str, ...]:
        """All of its names, the usual one first."""
        own = (self.names,) if isinstance(self.names, str) else self.names
        return (*own, type(self).__name__)

    @property
    def name(self) -> str:
        """Its usual name."""
        return self.aliases[0]

    def _is_per_position(self) -> bool:
        """Whether it is known to treat each pixel or token by itself, as our own formulas do."""
        return type(self).calculate.__module__.startswith(__package__)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


QuantifierLike = str | Quantifier | type[Quantifier]
_Q = TypeVar("_Q", bound=Quantifier | type[Quantifier])
_REGISTRY = Registry[Quantifier]("quantifier")


def register(quantifier: _Q) -> _Q:
    """Make a quantifier available by its names. It works as a class decorator.

    Defining a class again, as notebooks do, replaces it. The names of other classes are refused.
    """
    new = get(quantifier)
    _REGISTRY.add(new, *new.aliases)
    return quantifier


def get(quantifier: QuantifierLike) -> Quantifier:
    """Return the quantifier for a name (in any letter case), a class or an instance."""
    if isinstance(quantifier, Quantifier):
        return quantifier
    if inspect.isclass(quantifier) and issubclass(quantifier, Quantifier):
        return quantifier()
    if isinstance(quantifier, str):
        return _REGISTRY.find(quantifier)
    if hasattr(quantifier, "to_quantifier"):  # one in another library's style, from `compat`
        foreign: Any = quantifier
        return (foreign() if inspect.isclass(foreign) else foreign).to_quantifier()
    raise TypeError(
        f"Expected a quantifier's name or a Quantifier, got {quantifier!r}. "
        f"Subclass us.quantifiers.Quantifier, or choose from: {', '.join(names())}."
    )


def names() -> list[str]:
    """The usual name of each registered quantifier."""
    return _REGISTRY.names()


def is_named(quantifier: Quantifier) -> bool:
    """Whether its name alone gives an equal quantifier, so that it can be saved by name."""
    known = _REGISTRY.get(quantifier.name)
    return type(known) is type(quantifier) and vars(known) == vars(quantifier)
