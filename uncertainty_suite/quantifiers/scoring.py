"""From a model's raw outputs to the results of the quantifiers that a user asked for."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, overload

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.quantifiers import output
from uncertainty_suite.quantifiers.arrays import Array, namespace
from uncertainty_suite.quantifiers.base import Quantifier, QuantifierLike, get
from uncertainty_suite.quantifiers.heads import Head
from uncertainty_suite.quantifiers.result import Quantified, Results

Pair = tuple[Tree, Tree]
OutputKey = TypeVar("OutputKey", bound=str | int)
Wanted = QuantifierLike | Sequence[QuantifierLike] | Mapping[Any, QuantifierLike]
"""One quantifier, several, or one for each of the outputs that a dict names."""
Padding = list[Any] | None
"""A mask, or None, for each flattened output. It lacks the last axis, and is False at padding."""


class _Task(NamedTuple):
    quantifier: Quantifier
    output: str | int | None = None  # None stands for all outputs


class Scorer:
    """The quantifiers of one call, which it applies to each chunk of outputs.

    Args:
        wanted: What the user passed as `quantifier`.
        as_confidence: True negates uncertainties, False negates confidences.
        output_names: The names by which the outputs in a list may be asked for too.
    """

    def __init__(
        self, wanted: Wanted, as_confidence: bool | None = None, output_names: Sequence[str] = ()
    ) -> None:
        if as_confidence not in (None, True, False):
            raise TypeError(f"as_confidence must be True, False or None, got {as_confidence!r}.")
        if isinstance(wanted, Mapping):
            self._tasks = [_Task(get(each), key) for key, each in wanted.items()]
        elif isinstance(wanted, list | tuple):
            self._tasks = [_Task(get(each)) for each in wanted]
        else:
            self._tasks = [_Task(get(wanted))]  # type: ignore[arg-type]
        if not self._tasks:
            raise ValueError(f"Expected at least one quantifier, got {wanted!r}.")
        self._wanted = wanted
        self._output_names = list(output_names)
        self._as_confidence = as_confidence
        self.quantifiers = [task.quantifier for task in self._tasks]

    @property
    def needs_samples(self) -> bool:
        """Whether some quantifier reads samples."""
        return any(each.takes_samples for each in self.quantifiers)

    @property
    def needs_point(self) -> bool:
        """Whether some quantifier reads one output for each input."""
        return not all(each.takes_samples for each in self.quantifiers)

    def replacing(
        self, change: Callable[[Quantifier], Sequence[Quantifier]], *more: Quantifier
    ) -> "Scorer":
        """A copy in which each quantifier is replaced by those that `change` gives for it.

        The quantifiers in `more` are added at the end, and read all outputs.
        """
        scorer = copy.copy(self)
        scorer._tasks = [_Task(new, key) for old, key in self._tasks for new in change(old)]
        scorer._tasks += map(_Task, more)
        scorer.quantifiers = [task.quantifier for task in scorer._tasks]
        return scorer

    @property
    def settings(self) -> Hashable:
        """All besides the quantifiers that decides the results, as part of a program's key."""
        return (*(task.output for task in self._tasks), self._as_confidence, *self._output_names)

    def check_sample_count(self, count: int, heads: Tree) -> None:
        """Refuse too few samples: one sample always agrees with itself."""
        for each, key in self._tasks:
            read = [heads] if isinstance(heads, Head) else trees.leaves(self._select(heads, key))
            compares = each.takes_samples and any(each.for_head(head).needs_noise for head in read)
            if count < (least := each.min_samples if compares else 1):
                raise ValueError(
                    f"{each.name!r} needs at least {least} samples of each input, got {count}. "
                    "Draw more samples, or use more members."
                )

    def refuse_fixed(self, heads: Tree, fixed: set[int]) -> None:
        """Refuse to compare the samples of outputs that no noise reaches, given by position."""
        flat = trees.leaves(heads)
        numbers = trees.shaped_like(heads, range(len(flat)))
        for quantifier, key in self._tasks:
            read = set(trees.leaves(self._select(numbers, key)))
            compared = {number for number in read if quantifier.for_head(flat[number]).needs_noise}
            blind = read <= fixed if quantifier.reads == "outputs" else bool(compared & fixed)
            if quantifier.takes_samples and blind:
                which = trees.map_leaves(lambda n: "fixed" if n in fixed else "random", numbers)
                raise ValueError(
                    f"No dropout or noise reaches some outputs ({which}), so {quantifier.name!r} "
                    "would call them certain. Pass a dict with a quantifier for each output's key "
                    "or position, and give the fixed ones a point quantifier, or none."
                )

    def calculate(
        self,
        heads: Tree,
        samples: Tree = None,
        point: Tree = None,
        padding: Padding = None,
        check: Callable[[Head, Array], None] = lambda head, outputs: None,
    ) -> list[Pair]:
        """Apply the formulas to arrays or tensors. It looks at no value, so it can be traced.

        `heads`, `samples` and `point` have the structure of the model's outputs. Without `point`,
        point quantifiers read the mean of the samples. Padded positions get the score NaN. `check`
        is called with each output that is read as probabilities.
        """

        def one_output(readers: list[Quantifier], head: Head, *outputs: Array) -> list[Pair]:
            return output.calculate(readers, head, outputs[0], outputs[1], partial(check, head))

        return self._calculate(heads, samples, point, padding, one_output, lambda x: x)

    def score(
        self,
        heads: Tree,
        samples: Tree = None,
        point: Tree = None,
        valid: np.ndarray | None = None,
        first_row: int = 0,
        padding: Padding = None,
    ) -> list[Pair]:
        """`calculate` on NumPy arrays, with checks.

        Rows that are not `valid`, or whose outputs are not finite, get the score NaN.
        """
        if samples is not None:
            self.check_sample_count(trees.leaves(samples)[0].shape[1], heads)

        def piece(rows: slice) -> list[Pair]:
            drawn, plain, usable, masks = trees.take_rows((samples, point, valid, padding), rows)
            return self._score(heads, drawn, plain, usable, first_row + rows.start, masks)

        pieces = trees.slices_within((samples, point), output.CHUNK_ELEMENTS)
        if len(pieces) == 1:
            return self._score(heads, samples, point, valid, first_row, padding)
        return trees.join_rows(map(piece, pieces), trees.count_rows((samples, point)))

    def _score(
        self,
        heads: Tree,
        samples: Tree,
        point: Tree,
        valid: np.ndarray | None,
        first_row: int,
        padding: Padding,
    ) -> list[Pair]:
        unknown = ~trees.finite_rows((samples, point))
        if valid is not None:
            unknown |= ~valid
        one_output = partial(output.score, unknown=unknown, first_row=first_row)
        convert = partial(output.for_arithmetic, unknown=unknown)
        with np.errstate(invalid="ignore", over="ignore"):
            pairs = self._calculate(heads, samples, point, padding, one_output, convert)
        return self.finish(pairs, unknown)

    def finish(self, pairs: list[Pair], unknown: np.ndarray) -> list[Pair]:
        """Check the shapes of the results, and blank those of the `unknown` rows."""
        return [_finish(*each, unknown) for each in zip(self.quantifiers, pairs, strict=True)]

    def results(self, pairs: list[Pair], by_alias: bool = False) -> Results:
        """What a user gets: a `Quantified` for each pair, arranged as the quantifiers were."""
        return self.arrange([Quantified(*pair) for pair in pairs], by_alias)

    def arrange(self, pairs: Sequence[Pair], by_alias: bool = False) -> Any:
        """Give the pairs the form in which they were asked for: one, a list or a dict."""
        if isinstance(self._wanted, Mapping):
            return dict(zip(self._wanted, pairs, strict=True))
        if by_alias:
            named = zip(self.quantifiers, pairs, strict=True)
            return {alias: pair for each, pair in named for alias in each.aliases}
        return pairs if isinstance(self._wanted, list | tuple) else pairs[0]

    def _calculate(
        self,
        heads: Tree,
        samples: Tree,
        point: Tree,
        padding: Padding,
        one_output: Callable[..., list[Pair]],
        convert: Callable[[Tree], Tree],
    ) -> list[Pair]:
        """Apply each quantifier to its outputs, and give the results those outputs' structure.

        `one_output` applies all the quantifiers that read one output, so that they share its
        probabilities. `convert` prepares the outputs for those that read all of them at once.
        """
        flat_heads = trees.leaves(heads)
        numbers = trees.shaped_like(point if samples is None else samples, range(len(flat_heads)))
        chosen = [self._select(numbers, task.output) for task in self._tasks]
        results: list[dict[int, Pair]] = [{} for _ in self._tasks]
        for number, head in enumerate(flat_heads):
            readers = [
                index
                for index, quantifier in enumerate(self.quantifiers)
                if quantifier.reads != "outputs" and number in trees.leaves(chosen[index])
            ]
            drawn, plain = (x if x is None else trees.leaves(x)[number] for x in (samples, point))
            apply = partial(one_output, [self.quantifiers[index] for index in readers], head)
            pairs = output.without_padding(
                apply, drawn, plain, padding[number] if padding else None
            )
            for index, pair in zip(readers, pairs, strict=True):
                results[index][number] = pair

        def assemble(task: _Task, structure: Tree, found: dict[int, Pair]) -> Pair:
            if task.quantifier.reads != "outputs":
                predictions = trees.map_leaves(lambda number: found[number][0], structure)
                return predictions, trees.map_leaves(lambda number: found[number][1], structure)
            sampled = task.quantifier.takes_samples or point is None
            outputs = convert(self._select(samples if sampled else point, task.output))
            if sampled and not task.quantifier.takes_samples:
                outputs = trees.map_leaves(lambda x: namespace(x).mean(x, axis=1), outputs)
            return task.quantifier.calculate(outputs)

        pairs = list(map(assemble, self._tasks, chosen, results))
        return list(map(self._signed, self.quantifiers, pairs))

    def _select(self, outputs: Tree, key: str | int | None) -> Tree:
        return outputs if key is None else select_output(outputs, key, self._output_names)

    def _signed(self, quantifier: Quantifier, pair: Pair) -> Pair:
        if self._as_confidence in (None, quantifier.is_confidence):
            return tuple(pair)
        return pair[0], trees.map_leaves(lambda score: -score, pair[1])


def select_output(outputs: Tree, key: str | int, names: Sequence[str]) -> Tree:
    """One of a model's outputs: from a dict by its key, from a list by its position or name."""
    if not isinstance(outputs, Mapping):
        listed = outputs if isinstance(outputs, list | tuple) else [outputs]
        outputs = dict(enumerate(listed)) | dict(zip(names, listed, strict=False))
    if key not in outputs:
        raise ValueError(f"The model has no output {key!r}. Choose from: {list(outputs)}.")
    return outputs[key]


# The result has the form of `quantifier`. A name is a sequence too, so its overload comes first.
# fmt: off
@overload
def quantify(
    outputs: Any, quantifier: QuantifierLike, *,
    sampled: bool | None = None, as_confidence: bool | None = None, from_logits: bool | None = None,
    multi_label: bool | None = None, return_alias_dict: Literal[False] = False, head: Head = ...,
) -> Quantified: ...
@overload
def quantify(
    outputs: Any, quantifier: QuantifierLike | Sequence[QuantifierLike], *,
    sampled: bool | None = None, as_confidence: bool | None = None, from_logits: bool | None = None,
    multi_label: bool | None = None, return_alias_dict: Literal[True], head: Head = ...,
) -> dict[str, Quantified]: ...
@overload
def quantify(
    outputs: Any, quantifier: Sequence[QuantifierLike], *,
    sampled: bool | None = None, as_confidence: bool | None = None, from_logits: bool | None = None,
    multi_label: bool | None = None, return_alias_dict: Literal[False] = False, head: Head = ...,
) -> list[Quantified]: ...
@overload
def quantify(
    outputs: Any, quantifier: Mapping[OutputKey, QuantifierLike], *,
    sampled: bool | None = None, as_confidence: bool | None = None, from_logits: bool | None = None,
    multi_label: bool | None = None, return_alias_dict: bool = False, head: Head = ...,
) -> dict[OutputKey, Quantified]: ...
@overload
def quantify(
    outputs: Any, quantifier: Wanted, *,
    sampled: bool | None = None, as_confidence: bool | None = None, from_logits: bool | None = None,
    multi_label: bool | None = None, return_alias_dict: bool = False, head: Head = ...,
) -> Results: ...
# fmt: on
def quantify(
    outputs: Any,
    quantifier: Wanted,
    *,
    sampled: bool | None = None,
    as_confidence: bool | None = None,
    from_logits: bool | None = None,
    multi_label: bool | None = None,
    return_alias_dict: bool = False,
    head: Head = Head.UNKNOWN,
) -> Results:
    """Quantify outputs that you already have.

    >>> quantify([[1.0, 0.0], [0.5, 0.5]], "softmax_entropy")
    Quantified(predictions=array([0, 0]), scores=array([0., 1.]))

    Args:
        outputs: `(inputs, ..., classes)` or `(inputs, samples, ...)`; or a dict or list of such
            arrays, one for each output of a model.
        quantifier: A name or a `Quantifier`; a list of them; or a dict that gives one to each
            output that it names by key or position. `quantifiers.names()` lists the names.
        sampled: Whether axis 1 holds samples. It does for a sampling quantifier. A point
            quantifier must be told when there are over two axes, and reads the samples' mean.
        as_confidence: True negates uncertainties, False negates confidences, and None neither.
        from_logits: Say True if the outputs are logits.
        multi_label: Say True if each unit is a two-class problem of its own.
        return_alias_dict: Return a dict with an entry for every name of each quantifier.
        head: For the outputs of a `GaussianHead` or a `QuantileHead`, that layer's `head`.

    Returns:
        `Quantified(predictions, scores)`, or a list or dict of them for a list or dict of
        quantifiers. A row with NaN or infinity has the score NaN, and the class -1.

    Raises:
        ValueError: If the outputs have too few axes or samples, or should be probabilities and are
            not.
    """
    scorer = Scorer(quantifier, as_confidence)
    outputs = as_outputs(outputs)
    if isinstance(outputs, list) and not isinstance(quantifier, Mapping):
        _refuse_list_of_samples(scorer, outputs)
    for leaf in trees.leaves(outputs):
        sampled = _is_sampled(scorer, leaf.shape, sampled)
    heads = trees.map_leaves(lambda _: head.decide(from_logits, multi_label), outputs)
    samples, point = (outputs, None) if sampled else (None, outputs)
    return scorer.results(scorer.score(heads, samples, point), return_alias_dict)


def as_outputs(outputs: Any) -> Tree:
    """NumPy arrays from what a model returned: one array, or a dict or list of several."""
    if isinstance(outputs, Mapping):
        return {key: as_outputs(value) for key, value in outputs.items()}
    if isinstance(outputs, list | tuple) and outputs and getattr(outputs[0], "ndim", 0) >= 2:
        return [as_outputs(value) for value in outputs]
    array = trees.to_numpy(outputs)
    if array.ndim == 0 or array.dtype.kind not in "fiubV":
        raise TypeError(
            "Expected a model's outputs: numbers, with the inputs on the first axis. "
            f"Got {type(outputs).__name__} of shape {array.shape} and type {array.dtype}."
        )
    return array


def _refuse_list_of_samples(scorer: Scorer, outputs: list[Tree]) -> None:
    shapes = {leaf.shape for leaf in trees.leaves(outputs)}
    if len(shapes) == 1 and any(
        q.takes_samples and q.reads != "outputs" for q in scorer.quantifiers
    ):
        raise ValueError(
            f"A list of {len(outputs)} arrays of one shape could be samples or a model's outputs. "
            "Pass samples as np.stack(arrays, axis=1), and outputs as dict(enumerate(arrays))."
        )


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


def _finish(quantifier: Quantifier, pair: Pair, unknown: np.ndarray) -> Pair:
    for result in trees.leaves(pair):
        if np.shape(result)[:1] != unknown.shape:
            raise ValueError(
                f"{quantifier!r} must return arrays with one row for each of the {len(unknown)} "
                f"inputs, but returned shape {np.shape(result)}. Reduce over axis=-1 or axis=1."
            )
    scores = trees.map_leaves(lambda x: x if x.dtype.kind == "f" else x.astype(float), pair[1])
    return trees.blank_rows((pair[0], scores), unknown)
