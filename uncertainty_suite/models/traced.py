"""A traced function of a model as one Keras layer, which can be saved and exported."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import keras

from uncertainty_suite.core import trees
from uncertainty_suite.core.files import load_state, save_state
from uncertainty_suite.core.fitted import FORMAT_VERSION, Fitted, from_state_of_kind
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.engine.inputs import blank_row
from uncertainty_suite.models.ensemble import LazyEnsemble
from uncertainty_suite.quantifiers.arrays import Array, finite_rows, is_float, only

Trace = Callable[[Tree], Tree]
"""From a batch of raw input tensors to results, in operations that every export format has."""

_STATES_KIND, _STATES_FILE = "converted model", "fitted.h5"


class Traced(keras.Layer):
    """The base of the layer in what `deploy.to_keras` returns.

    It holds the Keras model behind its subject, so that Keras saves and exports those weights, and
    runs the function that a subclass's `tracer` gives.

    Args:
        subject: A model of any kind, or a monitor, calibrator or guard that was fitted for one.
        row_shapes: The shape of one row of each input, with a usable length for every axis.
        results: Given only when loading: the row shape and the type of each result. Keras needs
            them to build the graph, but a fitted subject is restored later, after the weights.

    Attributes:
        model: The Keras model, or the ensemble's members, that the subject runs; or None.
    """

    def __init__(
        self, subject: Any, row_shapes: list[list[int]], results: Tree = None, **kwargs: Any
    ) -> None:
        super().__init__(**({"autocast": False} | kwargs))
        self.model, self.row_shapes = weights_behind(subject), row_shapes
        # In a namespace, since Keras would take what is in it for this layer's state.
        self._own = SimpleNamespace(subject=subject, results=results, example=None, trace=None)
        if results is not None or isinstance(subject, Fitted):
            self.states = _States(self._states, self._restore)
        self.built = True

    def tracer(self, subject: Any, example: Tree) -> Trace:
        """What the layer computes, for inputs like the arrays `example`."""
        raise NotImplementedError

    def compute_output_spec(self, inputs: Tree) -> Any:
        """Make the traced function, and describe its results.

        Keras calls this when it builds the graph. That is the last moment at which the model can be
        run on real values, which `tracer` needs for its checks.
        """
        own = self._own
        if own.example is None:
            types = [x.dtype for x in trees.leaves(inputs)]
            own.example = trees.shaped_like(inputs, map(blank_row, self.row_shapes, types))
            own.trace = self.tracer(own.subject, own.example) if own.results is None else None
        if own.trace is None:
            return _from_description(own.results)
        specs = super().compute_output_spec(inputs)
        own.results = trees.map_leaves(lambda x: {"shape": x.shape[1:], "dtype": x.dtype}, specs)
        return specs

    def call(self, inputs: Tree) -> Tree:
        return self._own.trace(inputs)

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model) or {}
        model.pop("compile_config", None)  # it is never trained here
        config = super().get_config() | {"model": model or None, "row_shapes": self.row_shapes}
        if not isinstance(self._own.subject, Fitted):
            return config
        last = self._fitted()[-1]
        if (inner := getattr(last, "model", None)) is not self.model:
            raise ValueError(
                f"A .keras file cannot hold a {last.name} of a {type(inner).__name__}. Export this "
                "model; or keep the originals with their own save, and call to_keras on them."
            )
        return config | {"results": self._own.results}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Traced":
        config = dict(config)
        return cls(keras.saving.deserialize_keras_object(config.pop("model")), **config)

    def _fitted(self) -> list[Fitted]:
        return [each for each in _chain(self._own.subject) if isinstance(each, Fitted)]

    def _states(self) -> list[Any]:
        return [[each.kind, each.get_state()] for each in reversed(self._fitted())]

    def _restore(self, states: list[Any]) -> None:
        own = self._own
        for kind, state in states:
            own.subject = from_state_of_kind(kind, state, own.subject)
        own.trace = self.tracer(own.subject, own.example)


class _States(keras.Layer):
    """Keeps what was fitted in the model's file.

    Restoring needs the model's weights. Keras loads a layer's attributes in the order of their
    names, so the attribute `states` is loaded after `model`.
    """

    def __init__(self, get: Callable[[], list[Any]], restore: Callable[[list[Any]], None]) -> None:
        super().__init__(name="states")
        self._get, self._restore, self.built = get, restore, True

    def save_assets(self, folder: str) -> None:
        save_state(Path(folder, _STATES_FILE), _STATES_KIND, FORMAT_VERSION, {"all": self._get()})

    def load_assets(self, folder: str) -> None:
        stored = load_state(Path(folder, _STATES_FILE), _STATES_KIND, FORMAT_VERSION)
        self._restore(stored.state["all"])


def layer_of(model: Any) -> Traced | None:
    """The layer that does the work of what `deploy.to_keras` returned; None for anything else."""
    return next((x for x in getattr(model, "layers", ()) if isinstance(x, Traced)), None)


def weights_behind(subject: Any) -> keras.Layer | None:
    """The Keras model that a subject runs, or all members of its ensemble; None if it runs none."""
    last = _chain(subject)[-1]
    if isinstance(last, LazyEnsemble):
        return last.in_memory()
    return last if isinstance(last, keras.Layer) else None


def without_gaps(inputs: Tree, handles_nan: bool = False) -> tuple[Tree, Array]:
    """The input tensors with zeros in each row that is not finite, and `finite_rows` of them."""
    if handles_nan:
        return inputs, None
    known = finite_rows(inputs)
    return trees.map_leaves(lambda x: only(known, x, 0) if is_float(x) else x, inputs), known


def _chain(subject: Any) -> list[Any]:
    """The subject, the model that it was fitted for, and so on."""
    inner = getattr(subject, "model", None) if isinstance(subject, Fitted) else None
    return [subject] if inner is None else [subject, *_chain(inner)]


def _from_description(results: Tree) -> Tree:
    if isinstance(results, dict) and isinstance(results.get("dtype"), str):
        return keras.KerasTensor((None, *results["shape"]), results["dtype"])
    if isinstance(results, dict):
        return {name: _from_description(each) for name, each in results.items()}
    return type(results)(map(_from_description, results))
