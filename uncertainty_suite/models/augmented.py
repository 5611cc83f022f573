"""Test-time augmentation: the samples are a model's outputs for several views of an input."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from uncertainty_suite.core import trees
from uncertainty_suite.core.fingerprint import Fingerprint, Settings
from uncertainty_suite.core.progress import Advance
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import Network, inputs, internals, key_of, padding, routes, sizes
from uncertainty_suite.models import maps
from uncertainty_suite.models.derived import Derived
from uncertainty_suite.models.predictor import Chunk, Outputs, Tracer
from uncertainty_suite.models.request import Request
from uncertainty_suite.models.views import UNCHANGED, FixedViews, RandomViews, View
from uncertainty_suite.quantifiers.arrays import Array, namespace

_PASSES_IN_A_CHUNK = 4


class AugmentedModel(Derived):
    """Test-time augmentation: samples a model on changed copies, or *views*, of each input.

    Sample 0 is that of the unchanged input. `predict` and point quantifiers read the samples' mean.
    Their spread shows how steady the model is under the views, and is not its doubt about its
    weights. It needs no `fit`.

    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    >>> scaled = AugmentedModel(model, [lambda x: 0.9 * x, lambda x: 1.1 * x])
    >>> scaled.predict_samples(np.ones((5, 4))).shape
    (5, 3, 3)

    Args:
        model: A Keras model. It is never changed.
        augmentation: A Keras layer, which is run as in training for `num_samples` − 1 views. Or a
            list of fixed views, each of which gives one sample: "flip_left_right", "flip_up_down",
            or a function from a batch of inputs to another. If the model gives maps or sequences,
            flips are undone on them, and a view that moves things in another way must be a pair
            `(function, inverse)`, whose inverse takes the outputs.

    Raises:
        TypeError: If `augmentation` is neither a layer nor a list of such views.
        ValueError: If the list is empty, or holds a random layer or an unknown name.
    """

    # It accepts a tolerance, but runs all views, since the first may say nothing of the others.
    can_stop_early = True

    def __init__(self, model: keras.Model, augmentation: keras.Layer | Sequence[Any]) -> None:
        super().__init__(model)
        if not isinstance(augmentation, keras.Layer | list | tuple):
            raise TypeError(
                "augmentation must be a Keras layer, or a list of fixed views such as "
                f"['flip_left_right'], got {augmentation!r}. Put a single view in a list."
            )
        self.augmentation = augmentation
        is_layer = isinstance(augmentation, keras.Layer)
        self._views = RandomViews(augmentation) if is_layer else FixedViews(augmentation)

    @property
    def is_fitted(self) -> bool:
        return True

    def run(self, source: Source, request: Request) -> Outputs:
        network, key = Network.of(self.model), key_of(request.seed)
        views = self._for_call(network, request)
        together = _PASSES_IN_A_CHUNK * network.batch_size(source) // len(views)

        def forward(viewed: Tree) -> Tree:
            parts = network.predict(network.open(viewed), request.batch_size, request.handles_nan)
            return tuple(trees.join_rows(parts))

        def chunks(advance: Advance) -> Iterator[Chunk]:
            size = request.batch_size or max(together, 1)
            for batch in network.batches(source, size, request.handles_nan):
                rows = np.arange(batch.rows.start, batch.rows.stop, dtype=np.int32)
                arguments = _typed(network, batch.raw), rows, key, request.shared_masks
                outputs, valid, masks = zip(*_each_view(forward, views, arguments), strict=True)
                is_valid = batch.valid & np.all(valid, axis=0)
                yield Chunk(is_valid, _stacked(views, outputs), padding=masks[0])
                advance(len(rows))

        return Outputs(network.heads(self.model), chunks)

    def tracer(self, example: Tree, request: Request) -> Tracer:
        network = Network.of(self.model)
        row = _typed(network, network.route.select(self.open_inputs(example, request).example))
        views, route = self._for_call(network, request), network.route
        for view in views if isinstance(self._views, FixedViews) else ():
            _require_tensors(view, row)

        def forward(viewed: Tree) -> Tree:
            outputs = route.call(network.view(), entered := route.enter(route.exported(viewed)))
            return outputs, padding.of_outputs(network.model, entered, outputs)

        def trace(tensors: Tree, key: Array) -> tuple[Tree, None, Any]:
            rows = ops.arange(ops.shape(trees.leaves(tensors)[0])[0], dtype="int32")
            arguments = tensors, rows, ops.convert_to_tensor(key, "int32"), request.shared_masks
            outputs, masks = zip(*_each_view(forward, views, arguments), strict=True)
            return _stacked(views, outputs), None, masks[0]

        return trace

    def model_change(self, now: Fingerprint | None = None) -> None:
        """Report no change: it learns nothing that further training of the model could spoil.

        Args:
            now: Not used.
        """

    def _for_call(self, network: Network, request: Request) -> list[View]:
        """The views, each with what undoes it."""
        example = _typed(network, network.route.select(network.example))
        shapes = tuple((x.shape[1:], x.dtype) for x in trees.leaves(example))
        checked = network.cached((self._views, shapes), lambda: self._checked(network, example))
        return [UNCHANGED, *self._views.drawn(example, checked, request.num_samples)]

    def _checked(self, network: Network, example: Tree) -> list[View]:
        """Try each view on the example, and find the flips that put its outputs back in place."""
        views = []
        for view in self._views.examples(example):
            _require_usable(network, view, example)
            flips = [
                () if view.undo else maps.axes_to_flip(view.alike, example, output, network.layers)
                for output in trees.leaves(network.example_outputs)
            ]
            if None in flips or (any(flips) and isinstance(self._views, RandomViews)):
                raise ValueError(
                    f"The model gives an output for each position, and {view.name} moves the "
                    "positions, so the samples would not line up. Pass a list of fixed flips, or "
                    "of pairs (function, inverse); or a layer that changes only the values. "
                    "Flips are undone only on a map that is not flattened."
                )
            views.append(
                view._replace(undo=functools.partial(_flip, flips)) if any(flips) else view
            )
        return views

    def _own_fingerprint(self) -> tuple[str, Settings]:
        return type(self._views).__name__, self._views.settings

    def _parameters_to_save(self) -> dict[str, Any]:
        """Layers and names can be saved. Functions and weights must be passed to `load` again."""
        given = self.augmentation
        if isinstance(given, keras.Layer):
            is_whole = not given.weights
            return {"layer": keras.saving.serialize_keras_object(given)} if is_whole else {}
        return {"augmentation": list(given)} if all(isinstance(x, str) for x in given) else {}

    def _learned_to_save(self) -> dict[str, Any]:
        return {"views_": self._views.settings}

    def _restore(self, learned: dict[str, Any]) -> None:
        saved, now = (Fingerprint(settings=x) for x in (learned["views_"], self._views.settings))
        if change := saved.change_to(now):
            raise ValueError(f"These are not the views that were saved: their {change}.")
        self._loaded_for = None  # so that a later save records the model's weights at that time

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any], model: Any, **given: Any) -> Self:
        if (layer := parameters.pop("layer", None)) and "augmentation" not in given:
            parameters["augmentation"] = keras.saving.deserialize_keras_object(layer)
        if "augmentation" not in parameters | given:
            raise TypeError(
                "A file holds no code, and the views of this AugmentedModel are yours. Pass them "
                "again: us.load(path, model, augmentation=views)."
            )
        return super()._from_parameters(parameters, model, **given)


def _typed(network: Network, selected: Tree) -> Tree:
    """Raw inputs in the types that the model declares, so that a view of bytes cannot overflow."""
    is_declared = network.route.takes_declared_inputs and not network.route.obstacle
    return inputs.cast(network.model if is_declared else None, selected)


def _each_view(
    forward: Callable[[Tree], Tree], views: list[View], arguments: tuple[Any, ...]
) -> Iterator[Tree]:
    """`forward` of each view, on arrays or tensors. Views of one shape and type share a pass."""
    xp = namespace(arguments[1])

    def form(viewed: Tree) -> list[Any]:
        return [(tuple(x.shape[1:]), x.dtype) for x in trees.leaves(viewed)]

    for _, alike in itertools.groupby((view.apply(*arguments) for view in views), form):
        group = list(alike)
        found = forward(trees.map_leaves(lambda *parts: xp.concatenate(parts, axis=0), *group))
        pieces = [xp.split(x, len(group), axis=0) for x in trees.leaves(found)]
        yield from (trees.shaped_like(found, each) for each in zip(*pieces, strict=True))


def _stacked(views: list[View], outputs: Sequence[Tree]) -> Tree:
    """Each view's outputs, put back in place, as samples `(inputs, views, ...)`."""
    xp = namespace(trees.leaves(outputs)[0])
    undone = [view.undo(x) if view.undo else x for view, x in zip(views, outputs, strict=True)]
    undone = trees.map_leaves(trees.to_numpy, undone) if xp is np else undone
    shapes = [[tuple(x.shape[1:]) for x in trees.leaves(each)] for each in undone]
    for view, own in zip(views, shapes, strict=True):
        if xp is np and own != shapes[0]:
            raise ValueError(
                f"Expected outputs of the shapes {shapes[0]} from all views, but {view.name} gives "
                f"{own}. Pass it as a pair (function, inverse), whose inverse restores the shape."
            )
    return trees.map_leaves(lambda *parts: xp.stack(parts, axis=1), *undone)


def _flip(flips: list[maps.Axes | None], outputs: Tree) -> Tree:
    pairs = zip(trees.leaves(outputs), flips, strict=True)
    flipped = (functools.reduce(namespace(x).flip, axes or (), x) for x, axes in pairs)
    return trees.shaped_like(outputs, flipped)


def _require_usable(network: Network, view: View, example: Tree) -> None:
    """Refuse a view that the model cannot take, or that lets rows change places."""
    found, last = view.alike(example), view.alike(trees.take_rows(example, slice(-1, None)))
    try:
        if trees.count_rows(found) != trees.count_rows(example):
            raise ValueError("It must give one row for each input.")
        if not routes.agree(trees.take_rows(found, slice(-1, None)), last):
            raise ValueError("It must treat each row by itself. Axis 0 holds the rows.")
        network.route.select(found)
    except ValueError as error:
        raise ValueError(f"The model cannot take what {view.name} gives. {error}") from error


def _require_tensors(view: View, row: Tree) -> None:
    def function(tensors: Tree) -> Tree:
        return view.apply(tensors, None, None, False)

    try:
        internals.trace_shapes(function, inputs.symbolic(row, sizes.PROBE_ROWS))
    except Exception as error:
        raise ValueError(
            f"One Keras model must hold all views, but {view.name} does not run on tensors. "
            "Write it with keras.ops in place of NumPy."
        ) from error
