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
        takes_samples: Whether it reads samples `(inputs, samples, ...)`. If not, it is a *point
            quantifier*, which reads one output for each input.
        min_samples: The fewest samples from which the score means anything.
        needs_noise: Whether it finds doubt only where the samples differ. If so, an output that no
            noise reaches is refused, because it would look certain.
        is_confidence: Whether a higher score means more certain.
        is_variance: Whether a regression score is a variance, and not a standard deviation.
        reads: What `calculate` gets. With `"probabilities"`, one output as a distribution on the
            last axis, even if the model gives logits or sigmoids. With `"values"`, one output as
            it is. With `"outputs"`, all of a model's outputs, in their list or dict.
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
        """Apply the formula to a chunk of inputs. Users call `quantify`, which checks them first.

        Args:
            outputs, probs, samples: Its one argument, by whichever name a subclass gives it. The
                shape is `(inputs, samples, ...)` if `takes_samples`, or else `(inputs, ...)`.

        Returns:
            Predictions and scores, each with the inputs on the first axis.
        """

    def for_head(self, head: Head) -> "Quantifier":
        """Adapt the formula to what an output means. Most formulas need not.

        Args:
            head: The meaning of the output that `calculate` is about to get.

        Returns:
            The quantifier to use for that output: this one, or a changed copy.
        """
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

    def _has_our_formula(self) -> bool:
        """Whether `calculate` is the library's own.

        Only then is it known to run on tensors, and to treat each pixel or token by itself.
        """
        return type(self).calculate.__module__.startswith(__package__)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


QuantifierLike = str | Quantifier | type[Quantifier]
_Q = TypeVar("_Q", bound=Quantifier | type[Quantifier])
_REGISTRY = Registry[Quantifier]("quantifier")


def register(quantifier: _Q) -> _Q:
    """Make a quantifier available by its names. It works as a class decorator.

    Defining a class again, as notebooks do, replaces it.

    Args:
        quantifier: A subclass of `Quantifier` that needs no arguments, or an instance.

    Returns:
        What it was given.

    Raises:
        ValueError: If one of its names belongs to another class.
    """
    new = get(quantifier)
    _REGISTRY.add(new, *new.aliases)
    return quantifier


def get(quantifier: QuantifierLike) -> Quantifier:
    """Find a quantifier.

    >>> get("MI")
    MutualInformation()

    Args:
        quantifier: A name in any letter case, a subclass of `Quantifier`, or an instance.

    Returns:
        An instance.

    Raises:
        ValueError: If the name is unknown.
        TypeError: If it is none of those three.
    """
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
