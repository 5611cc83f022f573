"""Load a file on another back end than the one that saved it."""

import re
import zipfile
from pathlib import Path
from typing import Any

import keras

_TORCH_OPTIMIZER = re.compile(
    r'"module": "keras\.src\.backend\.torch\.optimizers\.\w+", "class_name": "(\w+)"'
)


def portable_optimizers(path: Path) -> dict[str, Any]:
    """The `custom_objects` with which any back end loads the optimizers in a Keras file or folder.

    On PyTorch, Keras swaps each optimizer for a subclass and writes that class's module into the
    file. Another back end cannot import the module, but Keras looks among custom objects first.
    """
    if path.is_dir():
        config = (path / "config.json").read_bytes()
    elif path.suffix == ".keras":
        with zipfile.ZipFile(path) as file:
            config = file.read("config.json") if "config.json" in file.namelist() else b""
    else:
        return {}
    names = _TORCH_OPTIMIZER.findall(config.decode(errors="replace"))
    return {name: kind for name in names if (kind := getattr(keras.optimizers, name, None))}
