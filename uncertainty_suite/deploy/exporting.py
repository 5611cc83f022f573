"""Write a model for another runtime, and prove that it gives the same answers there."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.files import PARTIAL_PREFIX, PathLike, atomic_write, local_path
from uncertainty_suite.core.registry import spelling
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.deploy import runtimes
from uncertainty_suite.deploy.frozen import Frozen
from uncertainty_suite.deploy.graph import to_keras
from uncertainty_suite.engine import all_layers, backend, inputs, internals
from uncertainty_suite.models.traced import layer_of
from uncertainty_suite.quantifiers.scoring import Wanted

_RUNTIMES = {
    "tf_saved_model": runtimes.saved_model,
    "onnx": runtimes.onnx,
    "litert": runtimes.litert,
}
_BY_SUFFIX = {".onnx": "onnx", ".tflite": "litert"}
_BY_BACKEND = {"tensorflow": tuple(_RUNTIMES), "jax": ("tf_saved_model",)}
_ONNX_OPSET = 18  # the first with the bitwise operations that make the masks
_CHECKED_ROWS = 8
_SAVED_MODEL_PARTS = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}


def export(
    model: Any,
    path: PathLike,
    format: str | None = None,
    *,
    quantifier: Wanted | None = None,
    example: Any = None,
    verify: bool = True,
    **options: Any,
) -> Path:
    """Write a guard, or a model with its scores, for a runtime that needs nothing of ours.

    The outputs have the names that `to_keras` gives them. A failure leaves `path` as it was.

    Args:
        model: A guard, a fitted monitor or calibrator, a model together with a `quantifier`, or
            the result of `to_keras`.
        path: Ends in `.onnx` for ONNX or `.tflite` for LiteRT. Any other is a SavedModel's folder.
        format: `"tf_saved_model"`, `"onnx"` or `"litert"`, to overrule the suffix.
        quantifier: For a model that is not converted yet, the scores to compute, as in `to_keras`.
        example: Inputs on which to verify, in place of made-up ones. A few rows are used.
        verify: Run the result in its own runtime, and refuse it if it does not agree with `model`.
        **options: Passed on to `keras.Model.export`, such as `opset_version` for ONNX.

    Returns:
        The path.

    Raises:
        ValueError: If the back end or the format cannot hold the model, or its preprocessing.
        RuntimeError: If the file does not run, or does not agree.
        FileExistsError: If a SavedModel would replace a folder that holds anything else.
        ImportError: If the format's converter or runtime is not installed.
    """
    if layer_of(model) is None or quantifier is not None:
        model = to_keras(model, quantifier, example=example)
    layer = layer_of(model)
    assert layer is not None
    path = local_path(path)
    if format is None and path.suffix.lower() in (".keras", ".h5"):
        raise ValueError(
            f"Expected a folder, an .onnx file or a .tflite file, got {path.name}. "
            "For a .keras file, call the model's own save."
        )
    chosen = format or _BY_SUFFIX.get(path.suffix.lower(), "tf_saved_model")
    format = spelling(chosen, _RUNTIMES, "format")
    if format not in _BY_BACKEND.get(keras.backend.backend(), ()):
        raise ValueError(
            f"Keras cannot export this model as {format} on {keras.backend.backend()}. Save it as "
            ".keras, then load and export it with KERAS_BACKEND=tensorflow."
        )
    declared = internals.graph_inputs(model)
    batch = _made_up(declared, layer.row_shapes) if example is None else _few_rows(model, example)
    named = keras.Model(declared, dict(zip(model.output_names, model.outputs, strict=True)))
    with _naming_preprocessor(layer, format, model.inputs):
        if format == "onnx":
            options.setdefault("opset_version", _ONNX_OPSET)
            named = keras.Model(declared, Frozen(named)(declared))
        expected = trees.map_leaves(trees.to_numpy, named(backend.to_tensors(batch)))
        with (_atomic_folder if format == "tf_saved_model" else atomic_write)(path) as partial:
            named.export(str(partial), format, verbose=False, **options)
            if verify:
                feed = dict(zip([x.name for x in model.inputs], trees.leaves(batch), strict=True))
                _verify(format, partial, feed, expected)
    return path


@contextmanager
def _naming_preprocessor(layer: keras.Layer, format: str, declared: list[Any]) -> Iterator[None]:
    """Refuse a KerasHub task's tokenizer outside a SavedModel, and name any other that fails."""
    found = [getattr(each, "preprocessor", None) for each in all_layers(layer)]
    names = [type(each).__name__ for each in found if isinstance(each, keras.Layer)]
    if not names or format == "tf_saved_model":
        yield
        return
    remedy = (
        "Export a SavedModel; or set task.preprocessor = None, convert or fit again on "
        "preprocessed inputs, and preprocess where the file is served."
    )
    if any(x.dtype == "string" for x in declared):
        raise ValueError(f"{format} has no operations for the text of {names[0]}. {remedy}")
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError | ImportError):
            raise
        raise RuntimeError(
            f"{str(error)[:600]}\nThe file would hold the task's {names[0]}, whose operations "
            f"{format} may lack. {remedy}"
        ) from error


def _made_up(declared: Tree, row_shapes: list[list[int]]) -> Tree:
    """Rows on which to verify when no example is given: random floats, and blanks otherwise."""
    generator = np.random.default_rng(0)

    def rows(like: keras.KerasTensor, shape: list[int]) -> np.ndarray:
        batch = inputs.blank_row(shape, like.dtype).repeat(_CHECKED_ROWS, axis=0)
        return generator.random(batch.shape).astype(batch.dtype) if "float" in like.dtype else batch

    return trees.shaped_like(declared, map(rows, trees.leaves(declared), row_shapes))


def _few_rows(model: keras.Model, example: Any) -> Tree:
    batch = next(iter(Source(example, shapes=inputs.row_shapes(model)).batches(_CHECKED_ROWS)))
    return inputs.prepare(model, batch)


def _verify(format: str, path: Path, feed: runtimes.Arrays, expected: runtimes.Arrays) -> None:
    try:
        found = _RUNTIMES[format](path)(feed)
    except ImportError:
        raise
    except Exception as error:  # each runtime has exceptions of its own
        raise RuntimeError(
            f"The {format} export does not run: {error}\nNothing was written. The format may lack "
            "an operation of the model or its monitor, which a SavedModel would have."
        ) from error
    for name, ours in expected.items():
        theirs = found.get(name, np.empty(0))
        # Rounding may tip a vote, so one input in eight may differ.
        if theirs.shape != ours.shape or _close(theirs, ours).mean() < 7 / 8:
            raise RuntimeError(
                f"The {format} export gives {name} {theirs.ravel()[:4]}, where Keras gives "
                f"{ours.ravel()[:4]}. Nothing was written. Try another format, "
                "or pass verify=False."
            )


def _close(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    return np.isclose(theirs, ours, rtol=1e-2, atol=1e-4, equal_nan=True)


@contextmanager
def _atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder, which replaces the SavedModel at `path` if the block succeeds."""
    target = path.resolve()
    found = {each.name for each in target.glob("*")}
    if target.is_file() or (found and "saved_model.pb" not in found):
        raise FileExistsError(f"{path} exists and is not a SavedModel. Choose a new folder.")
    if others := sorted(found - _SAVED_MODEL_PARTS):
        raise FileExistsError(
            f"{path} holds {others[:5]} beside a SavedModel, and replacing it would delete them. "
            "Move them, or choose a new folder."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=target.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        yield new
        if target.exists():
            target.rename(old)
        try:
            new.rename(target)
        except BaseException:
            if old.exists():
                old.rename(target)
            raise
