"""The file format of monitors, detectors and calibrators: HDF5 with JSON attributes.

The root has the attributes `format`, `version` and `state`. `state` is JSON in which
`{"$array": "3"}` stands for the data set `/3`, and `{"$text": [...]}` for an array of strings.
"""

import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from uncertainty_suite.core.files import PathLike, atomic_write

_PREFIX = "uncertainty_suite."


def save_state(path: PathLike, kind: str, version: int, state: dict[str, Any]) -> None:
    """Save nested dicts and lists of arrays and JSON values. Tuples come back as lists."""
    with atomic_write(path) as partial, h5py.File(partial, "w") as file:

        def encode(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            if not isinstance(value, np.ndarray):
                raise TypeError(
                    f"A {kind} can store arrays, numbers, strings, lists and dicts, "
                    f"but this one holds a {type(value).__name__}. Keep its arrays instead."
                )
            if value.dtype.kind in "OUT":
                return {"$text": value.tolist()}
            name = str(len(file))
            file.create_dataset(name, data=value, fletcher32=value.ndim > 0 and value.size > 0)
            return {"$array": name}

        file.attrs["format"] = _PREFIX + kind
        file.attrs["version"] = version
        file.attrs["state"] = json.dumps(state, default=encode)


def load_state(path: PathLike, kind: str, version: int) -> dict[str, Any]:
    """Read what `save_state` wrote, refusing other kinds of file and versions above `version`."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"Expected a saved {kind} at {path}, but there is no such file.")
    try:
        with h5py.File(path, "r") as file:
            _check_header(file, kind, version)

            def decode(entry: dict[str, Any]) -> Any:
                if "$array" in entry:
                    return file[entry["$array"]][...]
                return np.array(entry["$text"], dtype=object) if "$text" in entry else entry

            return json.loads(file.attrs["state"], object_hook=decode)
    except (OSError, KeyError) as error:
        raise ValueError(
            f"{path} is not a saved {kind}, or it is damaged ({error}). Save the {kind} again."
        ) from error


def _check_header(file: h5py.File, kind: str, version: int) -> None:
    found = str(file.attrs.get("format", "HDF5 file of another program")).removeprefix(_PREFIX)
    if found != kind:
        raise ValueError(f"Expected a saved {kind} in {file.filename}, but found: {found}.")
    if file.attrs["version"] > version:
        raise ValueError(
            f"{file.filename} has format version {file.attrs['version']}, but this release reads "
            f"up to {version}. Upgrade uncertainty-suite."
        )
