"""What one call needs of a model, with the checks of the user's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from uncertainty_suite.core.checks import check_count, check_seed
from uncertainty_suite.core.conventions import CURRENT, Conventions
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES
from uncertainty_suite.quantifiers.stopping import check_tolerance

MOST_SAMPLES = 1_000_000


@dataclass(frozen=True)
class Request:
    """What one call needs of a model. A `Predictor`'s `run` gets it.

    Args:
        point: Whether one output for each input is needed, for a point quantifier.
        samples: Whether samples are needed.
        scoring: Whether quantifiers will read the outputs, so that their meaning must be known.
        num_samples, batch_size, seed, shared_masks, handles_nan, conventions, tolerance: As in
            `predict_quantified`.
        options: The keywords that only this kind of model knows.
    """

    point: bool
    samples: bool
    scoring: bool = True
    num_samples: int = DEFAULT_SAMPLES
    batch_size: int | None = None
    seed: int | None = None
    handles_nan: bool = False
    shared_masks: bool = False
    conventions: Conventions = CURRENT
    tolerance: float | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples)
        if self.num_samples > MOST_SAMPLES:
            raise ValueError(
                f"num_samples can be at most {MOST_SAMPLES:,}, got {self.num_samples:,}. "
                "Scores rarely gain from more than a few hundred."
            )
        if self.tolerance is not None:
            check_tolerance(self.tolerance)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)
        check_seed(self.seed)
