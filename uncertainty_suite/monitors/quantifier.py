"""A monitor from any quantifier."""

import zlib
from typing import Any

import numpy as np

from uncertainty_suite import quantifiers
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.models.stochastic import as_predictor
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.parameters import tunable
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES


class QuantifierMonitor(Monitor):
    """The uncertainty that a quantifier gives, on a stochastic model or an ensemble.

    A plain Keras model is sampled through its random layers. Confidences are negated, and several
    scores for one input (units, tokens, outputs) are averaged. It needs no `fit`.

    The samples are seeded by `seed` and the inputs together. So a call can be repeated, and yet
    rows that arrive one at a time get independent samples, as the threshold assumes.

    Args:
        quantifier: A name or a `Quantifier`. One of your own must be registered to be saved.
        from_logits: As in `predict_quantified`.
    """

    reads = ("inputs",)
    quantifier: str = tunable("pred_entropy")
    num_samples: int = tunable(DEFAULT_SAMPLES, check=check_count)
    seed: int = tunable(0, check=lambda name, value: check_count(name, value, 0))
    from_logits: bool | None = tunable(None)

    def __init__(self, model: Any, quantifier: Any = "pred_entropy", **parameters: Any) -> None:
        self._formula: Any = None
        super().__init__(model, quantifier=quantifier, **parameters)
        self._sampled = as_predictor(model, sampled=True)

    @property
    def name(self) -> str:
        return self.quantifier if isinstance(self.quantifier, str) else type(self).__name__

    @property
    def samples_model(self) -> bool:
        return self._formula.takes_samples

    def score(self, inputs: Any) -> np.ndarray:
        seed = self.seed
        for leaf in trees.leaves(inputs):
            seed = zlib.crc32(
                repr(leaf[0].ravel()[:: leaf[0].size // 256 + 1].tolist()).encode(), seed
            )
        _, scores = self._sampled.predict_quantified(
            inputs,
            self._formula,
            num_samples=self.num_samples,
            as_confidence=False,
            seed=seed >> 1,
            from_logits=self.from_logits,
            verbose=0,
        )
        return np.mean([s.reshape(len(s), -1).mean(axis=1) for s in trees.leaves(scores)], axis=0)

    def _parameters_to_save(self) -> dict[str, Any]:
        if not quantifiers.is_named(self._formula):
            raise ValueError(
                f"A file holds only a quantifier's name, and {self.quantifier!r} does not give "
                f"{self._formula!r}. Register a subclass with these settings by "
                "us.quantifiers.register, or keep the threshold and pass it as threshold=."
            )
        return super()._parameters_to_save()

    def _settle(self) -> None:
        if self._formula is None or self.quantifier != self._formula.name:
            self._formula = quantifiers.get(self.quantifier)
            self._values["quantifier"] = self._formula.name
