"""Run a model and its monitors together: in one program if they can be traced, else on the host."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from uncertainty_suite.calibration.running import one_output
from uncertainty_suite.core import trees
from uncertainty_suite.core.progress import Verbosity, bars_hidden_if, progress
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import Network, Sampler, backend, key_of, programs, sizes
from uncertainty_suite.engine.programs import Program
from uncertainty_suite.features import Activations, NotApplicable
from uncertainty_suite.guard.wrapped import keras_model_of
from uncertainty_suite.models import LazyEnsemble
from uncertainty_suite.models.derived import Derived
from uncertainty_suite.models.laplace import LastLayerLaplace, rows_for_a_pass
from uncertainty_suite.models.request import Request
from uncertainty_suite.models.sampled import Stochastic
from uncertainty_suite.models.stochastic import as_predictor
from uncertainty_suite.models.traced import without_gaps
from uncertainty_suite.monitors import Monitor, QuantifierMonitor
from uncertainty_suite.quantifiers.arrays import Array, at_least_single, finite_rows

_STREAMED_ELEMENTS = 2**26  # of a stream's inputs, which are in memory at once on the host
_BUDGETS_FOR_SAMPLES = 4  # a batch's samples may take this many times a plain batch's memory
_KEPT_PROGRAMS = 16


class Reading(NamedTuple):
    """What a model with one output gave for a batch, as arrays or tensors.

    Attributes:
        samples: `(inputs, samples, ...)`; None if the model is not sampled.
        point: `(inputs, ...)`, the output with the noise off; it may be None if there are samples.
        real: Which positions are not padding; None if all are.
        scores: Those of each monitor.
        known: Which rows are free of NaN and infinity.
    """

    samples: Array
    point: Array
    real: Array
    scores: list[Array]
    known: Array

    @classmethod
    def of(cls, samples: Tree, point: Tree, padding: Any, scores: Any, known: Array) -> "Reading":
        """From outputs in the model's structure. `known` marks the rows with finite inputs."""
        outputs = trees.map_leaves(at_least_single, (one_output(samples), one_output(point)))
        real = padding[0] if padding else None
        return cls(outputs[0], outputs[1], real, scores, finite_rows(outputs, known))


Finish = Callable[[Reading], Tree]
"""From a reading to results for each input. It is traced, so it cannot branch on a value."""


class Runner:
    """Runs a model and its monitors on any input, and gives the results of `finish`.

    Args:
        model: A model of any kind.
        request: What to ask of the model. Samples need a seed and shared masks.
        monitors: Fitted monitors. If no samples are needed, the model is run only once: its outputs
            are taken from the first monitor's pass.
        finish: What is computed from each batch.
        can_trace: False if `finish` works only on NumPy arrays.
    """

    def __init__(
        self,
        model: Any,
        request: Request,
        monitors: Sequence[Monitor],
        finish: Finish,
        can_trace: bool = True,
    ) -> None:
        self._model, self._request, self._monitors = model, request, monitors
        self._finish, self._can_trace = finish, can_trace
        self._predictor = as_predictor(model, sampled=request.samples)
        self._keras = keras_model_of(model)
        self._shares_pass = bool(monitors) and self._keras is model and not request.samples
        self._programs: dict[Hashable, Program | None] = {}
        self._lock = threading.Lock()

    def open(self, x: Any, steps: int | None = None) -> Source:
        """Open `x` for the model."""
        return self._predictor.open_inputs(x, self._request, steps)

    def run(
        self, source: Source, batch_size: int | None, verbose: Verbosity, compiles: bool = True
    ) -> tuple[Tree, np.ndarray]:
        """The results for an opened source that has an example, and which inputs were finite.

        Args:
            compiles: False leaves the formulas to NumPy, at the price of a pass for each monitor.
        """

        def counted(parts: Iterator[tuple[Tree, np.ndarray]]) -> Iterator[Tree]:
            for part in parts:
                yield part
                advance(len(part[1]))

        if not compiles:
            parts = self._on_host(source, batch_size, compiles_monitors=False)
        elif (program := self._program(source)) is None:
            parts = self._on_host(source, batch_size)
        else:
            parts = self._in_program(program, source, batch_size)
        if source.rows == 1:
            return next(parts)
        with bars_hidden_if(verbose == 0), progress("Predicting", source.rows, verbose) as advance:
            return trees.join_rows(counted(parts), source.rows)

    def is_worth_compiling(self, source: Source, rows: int) -> bool:
        """Whether a program would repay its compiling in one run over so many rows of `source`."""
        if self._keras is None or (network := Network.of(self._keras)).route.is_for_keras:
            return True  # nothing would be saved
        return not sizes.is_small_job(rows, network.width(source))

    def tracer(self, example: Tree) -> Callable[[Tree], Tree]:
        """`run` as a function of raw tensors like `example`, from which a graph is exported."""
        if not self._can_trace:
            raise ValueError(
                "The quantifier works only on NumPy arrays, which no Keras model can hold. Write "
                "it with us.quantifiers.arrays.namespace(x)."
            )
        read = self._reader(example, exported=True)
        return lambda inputs: self._finish(read(*without_gaps(inputs, self._request.handles_nan)))

    def _reader(self, example: Tree, exported: bool) -> Callable[[Tree, Array], Reading]:
        """A function from tensors of inputs, and the rows that are finite, to their reading."""
        traces = [monitor.tracer(example, raw=exported) for monitor in self._monitors]
        draw = None
        if not self._shares_pass:
            draw = as_predictor(self._model, sampled=True).tracer(example, self._request)

        def read(inputs: Tree, known: Array) -> Reading:
            watched = [trace(inputs) for trace in traces]
            samples, point, padding = (
                draw(inputs, key_of(self._request.seed)) if draw else (None, *watched[0][:2])
            )
            return Reading.of(samples, point, padding, [each.scores for each in watched], known)

        return read

    def _program(self, source: Source) -> Program | None:
        """The program for inputs like these; None if some part cannot run in one."""
        if self._keras is None or not (self._can_trace and backend.scores_in_programs()):
            return None
        network = Network.of(self._keras)
        route = network.route
        if route.is_for_keras or route.finish or (route.on_host and not self._shares_pass):
            return None
        # When the model changes, the network empties its cache. This object is then a new one, so
        # the programs that were compiled for the old model are no longer found.
        key = network.cached("generation", object), sizes.size_class(source.example)
        if key not in self._programs:
            with backend.weights_lock(network.model), self._lock:
                if key not in self._programs:
                    kept = list(self._programs.items())[-_KEPT_PROGRAMS:]
                    self._programs = dict([*kept, (key, self._compile(network, source))])
        return self._programs.get(key)

    def _compile(self, network: Network, source: Source) -> Program | None:
        if any(getattr(layer, "stateful", False) for layer in network.layers):
            return None
        try:
            read = self._reader(source.example, exported=False)
        except NotApplicable:
            return None
        finish = programs.fused(self._finish)

        def function(inputs: Tree) -> Tree:
            with backend.reading_weights_once(network.model):  # so that the passes share work
                return finish(read(inputs, None))

        return network.compile(function)

    def _in_program(self, program: Program, source: Source, size: int | None) -> Iterator[Tree]:
        network = Network.of(self._keras)
        size = size or (1 if source.rows == 1 else self._batch_size(network, source))
        for results, batch in network.map(program, source, size, self._request.handles_nan):
            yield results, batch.valid

    def _batch_size(self, network: Network, source: Source) -> int:
        request, size = self._request, network.batch_size(source)
        if request.samples and isinstance(self._predictor, Stochastic):
            sampler = Sampler.of(network, self._predictor.choice())
            size = sampler.batch_size(network.row_like(source), request.num_samples)
        elif isinstance(self._model, LastLayerLaplace):  # only its last layer is sampled
            size = rows_for_a_pass(self._model, source, request)
        elif request.samples or isinstance(self._model, Derived):
            size = min(size, max(_BUDGETS_FOR_SAMPLES * size // request.num_samples, 1))
        return min([size, *(monitor.rows_for_a_pass(source) for monitor in self._monitors)])

    def _on_host(
        self, source: Source, size: int | None, compiles_monitors: bool = True
    ) -> Iterator[Tree]:
        """Run without a common program. The model and each monitor then make passes of their own.

        A stream can be read only once, so it is held in memory a block at a time.
        """
        request = self._request
        blocks: Iterable[Source] = [source]
        if source.rows is None:
            width = sum(x.size for x in trees.leaves(source.example))
            blocks = map(self.open, source.batches(max(_STREAMED_ELEMENTS // max(width, 2**10), 1)))
        for block in blocks:
            apart = [each for each in self._monitors if not self._reads_members(each)]
            scores = [_scores(each, block, size, compiles_monitors) for each in apart]
            start = 0
            outputs = self._predictor.run(block, replace(request, batch_size=size))
            for chunk in outputs.chunks(lambda rows: None):
                own = trees.take_rows(scores, slice(start, start := start + len(chunk.valid)))
                if len(apart) < len(self._monitors):
                    own.insert(0, self._monitors[0].score_chunk(outputs.heads, chunk))  # type: ignore[attr-defined]
                with np.errstate(all="ignore"):
                    reading = Reading.of(chunk.samples, chunk.point, chunk.padding, own, None)
                    results = self._finish(reading)
                yield results, chunk.valid

    def _reads_members(self, monitor: Monitor) -> bool:
        """Whether it can score the samples that the ensemble gives anyway, which saves a pass."""
        is_ours = isinstance(monitor, QuantifierMonitor) and monitor.model is self._model
        return is_ours and isinstance(self._model, LazyEnsemble)


def _scores(monitor: Monitor, source: Source, size: int | None, compiles: bool) -> np.ndarray:
    """A monitor that is given `Activations` applies its formula to them in NumPy."""
    if compiles:
        return monitor.get_scores(source, batch_size=size)
    options = {"batch_size": size, "handles_nan": monitor.handles_nan}
    return monitor.get_scores(Activations.of(monitor.model, source, **options))
