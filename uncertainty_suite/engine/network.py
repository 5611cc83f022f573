"""The one handle on a Keras model: checked against its `predict`, compiled once, run in batches."""

import threading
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
from uncertainty_suite.engine.batches import Batch, prepared_batches, prepared_example
from uncertainty_suite.engine.programs import Program, Started
from uncertainty_suite.engine.routes import Route
from uncertainty_suite.engine.views import Customise, Structure, observing, view
from uncertainty_suite.quantifiers.reduction import Reduction

T = TypeVar("T")

_MOST_CACHED = 64
_ROWS_FOR_KERAS = 256  # the batch size where Keras itself has to run the model


class Wrapper:
    """A Keras model of ours that wraps another, and shares that one's `Network`."""

    def wrapped_model(self) -> keras.Model:
        """The model that is run, which may be this one."""
        raise NotImplementedError

    def choice(self) -> Any:
        """The user's `Choice` of the layers to sample."""
        raise NotImplementedError


class Prediction(NamedTuple):
    """The outputs for one batch.

    Attributes:
        valid: For each row, whether its inputs were free of NaN and infinity.
        padding: For each output, which positions are real and not padding, if that is known.
    """

    outputs: Tree
    valid: np.ndarray
    padding: list[Any] | None = None


class Network:
    """Runs one Keras model without ever changing it, and keeps what was compiled for it.

    `Network.of(model)` always gives the same object, which is freed together with the model. Start
    each job with `open`, which notices if the model has changed since the last one.

    Attributes:
        route: How the outputs of `predict` are computed, once some input has been opened.
        example: The first few rows of the input that was last checked; None before any.
        example_outputs: What `predict` gave for them then, if known. Training does not renew it.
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
        """The network of this model.

        With `follows_predict=False`, an overridden `predict` or `predict_step` is ignored and the
        model is only called. Files of format version 1 were fitted that way.
        """
        check_not_forked()
        while isinstance(model, Wrapper) and (inner := model.wrapped_model()) is not model:
            model = inner
        if not follows_predict:  # with nothing to ignore, both kinds are the same network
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
        """Whether everything that has run so far was compiled by us, with no slower fallback."""
        owners = list(self._cache.values())
        found = [getattr(each, "program", each) for each in owners]
        fell_back = any(each.fell_back for each in found if isinstance(each, Program))
        return not (fell_back or self._left_to_keras or getattr(self.model, "run_eagerly", False))

    def structure_key(self) -> int:
        """A number that changes when a layer, a weight or a setting of the model is replaced.

        Asking for it also drops all that was checked and compiled before such a change.
        """
        with self._lock:
            if not self._structure.is_current():
                self._structure, self._version = Structure(self.model), self._version + 1
                self.route, self._checked, self._cache = Route(self.model), set(), {}
            return self._version

    def row_shapes(self) -> Tree:
        """The shape of one row of each input of `predict`, as far as the model says."""
        shapes = inputs.row_shapes(self.model)
        # A text task declares token ids and masks, although its `predict` takes strings.
        may_take_others = len(shapes or ()) > 1 and routes.has_own_predict(self.model)
        return None if may_take_others and self._follows_predict else shapes

    def made_up_row(self) -> Tree:
        """One input that `predict` is likely to take: a string, if it seems to tokenise."""
        takes_text = self.row_shapes() is None and internals.graph_of(self.model) is not None
        return inputs.blank_row((), "string") if takes_text else inputs.made_up_row(self.model)

    def open(self, x: Any, steps: int | None = None, batch_size: int | None = None) -> Source:
        """Open `x` for this model, and check the route if the model or the form of `x` is new.

        `batch_size` is only needed to turn `steps` into a number of rows.
        """
        if not isinstance(x, Source):
            shapes = None if isinstance(x, np.ndarray) else self.row_shapes()
            x = Source(x, steps, shapes, batch_size or KERAS_BATCH_SIZE)
        if x.example is not None:
            with backend.weights_lock(self.model), self._lock:
                internals.reclaim_weights(self.model)  # a callback may be asking during `fit`
                self.structure_key()
                # A check on one row cannot show whether rows affect each other, so it is repeated
                # when several come.
                form, several = _form_of(x), x.rows not in (0, 1)
                if (form, True) not in self._checked and (form, several) not in self._checked:
                    self._check(x, (form, several))
            self.route.warn_of_surprises()
        return x

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, kept under `key` until the model's structure changes."""
        with backend.weights_lock(self.model), self._lock:
            value = self._cache.pop(key) if key in self._cache else build()
            self._cache[key] = value
            if len(self._cache) > _MOST_CACHED:  # drop the entry that was used longest ago
                del self._cache[next(iter(self._cache))]
            return value

    def program(self, key: Hashable, build: Callable[[], Callable[..., Tree]]) -> Program:
        """The function that `build()` returns, compiled and `cached`."""
        return self.cached(key, lambda: self.compile(build()))

    def compile(self, function: Callable[..., Tree], eager: bool = False) -> Program:
        """Make a new program from a function that calls views of the model. It is not cached."""
        return Program(
            function,
            self.layers,
            eager or getattr(self.model, "run_eagerly", False),
            not self.route.depends_on_batch,
        )

    def view(self, customise: Customise | None = None) -> keras.Model:
        """A view of the model, for `route.call`. It raises if none agrees with `predict`."""
        self.require_route()
        return view(self.model, customise, self.route.forces_inference)

    def require_route(self) -> None:
        """Refuse a model that only Keras itself can run."""
        if self.route.obstacle is not None:
            raise self.route.obstacle

    def trace(self, function: Callable[[Tree], Any], example: Tree) -> None:
        """Call `function` on `sizes.PROBE_ROWS` rows like `example`, to learn shapes.

        The tensors have no values, which is quick, unless the function turns out to need them.
        """
        try:
            internals.trace_shapes(function, inputs.symbolic(example, sizes.PROBE_ROWS))
        except Exception:
            rows = trees.map_leaves(lambda x: trees.pad_rows(x[:1], sizes.PROBE_ROWS), example)
            with backend.without_gradients(), keras.StatelessScope():
                function(backend.to_tensors(rows))

    def prepare(self, batch: Tree) -> Tree:
        """Prepare a few rows to try the model on. See `prepared_example`."""
        return prepared_example(self.route, batch)

    def row_like(self, source: Source) -> Tree:
        """One prepared row of about the size of the source's rows, to choose a batch size by."""
        key = "row", _form_of(source), sizes.size_class(source.example)
        return self.cached(key, lambda: trees.map_leaves(np.array, self.prepare(source.example)))

    def heads(self, owner: keras.Model | None = None) -> Tree:
        """A `Head` for each output, from the last layers and the loss of `owner` or the model."""
        found, takes_loss = self.cached("heads", self._layer_heads)
        compiled = owner if owner is not None and owner.compiled else self.model
        return heads.with_losses(compiled, found) if takes_loss else found

    def batch_size(self, source: Source) -> int:
        """How many rows of `source` to take at a time for one plain pass."""
        if self.route.depends_on_batch:
            return KERAS_BATCH_SIZE
        if source.example is None or source.rows in (0, 1):
            return 1
        return sizes.rows_for_a_pass(self.width(source))

    def width(self, source: Source) -> float:
        """The number of elements for each row of `source` in the model's largest activation."""
        example = self.row_like(source)
        return self.cached(("width", sizes.size_class(example)), lambda: self._width(example))

    def batches(
        self, source: Source, size: int | None, handles_nan: bool = False
    ) -> Iterator[Batch]:
        """Yield the rows of an opened source, `size` at a time. See `prepared_batches`."""
        return prepared_batches(self.route, source, size, handles_nan)

    def map(
        self,
        program: Program | Callable[[Batch], Started],
        source: Source,
        batch_size: int | None = None,
        handles_nan: bool = False,
        arrays: Sequence[Any] = (),
    ) -> Iterator[tuple[Tree, Batch]]:
        """Yield the results of a program for each batch of an opened source, with that batch.

        The next batch is started before the results of this one are awaited. The program gets the
        batch's inputs and then `arrays`, which may be on the device already. For any other
        arguments, pass a function that takes a `Batch` and starts the program itself.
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

        Our programs round slightly differently from Keras's. Where the last bit matters,
        `by_keras` lets Keras run the model.
        """
        if by_keras or self._left_to_keras:
            size = KERAS_BATCH_SIZE if self.route.depends_on_batch else _ROWS_FOR_KERAS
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
        """Whether these quantifiers can be computed inside the model's program.

        Args:
            samples: How many samples they will get.
            point: Whether they will get the point prediction too.
        """
        route = self.route
        if route.finish or not (route.forces_inference and backend.scores_in_programs()):
            return False
        if reduction.is_ours or not reduction.is_traceable:
            return reduction.is_traceable
        return self.cached(
            ("runs on tensors", reduction, samples, point),
            lambda: _runs_on_tensors(reduction, self.example_outputs, samples, point),
        )

    def finish(self, raw: Tree, outputs: Tree) -> Tree:
        """Apply the postprocessing of the model's own `predict` to outputs, if it has any."""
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

        return self.route.depends_on_batch or self.cached("stateful", is_stateful)

    def _check(self, source: Source, form: Hashable) -> None:
        """Find the route on the first rows of `source`, and note that `form` has been checked."""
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
        """What the last layers and the example's outputs show, and whether to ask the loss too.

        The loss says nothing of outputs that `predict` has changed after the model's `call`.
        """
        route, graph, outputs = self.route, internals.graph_of(self.model), self.example_outputs
        if route.obstacle or route.finish:
            found, takes_loss = heads.unknown(outputs), False
        elif graph is not None and not route.has_own_step:
            found, takes_loss = heads.of_graph(graph), True
        else:
            tracer = heads.Tracer(self.model)
            forward = route.forward(self.view(observing(tracer.record)))
            self.trace(lambda tensors: tracer.read(forward(tensors)), self.prepare(self.example))
            found, takes_loss = tracer.heads, tracer.is_unchanged
        return heads.with_numbers(found, outputs), takes_loss


def _form_of(source: Source) -> Hashable:
    """The structure, kinds and ranks of the inputs. The route is checked once for each form."""
    example = source.example
    leaves = trees.leaves(example)
    kinds = tuple((x.dtype.kind, x.ndim) for x in leaves)
    return trees.structure(example), kinds


def _runs_on_tensors(reduction: Reduction, outputs: Tree, samples: int, point: bool) -> bool:
    """Whether a user's quantifiers can be traced, on tensors shaped like these `outputs`."""

    def symbolic(*sample_axis: int) -> Tree:
        return trees.map_leaves(
            lambda x: keras.KerasTensor((None, *sample_axis, *x.shape[1:])), outputs
        )

    try:
        internals.trace_shapes(
            lambda x: reduction(x[0] if samples else None, x[1] if point else None, None),
            [symbolic(samples), symbolic()],
        )
    except Exception:
        return False
    return True
