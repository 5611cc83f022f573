"""The first law: with the noise off, we compute what `model.predict` computes.

A route leads from the user's inputs to the outputs through a view of the model. Each candidate is
run on a few rows beside `predict` itself, and the first that gives the same numbers is taken.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.data.source import KERAS_BATCH_SIZE
from uncertainty_suite.engine import backend, closures, inputs, internals
from uncertainty_suite.engine.randomness import Watcher
from uncertainty_suite.engine.views import all_layers, override, view


@dataclass(frozen=True)
class Route:
    """How to get what `predict` gives.

    Attributes:
        has_own_step: Whether the model has a `predict_step` of its own.
        on_host: The preprocessing that `predict` does, as a function of NumPy arrays.
        in_program: The same as a function of tensors, where it can be compiled with the model.
        finish: The postprocessing that `predict` does: `finish(raw inputs, outputs)`, on arrays.
        is_random: Whether two calls of `predict` differ.
        depends_on_batch: Whether a row's outputs depend on the other rows of its batch. Our batches
            must then be those of `predict`, and cannot be padded.
        forces_inference: Whether views run every layer in inference mode. It is False if `predict`
            runs some layer in training mode, so that views must too.
        obstacle: Why no view gives what `predict` gives; then only Keras can run the model.
    """

    model: keras.Model
    has_own_step: bool = False
    on_host: Callable[[Tree], Tree] | None = None
    in_program: Callable[[Tree], Tree] | None = None
    finish: Callable[[Tree, Tree], Tree] | None = None
    is_random: bool = False
    depends_on_batch: bool = False
    forces_inference: bool = True
    obstacle: Exception | None = None

    @property
    def is_for_keras(self) -> bool:
        """Whether the outputs of `predict` must come from Keras, in its own batches."""
        return self.obstacle is not None or self.depends_on_batch

    @property
    def takes_declared_inputs(self) -> bool:
        """Whether `predict` hands its inputs straight to the model."""
        return not (self.has_own_step or self.in_program or self.on_host)

    def select(self, batch: Tree) -> Tree:
        """Pick the arrays that the model reads from a batch, and check their declared shapes."""
        return batch if self.on_host or self.obstacle else inputs.select(self._declaring, batch)

    def prepare(self, selected: Tree) -> Tree:
        """Preprocess and cast selected arrays, so that a program can take them."""
        if self.on_host is None:
            return inputs.cast(self._declaring, selected)
        return inputs.prepare(self._declaring, self.on_host(inputs.cast(None, selected)))

    def enter(self, tensors: Tree) -> Tree:
        """Inside a program: apply the compiled preprocessing, if any. `call` takes the result."""
        return tensors if self.in_program is None else self.in_program(tensors)

    def call(self, copy: keras.Model, entered: Tree) -> Tree:
        """Inside a program: the outputs of a view of the model."""
        if not self.has_own_step:
            has_flag = "training" in inspect.signature(self.model.call).parameters
            return copy(entered, **{"training": False} if self.forces_inference or has_flag else {})
        # JAX's step would open a scope of its own, to give the variables the values that they have.
        override(copy, stateless_call=lambda _, state, *a, **k: (copy(*a, **k), state))
        return backend.call_step(copy, entered)

    def exported(self, tensors: Tree) -> Tree:
        """Inside an exported graph: prepare raw tensors, since no NumPy code will run first."""
        if self.finish or (self.on_host and not hasattr(self.model, "preprocess_samples")):
            raise ValueError(
                f"The predict of {type(self.model).__name__} does work of its own on NumPy arrays, "
                "which no Keras model can hold. Move that work into call."
            )
        return _preprocess(self.model, tensors) if self.on_host else tensors

    def forward(self, copy: keras.Model) -> Callable[[Tree], Tree]:
        """The function from a program's inputs to the outputs of a view."""
        return lambda tensors: self.call(copy, self.enter(tensors))

    def warn_of_surprises(self) -> None:
        """Warn if `predict` is random, or lets the rows of a batch affect each other."""
        if self.is_random:
            warnings.warn(
                f"The predict of {self.model.name!r} is random: some layer always draws, or is "
                "called with training=True. Monitors and point quantifiers run all layers in "
                "inference mode, so they differ from any one call of predict. Sampling needs no "
                "such flag.",
                stacklevel=2,
            )
        elif self.depends_on_batch:
            warnings.warn(
                f"What {self.model.name!r} predicts for a row depends on the other rows of its "
                "batch, as under BatchNormalization with training=True. So do its scores, which "
                f"are those of batches of {KERAS_BATCH_SIZE} unless you give a batch_size.",
                stacklevel=2,
            )

    @property
    def _declaring(self) -> keras.Model | None:
        """The model whose declared inputs a program takes; None if preprocessing comes first."""
        return None if self.has_own_step or self.in_program else self.model


def overrides(model: keras.Layer, *names: str) -> bool:
    """Whether the user's code overrides any of these methods of Keras's."""
    return any(
        name in vars(owner) and (owner is model or closures.is_users(owner))
        for owner in (model, *type(model).__mro__)
        for name in names
    )


def has_own_predict(model: keras.Layer) -> bool:
    """Whether `predict` may do more than run `predict_step`."""
    return overrides(model, "predict", "make_predict_function")


def predict_batch(model: keras.Model, batch: Tree) -> Tree:
    """What Keras's `predict`, or the model's own, gives for one batch."""
    with backend.weights_lock(model):
        if not has_own_predict(model) and not overrides(model, "predict_on_batch"):
            return model.predict_on_batch(batch)
        return _call_predict(model, batch)


def find(model: keras.Model, rows: Tree, known: Route | None) -> tuple[Route, Tree]:
    """The route that agrees with `predict` on these rows, and the outputs for them.

    A route that is `known` from other inputs is kept if it still agrees.
    """
    plain, given = _as_predict_gets(model, rows)
    try:
        expected, drew = _reference(plain, given)
    except Exception as error:  # the rows are at fault, or the model needs one size of batch
        return replace(plain, obstacle=error), None

    @functools.cache
    def is_random() -> bool:
        return not agree(_reference(plain, given, calls=2)[0], expected, tolerance_of(model))

    candidates = [*_around_predict(plain, given), plain] if has_own_predict(model) else [plain]
    fault = ""
    for route in [known, *candidates] if known and not known.obstacle else candidates:
        try:
            return _checked(route, rows, expected, is_random, drew), expected
        except Exception as error:
            fault = str(error).strip().partition("\n")[0]
    name = type(model).__name__
    obstacle = ValueError(
        f"Expected calling this {name} to give what its predict gives, but {fault} So its layers "
        "can be neither sampled nor read. Move the work of predict into call or predict_step; or, "
        "if call alone is what you want, pass keras.Sequential([model])."
    )
    return replace(plain, obstacle=obstacle), expected


def outputs_now(model: keras.Model, rows: Tree) -> Tree:
    """What `predict` gives for a few rows, with the weights that the model has now."""
    return _reference(*_as_predict_gets(model, rows))[0]


def agree(found: Tree, expected: Tree, tolerance: float = 1e-3) -> bool:
    """Whether two trees of arrays are equal but for rounding."""
    first, second = trees.leaves(found), trees.leaves(expected)

    def close(a: np.ndarray, b: np.ndarray) -> bool:
        if a.shape != b.shape or b.dtype.kind not in "fV":
            return np.array_equal(a, b)
        a, b = a.astype(float), b.astype(float)
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        return np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)

    return len(first) == len(second) and all(map(close, first, second))


def tolerance_of(model: keras.Layer) -> float:
    """How far rounding may move an output, as a share of the largest."""
    layers = all_layers(model)
    is_coarse = any("16" in x.compute_dtype or x.quantization_mode for x in layers)
    return 0.05 if is_coarse else 1e-2 if backend.on_accelerator() else 1e-3


def _as_predict_gets(model: keras.Model, rows: Tree) -> tuple[Route, Tree]:
    """The route that has no preprocessing, and the rows in the form that `predict` takes."""
    plain = Route(model, has_own_step=overrides(model, "predict_step"))
    if has_own_predict(model):
        return plain, inputs.cast(None, rows)
    return plain, plain.prepare(plain.select(rows))


def _reference(plain: Route, given: Tree, calls: int = 1) -> tuple[Tree, bool]:
    """What `predict` gives in the last of so many `calls`, and whether it drew random numbers.

    Keras's own `predict` only batches and compiles its step. So the step is run alone, which is
    quicker, and in a scope that keeps it from changing the model.
    """
    model = plain.model
    if has_own_predict(model):
        return _as_arrays(_call_predict(model, given)), False
    if not all(layer.built for layer in all_layers(model)):  # as the first `predict` would
        _call_predict(model, given) if plain.has_own_step else model(given, training=False)
    step = backend.call_step if plain.has_own_step else replace(plain, forces_inference=False).call
    with Watcher() as watcher:
        outputs = [step(model, backend.to_tensors(given)) for _ in range(calls)]
    return _as_arrays(outputs[-1]), watcher.take().drew


def _checked(
    route: Route, rows: Tree, expected: Tree, is_random: Callable[[], bool], drew: bool
) -> Route:
    """Run the route on `rows`, and return it with the flags that this has shown to be needed.

    Args:
        expected: What `predict` gives for the rows.
        is_random: Calls `predict` again, and tells whether it then gives other outputs.
        drew: Whether `predict` was seen to draw random numbers.

    Raises:
        ValueError: If the route's outputs differ from `expected`.
    """
    model, tolerance = route.model, tolerance_of(route.model)

    def run(way: Route, raw: Tree = rows) -> tuple[Tree, bool]:
        prepared = way.prepare(way.select(raw))
        forward = way.forward(view(model, pinned=way.forces_inference))
        with Watcher() as watcher:
            outputs, has_drawn = forward(backend.to_tensors(prepared)), watcher.take().drew
        outputs = _as_arrays(outputs)
        return way.finish(inputs.cast(None, raw), outputs) if way.finish else outputs, has_drawn

    if route.in_program:  # fail now if the preprocessing needs values, and so cannot be compiled
        example = route.prepare(rows)
        internals.trace_shapes(route.in_program, inputs.symbolic(example, trees.count_rows(rows)))
    found, view_drew = run(route)
    agrees = agree(found, expected, tolerance)
    if (drew and not view_drew) or ((view_drew or not agrees) and is_random()):
        if _shapes(found) != _shapes(expected):
            raise ValueError(_difference(found, expected))
        return replace(route, is_random=True)
    if not agrees:  # perhaps some layer is called with training=True, as BatchNormalization may be
        as_called = replace(route, forces_inference=False, depends_on_batch=True)
        if not agree(run(as_called)[0], expected, tolerance):
            raise ValueError(_difference(found, expected))
        return as_called
    has_own_code = route.has_own_step or any(map(closures.has_own_code, all_layers(model)))
    if has_own_code and trees.count_rows(rows) > 1:  # does the first row mind its neighbours?
        alone, _ = run(route, trees.take_rows(rows, [0] * trees.count_rows(rows)))
        if not agree(trees.take_rows(alone, [0]), trees.take_rows(found, [0]), tolerance):
            return replace(route, depends_on_batch=True)
    return route


def _around_predict(plain: Route, given: Tree) -> Iterator[Route]:
    """Routes that repeat what an overridden `predict` does around Keras's, the fastest first.

    To split such a `predict` in two, it is run on a shallow copy of the model whose class has a
    hook in the place of Keras's `predict`. The hook either stops the run, which shows the
    preprocessed inputs, or returns outputs of ours, which are then postprocessed.
    """
    model = plain.model
    if hasattr(model, "preprocess_samples"):  # as KerasHub's tasks have
        if all(leaf.dtype != object for leaf in trees.leaves(given)):
            yield replace(plain, in_program=lambda x: _preprocess(model, _with_float_pixels(x)))
        yield replace(plain, on_host=lambda batch: _as_arrays(_preprocess(model, batch)))

    class Fed(BaseException):
        """Leaves the model's `predict` with the inputs that it gives to Keras's."""

    @functools.cache
    def hooked_class() -> type:
        class Hook(keras.Model):
            def predict(self, x: Any = None, *args: Any, **kwargs: Any) -> Tree:
                if self._outputs_to_give is None:
                    raise Fed(x)
                return self._outputs_to_give

        return type(type(model).__name__, (type(model), Hook), {})

    def finish(batch: Tree, outputs: Tree) -> Tree:
        copy: Any = object.__new__(hooked_class())
        vars(copy).update(vars(model), _outputs_to_give=outputs)
        return _as_arrays(_call_predict(copy, batch))

    def start(batch: Tree) -> Tree:
        try:
            finish(batch, None)
        except Fed as fed:
            return trees.join_rows(Source(fed.args[0]).batches(None))
        raise ValueError("its predict does not call Keras's.")

    yield replace(plain, on_host=start)
    yield replace(plain, on_host=start, finish=finish)


def _preprocess(model: keras.Model, batch: Tree) -> Tree:
    return keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(batch))[0]


def _with_float_pixels(tensors: Tree) -> Tree:
    """Cast integer images to floats. Resizing would round them, which `predict` does not."""

    def convert(x: Any) -> Any:
        is_image = len(x.shape) > 3 and keras.backend.is_int_dtype(x.dtype)
        return keras.ops.cast(x, keras.config.floatx()) if is_image else x

    return trees.map_leaves(convert, tensors)


def _call_predict(model: keras.Model, batch: Tree) -> Tree:
    """`model.predict` on one batch, quietly if it has a way to be."""
    parameters = inspect.signature(model.predict).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    wanted = {"batch_size": max(trees.count_rows(batch), 1), "verbose": 0}
    return model.predict(batch, **{k: v for k, v in wanted.items() if takes_any or k in parameters})


def _as_arrays(outputs: Tree) -> Tree:
    return keras.tree.map_structure(lambda x: x if x is None else trees.to_numpy(x), outputs)


def _shapes(outputs: Tree) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in trees.leaves(outputs)]


def _difference(found: Tree, expected: Tree) -> str:
    if _shapes(found) != _shapes(expected):
        return f"the outputs have the shapes {_shapes(found)} and {_shapes(expected)}."
    pairs = zip(trees.leaves(found), trees.leaves(expected), strict=True)
    ours, theirs = next((a, b) for a, b in pairs if not agree(a, b))
    return f"the first rows give {ours.ravel()[:4]} and {theirs.ravel()[:4]}."
