"""What the stochastic models add to a Keras model."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from uncertainty_suite import engine
from uncertainty_suite.core import trees
from uncertainty_suite.core.progress import Advance
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import Sampler, Selection, backend, internals
from uncertainty_suite.engine.runner import rows_within_budget
from uncertainty_suite.models.atomic import SavesAtomically
from uncertainty_suite.models.quantified import Answer, Chunk, Quantified, Request


def _holding_the_weights(name: str) -> Callable[..., Any]:
    """Keras's method of that name, during which other threads' sampling waits if it must."""

    @functools.wraps(getattr(keras.Model, name), assigned=("__name__", "__doc__"))
    def method(self: "Stochastic", *args: Any, **kwargs: Any) -> Any:
        with backend.weights_lock(self._network()):
            return getattr(super(Stochastic, self), name)(*args, **kwargs)

    return method


@dataclass
class _Prepared:
    """What is kept between calls, for as long as the model has the same `marks`."""

    marks: list[Any]
    sampler: Sampler
    heads: Tree = None


class Stochastic(Quantified, SavesAtomically):
    """A mixin for Keras models that sample their random layers.

    It has no property that gives layers, since Keras would save those as the model's state.
    """

    selection = Selection()
    fit = _holding_the_weights("fit")
    evaluate = _holding_the_weights("evaluate")
    predict = _holding_the_weights("predict")
    _can_stop_early = True

    def sampled_layers(self) -> dict[str, keras.Layer]:
        """The layers that sampling turns on, by path."""
        return engine.sampled_layers(self._network(), self.selection)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"selection": self.selection.get_config()}  # type: ignore[misc]

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        selection = config.pop("selection", None)
        model = super().from_config(config, custom_objects)  # type: ignore[misc]
        if selection is not None:
            model.selection = Selection.from_config(selection)
        return model

    def sampler(self, example: Tree) -> Sampler:
        """The engine behind `predict_samples`, for batches like `example`."""
        return self._prepare(example).sampler

    def _prepare(self, example: Tree) -> _Prepared:
        def marks() -> list[Any]:
            return [self.selection, *engine.view_marks(self._network())]

        with backend.weights_lock(self._network()):
            internals.reclaim_weights(self)  # a callback may be sampling during `fit`
            prepared = vars(self).get("_prepared")
            if prepared is None or prepared.marks != marks():
                engine.ensure_built(self._network(), example)
                prepared = _Prepared(marks(), Sampler(self._network(), self.selection))
                vars(self)["_prepared"] = prepared  # past Keras's tracking, so it is never saved
            return prepared

    def _answer(self, source: Source, request: Request, **options: Any) -> Answer:
        inner, prepared = self._network(), self._prepare(source.example)
        sampler, heads, fixed = prepared.sampler, None, set[int]()
        example = sampler.runner.prepare(source.example)
        if request.scoring:
            if prepared.heads is None:
                with backend.weights_lock(inner):
                    prepared.heads = engine.layer_heads(inner, source.example)
            heads = engine.with_losses(self, engine.with_losses(inner, prepared.heads))
        if request.samples and (request.num_samples > 1 or not request.scoring):
            sampler.require_noise(example)
            fixed = sampler.survey(example).fixed_outputs
        return Answer(heads, functools.partial(_chunks, sampler, example, source, request), fixed)


def _chunks(
    sampler: Sampler, example: Tree, source: Source, request: Request, advance: Advance
) -> Iterator[Chunk]:
    count = request.num_samples if request.samples else 0
    step = request.first_samples or count
    if step < count and (survey := sampler.survey(example)).once_work > step * survey.sample_work:
        step = count  # each round would repeat the shared work, which is most of it
    size = request.batch_size or sampler.batch_size(example, step)
    key = engine.key_of(request.seed)

    def draw(
        batch: Tree, rows: np.ndarray, chosen: np.ndarray, samples: range, point: bool = False
    ) -> tuple[Tree, Tree]:
        parts = np.split(chosen, range(size, len(chosen), size))
        return trees.join_rows(
            sampler.draw(trees.take_rows(batch, at), key, rows[at], samples, point) for at in parts
        )

    def more(batch: Tree, rows: np.ndarray, chosen: np.ndarray, samples: range) -> Tree:
        return draw(batch, rows, chosen, samples)[0]

    length = size
    if step < count:  # as inputs settle and drop out, a longer chunk keeps the later batches full
        held = rows_within_budget(sampler.survey(example).output_width * count)
        length = max(size, min(held, 32 * size))
    first_row = 0
    for batch, valid, pad_to in sampler.runner.batches(source, length, request.handles_nan):
        rows = np.arange(first_row, first_row + len(valid))
        first_row += len(valid)
        if step == count:
            samples, point = sampler.draw(batch, key, rows, range(count), request.point, pad_to)
            yield Chunk(valid, samples, point)
        else:
            samples, point = draw(batch, rows, np.arange(len(rows)), range(step), request.point)
            yield Chunk(valid, samples, point, functools.partial(more, batch, rows))
        del samples  # frees them before the next ones are drawn
        advance(len(valid))
