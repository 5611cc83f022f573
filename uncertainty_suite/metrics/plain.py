"""What `predict` gives for a Keras model that is not sampled, at a fraction of its cost."""

import threading
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from uncertainty_suite import engine
from uncertainty_suite.core import streams, trees
from uncertainty_suite.core.per_model import PerModel
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import backend, inputs, internals
from uncertainty_suite.metrics.inputs import USUAL_BATCH_SIZE

_MAX_ROWS = 2048
_STEPS = ("predict", "predict_on_batch", "make_predict_function", "predict_step")


class PlainModel(PerModel):
    """Runs a model in the fastest way that is sure to agree with its `predict`.

    Keras's own layers are compiled here. Other layers, and those called with `training=True`, may
    draw random numbers, so Keras runs those. A model that predicts in a way of its own, or whose
    batch size is not free, also keeps the batches of its data set.
    """

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        self._lock = threading.Lock()
        self._marks: list[Any] | None = None
        self._runner: engine.Runner
        self._has_fixed_batches = self._is_built_in = False

    def predict(self, x: Any, batch_size: int | None, to_the_bit: bool = False) -> Tree:
        """The outputs, with NaN for a row with NaN in its input, which a ReLU could swallow.

        Our compiled pass rounds otherwise than Keras's, and on TensorFlow also differently for
        each batch size. `to_the_bit` therefore leaves the pass to Keras.
        """
        if streams.is_ragged(x):
            return self.model.predict(x, batch_size=batch_size, verbose=0)
        source = engine.read(self.model, x)
        if source.example is None or source.rows == 0:
            return np.empty(0)
        if not (has_own_steps := self._has_own_steps()):
            self._refresh(source)
        parts: Iterator[tuple[Tree, Any]]
        if has_own_steps or self._has_fixed_batches:
            batches = source.batches(batch_size or (source.rows and USUAL_BATCH_SIZE))
            parts = ((self._by_keras(batch), trees.finite_rows(batch)) for batch in batches)
        else:
            size = batch_size or (USUAL_BATCH_SIZE if to_the_bit else None)
            parts = self._in_best_batches(source, size, self._is_built_in and not to_the_bit)
        return trees.join_rows(trees.blank_rows(outputs, ~valid) for outputs, valid in parts)

    def _in_best_batches(
        self, source: Source, size: int | None, compiled: bool
    ) -> Iterator[tuple[Tree, Any]]:
        runner = self._runner
        size = size or min(runner.batch_size(source), _MAX_ROWS)
        if compiled:
            for batch, valid, pad_to in runner.batches(source, size):
                yield runner(batch, pad_to=pad_to), valid
        else:
            for batch in source.batches(size):
                yield self._by_keras(batch), trees.finite_rows(inputs.select(self.model, batch))

    def _by_keras(self, batch: Tree) -> Tree:
        with backend.weights_lock(self.model):
            if internals.is_built_in(self.model.predict):
                return self.model.predict_on_batch(batch)
            return self.model.predict(batch, batch_size=trees.count_rows(batch), verbose=0)

    def _has_own_steps(self) -> bool:
        steps = (getattr(self.model, name) for name in _STEPS)
        return self.model.run_eagerly or not all(map(internals.is_built_in, steps))

    def _refresh(self, source: Source) -> None:
        with backend.weights_lock(self.model), self._lock:
            if self._marks == engine.view_marks(self.model):
                return
            inputs.prepare(self.model, source.example)  # a bad input must decide nothing
            self._has_fixed_batches = any(map(_fixes_batches, engine.all_layers(self.model)))
            if not self._has_fixed_batches:
                try:
                    engine.ensure_built(self.model, source.example)
                    self._runner = engine.Runner(self.model)
                    self._runner.batch_size(source)
                except Exception:  # the user's code may need real values, or one batch size
                    self._has_fixed_batches = True
            self._is_built_in = all(map(_is_built_in, engine.all_layers(self.model)))
            self._marks = engine.view_marks(self.model)


def _fixes_batches(layer: keras.Layer) -> bool:
    declared = getattr(internals.graph_of(layer), "inputs", ())
    return getattr(layer, "stateful", False) or any(each.shape[0] for each in declared)


def _is_built_in(layer: keras.Layer) -> bool:
    """Whether all its code is Keras's own, and calls no layer with `training=True`."""
    graph = internals.graph_of(layer)
    for call in [node.arguments for node in internals.nodes(graph)] if graph else ():
        if call.kwargs.get("training") or any(each is True for each in call.args):
            return False
    is_own = any(internals.is_built_in(type(layer), package) for package in ("layers", "models"))
    return is_own and not isinstance(layer, keras.layers.Lambda)
