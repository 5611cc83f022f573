"""The predictors that are, or stand for, one Keras model in memory."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import keras
import numpy as np

from uncertainty_suite.core import streams, trees
from uncertainty_suite.core.files import atomic_write, is_url, writing_into_folder
from uncertainty_suite.core.progress import Advance
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.engine import Network, backend, internals, programs
from uncertainty_suite.engine.batches import Batch
from uncertainty_suite.engine.programs import Started
from uncertainty_suite.models.predictor import Chunk, Outputs, Predictor
from uncertainty_suite.models.request import Request
from uncertainty_suite.models.signatures import passes_on_to
from uncertainty_suite.quantifiers import Head
from uncertainty_suite.quantifiers.reduction import Reduction
from uncertainty_suite.quantifiers.scoring import Padding, as_outputs

_ROWS_FOR_PREDICT = 256


def save_whole(
    model: keras.Model, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
) -> None:
    """Save the model as Keras does, but replace a local file only once the new one is whole.

    Args:
        filepath, overwrite, zipped, **kwargs: As in `keras.Model.save`.
    """
    name = str(filepath)
    if overwrite and zipped is not False and name.endswith((".keras", ".h5")) and not is_url(name):
        with atomic_write(name) as partial:
            keras.Model.save(model, partial, **kwargs)
    elif overwrite and zipped is False and not is_url(name) and Path(name).is_dir():
        # Keras would empty the folder's file of weights, and then fail on its assets.
        with writing_into_folder(name) as partial:
            keras.Model.save(model, partial, zipped=False, **kwargs)
    else:
        keras.Model.save(model, filepath, overwrite=overwrite, zipped=zipped, **kwargs)


class KerasPredictor(Predictor):
    """A mixin for the Keras models that also answer `predict_quantified`."""

    # On JAX, Keras takes the weights out of the model while these run. The lock makes other threads
    # wait to sample until the weights are back.
    @passes_on_to(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        with self._holding_the_weights():
            return super().fit(*args, **kwargs)  # type: ignore[misc]

    @passes_on_to(keras.Model.evaluate)
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._holding_the_weights():
            return super().evaluate(*args, **kwargs)  # type: ignore[misc]

    @passes_on_to(keras.Model.predict)
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._holding_the_weights():
            return super().predict(*args, **kwargs)  # type: ignore[misc]

    save = save_whole

    def open_inputs(self, x: Any, request: Request, steps: int | None = None) -> Source:
        self._refuse_options(request)
        network = self._network(request)
        with backend.weights_lock(network.model):
            internals.reclaim_weights(self)  # a callback may be asking during `fit`
        return network.open(x, steps, request.batch_size)

    def _holding_the_weights(self) -> AbstractContextManager[Any]:
        return backend.weights_lock(Network.of(self).model)

    def _network(self, request: Request) -> Network:
        return Network.of(self, request.conventions.follows_predict)


class Plain(Predictor):
    """A Keras model that is not sampled, and gives what its `predict` gives.

    Args:
        by_keras: Run each batch through Keras's own `predict`, to get exactly its rounding. Our
            compiled programs are faster, and differ in the last digits.
    """

    gives_samples = False

    def __init__(self, model: keras.Model, by_keras: bool = False) -> None:
        self.model, self._by_keras = model, by_keras

    def open_inputs(self, x: Any, request: Request, steps: int | None = None) -> Source:
        self._refuse_options(request)
        if isinstance(x, _Unopened):
            return x
        if streams.is_ragged(x):
            return _Unopened(x)
        return Network.of(self.model).open(x, steps, request.batch_size)

    def run(self, source: Source, request: Request) -> Outputs:
        _refuse_samples(self.model, request)
        if isinstance(source, _Unopened):
            return Foreign(self.model).run(source, request)
        network = Network.of(self.model)
        chunks = functools.partial(plain_chunks, network, source, request, by_keras=self._by_keras)
        return Outputs(network.heads(self.model), chunks)


def plain_chunks(
    network: Network, source: Source, request: Request, advance: Advance, by_keras: bool = False
) -> Iterator[Chunk]:
    """The chunks of what a network's `predict` gives."""
    parts = network.predict(source, request.batch_size, request.handles_nan, by_keras)
    for outputs, valid, padding in parts:
        yield Chunk(valid, None, outputs, padding=padding)
        advance(len(valid))


def traced_outputs(
    network: Network,
    name: Hashable,
    build: Callable[[], Callable[..., tuple[Tree, Tree, Padding]]],
    source: Source,
    request: Request,
    heads: Tree,
    batch_size: int | None = None,
    arguments: Callable[[Batch], tuple[Tree, ...]] = lambda batch: (batch.inputs,),
) -> Outputs:
    """`Predictor.run` for a kind of model that gives all samples of a batch in one program.

    Args:
        name: The key under which the network caches the program.
        build: Returns the function to compile. It takes the `arguments`, as tensors, and gives the
            `samples`, `point` and `padding` of a chunk.
        batch_size: Used if the request has none.
        arguments: Gives the program's arguments for a batch. The first is a tree of arrays with one
            row for each input, and is padded. Any others are passed as they are.
    """

    def build_with_reduction() -> Callable[..., Tree]:
        function = build()

        def reduced(*tensors: Tree, reduction: Reduction | None) -> Tree:
            outputs = function(*tensors)
            return programs.fused(reduction)(*outputs) if reduction else outputs

        return reduced

    def chunks(advance: Advance, reduction: Reduction | None = None) -> Iterator[Chunk]:
        if reduction and not network.can_reduce(reduction, request.num_samples, request.point):
            reduction = None
        program = network.program(name, build_with_reduction)

        def start(batch: Batch) -> Started:
            return program.start(*arguments(batch), pad_to=batch.pad_to, reduction=reduction)

        size = request.batch_size or batch_size
        for found, batch in network.map(start, source, size, request.handles_nan):
            if reduction:
                found = None, None, None, reduction.finish(found, batch.valid, batch.rows.start)
            yield Chunk(batch.valid, *found)
            advance(len(batch.valid))

    return Outputs(heads, chunks, reduces=True)


class Foreign(Predictor):
    """Any object with `predict(x, batch_size=, verbose=)`. It is trusted to check its inputs."""

    gives_samples = False

    def __init__(self, model: Any) -> None:
        self.model = model

    def open_inputs(self, x: Any, request: Request, steps: int | None = None) -> Source:
        is_open = isinstance(x, Source) or streams.is_stream(x)
        return super().open_inputs(x, request, steps) if is_open else _Unopened(x)

    def run(self, source: Source, request: Request) -> Outputs:
        _refuse_samples(self.model, request)
        size = request.batch_size or _ROWS_FOR_PREDICT

        def chunks(advance: Advance) -> Iterator[Chunk]:
            for batch in source.batches(size):
                outputs = as_outputs(self.model.predict(batch, batch_size=size, verbose=0))
                yield Chunk(np.ones(trees.count_rows(outputs), bool), None, outputs)

        return Outputs(Head.UNKNOWN, chunks)


class _Unopened(Source):
    """Inputs that only a model's own `predict` can read, which gets them whole."""

    def __init__(self, x: Any) -> None:
        self.rows, self.example = None, x

    def batches(self, size: int | None) -> Iterator[Tree]:
        return iter([self.example])

    def labelled(self, size: int | None) -> Iterator[tuple[Tree, Tree]]:
        return Source(self.example).labelled(size)


def _refuse_samples(model: Any, request: Request) -> None:
    if request.samples:
        raise TypeError(
            f"The quantifier needs samples, which a plain {type(model).__name__} cannot give. "
            "Pass model=us.models.stochastic_from_keras(model)."
        )
