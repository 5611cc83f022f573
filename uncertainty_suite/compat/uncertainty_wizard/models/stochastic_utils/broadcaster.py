"""Hooks that repeat the inputs for sampling. The library needs none, and is faster without."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.data import Source


class Broadcaster(ABC):
    """Draws samples in three steps. Its arguments are those of `predict_quantified`."""

    def __init__(
        self, batch_size: int, verbose: int, steps: int | None, sample_size: int, **kwargs: Any
    ) -> None:
        self.batch_size, self.verbose = batch_size, verbose
        self.steps, self.sample_size = steps, sample_size

    @abstractmethod
    def broadcast_inputs(self, x: Any, **kwargs: Any) -> Any:
        """Return the inputs, with each row `sample_size` times in succession."""

    @abstractmethod
    def predict(self, model: Any, inputs: Any) -> Any:
        """Return outputs for those rows. `model.predict` has the noise turned on."""

    @abstractmethod
    def reshape_outputs(self, outputs: Any, **kwargs: Any) -> Any:
        """Return those outputs as `(inputs, samples, ...)`."""


class DefaultBroadcaster(Broadcaster):
    """Repeats all inputs in memory. Subclass it to replace one of the steps."""

    def broadcast_inputs(self, x: Any, **kwargs: Any) -> Any:
        source = Source(in_batches(x, self.batch_size), self.steps, None, self.batch_size)
        rows = trees.join_rows(source.batches(None))
        return trees.map_leaves(lambda each: np.repeat(each, self.sample_size, axis=0), rows)

    def predict(self, model: Any, inputs: Any) -> Any:
        return model.predict(inputs, batch_size=self.batch_size, verbose=self.verbose)

    def reshape_outputs(self, outputs: Any, **kwargs: Any) -> Any:
        return trees.map_leaves(lambda x: x.reshape(-1, self.sample_size, *x.shape[1:]), outputs)


def in_batches(x: Any, size: int) -> Any:
    """Batch a `tf.data.Dataset` of single rows, which is the kind that broadcasters take."""
    return x.batch(size) if hasattr(x, "element_spec") else x
