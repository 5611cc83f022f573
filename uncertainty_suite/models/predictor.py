"""What a kind of model supplies, and `predict_quantified` and `predict_samples` on top of it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.conventions import CURRENT, Conventions
from uncertainty_suite.core.progress import Advance, Verbosity, progress
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.data.source import KERAS_BATCH_SIZE
from uncertainty_suite.models.request import Request
from uncertainty_suite.quantifiers import Head, Scorer
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES, QuantifierLike
from uncertainty_suite.quantifiers.reduction import Reduction
from uncertainty_suite.quantifiers.result import Arrays, Quantified, Results
from uncertainty_suite.quantifiers.scoring import OutputKey, Padding, Pair, Wanted


class Chunk(NamedTuple):
    """A model's raw outputs for some consecutive inputs, in the structure of its outputs.

    Args:
        valid: For each input, whether it is free of NaN and infinity, or the model handles them.
        samples: Arrays of shape `(inputs, samples, ...)`.
        point: Arrays of shape `(inputs, ...)`. If None, point quantifiers read the samples' mean.
        padding: For sequences: a list with a mask for each output, which is False at padding.
        results: Predictions and scores in place of the outputs, from a model that `reduces`.
    """

    valid: np.ndarray
    samples: Tree
    point: Tree = None
    padding: Padding = None
    results: list[Pair] | None = None


class Outputs(NamedTuple):
    """What a `Predictor`'s `run` returns: what its outputs mean, and how to get them.

    Args:
        heads: A `Head` for each output, in their structure. It may be None unless the request is
            for `scoring`.
        chunks: A generator function, `chunks(advance)`, that yields a `Chunk` for each batch, in
            order. It calls `advance(rows)` to move the progress bar. With no rows, it yields one
            empty chunk.
        fixed: The positions, among the flattened outputs, of those whose samples cannot differ.
        steps_per_row: How far each row moves the progress bar in all.
        reduces: Whether the model can score its outputs on the device. `chunks` is then also given
            `reduction=`, and may yield its `results`.
    """

    heads: Tree
    chunks: Callable[..., Iterator[Chunk]]
    fixed: Collection[int] = ()
    steps_per_row: int = 1
    reduces: bool = False


Tracer = Callable[[Tree, Any], tuple[Tree, Tree, Padding]]
"""From inputs and a key of two int32 words to the `samples`, `point` and `padding` of a chunk."""


class Predictor:
    """The base of every kind of model. Quantifiers, calibrators and monitors need no more.

    A new kind of model writes `run`, and inherits `predict_quantified` and `predict_samples`. It
    may also write `open_inputs` to check its inputs, and `tracer` to be exported. Guards, monitors
    and calibrators notice that it has changed only if it has a method `fingerprint()`, which
    returns a text that changes with it.

    Attributes:
        gives_samples: False for a model that has only one output for each input.
        can_stop_early: Whether it accepts a `tolerance`.
    """

    gives_samples = True
    can_stop_early = False

    def run(self, source: Source, request: Request) -> Outputs:
        """For subclasses: prepare to run the model on all rows.

        Args:
            source: The inputs. Its `batches(size)` yields them as NumPy arrays.
            request: What is needed, and the user's settings.

        Returns:
            What the outputs mean, and a function that yields them in chunks.

        Raises:
            ValueError: If the model cannot give what is needed.
        """
        raise NotImplementedError

    def open_inputs(self, x: Any, request: Request, steps: int | None = None) -> Source:
        """For subclasses: check the inputs, and make them readable in batches.

        Args:
            x, steps: As in `predict_quantified`. `x` may be a `Source` already.
            request: What is needed, and the user's settings.

        Returns:
            The `source` for `run`.
        """
        self._refuse_options(request)
        if isinstance(x, Source):
            return x
        return Source(x, steps, rows_per_step=request.batch_size or KERAS_BATCH_SIZE)

    def tracer(self, example: Tree, request: Request) -> Tracer:
        """For subclasses: the model as a function of tensors, which `us.deploy` can export.

        Args:
            example: Some inputs, as NumPy arrays.
            request: What is needed, and the user's settings.

        Returns:
            A function in `keras.ops` alone, from a batch of inputs and a random key to the
            `samples`, `point` and `padding` of a `Chunk`.

        Raises:
            TypeError: If this kind of model cannot be exported.
        """
        raise TypeError(f"A {type(self).__name__} cannot be turned into one Keras model.")

    # The result has the form of `quantifier`. A name is a sequence too, so it comes first.
    # fmt: off
    @overload
    def predict_quantified(
        self, x: Any, quantifier: QuantifierLike, num_samples: int = 64,
        batch_size: int | None = None, as_confidence: bool | None = None, seed: int | None = None,
        from_logits: bool | None = None, steps: int | None = None, verbose: Verbosity = "auto",
        return_alias_dict: Literal[False] = False, *, tolerance: float | None = None,
        multi_label: bool | None = None, handles_nan: bool = False, shared_masks: bool = False,
        **options: Any,
    ) -> Quantified: ...
    @overload
    def predict_quantified(
        self, x: Any, quantifier: QuantifierLike | Sequence[QuantifierLike], num_samples: int = 64,
        batch_size: int | None = None, as_confidence: bool | None = None, seed: int | None = None,
        from_logits: bool | None = None, steps: int | None = None, verbose: Verbosity = "auto",
        *, return_alias_dict: Literal[True], tolerance: float | None = None,
        multi_label: bool | None = None, handles_nan: bool = False, shared_masks: bool = False,
        **options: Any,
    ) -> dict[str, Quantified]: ...
    @overload
    def predict_quantified(
        self, x: Any, quantifier: Sequence[QuantifierLike], num_samples: int = 64,
        batch_size: int | None = None, as_confidence: bool | None = None, seed: int | None = None,
        from_logits: bool | None = None, steps: int | None = None, verbose: Verbosity = "auto",
        return_alias_dict: Literal[False] = False, *, tolerance: float | None = None,
        multi_label: bool | None = None, handles_nan: bool = False, shared_masks: bool = False,
        **options: Any,
    ) -> list[Quantified]: ...
    @overload
    def predict_quantified(
        self, x: Any, quantifier: Mapping[OutputKey, QuantifierLike], num_samples: int = 64,
        batch_size: int | None = None, as_confidence: bool | None = None, seed: int | None = None,
        from_logits: bool | None = None, steps: int | None = None, verbose: Verbosity = "auto",
        return_alias_dict: bool = False, *, tolerance: float | None = None,
        multi_label: bool | None = None, handles_nan: bool = False, shared_masks: bool = False,
        **options: Any,
    ) -> dict[OutputKey, Quantified]: ...
    @overload
    def predict_quantified(
        self, x: Any, quantifier: Wanted, num_samples: int = 64,
        batch_size: int | None = None, as_confidence: bool | None = None, seed: int | None = None,
        from_logits: bool | None = None, steps: int | None = None, verbose: Verbosity = "auto",
        return_alias_dict: bool = False, *, tolerance: float | None = None,
        multi_label: bool | None = None, handles_nan: bool = False, shared_masks: bool = False,
        **options: Any,
    ) -> Results: ...
    # fmt: on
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
        shared_masks: bool = False,
        conventions: Conventions = CURRENT,
        sample_size: int | None = None,
        **options: Any,
    ) -> Results:
        """Predict, and say how far to trust each prediction.

        >>> import keras, uncertainty_suite as us
        >>> model = us.models.StochasticSequential(
        ...     [keras.Input((4,)), keras.layers.Dropout(0.2), keras.layers.Dense(3, "softmax")]
        ... )
        >>> classes, doubt = model.predict_quantified(np.ones((5, 4)), "var_ratio")
        >>> classes.shape, doubt.shape
        ((5,), (5,))

        Args:
            x: Whatever `predict` takes, unbatched `tf.data`, or HDF5 or memory-mapped arrays.
                It is read once, and labels in it are ignored.
            quantifier: A name or a `Quantifier`; a list of them; or a dict that gives one to each
                output that it names by key or position. `quantifiers.names()` lists the names.
            num_samples: Samples for each input, 64 by default. An ensemble has one for each member.
            batch_size: Inputs in each pass. None picks it from a memory budget.
            as_confidence: True negates uncertainties, False negates confidences, and None neither.
            seed: Makes the samples repeatable.
            from_logits: Whether the outputs are logits. None asks the last layer and the loss.
            steps: How many batches to read, as in Keras.
            verbose: "auto" shows a progress bar on long calls, 1 always and 0 never.
            return_alias_dict: Return a dict with an entry for every name of each quantifier.
            tolerance: Stop sampling an input once the error of its scores is at most about this,
                in the scores' own units. `num_samples` is then the most that any input gets.
            multi_label: Whether each unit is a two-class problem of its own. None asks the last
                layer and the loss.
            handles_nan: Trust the model with NaN and infinity in its inputs.
            shared_masks: Give sample s the same masks in every row. With a `seed`, a row's result
                then depends on that row alone, but all rows share their sampling error.
            conventions: The `conventions` of a monitor or calibrator from an older file, to get
                scores that are computed as they were when its threshold was set.
            sample_size: Another name for `num_samples`.
            **options: For a `LazyEnsemble`: `models`, `num_processes`, `context` and `executor`.

        Returns:
            `Quantified(predictions, scores)`, each in the structure of the model's outputs; a list
            or dict of them for a list or dict of quantifiers. A row with NaN or infinity in its
            input or output has the score NaN, and the prediction -1 (a class) or NaN (a value).
            So has a padded position of a sequence.

        Raises:
            ValueError: If `x` does not fit the model; if a quantifier of classes gets outputs that
                are neither probabilities nor logits; or if the samples of an output cannot differ.
        """
        scorer = Scorer(quantifier, as_confidence, getattr(self, "output_names", ()))
        count = _sample_count(num_samples, sample_size)
        if tolerance is not None and not self.can_stop_early:
            raise ValueError(
                f"A {type(self).__name__} cannot stop early: it always gives all its samples, as "
                "an ensemble asks all its members. Leave tolerance out."
            )
        request = Request(
            point=scorer.needs_point,
            samples=scorer.needs_samples,
            num_samples=count,
            batch_size=batch_size,
            seed=seed,
            handles_nan=handles_nan,
            shared_masks=shared_masks,
            conventions=conventions,
            tolerance=tolerance,
            options=options,
        )
        source = self.open_inputs(x, request, steps)
        if source.example is None:
            empty = [(np.empty(0, int), np.empty(0, np.float32)) for _ in scorer.quantifiers]
            return scorer.results(empty, return_alias_dict)
        outputs = self.run(source, request)
        heads = decide_heads(outputs.heads, from_logits, multi_label)
        if outputs.fixed:
            scorer.refuse_fixed(heads, set(outputs.fixed))
        reduction = Reduction(scorer, heads, conventions.skips_padding)
        if outputs.reduces:
            outputs = outputs._replace(chunks=partial(outputs.chunks, reduction=reduction))

        def score(chunk: Chunk, first_row: int) -> Tree:
            arrays = chunk.samples, chunk.point, chunk.padding
            return chunk.results or reduction.on_host(*arrays, chunk.valid, first_row)

        return scorer.results(gather(outputs, score, source, verbose), return_alias_dict)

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
        shared_masks: bool = False,
        conventions: Conventions = CURRENT,
        sample_size: int | None = None,
        **options: Any,
    ) -> Arrays:
        """Return the samples themselves, for a formula of your own or for `us.quantify`.

        Args:
            x, num_samples, batch_size, seed, steps, verbose, handles_nan: As in
                `predict_quantified`.
            shared_masks, conventions, sample_size, **options: The same.

        Returns:
            The model's raw outputs, of shape `(inputs, samples, ...)`; a list or dict of such
            arrays if it has several outputs. An input with NaN or infinity gives NaN.

        Raises:
            ValueError: If `x` does not fit the model, or nothing in the model is random.
        """
        count = _sample_count(num_samples, sample_size)
        request = Request(
            point=False,
            samples=True,
            scoring=False,
            num_samples=count,
            batch_size=batch_size,
            seed=seed,
            handles_nan=handles_nan,
            shared_masks=shared_masks,
            conventions=conventions,
            options=options,
        )
        source = self.open_inputs(x, request, steps)
        if source.example is None:
            return np.empty((0, count), np.float32)

        def keep(chunk: Chunk, first_row: int) -> Tree:
            return trees.blank_rows(chunk.samples, ~chunk.valid)

        return gather(self.run(source, request), keep, source, verbose)

    def _refuse_options(self, request: Request) -> None:
        if names := list(request.options):
            raise TypeError(f"{type(self).__name__} does not take the arguments {names}.")


def gather(
    outputs: Outputs, reduce: Callable[[Chunk, int], Tree], source: Source, verbose: Verbosity
) -> Tree:
    """Call `reduce(chunk, number of its first row)` on each chunk, and join the results by row."""

    def results(advance: Advance) -> Iterator[Tree]:
        done = 0
        for chunk in outputs.chunks(advance):
            yield reduce(chunk, done)
            done += len(chunk.valid)
            del chunk  # frees the samples before the next ones are drawn

    total = None if source.rows is None else source.rows * outputs.steps_per_row
    with progress("Predicting", total, verbose) as advance:
        return trees.join_rows(results(advance), source.rows)


def _sample_count(num_samples: int, sample_size: int | None) -> int:
    if sample_size is not None and num_samples not in (DEFAULT_SAMPLES, sample_size):
        raise TypeError(
            f"sample_size is another name for num_samples, but they are {sample_size} and "
            f"{num_samples}. Pass one of them."
        )
    return num_samples if sample_size is None else sample_size


def decide_heads(heads: Tree, from_logits: bool | None, multi_label: bool | None) -> Tree:
    """`Head.decide` for each output. It refuses to take probabilities for logits."""
    if from_logits and set(trees.leaves(heads)) <= {Head.SOFTMAX, Head.SIGMOID}:
        raise ValueError(
            "from_logits=True, but the model ends in a softmax or a sigmoid, so its outputs are "
            "probabilities already. Leave from_logits out."
        )
    return trees.map_leaves(lambda head: head.decide(from_logits, multi_label), heads)
