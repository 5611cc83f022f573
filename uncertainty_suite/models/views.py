"""The views of an input that an `AugmentedModel` predicts: fixed ones, or a layer's draws."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.fingerprint import Settings
from uncertainty_suite.core.registry import lookup
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine import all_layers, key_of, routes
from uncertainty_suite.engine.augmenter import TRIES, Augmenter
from uncertainty_suite.engine.fingerprint import fingerprint, of_function
from uncertainty_suite.engine.observation import has_seeds
from uncertainty_suite.quantifiers.arrays import Array, namespace

Change = Callable[[Tree], Tree]

_WIRING = ("layers", "calls")


class View(NamedTuple):
    """One view, of arrays or of tensors.

    Attributes:
        name: What error messages call it.
        apply: `apply(inputs, rows, key, shared)`. A random view draws from the `key` and the row
            numbers `rows`; if `shared`, it draws the same for all rows.
        undo: The user's function that puts the outputs back in place, if there is one.
    """

    name: str
    apply: Callable[[Tree, Array, Array, bool], Tree]
    undo: Change | None = None

    def alike(self, inputs: Tree) -> Tree:
        """Apply the view to NumPy arrays, with the same random choices in every row."""
        rows = np.zeros(trees.count_rows(inputs), np.int32)
        return self.apply(inputs, rows, key_of(0), True)


UNCHANGED = View("the unchanged input", lambda inputs, *_: inputs)


class FixedViews:
    """A list of functions, of pairs of a function and its inverse, and of the names of flips."""

    def __init__(self, listed: Sequence[Any]) -> None:
        if not listed:
            raise ValueError("Expected at least one view, got none. Try ['flip_left_right'].")
        self._pairs = [*map(_as_pair, listed)]
        self.settings: Settings = {"views": {"count": str(len(listed))}}
        for number, (given, pair) in enumerate(zip(listed, self._pairs, strict=True)):
            for role, function in zip(("view", "inverse"), pair, strict=True):
                found = {"function": given} if isinstance(given, str) else _settings(function)
                self.settings[f"{role} {number}"] = found

    def examples(self, example: Tree) -> list[View]:
        """The views that change inputs like these. It refuses those that are not fixed."""
        rng = np.random.default_rng(0)
        probe = trees.map_leaves(lambda x: _scrambled(x, rng), example)
        views = []
        for number, (function, undo) in enumerate(self._pairs):
            name = f"view {number} ({getattr(function, '__name__', type(function).__name__)})"
            view = View(name, functools.partial(_call, function), undo)
            found = view.alike(probe)
            if not all(routes.agree(view.alike(probe), found, 0) for _ in range(TRIES)):
                raise ValueError(
                    f"Expected fixed views in the list, but {name} is random. Pass random "
                    "augmentation as one Keras layer, such as a keras.Sequential of several."
                )
            if not (routes.agree(found, probe, 0) and _is_identity(function, probe, rng)):
                views.append(view)
        if not views:
            raise ValueError(
                "No view changes the input, so all samples would be the same and look certain. "
                "Pass a view such as 'flip_left_right'."
            )
        return views

    def drawn(self, example: Tree, checked: list[View], count: int) -> list[View]:
        """The views of one call, given those that `examples` returned."""
        return checked


class RandomViews:
    """The draws of a Keras layer."""

    def __init__(self, layer: keras.Layer) -> None:
        self._layer = layer

    @property
    def settings(self) -> Settings:
        """The layer's settings as they are now, by which a change to it is noticed."""
        found = fingerprint(self._layer)
        assert found is not None
        # Building a Sequential adds its wiring and an InputLayer, which must not count as a change.
        merged = {
            label: {k: v for k, v in own.items() if k not in _WIRING} | found.noise.get(label, {})
            for label, own in found.settings.items()
            if "InputLayer" not in label
        }
        parts = ", ".join([type(self._layer).__name__, *filter(None, merged)])
        merged[""] |= {"parts": parts, "weights": str(found.weights)}
        return {f"augmentation {label}".strip(): own for label, own in merged.items()}

    def examples(self, example: Tree) -> list[View]:
        """Enough draws to tell whether the layer moves anything."""
        return self.drawn(example, [], TRIES)

    def drawn(self, example: Tree, checked: list[View], count: int) -> list[View]:
        """The views of one call that has `count` samples, the unchanged input among them."""
        arrays = trees.leaves(example)
        if len(arrays) != 1 or arrays[0].dtype == object:
            raise ValueError(
                "An augmentation layer needs a model with one input of numbers. For text or "
                "several inputs, pass a list of functions: each gets and returns all the inputs."
            )
        augmenter = Augmenter.of(self._layer, arrays[0])

        def apply(sample: int, inputs: Tree, rows: Array, key: Array, shared: bool) -> Tree:
            draw = augmenter if isinstance(rows, np.ndarray) else augmenter.trace
            return trees.map_leaves(lambda x: draw(x, rows, key, sample, shared), inputs)

        name = f"the layer {self._layer.name!r}"
        return [View(name, functools.partial(apply, sample)) for sample in range(1, count)]


def _mirrored(from_last: int, images: Array) -> Array:
    if len(getattr(images, "shape", ())) < 3:
        raise ValueError(
            "A flip by name needs one input of images, of shape (rows, height, width[, channels]). "
            "For other inputs, pass a function."
        )
    has_channels = len(images.shape) > 3 and keras.config.image_data_format() == "channels_last"
    return namespace(images).flip(images, axis=len(images.shape) - has_channels - from_last)


def flip_left_right(images: Array) -> Array:
    return _mirrored(1, images)


def flip_up_down(images: Array) -> Array:
    return _mirrored(2, images)


_NAMED = {each.__name__: each for each in (flip_left_right, flip_up_down)}


def _as_pair(view: Any) -> tuple[Change, Change | None]:
    if isinstance(view, str):
        return lookup(view, _NAMED, "view"), None
    function, undo = view if isinstance(view, tuple | list) and len(view) == 2 else (view, None)
    if not callable(function) or not (undo is None or callable(undo)):
        raise TypeError(
            "Expected each view to be a function, a pair (function, inverse), or one of "
            f"{list(_NAMED)}; got {view!r}."
        )
    if isinstance(function, keras.Layer) and any(map(has_seeds, all_layers(function))):
        raise ValueError(
            f"A list holds fixed views, but the layer {function.name!r} is random. Pass it alone, "
            "or several as keras.Sequential([...])."
        )
    return function, undo


def _settings(function: Any) -> dict[str, str]:
    if isinstance(function, keras.Layer):
        return {k: v for own in RandomViews(function).settings.values() for k, v in own.items()}
    return of_function(function)


def _call(function: Change, inputs: Tree, rows: Array, *_: Any) -> Tree:
    if not isinstance(rows, np.ndarray):
        return function(inputs)
    found = function(trees.map_leaves(np.copy, inputs))  # it may work in place
    is_one = not keras.tree.is_nested(inputs)  # then a list is one of rows, such as texts
    return trees.to_numpy(found) if is_one else trees.map_leaves(trees.to_numpy, found)


def _scrambled(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add noise to an example, since a flip would not change a blank or symmetric one."""
    return x + rng.integers(3, size=x.shape).astype(x.dtype) if x.dtype.kind in "fiu" else x


def _is_identity(function: Change, probe: Tree, rng: np.random.Generator) -> bool:
    """Whether a view that left the probe unchanged would leave every input unchanged.

    It may change only large values, or certain tokens or words, which the probe lacked.
    """
    if all(x.dtype.kind == "f" for x in trees.leaves(probe)):
        wide = trees.map_leaves(lambda x: rng.normal(0, 1000, x.shape).astype(x.dtype), probe)
        return routes.agree(_call(function, wide, np.zeros(0)), wide, 0)
    return function(probe) is probe
