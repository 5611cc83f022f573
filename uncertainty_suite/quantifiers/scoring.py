"""From a model's raw outputs to the results of the quantifiers that a user asked for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite.quantifiers.arrays import Array, namespace
from uncertainty_suite.quantifiers.base import Quantifier, QuantifierLike, get
from uncertainty_suite.quantifiers.heads import Head
from uncertainty_suite.support import trees
from uncertainty_suite.support.trees import Tree

Pair = tuple[Tree, Tree]
Wanted = QuantifierLike | Sequence[QuantifierLike] | Mapping[str | int, QuantifierLike]
"""One quantifier, several, or one for each of the outputs that a dict names."""


class _Task(NamedTuple):
    quantifier: Quantifier
    output: str | int | None = None  # None stands for all outputs


class Scorer:
    """The quantifiers of one call, which it applies to each chunk of outputs.

    Args:
        wanted: What the user passed as `quantifier`.
        as_confidence: True negates uncertainties, False negates confidences.
    """

    def __init__(self, wanted: Wanted, as_confidence: bool | None = None) -> None:
        if as_confidence not in (None, True, False):
            raise TypeError(f"as_confidence must be True, False or None, got {as_confidence!r}.")
        if isinstance(wanted, Mapping):
            self._tasks = [_Task(get(each), output) for output, each in wanted.items()]
        elif isinstance(wanted, list | tuple):
            self._tasks = [_Task(get(each)) for each in wanted]
        else:
            self._tasks = [_Task(get(wanted))]  # type: ignore[arg-type]
        if not self._tasks:
            raise ValueError(f"Expected at least one quantifier, got {wanted!r}.")
        self._wanted = wanted
        self._as_confidence = as_confidence
        self.quantifiers = [task.quantifier for task in self._tasks]
        self.needs_samples = any(each.takes_samples for each in self.quantifiers)
        self.needs_point = not all(each.takes_samples for each in self.quantifiers)

    def check_sample_count(self, count: int) -> None:
        """Refuse too few samples: one sample always agrees with itself."""
        for each in self.quantifiers:
            if count < (least := each.min_samples if each.takes_samples else 1):
                raise ValueError(
                    f"{each.name!r} needs at least {least} samples of each input, got {count}. "
                    "Draw more samples, or use more members."
                )

    def calculate(self, heads: Tree, samples: Tree = None, point: Tree = None) -> list[Pair]:
        """Apply the formulas to arrays or tensors. It looks at no value, so it can be traced.

        `heads`, `samples` and `point` have the structure of the model's outputs. Without `point`,
        point quantifiers read the mean of the samples.
        """
        return self._calculate(heads, samples, point, lambda head, outputs: None)

    def score(
        self,
        heads: Tree,
        samples: Tree = None,
        point: Tree = None,
        valid: np.ndarray | None = None,
        first_row: int = 0,
    ) -> list[Pair]:
        """`calculate` on NumPy arrays, with checks.

        Rows that are not `valid`, or whose outputs are not finite, get the score NaN.
        """
        if samples is not None:
            self.check_sample_count(trees.leaves(samples)[0].shape[1])
        outputs = trees.map_leaves(_for_arithmetic, (samples, point))
        unknown = ~trees.finite_rows(outputs)
        if valid is not None:
            unknown |= ~valid
        samples, point = trees.blank_rows(outputs, unknown)
        with np.errstate(invalid="ignore", over="ignore"):
            pairs = self._calculate(heads, samples, point, lambda h, x: h.check(x, first_row))
        return [
            _finish(task.quantifier, pair, unknown)
            for task, pair in zip(self._tasks, pairs, strict=True)
        ]

    def arrange(self, pairs: list[Pair], by_alias: bool = False) -> Any:
        """Give the pairs the form in which they were asked for: one, a list or a dict."""
        if isinstance(self._wanted, Mapping):
            return dict(zip(self._wanted, pairs, strict=True))
        if by_alias:
            named = zip(self.quantifiers, pairs, strict=True)
            return {alias: pair for each, pair in named for alias in each.aliases}
        return pairs if isinstance(self._wanted, list | tuple) else pairs[0]

    def _calculate(
        self, heads: Tree, samples: Tree, point: Tree, check: Callable[[Head, Array], None]
    ) -> list[Pair]:
        converted: dict[int, Array] = {}

        def probabilities(outputs: Array, head: Head, sampled: bool) -> Array:
            if id(outputs) not in converted:
                no_class_axis = len(outputs.shape) == 1 + sampled
                units = namespace(outputs).expand_dims(outputs, -1) if no_class_axis else outputs
                check(head, units)
                converted[id(outputs)] = head.probabilities(units)
            return converted[id(outputs)]

        pairs = []
        for quantifier, output in self._tasks:
            sampled = quantifier.takes_samples or point is None
            inputs = _select(samples if sampled else point, output)
            if quantifier.reads == "probabilities":
                flat = zip(trees.leaves(inputs), trees.leaves(_select(heads, output)), strict=True)
                inputs = trees.shaped_like(inputs, (probabilities(*x, sampled) for x in flat))
            if sampled and not quantifier.takes_samples:
                inputs = trees.map_leaves(lambda x: namespace(x).mean(x, axis=1), inputs)
            pairs.append(self._apply(quantifier, inputs))
        return pairs

    def _apply(self, quantifier: Quantifier, inputs: Tree) -> Pair:
        if quantifier.reads == "outputs":
            predictions, scores = quantifier.calculate(inputs)
        else:
            results = [quantifier.calculate(leaf) for leaf in trees.leaves(inputs)]
            predictions = trees.shaped_like(inputs, (prediction for prediction, _ in results))
            scores = trees.shaped_like(inputs, (score for _, score in results))
        if self._as_confidence is not None and self._as_confidence != quantifier.is_confidence:
            scores = trees.map_leaves(lambda score: -score, scores)
        return predictions, scores


def quantify(
    outputs: Any,
    quantifier: Wanted,
    *,
    sampled: bool | None = None,
    as_confidence: bool | None = None,
    from_logits: bool = False,
    multi_label: bool = False,
    return_alias_dict: bool = False,
) -> Any:
    """Quantify outputs that you already have.

    >>> quantify([[1.0, 0.0], [0.5, 0.5]], "softmax_entropy")
    (array([0, 0]), array([0., 1.]))

    Args:
        outputs: `(inputs, ..., classes)` or `(inputs, samples, ...)`; or a dict or list of such
            arrays, one for each output of a model.
        quantifier: As in `predict_quantified`, like the arguments not described here.
        sampled: Whether axis 1 holds samples. It does for a sampling quantifier. A point
            quantifier must be told when there are over two axes, and reads the samples' mean.

    Returns:
        `(predictions, scores)`, or a list or dict of such pairs.
    """
    scorer = Scorer(quantifier, as_confidence)
    outputs = _as_arrays(outputs)
    for leaf in trees.leaves(outputs):
        sampled = _is_sampled(scorer, leaf.shape, sampled)
    heads = trees.map_leaves(lambda _: Head.UNKNOWN.told(from_logits, multi_label), outputs)
    rows = trees.count_rows(outputs)
    step = max(1, rows * _CHUNK_ELEMENTS // max(1, sum(x.size for x in trees.leaves(outputs))))

    def score(start: int) -> list[Pair]:
        chunk = trees.take_rows(outputs, slice(start, start + step))
        samples, point = (chunk, None) if sampled else (None, chunk)
        return scorer.score(heads, samples, point, first_row=start)

    pairs = trees.join_rows(map(score, range(0, max(rows, 1), step)), rows)
    return scorer.arrange(pairs, return_alias_dict)


_CHUNK_ELEMENTS = 2**18  # keeps the temporaries of a formula in the processor's cache
_FEW_CLASSES = 32


def _as_arrays(outputs: Any) -> Tree:
    if isinstance(outputs, Mapping):
        return {key: _as_arrays(value) for key, value in outputs.items()}
    if isinstance(outputs, list | tuple) and outputs and getattr(outputs[0], "ndim", 0) >= 2:
        return [_as_arrays(value) for value in outputs]
    array = trees.to_numpy(outputs)
    if array.ndim == 0 or array.dtype.kind not in "fiubV":
        raise TypeError(
            "Expected a model's outputs: numbers, with the inputs on the first axis. "
            f"Got {type(outputs).__name__} of shape {array.shape} and type {array.dtype}."
        )
    return array


def _is_sampled(scorer: Scorer, shape: tuple[int, ...], told: bool | None) -> bool:
    samplers = [each for each in scorer.quantifiers if each.takes_samples]
    if not samplers and not told:
        if told is None and len(shape) > 2:
            raise ValueError(
                f"Axis 1 of shape {shape} could be samples, or tokens or pixels. "
                "Pass sampled=True or sampled=False."
            )
        return False
    needs_classes = any(each.reads == "probabilities" for each in scorer.quantifiers)
    if told is False or len(shape) < 2 + needs_classes:
        raise ValueError(
            f"Expected samples of shape (inputs, samples, {'classes' if needs_classes else '...'}),"
            f" got shape {shape}{' with sampled=False' if told is False else ''}. For one output "
            "an input, use a point quantifier such as 'softmax_entropy' or 'pcs'."
        )
    return True


def _select(outputs: Tree, key: str | int | None) -> Tree:
    if key is None:
        return outputs
    if isinstance(outputs, Mapping):
        keys = list(outputs)
    else:
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        keys = list(range(len(outputs)))
    if key not in keys:
        raise ValueError(f"The model has no output {key!r}. Key the quantifiers by: {keys}.")
    return outputs[key]


def _for_arithmetic(outputs: np.ndarray) -> np.ndarray:
    """At least single precision, and laid out so that NumPy is fast along a short last axis."""
    dtype = np.float64 if outputs.dtype.itemsize > 4 else np.float32
    if outputs.shape[-1] > _FEW_CLASSES:
        return outputs.astype(dtype, copy=False)
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(outputs, -1, 0), dtype), 0, -1)


def _finish(quantifier: Quantifier, pair: Pair, unknown: np.ndarray) -> Pair:
    for result in trees.leaves(pair):
        if np.shape(result)[:1] != unknown.shape:
            raise ValueError(
                f"{quantifier!r} must return arrays with one row for each of the {len(unknown)} "
                f"inputs, but returned shape {np.shape(result)}. Reduce over axis=-1 or axis=1."
            )
    scores = trees.map_leaves(lambda x: x if x.dtype.kind == "f" else x.astype(float), pair[1])
    return trees.blank_rows((pair[0], scores), unknown)
