"""Open an exported file in the runtime that it is meant for."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Runtime = Callable[[Arrays], Arrays]


def saved_model(path: Path) -> Runtime:
    """TensorFlow, through the signature that TensorFlow Serving calls."""
    loaded = _import("tensorflow").saved_model.load(str(path))
    return lambda inputs: {
        name: value.numpy()
        for name, value in loaded.signatures["serving_default"](**inputs).items()
    }


def onnx(path: Path) -> Runtime:
    """ONNX Runtime, on the CPU."""
    session = _import("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def litert(path: Path) -> Runtime:
    """LiteRT's interpreter, which has the built-in operations only."""
    interpreter = _import("ai_edge_litert.interpreter").Interpreter(model_content=path.read_bytes())
    runner = interpreter.get_signature_runner("serving_default")
    return lambda inputs: runner(**inputs)


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"Checking the export needs {name.partition('.')[0]}. "
            "Run pip install 'uncertainty-suite[export]', or pass verify=False."
        ) from error
