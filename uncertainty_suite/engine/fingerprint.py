"""The fingerprint of a model: its weights, and every setting that changes an output.

Layers are known by class and order, as in "Sequential 1/Dense 2", since generated names differ
from one run to the next.
"""

import functools
import inspect
import itertools
import math
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import keras
import numpy as np

from uncertainty_suite.core import streams, trees
from uncertainty_suite.core.fingerprint import Fingerprint, Settings, digest, join, of_weights
from uncertainty_suite.engine import backend, closures, internals
from uncertainty_suite.engine.network import Network, Wrapper
from uncertainty_suite.engine.observation import NOISE_LAYERS, Observation
from uncertainty_suite.engine.selection import Choice, noise_sources
from uncertainty_suite.engine.views import all_layers

# The quick check reads all of a weight with so many elements, and only some of a larger one.
_READ_WHOLE = 2**14
_FEWEST_READ, _MOST_READ = 256, 4096
# Compiling the reads into one call pays for a model with few weights that is called very often.
_CALLS_BEFORE_COMPILING, _MOST_COMPILED = 64, 64
_LONGEST_TEXT = 60
_as_array: Any = trees.to_numpy if keras.backend.backend() == "torch" else np.asarray

_CHANGES_NO_OUTPUT = re.compile(
    r"(.*_)?(initializer|regularizer|constraint)|name|trainable|dtype|seed|momentum|unroll"
    r"|use_cudnn|flash_attention|stochastic_mode|selection|vocabulary(_size)?|idf_weights|num_bins"
    r"|(batch_)?(input_)?shape|config_file|built|training"
)
_IMPLICIT_ARGUMENTS = ("training", "mask", "query_mask", "value_mask", "key_mask")
_CONTAINERS = (keras.Model, keras.layers.Wrapper, keras.layers.Pipeline)


class _Description(NamedTuple):
    """The parts of a fingerprint that can be cached until the model's structure changes."""

    weights_checksum: Callable[[], bytes]
    settings: Settings
    noise: Settings


def fingerprint(model: Any, quick: bool = False) -> Fingerprint | None:
    """The fingerprint of a Keras model or an ensemble; None for an object that shows no weights.

    A `quick` one costs little enough for each call, and is compared only with another quick one.
    It holds some values of each weight in place of the hash of all.
    """
    if not isinstance(model, keras.Layer):
        if hasattr(model, "whole_fingerprint"):  # a predictor around a Keras model
            return model.whole_fingerprint(quick)
        if hasattr(model, "fingerprint"):
            return Fingerprint(found := model.fingerprint(), version_1=found)
        weights = getattr(model, "weights", None)
        return None if weights is None else Fingerprint(of_weights(weights))
    network, choice = Network.of(model), model.choice() if isinstance(model, Wrapper) else Choice()
    with backend.weights_lock(network.model):
        network.structure_key()
        known = network.cached((_Description, choice), lambda: _describe(network.model, choice))
        if quick:
            return Fingerprint(known.weights_checksum(), known.settings, known.noise)
        digests = [*map(digest, model.weights)]
    version_1 = join([*digests, *_settings_of_version_1(model)])
    return Fingerprint(join(digests), known.settings, known.noise, version_1)


def of_function(function: Any) -> dict[str, str]:
    """The settings of a function: its code, and the plain values that are bound to it."""
    if isinstance(function, functools.partial):
        return of_function(function.func) | {"arguments": _text([function.args, function.keywords])}
    held = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    values = {name: x for name, x in held.items() if isinstance(x, Real | str | tuple)}
    values |= {"function": function} | _code(function)
    return {name: _shortened(_text(x)) for name, x in values.items()}


def checksum_of(weights: list[keras.Variable]) -> Callable[[], bytes]:
    """A function whose result changes when these weights do, cheap enough for every call.

    It reads all values of each small weight, and of a large one a value from every row and column.
    The values are not hashed, since comparing them is faster.
    """
    readers, calls = [*map(_reader, weights)], itertools.count(1)

    def checksum() -> bytes:
        nonlocal readers
        if next(calls) == _CALLS_BEFORE_COMPILING and 1 < len(weights) <= _MOST_COMPILED:
            places = [_places_to_read(tuple(weight.shape)) for weight in weights]
            if together := backend.joint_reader(weights, places):
                readers = [together]
        return b"".join([read() for read in readers])

    return checksum


def _reader(weight: keras.Variable) -> Callable[[], bytes]:
    places, tensor = _places_to_read(tuple(weight.shape)), _tensor_reader(weight)

    def read() -> bytes:
        if places is None:
            values = _as_array(tensor())
        elif backend.on_accelerator():
            values = _as_array(keras.ops.take(keras.ops.reshape(tensor(), [-1]), places))
        else:
            values = _as_array(tensor()).take(places)  # from a view of the tensor's memory
        return digest(values).encode() if values.dtype == object else values.tobytes()

    return read


def _tensor_reader(weight: keras.Variable) -> Callable[[], Any]:
    """Reading a plain TensorFlow variable by its handle takes a third of the time."""
    held = weight.value
    if type(held).__name__ != "ResourceVariable":
        return lambda: weight.value
    read = sys.modules["tensorflow"].raw_ops.ReadVariableOp
    return functools.partial(read, resource=held.handle, dtype=held.dtype)


@functools.lru_cache(1024)
def _places_to_read(shape: tuple[int, ...]) -> np.ndarray | None:
    """Flat positions that meet each index of each axis, up to `_MOST_READ`; None for all."""
    if math.prod(shape) <= _READ_WHOLE:
        return None
    rng, count = np.random.default_rng(0), min(max(*shape, _FEWEST_READ), _MOST_READ)
    indices = [rng.permutation(np.resize(rng.permutation(length), count)) for length in shape]
    return np.sort(np.ravel_multi_index(indices, shape))


def _describe(model: keras.Layer, choice: Choice) -> _Description:
    preprocessor = getattr(model, "preprocessor", None)  # a KerasHub task's, outside its graph
    roots = {"": model}
    if isinstance(preprocessor, keras.Layer):
        roots["preprocessor"] = preprocessor
    chosen = noise_sources(model, choice, Observation()).sampled  # the same before any input
    sampled, seen = set(map(id, chosen.values())), set(map(id, roots.values()))
    settings: Settings = {}
    noise: Settings = {}
    for root_label, root in roots.items():
        for label, part, values in _parts(root_label, root, seen):
            texts = {name: _shortened(_text(value)) for name, value in values.items()}
            rates = {name: texts.pop(name) for name in list(texts) if _is_noise(part, name)}
            settings[label] = texts
            if isinstance(part, keras.Layer):
                noise[label] = rates | {"sampled": str(id(part) in sampled)}
    settings[""]["preprocessor"] = type(preprocessor).__name__
    layers = {id(layer): layer for root in roots.values() for layer in all_layers(root)}
    weights = [weight for layer in layers.values() for weight in internals.own_variables(layer)]
    return _Description(checksum_of(weights), settings, noise)


def _parts(label: str, part: Any, seen: set[int]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """A layer or an operation with its label and its settings, then all those inside it."""
    values, inner = _own_settings(part), []
    if (graph := internals.graph_of(part)) is not None:
        calls = _calls(graph)
        inner = [node.operation for node in calls]
        values |= {"layers": _kinds(inner), "calls": _wiring(calls)}
    elif isinstance(part, keras.Layer):
        inner = internals.children(part)
        if isinstance(part, _CONTAINERS) or not internals.is_built_in(type(part)):
            values["layers"] = _kinds(inner)  # what Keras's own layers hold varies by version
    yield label, part, values
    counts = Counter[str]()
    for each, kind in zip(inner, _kinds(inner), strict=True):
        if id(each) not in seen:
            seen.add(id(each))
            counts[kind] += 1
            yield from _parts(f"{label}/{kind} {counts[kind]}".lstrip("/"), each, seen)


def _kinds(parts: list[Any]) -> list[str]:
    return [type(part).__name__ for part in parts]


def _calls(graph: Any) -> list[Any]:
    """The graph's calls in order, without those that only compute Keras's implicit masks."""
    needed, calls = set(map(id, graph.outputs)), []
    for node in reversed(internals.nodes(graph)):
        if not needed.isdisjoint(map(id, node.outputs)):
            calls.append(node)
            needed.update(map(id, keras.tree.flatten(_arguments(node))))
    return calls[::-1]


def _arguments(node: Any) -> list[Any]:
    named = {
        name: value
        for name, value in node.arguments.kwargs.items()
        if name not in _IMPLICIT_ARGUMENTS and value is not None and value is not False
    }
    return [*node.arguments.args, *[named] * bool(named)]


def _wiring(calls: list[Any]) -> list[Any]:
    """The arguments of each call: constants, and for a tensor the call that made it."""
    makers = {
        id(y): f"#{i}.{j}" for i, node in enumerate(calls) for j, y in enumerate(node.outputs)
    }

    def named(value: Any) -> Any:
        return makers.get(id(value), "input") if isinstance(value, keras.KerasTensor) else value

    return [keras.tree.map_structure(named, _arguments(node)) for node in calls]


def _own_settings(part: Any) -> dict[str, Any]:
    """A layer's configuration, and the attributes that its code reads but never assigns."""
    if internals.graph_of(part) is not None or isinstance(part, keras.Sequential):
        return {}
    if isinstance(part, keras.layers.Lambda):
        return {"arguments": part.arguments} | _code(part.function)
    try:
        with warnings.catch_warnings(action="ignore"):
            values = dict(part.get_config())
    except Exception:  # the user's layer need not be one that can be saved
        values = {}
    if not isinstance(part, keras.Layer):
        return {name: value for name, value in values.items() if name != "name"}
    if not internals.is_built_in(type(part)):  # its config may be that of its construction
        taken = inspect.signature(type(part).__init__).parameters
        values |= {name: vars(part)[name] for name in taken if name in vars(part)}
        values |= closures.constants(part)
    values = {
        name: value
        for name, value in values.items()
        if not _CHANGES_NO_OUTPUT.fullmatch(name) and not _is_layer(value)
    }
    if internals.own_variables(part):
        values["dtype"] = part.compute_dtype
    if hasattr(part, "get_vocabulary"):
        values |= _vocabulary(part)
    return values


def _vocabulary(layer: keras.Layer) -> dict[str, Any]:
    try:
        words = {"vocabulary": [*map(str, layer.get_vocabulary())]}
    except (ValueError, NotImplementedError):  # a tokenizer that has none yet
        return {}
    return words | {"idf_weights": vars(layer).get("idf_weights_const")}


def _code(function: Any) -> dict[str, Any]:
    """A function's bytecode and constants, under a name that only this version of Python uses."""
    code = getattr(function, "__code__", None)
    if code is None or internals.is_built_in(function):
        return {"function": function}
    name = "code in Python {}.{}".format(*sys.version_info)
    return {name: [code.co_code.hex(), code.co_consts, code.co_names, function.__defaults__]}


def _is_layer(value: Any) -> bool:
    """Whether a setting holds layers, which are described in their own right."""
    if isinstance(value, list | tuple) and value:
        return _is_layer(value[0])
    if isinstance(value, Mapping) and isinstance(value.get("config"), Mapping):
        return "trainable" in value["config"]
    return isinstance(value, keras.Layer)


def _is_noise(part: Any, name: str) -> bool:
    if name in ("rate", "stddev") and isinstance(part, keras.Layer):
        return isinstance(part, NOISE_LAYERS) or bool(internals.seed_generators(part))
    return name == "noise_shape" or "dropout" in name or "drop_path" in name


def _text(value: Any) -> str:
    """A setting as text that saving and loading do not change."""
    if isinstance(value, str | bool | slice) or value is None or value is ...:
        return str(value)
    if isinstance(value, Real):
        return str(int(value)) if isinstance(value, Integral) else f"{np.float32(value):.7g}"
    if isinstance(value, Mapping):
        if "class_name" in value and "config" in value:  # as Keras serialises an object
            inner = value["config"]
            is_array = isinstance(inner, Mapping) and "value" in inner
            return _text(inner["value"] if is_array else inner)
        items = (f"{key}: {_text(each)}" for key, each in value.items() if key != "name")
        return f"{{{', '.join(sorted(items))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if streams.is_array(value) and not isinstance(value, keras.Variable | keras.KerasTensor):
        array = trees.to_numpy(value)
        is_large = array.size > _READ_WHOLE and array.dtype.kind in "fiu"
        return digest(array.astype(np.float32)) if is_large else _text(array.tolist())
    return getattr(value, "__name__", type(value).__name__)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:40]}… {join([text])[:16]}"


def _settings_of_version_1(model: keras.Layer) -> Iterator[str]:
    """The only settings that files of format version 1 hashed: rescaling and activations."""
    for layer in all_layers(model)[1:]:
        if isinstance(layer, keras.layers.Rescaling):
            yield from (digest(np.float32(value)) for value in (layer.scale, layer.offset))
        if (name := getattr(vars(layer).get("activation"), "__name__", "linear")) != "linear":
            yield name
