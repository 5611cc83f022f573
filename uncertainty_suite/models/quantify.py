"""`predict_quantified` as one layer, in operations that every export format has."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import keras
from keras import ops

from uncertainty_suite import engine
from uncertainty_suite.core import trees
from uncertainty_suite.core.conventions import VERSION_1, Conventions
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.layers.noise import register
from uncertainty_suite.models import traced
from uncertainty_suite.models.request import Request
from uncertainty_suite.quantifiers import Head, Scorer, is_named
from uncertainty_suite.quantifiers.arrays import Array, at_least_single, finite_rows, is_float, only
from uncertainty_suite.quantifiers.scoring import Wanted


@register
class Quantify(traced.Traced):
    """Samples a model, and returns a prediction and a score for each quantifier.

    Args:
        subject: The model, of any kind.
        quantifier, num_samples, seed, as_confidence: As in `predict_quantified`.
        heads: The value of each output's `Head`.
        conventions: The fields of `Conventions`. Files of the first release have none.
    """

    def __init__(
        self,
        subject: Any,
        quantifier: Wanted,
        heads: list[str],
        num_samples: int,
        seed: int | None,
        as_confidence: bool | None,
        conventions: dict[str, bool] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(subject, **kwargs)
        self.output_keys = list(quantifier) if isinstance(quantifier, Mapping) else []
        self.scorer = Scorer(quantifier, as_confidence, getattr(self.model, "output_names", ()))
        self.heads, self.num_samples = heads, num_samples
        self.seed, self.as_confidence = seed, as_confidence
        self.conventions = Conventions(**conventions) if conventions else VERSION_1

    def tracer(self, subject: Any, example: Tree) -> traced.Trace:
        request = Request(
            point=self.scorer.needs_point,
            samples=self.scorer.needs_samples,
            num_samples=self.num_samples,
            shared_masks=self.conventions.shared_masks,
            conventions=self.conventions,
        )
        draw = subject.tracer(example, request)

        def trace(inputs: Tree) -> list[Tree]:
            inputs, known = traced.without_gaps(inputs)
            key = _key_from(inputs) if self.seed is None else engine.key_of(self.seed)
            *outputs, padding = draw(inputs, key)
            samples, point = outputs = trees.map_leaves(at_least_single, outputs)
            heads = trees.shaped_like(point if samples is None else samples, map(Head, self.heads))
            known = finite_rows(outputs, known)
            pairs = self.scorer.calculate(
                heads, samples, point, padding if self.conventions.skips_padding else None
            )
            return trees.map_leaves(
                lambda x: only(known, x, math.nan if is_float(x) else -1), pairs
            )

        return trace

    def get_config(self) -> dict[str, Any]:
        names = [each.name for each in self.scorer.quantifiers]
        for name, each in zip(names, self.scorer.quantifiers, strict=True):
            if not is_named(each):
                raise ValueError(
                    f"A .keras file holds quantifiers by name, and {name!r} alone does not give "
                    f"{each!r}. Export the model; or save the original, and call to_keras on it."
                )
        own = ("heads", "num_samples", "seed", "as_confidence")
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in own},
            "conventions": asdict(self.conventions),
            "quantifier": names,
            "outputs": list(self.output_keys),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> traced.Traced:
        config = dict(config)
        if outputs := config.pop("outputs"):
            config["quantifier"] = dict(zip(outputs, config["quantifier"], strict=True))
        return super().from_config(config)


def _key_from(inputs: Tree) -> Array:
    """A key that changes with the first input, and is the same in every runtime.

    Exported graphs have no dependable random state. With one fixed key, all inputs that are served
    alone would share the same masks, and so the same sampling error.
    """
    key = ops.convert_to_tensor(engine.key_of(0))
    for x in trees.leaves(inputs):
        if keras.backend.standardize_dtype(x.dtype) != "string":
            values = ops.cast(ops.reshape(x[:1], (-1,)), "float32")
            words = ops.cast(ops.clip(values * 4096.0, -(2.0**30), 2.0**30), "int32")
            words = (words + ops.arange(ops.shape(words)[0], dtype="int32")) * 0x21F0AAAD
            key = key + ops.sum(ops.bitwise_right_shift(words * words, 20))
    return key
