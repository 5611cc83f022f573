"""`predict_quantified` as one layer, in operations that every export format has."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import keras
from keras import ops

from uncertainty_suite import engine, quantifiers
from uncertainty_suite.core import trees
from uncertainty_suite.core.conventions import VERSION_1, Conventions
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine.inputs import blank_row
from uncertainty_suite.layers.noise import register
from uncertainty_suite.models.predictor import Request
from uncertainty_suite.quantifiers import Head, Scorer
from uncertainty_suite.quantifiers.arrays import Array
from uncertainty_suite.quantifiers.scoring import Wanted


@register
class Quantify(keras.Layer):
    """Samples a model, and returns a prediction and a score for each quantifier.

    Args:
        heads: The value of each output's `Head`.
        row_shapes: The shape of one row of each input, with a usable length for every axis.
        conventions: The fields of `Conventions`. Files of the first release have none.
    """

    def __init__(
        self,
        model: Any,
        quantifier: Wanted,
        heads: list[str],
        row_shapes: list[list[int]],
        num_samples: int,
        seed: int | None,
        as_confidence: bool | None,
        conventions: dict[str, bool] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**({"autocast": False} | kwargs))
        self.model = model
        self.output_keys = list(quantifier) if isinstance(quantifier, Mapping) else []
        self.scorer = Scorer(quantifier, as_confidence, getattr(model, "output_names", ()))
        self.heads, self.row_shapes = heads, row_shapes
        self.num_samples, self.seed, self.as_confidence = num_samples, seed, as_confidence
        self.conventions = Conventions(**conventions) if conventions else VERSION_1
        self._trace: Any = None
        self.built = True

    def compute_output_spec(self, inputs: Tree) -> Any:
        """Keras calls this when it builds the graph, while the model can still be run on values."""
        if self._trace is None:
            types = [x.dtype for x in trees.leaves(inputs)]
            request = Request(
                point=self.scorer.needs_point,
                samples=self.scorer.needs_samples,
                num_samples=self.num_samples,
                shared_masks=self.conventions.shared_masks,
                conventions=self.conventions,
            )
            example = trees.shaped_like(inputs, map(blank_row, self.row_shapes, types))
            self._trace = self.model.tracer(example, request)
        return super().compute_output_spec(inputs)

    def call(self, inputs: Tree) -> list[Tree]:
        known = _finite_rows(inputs)
        inputs = trees.map_leaves(lambda x: _only(known, x, 0) if _is_float(x) else x, inputs)
        key = _key_from(inputs) if self.seed is None else engine.key_of(self.seed)
        *outputs, padding = self._trace(inputs, key)
        samples, point = outputs = trees.map_leaves(_at_least_single, outputs)
        heads = trees.shaped_like(point if samples is None else samples, map(Head, self.heads))
        known = _finite_rows(outputs, known)
        pairs = self.scorer.calculate(
            heads, samples, point, padding if self.conventions.skips_padding else None
        )
        return trees.map_leaves(lambda x: _only(known, x, math.nan if _is_float(x) else -1), pairs)

    def get_config(self) -> dict[str, Any]:
        names = [each.name for each in self.scorer.quantifiers]
        for name, each in zip(names, self.scorer.quantifiers, strict=True):
            if not quantifiers.is_named(each):
                raise ValueError(
                    f"A .keras file holds quantifiers by name, and {name!r} alone does not give "
                    f"{each!r}. Export the model; or save the original, and call to_keras on it."
                )
        model = keras.saving.serialize_keras_object(self.model)
        model.pop("compile_config", None)  # it is never trained here
        own = ("heads", "row_shapes", "num_samples", "seed", "as_confidence")
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in own},
            "model": model,
            "conventions": asdict(self.conventions),
            "quantifier": names,
            "outputs": list(self.output_keys),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Quantify":
        config = config | {"model": keras.saving.deserialize_keras_object(config["model"])}
        if outputs := config.pop("outputs"):
            config["quantifier"] = dict(zip(outputs, config["quantifier"], strict=True))
        return cls(**config)


def layer_of(model: Any) -> Quantify | None:
    """The layer that does the work of what `deploy.to_keras` returned; None for anything else."""
    return next((x for x in getattr(model, "layers", ()) if isinstance(x, Quantify)), None)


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


def _is_float(x: Array) -> bool:
    return keras.backend.is_float_dtype(keras.backend.standardize_dtype(x.dtype))


def _at_least_single(x: Array) -> Array:
    return x if keras.backend.standardize_dtype(x.dtype) == "float64" else ops.cast(x, "float32")


def _finite_rows(tree: Tree, known: Array = None) -> Array:
    """Narrow `known` to the rows free of NaN and infinity. None stands for all rows."""
    for x in filter(_is_float, trees.leaves(tree)):
        finite = ops.less_equal(ops.abs(_at_least_single(x)), trees.FLOAT32_MAX)
        if len(x.shape) > 1:
            finite = ops.all(finite, axis=tuple(range(1, len(x.shape))))
        known = finite if known is None else ops.logical_and(known, finite)
    return known


def _only(rows: Array, x: Array, otherwise: float) -> Array:
    rows = ops.reshape(rows, (-1, *[1] * (len(x.shape) - 1)))
    return ops.where(rows, x, ops.full((), otherwise, x.dtype))
