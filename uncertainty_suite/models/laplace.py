"""A model's own doubt, from a Gaussian over the weights of its last layer."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import fields
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.blas import one_blas_thread
from uncertainty_suite.core.checks import check_number
from uncertainty_suite.core.columns import columns_to_match
from uncertainty_suite.core.fingerprint import Settings
from uncertainty_suite.core.progress import Verbosity
from uncertainty_suite.core.registry import spelling
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import Network, backend, key_of, noise, sizes
from uncertainty_suite.engine.batches import Batch
from uncertainty_suite.engine.linear_head import LinearHead
from uncertainty_suite.metrics.inputs import as_labels, as_targets
from uncertainty_suite.models.derived import Derived
from uncertainty_suite.models.keras_models import traced_outputs
from uncertainty_suite.models.last_layer_rows import LastLayerRows
from uncertainty_suite.models.posterior import Curvature, Posterior, Spread, tuned
from uncertainty_suite.models.predictor import Outputs, Tracer
from uncertainty_suite.models.request import Request
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.arrays import Array, softmax

# Numbers of weights. The memory of the full form grows with their square.
_FULL_BY_DEFAULT_UP_TO, _FULL_AT_MOST = 1024, 8192
_WIDEST_FOR_ONE_THREAD = 256  # smaller products gain less from threads than they lose
_LINKS = {"softmax": softmax, "sigmoid": ops.sigmoid, "log_softmax": ops.log_softmax}


class LastLayerLaplace(Derived):
    """Samples a trained model that has no dropout (Daxberger et al., 2021).

    The model must end in a `Dense` layer, with a softmax, sigmoids or nothing after it. `fit` puts
    a Gaussian around that layer's weights, and samples are drawn from it, so the rest of the
    network runs only once for each input.

    `predict` and point quantifiers need no samples. For a classifier they read MacKay's probit
    approximation of the mean probabilities, and for a regressor the model's own outputs. A
    regressor's `std` and samples include the noise in its targets; `model_variance` does not.

    >>> x = np.random.default_rng(0).normal(size=(20, 4))
    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    >>> LastLayerLaplace(model).fit(x).predict_samples(x[:2], num_samples=8).shape
    (2, 8, 3)

    Args:
        model: A Keras model with one output. It is never changed.
        form: The covariance of the weights: "full", or the far smaller "kronecker" approximation.
            "auto" is full for up to 1,024 weights. For a regressor, the two are the same.
        prior_precision: δ, the inverse variance of each weight before any data. None takes the
            value that makes the training data likeliest (the greatest evidence).
        from_logits: Whether linear outputs are logits, or else a regressor's values. None asks the
            model's loss, and then the targets that `fit` gets.
        multi_label: Whether each logit is a two-class problem of its own. None asks the same.

    Attributes:
        posterior_: The Gaussian that `fit` found.
        head_: What `fit` took the outputs to mean: the value of a `Head`.
    """

    fit_call = "fit(x_train, y_train)"
    can_stop_early = True  # it accepts a tolerance, but draws all samples, since they cost little
    posterior_: Posterior
    head_: str

    def __init__(
        self,
        model: keras.Model,
        form: str = "auto",
        prior_precision: float | None = None,
        *,
        from_logits: bool | None = None,
        multi_label: bool | None = None,
    ) -> None:
        super().__init__(model)
        if prior_precision is not None:
            check_number("prior_precision", prior_precision, 0, above=True)
        self.form = spelling(form, ("auto", "full", "kronecker"), "form")
        self.prior_precision = prior_precision
        self.from_logits, self.multi_label = from_logits, multi_label

    @property
    def prior_precision_(self) -> float:
        """The prior's precision that is in use."""
        self.check_fitted()
        return self.posterior_.prior

    @property
    def noise_std_(self) -> np.ndarray:
        """The standard deviation of each of a regressor's targets around its output."""
        self.check_fitted()
        return np.sqrt(self.posterior_.noise)

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbosity = "auto",
        handles_nan: bool = False,
    ) -> Self:
        """Find the Gaussian, in one pass over the rows that the model was trained on.

        Args:
            x: The training inputs, without augmentation: anything that `predict_quantified` takes.
            y: The targets, unless `x` is a data set that holds them. A classifier needs none.
            batch_size, steps, verbose, handles_nan: As in `predict_quantified`.

        Returns:
            This object.

        Raises:
            ValueError: If the model does not end in a `Dense` layer, if there are fewer than ten
                rows, or if a row holds NaN.
        """
        with self.fitting(x):
            rows = LastLayerRows(self.model, x, y, steps, batch_size, handles_nan)
            self.columns_ = columns_to_match(self.columns_, rows.source.example)
            linear, targets = LinearHead.of(Network.of(self.model)), rows.first_labels()
            head = linear.meaning(self.model, self.from_logits, self.multi_label, targets)
            is_unitwise = head in (Head.SIGMOID, Head.SIGMOID_LOGITS) or linear.units == 1
            likelihood = "sigmoid" if is_unitwise else "softmax"
            likelihood = "gaussian" if head is Head.VALUES else likelihood
            is_full = likelihood != "gaussian" and self._is_full(linear.width * linear.units)
            sums = Curvature(likelihood, linear.width, linear.units, is_full)
            is_small = (
                max(linear.width, linear.units) <= _WIDEST_FOR_ONE_THREAD and self.form != "full"
            )
            threads = one_blas_thread if is_small else nullcontext
            for features, outputs, given in rows.read(f"Fitting {self.name}", verbose):
                wanted = _targets(likelihood, given, outputs) if head is Head.VALUES else None
                with threads():
                    sums.add(features, outputs, wanted)
            with threads():
                self.posterior_ = sums.posterior(linear.squared_weights(), self.prior_precision)
            self.head_ = head.value
        return self

    def tune(
        self,
        x: Any,
        y: Any = None,
        *,
        sampled: bool = False,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Verbosity = "auto",
        handles_nan: bool = False,
    ) -> Self:
        """After `fit`, set the prior, and a regressor's noise, by the likelihood of held-out rows.

        A regressor that overfits needs this, since `fit` takes its noise from the training errors.
        A classifier's `predict` tends to be too unsure without it.

        Args:
            x, y: Inputs and targets that the model was not trained on.
            sampled: For a classifier: tune for the samples, which calibrators and sampling
                quantifiers read. By default it tunes for the approximation that `predict` gives.
            batch_size, steps, verbose, handles_nan: As in `predict_quantified`.

        Returns:
            This object.

        Raises:
            ValueError: Before `fit`, without targets, or with fewer than ten rows.
        """
        self.check_ready()
        rows = LastLayerRows(self.model, self.match_columns(x), y, steps, batch_size, handles_nan)
        features, outputs, targets = trees.join_rows(
            (features, outputs, _targets(self.posterior_.likelihood, given, outputs))
            for features, outputs, given in rows.read(f"Tuning {self.name}", verbose)
        )
        self.posterior_ = tuned(self.posterior_, features, outputs, targets, sampled)
        return self

    def run(self, source: Source, request: Request) -> Outputs:
        network, key = Network.of(self.model), key_of(request.seed)
        linear, sampling = LinearHead.of(network), self._sampling(request)
        factors = backend.to_tensors(self.posterior_.spread.factors)

        def numbered(batch: Batch) -> tuple[Tree, ...]:
            rows = np.arange(batch.rows.start, batch.rows.stop, dtype=np.int32)
            return (batch.inputs, rows), key, factors

        head = Head.GAUSSIAN if sampling.as_gaussians else Head(self.head_)
        size = rows_for_a_pass(self, source, request)
        build = functools.partial(sampling.function, linear)
        return traced_outputs(network, sampling, build, source, request, head, size, numbered)

    def tracer(self, example: Tree, request: Request) -> Tracer:
        self.open_inputs(example, request)
        network, sampling = Network.of(self.model), self._sampling(request)
        linear, route = LinearHead.of(network), network.route
        factors = self.posterior_.spread.factors

        def trace(inputs: Tree, key: Array) -> tuple[Tree, Tree, Any]:
            rows = ops.arange(ops.shape(trees.leaves(inputs)[0])[0], dtype="int32")
            key = ops.convert_to_tensor(key, "int32")
            numbered = route.exported(inputs), rows
            return sampling.function(linear)(numbered, key, backend.to_tensors(factors))

        return trace

    def _sampling(self, request: Request) -> "_Sampling":
        count = request.num_samples if request.samples else 0
        likelihood = self.posterior_.likelihood
        as_gaussians = request.scoring and likelihood == "gaussian"
        return _Sampling(likelihood, count, request.point, request.shared_masks, as_gaussians)

    def _is_full(self, weights: int) -> bool:
        if self.form == "full" and weights > _FULL_AT_MOST:
            raise ValueError(
                f"The full form takes up to {_FULL_AT_MOST:,} weights in the last layer, and this "
                f"one has {weights:,}. Pass form='kronecker'."
            )
        return self.form == "full" or (self.form == "auto" and weights <= _FULL_BY_DEFAULT_UP_TO)

    def _own_fingerprint(self) -> tuple[str, Settings]:
        return self.posterior_.checksum, {}

    def _learned_to_save(self) -> dict[str, Any]:
        arrays = {each.name: getattr(self.posterior_, each.name) for each in fields(Posterior)}
        return self.get_learned() | {"posterior_": arrays}

    def _restore(self, learned: dict[str, Any]) -> None:
        super()._restore(learned | {"posterior_": Posterior(**learned["posterior_"])})


def rows_for_a_pass(laplace: LastLayerLaplace, source: Source, request: Request) -> int:
    """A batch size that suits the network, the samples of its outputs, and the posterior."""
    network, samples = Network.of(laplace.model), request.num_samples if request.samples else 0
    width = max(samples * LinearHead.of(network).units, laplace.posterior_.basis[0].size)
    return min(network.batch_size(source), sizes.rows_for_a_pass(width))


class _Sampling(NamedTuple):
    """What one program computes. It is also the key under which the program is cached.

    Attributes:
        likelihood: That of the `Posterior`.
        samples: How many samples of each input it draws, if any.
        point: Whether it also gives one output for each input.
        shared: Whether all rows get the same draws.
        as_gaussians: Whether a regressor's outputs are followed by their deviations, as those of a
            `GaussianHead` are. Otherwise each sample holds a draw of the targets' noise.
    """

    likelihood: str
    samples: int
    point: bool
    shared: bool
    as_gaussians: bool

    def function(self, linear: LinearHead) -> Callable[..., tuple[Array, Array, None]]:
        """The function to compile, which gives the `samples`, `point` and `padding` of a chunk.

        It takes the inputs with their row numbers, a random key, and the factors of a `Spread`.
        """
        read, link = linear.reader(), _LINKS.get(linear.link, lambda outputs: outputs)

        def shaped(outputs: Array, std: Any, *axes: int) -> Array:
            if self.as_gaussians:
                return ops.concatenate([outputs, ops.zeros_like(outputs) + std], axis=-1)
            return ops.reshape(link(outputs), (-1, *axes, *linear.output_shape))

        def draw(numbered: Tree, key: Array, factors: Tree) -> tuple[Array, Array, None]:
            spread = Spread(self.likelihood, factors)
            (features, outputs), samples, point = read(numbered[0]), None, None
            if self.samples:
                normal = self._normal(key, numbered[1], linear.units)
                offsets = spread.deviations(features, normal, with_noise=not self.as_gaussians)
                samples = shaped(
                    outputs[:, None] + offsets, ops.sqrt(factors["noise"]), self.samples
                )
            if self.point and self.likelihood == "gaussian":
                point = shaped(outputs, spread.total_std(features))
            elif self.point:
                point = shaped(spread.probit(features, outputs), None)
            return samples, point, None

        return draw

    def _normal(self, key: Array, rows: Array, units: int) -> Array:
        """Draws `(rows, samples, units)`; if they are shared, those of one row."""
        rows = ops.zeros(1, "int32") if self.shared else rows
        keys = noise.RowKeys.of(key, rows, 0, self.samples)
        zeros = ops.zeros((ops.shape(keys.first)[0], units), "float32")
        return ops.reshape(noise.gaussian_noise(zeros, keys, 1), (-1, self.samples, units))


def _targets(likelihood: str, labels: Any, outputs: np.ndarray) -> np.ndarray:
    if labels is None:
        raise ValueError(
            "Expected targets, got only inputs. Pass them as y, or in a data set of (x, y) batches."
        )
    if likelihood == "softmax":
        return as_labels(labels, outputs)
    targets = as_targets("y", labels, outputs)
    if likelihood == "sigmoid" and not np.isin(targets, (0, 1)).all():
        raise ValueError("Expected a label of 0 or 1 for each sigmoid unit, got other values.")
    return targets
