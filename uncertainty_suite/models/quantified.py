"""`predict_quantified` and `predict_samples`, for every kind of model."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite import engine
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count, check_seed
from uncertainty_suite.core.progress import Advance, Verbosity, progress
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.quantifiers import Head, Scorer
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES
from uncertainty_suite.quantifiers.scoring import Wanted
from uncertainty_suite.quantifiers.stopping import StoppingRule


@dataclass(frozen=True)
class Request:
    """What one call needs of a model.

    Attributes:
        point: Whether a point quantifier is among those asked for.
        samples: Whether samples are needed for themselves.
        scoring: Whether quantifiers will read the outputs.
        first_samples: If given, a chunk has only so many samples, and can draw `more`.
    """

    point: bool
    samples: bool
    scoring: bool = True
    num_samples: int = DEFAULT_SAMPLES
    batch_size: int | None = None
    seed: int | None = None
    handles_nan: bool = False
    first_samples: int | None = None

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)
        check_seed(self.seed)


class Chunk(NamedTuple):
    """A model's raw outputs for some consecutive inputs, in the structure of its outputs.

    Attributes:
        valid: For each input, whether it is free of NaN and infinity.
        samples: Arrays of shape `(inputs, samples, ...)`.
        point: Arrays of shape `(inputs, ...)`. If None, point quantifiers read the samples' mean.
        more: Given some of the inputs' positions and a range of samples, draws those.
    """

    valid: np.ndarray
    samples: Tree
    point: Tree = None
    more: Callable[[np.ndarray, range], Tree] | None = None


class Answer(NamedTuple):
    """What a model has ready for one call.

    Attributes:
        heads: A `Head` for each output, in their structure. It may be None unless `scoring`.
        chunks: Yields the outputs for all rows, in order, and moves the progress bar that it is
            given. No rows give one empty chunk.
        fixed: The positions, among the flattened outputs, of those whose samples cannot differ.
        steps_per_row: How far each row moves the bar.
    """

    heads: Tree
    chunks: Callable[[Advance], Iterator[Chunk]]
    fixed: Collection[int] = ()
    steps_per_row: int = 1


class Quantified:
    """The methods that stochastic models and both kinds of ensemble share."""

    _can_stop_early = False

    def predict_quantified(
        self,
        x: Any,
        quantifier: Wanted,
        num_samples: int = DEFAULT_SAMPLES,
        batch_size: int | None = None,
        as_confidence: bool | None = None,
        seed: int | None = None,
        from_logits: bool | None = None,
        steps: int | None = None,
        verbose: Verbosity = "auto",
        return_alias_dict: bool = False,
        *,
        tolerance: float | None = None,
        multi_label: bool | None = None,
        handles_nan: bool = False,
        sample_size: int | None = None,
        **options: Any,
    ) -> Any:
        """Predict, and say how far to trust each prediction.

        Args:
            x: Whatever `predict` takes, unbatched `tf.data`, or HDF5 or memory-mapped arrays.
                It is read once, and labels in it are ignored.
            quantifier: A name or a `Quantifier`; a list of them; or a dict that gives one to each
                output that it names by key or position.
            num_samples: Samples for each input, 64 by default. An ensemble has one for each member.
            batch_size: Inputs in each pass. None picks it from a memory budget.
            as_confidence: True negates uncertainties, False negates confidences.
            seed: Makes the samples repeatable.
            from_logits: Whether the outputs are logits. None asks the last layer and the loss.
            steps: How many batches to read, as in Keras.
            verbose: "auto" shows a progress bar on long calls, 1 always and 0 never.
            return_alias_dict: Return a dict with an entry for every name of each quantifier.
            tolerance: Stop sampling an input once the standard error of its scores is at most this,
                in the scores' own units. `num_samples` is then the most that any input gets.
            multi_label: Whether each unit is a two-class problem of its own. None asks the last
                layer and the loss.
            handles_nan: Trust the model with NaN and infinity in its inputs.
            sample_size: Another name for `num_samples`.
            options: For a `LazyEnsemble`: `models`, `num_processes`, `context` and `executor`.

        Returns:
            `(predictions, scores)`, each in the structure of the model's outputs; a list or dict
            of such pairs for a list or dict of quantifiers. A row with NaN or infinity in its
            input or output has the score NaN, and the prediction -1 (a class) or NaN (a value).
        """
        scorer = Scorer(quantifier, as_confidence, getattr(self, "output_names", ()))
        count = _sample_count(num_samples, sample_size)
        request = Request(
            scorer.needs_point, scorer.needs_samples, True, count, batch_size, seed, handles_nan
        )
        if tolerance is not None and not self._can_stop_early:
            raise ValueError("An ensemble always asks all its members. Leave tolerance out.")
        rule = None if tolerance is None else StoppingRule(scorer, tolerance, count)
        if rule is not None:
            request = replace(request, first_samples=rule.first_samples)
        source = self._read(x, steps, batch_size, **options)
        if source.example is None:
            empty = [(np.empty(0, int), np.empty(0, np.float32)) for _ in scorer.quantifiers]
            return scorer.arrange(empty, return_alias_dict)
        answer = self._answer(source, request, **options)
        heads = _told(answer.heads, from_logits, multi_label)
        if answer.fixed:
            scorer.refuse_fixed(heads, set(answer.fixed))

        def score(chunk: Chunk, first_row: int) -> Tree:
            valid = None if handles_nan else chunk.valid
            if rule is not None and chunk.more is not None:
                return rule.score(
                    heads, chunk.samples, chunk.point, valid, first_row, chunk.more, answer.fixed
                )
            return scorer.score(heads, chunk.samples, chunk.point, valid, first_row)

        return scorer.arrange(gather(answer, score, source, verbose), return_alias_dict)

    def predict_samples(
        self,
        x: Any,
        num_samples: int = DEFAULT_SAMPLES,
        batch_size: int | None = None,
        seed: int | None = None,
        *,
        steps: int | None = None,
        verbose: Verbosity = "auto",
        handles_nan: bool = False,
        sample_size: int | None = None,
        **options: Any,
    ) -> Any:
        """Return the raw outputs, of shape `(inputs, samples, ...)`, in the outputs' structure.

        The arguments are those of `predict_quantified`. An input with NaN or infinity gives NaN.
        """
        count = _sample_count(num_samples, sample_size)
        request = Request(False, True, False, count, batch_size, seed, handles_nan)
        source = self._read(x, steps, batch_size, **options)
        if source.example is None:
            return np.empty((0, count), np.float32)

        def keep(chunk: Chunk, first_row: int) -> Tree:
            return chunk.samples if handles_nan else trees.blank_rows(chunk.samples, ~chunk.valid)

        return gather(self._answer(source, request, **options), keep, source, verbose)

    def _read(self, x: Any, steps: int | None, batch_size: int | None, **options: Any) -> Source:
        if options:
            raise TypeError(f"{type(self).__name__} does not take the arguments {list(options)}.")
        return engine.read(self._network(), x, steps, batch_size)

    def _network(self) -> Any:
        """The Keras model that is run."""
        return self

    def _answer(self, source: Source, request: Request, **options: Any) -> Answer:
        """Each kind of model supplies this."""
        raise NotImplementedError


def heads_of(model: Quantified, x: Any) -> Tree:
    """What `predict_quantified(x, ...)` takes each output of the model to mean."""
    return model._answer(model._read(x, None, None), Request(point=True, samples=False)).heads


def gather(
    answer: Answer, reduce: Callable[[Chunk, int], Tree], source: Source, verbose: Verbosity
) -> Tree:
    """Join `reduce(chunk, its first row)` over the chunks of an answer."""

    def results(advance: Advance) -> Iterator[Tree]:
        done = 0
        for chunk in answer.chunks(advance):
            yield reduce(chunk, done)
            done += len(chunk.valid)
            del chunk  # frees the samples before the next ones are drawn

    total = None if source.rows is None else source.rows * answer.steps_per_row
    with progress("Predicting", total, verbose) as advance:
        return trees.join_rows(results(advance), source.rows)


def _sample_count(num_samples: int, sample_size: int | None) -> int:
    if sample_size is not None and num_samples not in (DEFAULT_SAMPLES, sample_size):
        raise TypeError(
            f"sample_size is another name for num_samples, but they are {sample_size} and "
            f"{num_samples}. Pass one of them."
        )
    return num_samples if sample_size is None else sample_size


def _told(heads: Tree, from_logits: bool | None, multi_label: bool | None) -> Tree:
    if from_logits and set(trees.leaves(heads)) <= {Head.SOFTMAX, Head.SIGMOID}:
        raise ValueError(
            "from_logits=True, but the model ends in a softmax or a sigmoid, so its outputs are "
            "probabilities already. Leave from_logits out."
        )
    return trees.map_leaves(lambda head: head.told(from_logits, multi_label), heads)
