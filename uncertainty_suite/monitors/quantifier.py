"""A monitor from any quantifier."""

import zlib
from typing import Any

import numpy as np
from keras import ops

from uncertainty_suite import quantifiers
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import key_of
from uncertainty_suite.features import NotApplicable
from uncertainty_suite.models.predictor import Chunk, decide_heads
from uncertainty_suite.models.request import Request
from uncertainty_suite.models.stochastic import as_predictor
from uncertainty_suite.monitors.base import Monitor
from uncertainty_suite.monitors.configurable import check_flag
from uncertainty_suite.monitors.parameters import tunable
from uncertainty_suite.monitors.program import Tracer, Watched, infinite_unless_finite
from uncertainty_suite.quantifiers import Head, Scorer, is_named
from uncertainty_suite.quantifiers.arrays import Array, at_least_single, cast_like, finite_rows
from uncertainty_suite.quantifiers.base import DEFAULT_SAMPLES, QuantifierLike


class QuantifierMonitor(Monitor):
    """Raises an alarm where a quantifier finds the model too uncertain. It needs no `fit`.

    Confidences are negated. Several scores for one input (units, tokens, outputs) are averaged,
    leaving out padding.

    Args:
        model: A stochastic model, an ensemble, or a plain Keras model, whose dropout is then used.
        quantifier: A name or a `Quantifier`. One of your own must be registered to be saved.
        num_samples: How many samples to draw of each input, if the quantifier reads samples.
        seed: Chooses the dropout masks. All rows get the same ones, so that a row's score does not
            depend on its batch.
        from_logits: As in `predict_quantified`.
    """

    reads = ("inputs",)
    is_traceable = False  # its predictor has a program of its own
    quantifier: QuantifierLike = tunable("pred_entropy")
    num_samples: int = tunable(DEFAULT_SAMPLES, check=check_count)
    seed: int = tunable(0, check=lambda name, value: check_count(name, value, 0))
    from_logits: bool | None = tunable(None, check=check_flag)
    multi_label_ = None  # type: bool | None

    def __init__(
        self, model: Any, quantifier: QuantifierLike = "pred_entropy", **parameters: Any
    ) -> None:
        super().__init__(model, quantifier=quantifier, **parameters)
        self._sampled = as_predictor(model, sampled=True)

    @property
    def name(self) -> str:
        return self._formula.name

    @property
    def samples_model(self) -> bool:
        return self._formula.takes_samples

    def get_parameters(self) -> dict[str, Any]:
        """As for any monitor. A quantifier with settings of its own stays an object."""
        has_name = is_named(self._formula)
        return self._values | {"quantifier": self._formula.name if has_name else self._formula}

    def assume(self, from_logits: bool | None, handles_nan: bool) -> None:
        self.handles_nan |= handles_nan
        # To a quantifier, False means probabilities and not a regressor. So only True is taken.
        self.from_logits_ = self.from_logits_ or from_logits or None

    def score(self, inputs: Any) -> np.ndarray:
        shared = self.conventions.shared_masks
        _, scores = self._sampled.predict_quantified(
            inputs,
            self._formula,
            num_samples=self.num_samples,
            as_confidence=False,
            seed=self.seed if shared else _seed_from(inputs, self.seed),
            from_logits=self.network.from_logits,
            multi_label=self.multi_label_,
            handles_nan=self.handles_nan,
            shared_masks=shared,
            conventions=self.conventions,
            verbose=0,
        )
        return np.mean([*map(trees.row_means, trees.leaves(scores))], axis=0)

    def score_chunk(self, heads: Tree, chunk: Chunk) -> np.ndarray:
        """For a guard: score outputs that it has computed already, such as an ensemble's.

        Args:
            heads: What the model's outputs mean.
            chunk: The outputs for some rows.

        Returns:
            One score for each row.
        """
        heads = decide_heads(heads, self.network.from_logits, self.multi_label_)
        scorer = Scorer(self._formula, as_confidence=False)
        ((_, scores),) = scorer.score(
            heads, chunk.samples, chunk.point, chunk.valid, 0, chunk.padding
        )
        means = np.mean([*map(trees.row_means, trees.leaves(scores))], axis=0)
        return np.where(np.isfinite(means), means, np.inf)

    def tracer(self, example: Any, raw: bool = False) -> Tracer:
        self.check_ready()
        example, scorer = self.match_columns(example), Scorer(self._formula, as_confidence=False)
        request = Request(
            point=True,
            samples=scorer.needs_samples,
            num_samples=self.num_samples,
            seed=self.seed,
            handles_nan=self.handles_nan,
            shared_masks=True,
            conventions=self.conventions,
        )
        heads = self._sampled.run(self._sampled.open_inputs(example, request), request).heads
        heads = decide_heads(heads, self.network.from_logits, self.multi_label_)
        if scorer.needs_samples and not self.conventions.shared_masks:
            raise NotApplicable("A graph cannot draw the masks of this old file. Call fit again.")
        if self.network.is_keras and self.network.network.route.on_host and not raw:
            raise NotApplicable("This model's predict prepares its inputs. Pass raw=True.")
        draw = self._sampled.tracer(example, request)

        def trace(inputs: Tree) -> Watched:
            *drawn, padding = draw(inputs, key_of(self.seed))
            samples, point = drawn = trees.map_leaves(at_least_single, drawn)
            real = padding if self.conventions.skips_padding else None
            ((_, scores),) = scorer.calculate(heads, samples, point, real)
            means = [*map(_mean_of_real, trees.leaves(scores))]
            found = ops.where(finite_rows(drawn), sum(means) / len(means), np.nan)
            if point is None:  # an ensemble's outputs are the mean of its members'
                point = trees.map_leaves(lambda x: ops.mean(x, axis=1), samples)
            return Watched(point, padding, infinite_unless_finite(ops.cast(found, "float32")))

        return trace

    def rows_for_a_pass(self, source: Source) -> int:
        rows = self.network.network.batch_size(source) if self.network.is_keras else 1024
        return max(rows // (self.num_samples if self.samples_model else 1), 1)

    def _decide_on_logits(self, targets: Any) -> None:
        """Unlike other monitors, it also takes logits for each token, and those of sigmoids."""
        if self.from_logits is not None or not self.network.is_studied:
            return
        network = self.network.network
        head, *others = trees.leaves(network.heads(self.model))
        if not others:
            targets = None if targets is None else trees.to_numpy(targets)
            head = head.decide(None, None, targets, trees.leaves(network.example_outputs)[0])
            if head.are_logits:
                self.from_logits_, self.multi_label_ = True, head is Head.SIGMOID_LOGITS
            elif head is Head.VALUES:
                self.from_logits_ = self.multi_label_ = None

    def _parameters_to_save(self) -> dict[str, Any]:
        if not is_named(self._formula):
            raise ValueError(
                f"A file holds only a quantifier's name, and {self._formula.name!r} does not give "
                f"{self._formula!r}. Register a subclass with these settings by "
                "us.quantifiers.register, or keep the threshold and pass it as threshold=."
            )
        return super()._parameters_to_save()

    def _apply_parameters(self) -> None:
        self._formula = quantifiers.get(self.quantifier)


def _mean_of_real(scores: Array) -> Array:
    """`trees.row_means` for a tensor."""
    scores = ops.reshape(scores, (ops.shape(scores)[0], -1))
    is_real = ops.logical_not(ops.isnan(scores))
    total = ops.sum(ops.where(is_real, scores, 0.0), axis=1)
    return total / ops.sum(cast_like(is_real, scores), axis=1)


def _seed_from(inputs: Any, seed: int) -> int:
    """A seed that depends on the inputs, for old files, whose rows do not share their masks.

    With one fixed seed, every row that arrives alone would get the masks of row 0.
    """
    for leaf in trees.leaves(inputs):
        seed = zlib.crc32(repr(leaf[0].ravel()[:: leaf[0].size // 256 + 1].tolist()).encode(), seed)
    return seed >> 1
