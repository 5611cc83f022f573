"""Draw samples from a model that is never touched."""

import threading
from collections.abc import Callable, Collection
from functools import partial

import keras
import numpy as np
from keras import ops

from uncertainty_suite import engine
from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import backend, internals, switching
from uncertainty_suite.engine import inputs as network_inputs
from uncertainty_suite.engine.noise import RowKeys, Tensor
from uncertainty_suite.engine.passes import Pass, Survey
from uncertainty_suite.engine.runner import (
    PROBE_ROWS,
    element_budget,
    rows_within_budget,
    size_class,
)
from uncertainty_suite.engine.selection import Selection, is_recurrent_cell, sampled_layers

_BUILT_IN_RNNS = (keras.layers.LSTM, keras.layers.GRU, keras.layers.SimpleRNN)
_MOST_BUDGETS = 4  # in one activation; past this, the samples of an input take several passes


class Sampler:
    """Runs a built model with its random layers on, through a view that shares its weights.

    It goes stale when the model's layers or their settings change (`engine.view_marks`).

    Attributes:
        layers: The layers that are sampled, by path.
        runner: Prepares batches for the model and runs them.
    """

    def __init__(self, model: keras.Model, selection: Selection | None = None) -> None:
        if getattr(type(model), "predict_step", None) not in (None, keras.Model.predict_step):
            raise ValueError(
                f"{type(model).__name__} has a predict_step of its own, which sampling would skip. "
                "Move its work into call; or, if call alone is what you want to sample, use "
                "us.models.StochasticSequential([model])."
            )
        self.layers = sampled_layers(model, selection or Selection())
        self._model = model
        self._copies: dict[int, keras.Layer] = {}
        self._random: set[int] = set()
        self._custom_parents: dict[int, set[int]] = {}  # with all layers inside each
        self._pass: Pass
        self._lock = threading.RLock()  # tracing keeps its state here and on the view's layers
        self._surveys: dict[tuple[int, ...], Survey] = {}
        self._sampled = set(map(id, self.layers.values()))
        engine.view(model, self._customise)
        self.runner = engine.Runner(model, self._program)

    def survey(self, example: Tree) -> Survey:
        """Trace the shapes for inputs like `example`, a prepared batch."""
        key = size_class(example)
        with backend.weights_lock(self._model), self._lock:
            if key not in self._surveys:
                self._surveys[key] = self._survey_all(example)
            return self._surveys[key]

    def require_noise(self, example: Tree) -> None:
        """Refuse a model whose samples would all be the same, and so look certain."""
        if not self.survey(example).drawn:
            found = f"never calls {', '.join(self.layers)}" if self.layers else "has none"
            raise ValueError(
                "Nothing in this model is random, so all samples would be the same: sampling needs "
                "a dropout or noise layer that has a rate above 0 and is not excluded or outside "
                f"the stochastic_mode, and the model {found}. Train it with dropout, use an "
                "ensemble, or use a point quantifier such as 'softmax_entropy' (not 'entropy', "
                "which reads samples) or 'max_softmax'."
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

    def _survey_all(self, example: Tree) -> Survey:
        """Reach the dropout behind `if training:`, with as few layers in training mode as will do.

        A layer stays off if that would change the model's outputs, as an auxiliary head does.
        """
        survey, outputs = self._survey(example, set())
        parents = self._custom_parents
        for parent in sorted(parents, key=lambda parent: len(parents[parent])):  # innermost first
            if (parents[parent] & self._sampled) - survey.drawn:
                gates = {parent} | {
                    inner
                    for inner in parents[parent] & set(parents)
                    if (parents[inner] & self._sampled) - survey.drawn
                }
                opened, its_outputs = self._survey(example, survey.training | gates)
                if opened.drawn > survey.drawn and its_outputs == outputs:
                    survey = opened
        return survey

    def _survey(
        self, example: Tree, training: set[int], unshared: Collection[int] = ()
    ) -> tuple[Survey, Tree]:
        """The survey with these layers in training mode, and the shapes of the outputs."""
        survey = Survey(training=training, unshared=set(unshared))
        shapes = []

        def probe(inputs: Tree) -> None:
            keys = RowKeys(*[ops.zeros(PROBE_ROWS, "int32")] * 2)
            outputs = self._sample(self._start(survey, surveying=True), inputs, keys, 1)
            shapes.append(trees.map_leaves(lambda x: str(x.shape), outputs))

        internals.trace_shapes(probe, network_inputs.symbolic(example, PROBE_ROWS))
        if survey.unshared != set(unshared):  # the widths were taken as if those were shared
            return self._survey(example, training, survey.unshared)
        return survey, shapes[-1]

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

    def _customise(self, layer: keras.Layer, copy: keras.Layer) -> None:
        if getattr(layer, "stateful", False):
            raise ValueError(
                f"The layer {layer.name!r} is stateful, and samples cannot share one state. "
                "Build the model with stateful=False, load its weights, and pass whole sequences."
            )
        running: Callable[[], Pass] = lambda: self._pass  # noqa: E731
        self._copies[id(layer)] = copy
        inside = [x for _, x in engine.walk(layer) if id(x) in self._sampled]
        if inside or id(layer) in self._sampled:
            self._random.add(id(layer))
        if id(layer) in self._sampled:
            switching.switch_on(layer, copy, running)
        elif isinstance(layer, keras.layers.RNN) and any(map(is_recurrent_cell, inside)):
            switching.follow_the_pass(copy, running)  # its fused kernel reads its own flag
        elif inside and _is_custom(layer):
            self._custom_parents[id(layer)] = {id(x) for _, x in engine.walk(layer)}
            switching.open_if_needed(layer, copy, running)
        call = copy.call
        if type(layer) in _BUILT_IN_RNNS and not backend.on_accelerator():  # which has cuDNN
            call = backend.fused(call)
        engine.override(copy, call=lambda *a, **k: self._pass.intercept(layer, call, *a, **k))


def _is_custom(layer: keras.Layer) -> bool:
    return not type(layer).call.__module__.startswith("keras.")


def _first_rows(inputs: Tree) -> Tensor:
    return ops.arange(ops.shape(trees.leaves(inputs)[0])[0], dtype="int32")
