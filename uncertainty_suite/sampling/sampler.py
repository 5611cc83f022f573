"""Draw samples from a model that is never touched."""

import threading
from collections.abc import Callable
from functools import partial

import keras
import numpy as np
from keras import ops

from uncertainty_suite import network
from uncertainty_suite.network import inputs as network_inputs
from uncertainty_suite.network import internals
from uncertainty_suite.network.runner import (
    PROBE_ROWS,
    element_budget,
    rows_within_budget,
    size_class,
    widest,
)
from uncertainty_suite.sampling import switching
from uncertainty_suite.sampling.noise import RowKeys, Tensor
from uncertainty_suite.sampling.passes import Pass, Survey
from uncertainty_suite.sampling.selection import Selection, is_recurrent_cell, sampled_layers
from uncertainty_suite.support import trees
from uncertainty_suite.support.trees import Tree

_MOST_BUDGETS = 4  # in one activation; past this, the samples of an input take several passes


class Sampler:
    """Runs a built model with its random layers on, through a view that shares its weights.

    It goes stale when the model's layers or their settings change (`network.fingerprint`).

    Attributes:
        layers: The layers that are sampled, by path.
        runner: Prepares batches for the model and runs them.
    """

    def __init__(self, model: keras.Model, selection: Selection | None = None) -> None:
        self.layers = sampled_layers(model, selection or Selection())
        self._model = model
        self._copies: dict[int, keras.Layer] = {}
        self._random: set[int] = set()
        self._pass: Pass
        self._lock = threading.RLock()  # tracing keeps its state here and on the view's layers
        self._surveys: dict[tuple[int, ...], Survey] = {}
        sampled = set(map(id, self.layers.values()))
        network.view(model, partial(self._customise, sampled))
        self.runner = network.Runner(model, self._program)

    def survey(self, example: Tree) -> Survey:
        """Trace the shapes for inputs like `example`, a prepared batch."""
        key = size_class(example)
        with self._lock:
            if key not in self._surveys:
                survey = Survey()

                def probe(inputs: Tree) -> None:
                    current = self._start(survey, surveying=True)
                    keys = RowKeys.of(ops.zeros(2, "int32"), _first_rows(inputs), 0, 1)
                    survey.output_width = widest(current.run(self._model, inputs, 1, keys))
                    survey.draws = current.draws

                internals.trace_shapes(probe, network_inputs.symbolic(example, PROBE_ROWS))
                self._surveys[key] = survey
            return self._surveys[key]

    def require_noise(self, example: Tree) -> None:
        """Refuse a model whose samples would all be the same, and so look certain."""
        if not self.survey(example).draws:
            found = f"never calls {', '.join(self.layers)}" if self.layers else "has none to sample"
            raise ValueError(
                "Nothing in this model is random, so all samples would be the same: sampling needs "
                f"a dropout or noise layer with a rate above 0, and the model {found}. Train it "
                "with dropout, use an ensemble, or use a point quantifier such as "
                "'softmax_entropy' (not 'entropy', which reads samples) or 'max_softmax'."
            )

    def batch_size(self, example: Tree, num_samples: int) -> int:
        """How many inputs like `example` to take at a time."""
        survey = self.survey(example)
        per_pass = self._samples_per_pass(survey, 1, num_samples)
        return rows_within_budget(max(survey.once_width, survey.sample_width * max(per_pass, 1)))

    def draw(
        self,
        batch: Tree,
        key: np.ndarray,
        rows: np.ndarray,
        samples: range,
        point: bool = False,
        pad_to: int | None = None,
    ) -> tuple[Tree, Tree]:
        """Return the samples `(inputs, samples, ...)` and the point prediction of a prepared batch.

        Either is None if not asked for. The noise depends on `key`, on the `rows` that the batch
        has in the whole input, and on the numbers of the `samples`.
        """
        size = self._samples_per_pass(self.survey(batch), pad_to or len(rows), len(samples))
        run = partial(self.runner, batch, tags=rows.astype(np.int32), pad_to=pad_to)

        def one_pass(start: int) -> tuple[Tree, Tree]:
            words = np.array([*key, samples.start + start], np.int32)
            return run(words, shapes=size_class(batch), samples=size, point=point and not start)

        part, outputs = one_pass(0)
        if size == len(samples):
            return part, outputs
        drawn = trees.map_leaves(
            lambda x: np.empty((len(x), len(samples), *x.shape[2:]), x.dtype), part
        )
        for start in range(0, len(samples), size):
            part = one_pass(start)[0] if start else part
            for whole, piece in zip(trees.leaves(drawn), trees.leaves(part), strict=True):
                whole[:, start : start + size] = piece[:, : len(samples) - start]
        return drawn, outputs

    def trace(
        self, inputs: Tree, key: Tensor, num_samples: int, point: bool, survey: Survey
    ) -> tuple[Tree, Tree]:
        """`draw` for the first batch of a call, on tensors and in `keras.ops` alone.

        `key` is `noise.key_of(seed)`, and `survey` comes from the method of that name.
        """
        key = ops.convert_to_tensor(key, "int32")
        rows = _first_rows(inputs)
        size = 1 if survey.batch_noise else max(num_samples, 1)
        with self._lock:
            current = self._start(survey)
            parts = [
                self._sample(current, inputs, RowKeys.of(key, rows, start, size), size)
                for start in range(0, num_samples, size)
            ]
            outputs = current.run(self._model, inputs, 1, None) if point else None
        if not parts:
            return None, outputs
        return trees.map_leaves(lambda *x: ops.concatenate(x, axis=1), *parts), outputs

    def _program(
        self, tagged: Tree, words: Tensor, shapes: tuple[int, ...], samples: int, point: bool
    ) -> tuple[Tree, Tree]:
        inputs, rows = tagged
        with self._lock:
            current = self._start(self._surveys[shapes])
            drawn = None
            if samples:
                keys = RowKeys.of(words, rows, words[2], samples)
                drawn = self._sample(current, inputs, keys, samples)
            return drawn, current.run(self._model, inputs, 1, None) if point else None

    def _sample(self, current: Pass, inputs: Tree, keys: RowKeys, samples: int) -> Tree:
        for copy in filter(is_recurrent_cell, self._copies.values()):
            copy.reset_dropout_mask()
            copy.reset_recurrent_dropout_mask()
        outputs = current.run(self._model, inputs, samples, keys)
        return trees.map_leaves(lambda x: ops.reshape(x, (-1, samples, *ops.shape(x)[1:])), outputs)

    def _start(self, survey: Survey, surveying: bool = False) -> Pass:
        self._pass = Pass(self._copies, self._random, survey, surveying)
        return self._pass

    def _samples_per_pass(self, survey: Survey, rows: int, num_samples: int) -> int:
        """Noise that a batch has in common differs only between passes, so each sample gets one."""
        fitting = _MOST_BUDGETS * element_budget() // max(1, round(survey.sample_width * rows))
        most = 1 if survey.batch_noise else max(1, fitting)
        passes = -(-num_samples // most)
        return passes and -(-num_samples // passes)

    def _customise(self, sampled: set[int], layer: keras.Layer, copy: keras.Layer) -> None:
        if getattr(layer, "stateful", False):
            raise ValueError(
                f"The layer {layer.name!r} is stateful, and samples cannot share one state. "
                "Build the model with stateful=False, load its weights, and pass whole sequences."
            )
        running: Callable[[], Pass] = lambda: self._pass  # noqa: E731
        self._copies[id(layer)] = copy
        inside = [x for _, x in network.walk(layer) if id(x) in sampled]
        if inside or id(layer) in sampled:
            self._random.add(id(layer))
        if id(layer) in sampled:
            switching.switch_on(layer, copy, running)
        elif isinstance(layer, keras.layers.RNN) and any(map(is_recurrent_cell, inside)):
            switching.follow_the_pass(copy, running)  # its fused kernel reads its own flag
        call = copy.call
        network.override(copy, call=lambda *a, **k: self._pass.intercept(layer, call, *a, **k))


def _first_rows(inputs: Tree) -> Tensor:
    return ops.arange(ops.shape(trees.leaves(inputs)[0])[0], dtype="int32")
