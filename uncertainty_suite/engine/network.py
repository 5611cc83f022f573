"""The one handle on a Keras model: checked against its `predict`, compiled once, run in batches."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.forks import check_not_forked
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.data.source import KERAS_BATCH_SIZE
from uncertainty_suite.engine import (
    backend,
    heads,
    inputs,
    internals,
    padding,
    programs,
    routes,
    sizes,
)
from uncertainty_suite.engine.programs import Program, Started
from uncertainty_suite.engine.routes import Route
from uncertainty_suite.engine.views import Customise, Structure, observing, view
from uncertainty_suite.quantifiers.reduction import Reduction

T = TypeVar("T")

_KEPT = 64
_ROWS_FOR_KERAS = 256


class Wrapper:
    """A model of ours that only stands for another, whose `Network` it shares."""

    def wrapped_model(self) -> keras.Model:
        """The model that is run, which may be this one."""
        raise NotImplementedError

    def choice(self) -> Any:
        """The user's `Choice` of the layers to sample."""
        raise NotImplementedError


class Batch(NamedTuple):
    """Some consecutive rows, ready for a program.

    Attributes:
        inputs: What a program takes.
        raw: The same before any preprocessing.
        valid: For each row, whether it can be trusted. In the others, zeros stand in for NaN.
        rows: Where they stand in the whole input.
        pad_to: The argument of that name for a program.
    """

    inputs: Tree
    raw: Tree
    valid: np.ndarray
    rows: slice
    pad_to: int | None


class Prediction(NamedTuple):
    """A batch's outputs, its `valid` rows, and the `padding.of_outputs` if there is any."""

    outputs: Tree
    valid: np.ndarray
    padding: list[Any] | None = None


class Network:
    """Runs a model without ever changing it. `Network.of(model)` gives it, and it dies with it.

    Start each job with `open`, which brings the handle up to date with the model.

    Attributes:
        route: How the outputs of `predict` are computed, once some input has been opened.
        example: The first few rows of the input that was last checked; None before any.
        example_outputs: What `predict` gives for them, if that is known.
    """

    def __init__(self, model: keras.Model, follows_predict: bool) -> None:
        self.model, self._follows_predict = model, follows_predict
        self.route = Route(model)
        self.example: Tree = None
        self.example_outputs: Tree = None
        self._lock = threading.RLock()
        self._structure, self._version = Structure(model), 0
        self._checked: set[Hashable] = set()
        self._cache: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, model: keras.Model, follows_predict: bool = True) -> "Network":
        """The model's handle. Without `follows_predict`, it only ever calls the model."""
        check_not_forked()
        while isinstance(model, Wrapper) and (inner := model.wrapped_model()) is not model:
            model = inner
        if not follows_predict:
            follows_predict = not routes.overrides(model, "predict", "predict_step")
        handles, key = internals.attachments(model), (id(model), follows_predict)
        return handles.get(key) or handles.setdefault(key, cls(model, follows_predict))

    def __reduce__(self) -> tuple[Any, ...]:
        return Network.of, (self.model, self._follows_predict)

    @property
    def layers(self) -> list[keras.Layer]:
        """The model, and every layer that calling it may run."""
        return self._structure.layers

    @property
    def is_compiled(self) -> bool:
        """Whether all that has run so far took the fast way."""
        owners = list(self._cache.values())
        found = [getattr(each, "program", each) for each in owners]
        fell_back = any(each.fell_back for each in found if isinstance(each, Program))
        return not (fell_back or self._left_to_keras or getattr(self.model, "run_eagerly", False))

    def structure_key(self) -> int:
        """A number that changes when a layer, a weight or a setting of the model is replaced."""
        with self._lock:
            if not self._structure.is_current():
                self._structure, self._version = Structure(self.model), self._version + 1
                self.route, self._checked, self._cache = Route(self.model), set(), {}
            return self._version

    def row_shapes(self) -> Tree:
        """The shape of one row of each input of `predict`, as far as the model says."""
        shapes = inputs.row_shapes(self.model)
        takes_other = len(shapes or ()) > 1 and routes.has_own_predict(self.model)
        return None if takes_other and self._follows_predict else shapes

    def made_up_row(self) -> Tree:
        """One input that `predict` is likely to take: a text, if it makes several inputs of one."""
        takes_text = self.row_shapes() is None and internals.graph_of(self.model) is not None
        return inputs.blank_row((), "string") if takes_text else inputs.made_up_row(self.model)

    def open(self, x: Any, steps: int | None = None, batch_size: int | None = None) -> Source:
        """Open `x` for this model, and check the route if the model or the form of `x` is new.

        `batch_size` only says how many rows make a step.
        """
        if not isinstance(x, Source):
            shapes = None if isinstance(x, np.ndarray) else self.row_shapes()
            x = Source(x, steps, shapes, batch_size or KERAS_BATCH_SIZE)
        if x.example is not None:
            with backend.weights_lock(self.model), self._lock:
                internals.reclaim_weights(self.model)  # a callback may be asking during `fit`
                self.structure_key()
                form, several = _form_of(x), x.rows not in (0, 1)  # which show more than one row
                if (form, True) not in self._checked and (form, several) not in self._checked:
                    self._check(x, (form, several))
            self._warn()
        return x

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, kept under `key` until the model's structure changes."""
        with backend.weights_lock(self.model), self._lock:
            value = self._cache.pop(key) if key in self._cache else build()
            self._cache[key] = value
            if len(self._cache) > _KEPT:
                del self._cache[next(iter(self._cache))]
            return value

    def program(self, key: Hashable, build: Callable[[], Callable[..., Tree]]) -> Program:
        """The function that `build()` returns, compiled and `cached`."""
        return self.cached(key, lambda: self.compile(build()))

    def compile(self, function: Callable[..., Tree], eager: bool = False) -> Program:
        """A new program of a function that calls views of the model."""
        return Program(
            function,
            self.layers,
            eager or getattr(self.model, "run_eagerly", False),
            not self.route.keeps_batches,
        )

    def view(self, customise: Customise | None = None) -> keras.Model:
        """A view of the model, for `route.call`. It raises if none agrees with `predict`."""
        self.require_route()
        return view(self.model, customise, self.route.pinned)

    def require_route(self) -> None:
        """Refuse a model that only Keras itself can run."""
        if self.route.obstacle is not None:
            raise self.route.obstacle

    def trace(self, function: Callable[[Tree], Any], example: Tree) -> None:
        """Call `function` on `sizes.PROBE_ROWS` prepared inputs, without values if it can be."""
        try:
            internals.trace_shapes(function, inputs.symbolic(example, sizes.PROBE_ROWS))
        except Exception:
            rows = trees.map_leaves(lambda x: trees.pad_rows(x[:1], sizes.PROBE_ROWS), example)
            with backend.without_gradients(), keras.StatelessScope():
                function(backend.to_tensors(rows))

    def prepare(self, batch: Tree) -> Tree:
        """A batch as a program takes it, with zeros for NaN."""
        selected = trees.map_leaves(inputs.without_nan, self.route.select(batch))
        return self.route.prepare(trees.map_leaves(lambda x: trees.pad_rows(x, 1), selected))

    def row_like(self, source: Source) -> Tree:
        """A prepared row of about the size of the source's rows, to plan with."""
        key = "row", _form_of(source), sizes.size_class(source.example)
        return self.cached(key, lambda: trees.map_leaves(np.array, self.prepare(source.example)))

    def heads(self, owner: keras.Model | None = None) -> Tree:
        """A `Head` for each output, from the last layers and the loss of `owner` or the model."""
        found, takes_loss = self.cached("heads", self._layer_heads)
        compiled = owner if owner is not None and owner.compiled else self.model
        return heads.with_losses(compiled, found) if takes_loss else found

    def batch_size(self, source: Source) -> int:
        """How many rows of `source` to take at a time for one plain pass."""
        if self.route.keeps_batches:
            return KERAS_BATCH_SIZE
        if source.example is None or source.rows in (0, 1):
            return 1
        example = self.row_like(source)
        key = "width", sizes.size_class(example)
        return sizes.rows_for_a_pass(self.cached(key, lambda: self._width(example)))

    def batches(
        self, source: Source, size: int | None, handles_nan: bool = False
    ) -> Iterator[Batch]:
        """Yield the rows of an opened source, `size` at a time.

        Unless the model `handles_nan`, zeros stand in for NaN and infinity, on which an embedding
        would fail for the whole batch.
        """
        route, start, pad_to = self.route, 0, None
        for batch in source.batches(size):
            raw = route.select(batch)
            count = trees.count_rows(raw)
            valid = np.ones(count, bool) if handles_nan else trees.finite_rows(raw)
            if not valid.all():
                raw = trees.map_leaves(inputs.without_nan, raw)
            prepared = raw
            if not route.obstacle:
                prepared = route.prepare(raw) if count else self._no_rows(raw)
            pad_to = size if count == size else pad_to
            yield Batch(prepared, raw, valid, slice(start, start + count), pad_to)
            start += count

    def map(
        self,
        program: Program | Callable[[Batch], Started],
        source: Source,
        batch_size: int | None = None,
        handles_nan: bool = False,
        arrays: Sequence[Any] = (),
    ) -> Iterator[tuple[Tree, Batch]]:
        """Yield the results of a program for each batch of an opened source, with that batch.

        The next batch is started before one is waited for. The program also gets `arrays`, which
        may be on the device already. One that needs more is given as a function that starts it.
        """

        def start(batch: Batch) -> Started:
            if isinstance(program, Program):
                return program.start(batch.inputs, *arrays, pad_to=batch.pad_to)
            return program(batch)

        batches = self.batches(source, batch_size or self.batch_size(source), handles_nan)
        for started, batch in programs.one_ahead((start(batch), batch) for batch in batches):
            yield started.result(), batch

    def predict(
        self,
        source: Source,
        batch_size: int | None = None,
        handles_nan: bool = False,
        by_keras: bool = False,
    ) -> Iterator[Prediction]:
        """Yield what `model.predict` gives for an opened source, batch by batch.

        Our programs round otherwise than Keras's. `by_keras` leaves the pass to Keras.
        """
        if by_keras or self._left_to_keras:
            size = KERAS_BATCH_SIZE if self.route.keeps_batches else _ROWS_FOR_KERAS
            as_given = source.rows is None and (self.route.obstacle or self._needs_own_batches)
            batch_size = batch_size or (None if as_given else size)
            for batch in self.batches(source, batch_size, handles_nan):
                raw = trees.map_leaves(lambda x: trees.pad_rows(x, 1), inputs.cast(None, batch.raw))
                outputs = routes.predict_batch(self.model, raw)
                yield Prediction(trees.take_rows(outputs, slice(len(batch.valid))), batch.valid)
            return
        program = self.program("predict", self._plain_function)
        for (outputs, masks), batch in self.map(program, source, batch_size, handles_nan):
            yield Prediction(self.finish(batch.raw, outputs), batch.valid, masks)

    def can_reduce(self, reduction: Reduction, samples: int, point: bool) -> bool:
        """Whether a program can end in this reduction, of so many samples and perhaps a point."""
        route = self.route
        if route.finish or not (route.pinned and backend.scores_in_programs()):
            return False
        if reduction.is_ours or not reduction.is_traceable:
            return reduction.is_traceable

        def like(*lengths: int) -> Tree:
            def symbolic(x: np.ndarray) -> keras.KerasTensor:
                return keras.KerasTensor((None, *lengths, *x.shape[1:]))

            return trees.map_leaves(symbolic, self.example_outputs)

        def traces() -> bool:
            outputs = [like(samples), like()]
            try:
                internals.trace_shapes(
                    lambda x: reduction(x[0] if samples else None, x[1] if point else None, None),
                    outputs,
                )
            except Exception:
                return False
            return True

        return self.cached(("traces", reduction, samples, point), traces)

    def finish(self, raw: Tree, outputs: Tree) -> Tree:
        """Do to a program's outputs what `predict` does last, if anything."""
        if self.route.finish is None or not trees.count_rows(raw):
            return outputs
        return self.route.finish(inputs.cast(None, raw), outputs)

    @property
    def _left_to_keras(self) -> bool:
        return bool(self.route.obstacle) or self.route.is_random or self._needs_own_batches

    @property
    def _needs_own_batches(self) -> bool:
        def is_stateful() -> bool:
            return any(getattr(layer, "stateful", False) for layer in self.layers)

        return self.route.keeps_batches or self.cached("stateful", is_stateful)

    def _check(self, source: Source, form: Hashable) -> None:
        graph = internals.graph_of(self.model)
        fixed_size = graph.inputs[0].shape[0] if graph else None
        rows = trees.map_leaves(
            lambda x: trees.pad_rows(inputs.without_nan(x)[:fixed_size], fixed_size or 1),
            source.first_rows(),
        )
        route, outputs = Route(self.model), None
        if self._follows_predict:
            route, outputs = routes.find(self.model, rows, self.route if self._checked else None)
        self.structure_key()  # the model may only now have been built
        if route.obstacle and outputs is None and self._checked:
            raise route.obstacle  # other inputs ran, so these are at fault
        if route != self.route:
            self.route, self._checked, self._cache = route, set(), {}
        self.example, self.example_outputs = rows, outputs
        if outputs is not None or not self._follows_predict:
            self._checked.add(form)

    def _warn(self) -> None:
        if self.route.is_random:
            warnings.warn(
                f"The predict of {self.model.name!r} is random: some layer always draws, or is "
                "called with training=True. Monitors and point quantifiers run all layers in "
                "inference mode, so they differ from any one call of predict. Sampling needs no "
                "such flag.",
                stacklevel=2,
            )
        elif self.route.keeps_batches:
            warnings.warn(
                f"What {self.model.name!r} predicts for a row depends on the other rows of its "
                "batch, as under BatchNormalization with training=True. So do its scores, which "
                f"are those of batches of {KERAS_BATCH_SIZE} unless you give a batch_size.",
                stacklevel=2,
            )

    def _no_rows(self, raw: Tree) -> Tree:
        return trees.take_rows(self.prepare(raw), slice(0))

    def _plain_function(self) -> Callable[[Tree], Tree]:
        route, copy = self.route, self.view()

        def function(tensors: Tree) -> Tree:
            outputs = route.call(copy, entered := route.enter(tensors))
            return outputs, padding.of_outputs(self.model, entered, outputs)

        return function

    def _width(self, example: Tree) -> float:
        widths = [sizes.widest(inputs.symbolic(example, sizes.PROBE_ROWS))]
        observe = observing(lambda *call: widths.append(sizes.widest(sizes.computed(*call))))
        self.trace(self.route.forward(self.view(observe)), example)
        return max(widths)

    def _layer_heads(self) -> tuple[Tree, bool]:
        """What the last layers and the example's numbers show, and whether the loss can add to it.

        It cannot where `predict` changes the outputs that the loss was given.
        """
        route, graph, outputs = self.route, internals.graph_of(self.model), self.example_outputs
        if route.obstacle or route.finish:
            found, takes_loss = heads.unknown(outputs), False
        elif graph is not None and not route.has_step:
            found, takes_loss = heads.of_graph(graph), True
        else:
            tracer = heads.Tracer(self.model)
            forward = route.forward(self.view(observing(tracer.record)))
            self.trace(lambda tensors: tracer.read(forward(tensors)), self.prepare(self.example))
            found, takes_loss = tracer.heads, tracer.is_unchanged
        return heads.with_numbers(found, outputs), takes_loss


def _form_of(source: Source) -> Hashable:
    """Inputs of one form take one route."""
    example = source.example
    leaves = trees.leaves(example)
    kinds = tuple((x.dtype.kind, x.ndim) for x in leaves)
    return trees.structure(example), kinds
