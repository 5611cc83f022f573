"""The data files that the commands accept."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.names import spelling

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")


def read_data(path: PathLike, key: str | None = None, decimal: str | None = None) -> Any:
    """Read an array from `.npy` (memory-mapped), `.npz` or `.h5`, or a DataFrame from CSV or TSV.

    `key` names the array in a file that holds several. `decimal` goes to `tables.read_table`.
    """
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"Expected a data file at {path}, but there is no such file.")
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        from uncertainty_suite.data.tables import read_table

        return read_table(path, decimal)
    if suffix in (".npy", ".npz"):
        return _read_numpy(path, key)
    if suffix in (".h5", ".hdf5"):
        return _read_hdf5(path, key)
    raise ValueError(
        f"Expected a .csv, .tsv, .npy, .npz or .h5 file, got {path.name}. "
        "Save a spreadsheet as CSV, and an array with numpy.save."
    )


def _read_numpy(path: Path, key: str | None) -> np.ndarray:
    try:
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            return content
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise _unreadable(path) from error
    with content:
        name = _choose(path, content.files, key)
        try:
            return content[name]
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise _unreadable(path) from error


def _read_hdf5(path: Path, key: str | None) -> np.ndarray:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            names: list[str] = []
            file.visit(names.append)
            arrays = [name for name in names if isinstance(file[name], h5py.Dataset)]
            return file[_choose(path, arrays, key and key.lstrip("/"))][...]
    except OSError as error:
        raise _unreadable(path) from error


def _choose(path: Path, names: Sequence[str], key: str | None) -> str:
    if not names:
        raise ValueError(f"Expected an array in {path}, but it holds none.")
    if key is not None:
        return spelling(key, names, f"array in {path.name}:")
    if len(names) > 1:
        raise ValueError(f"{path} holds several arrays: {', '.join(names)}. Give one as the key.")
    return names[0]


def _unreadable(path: Path) -> ValueError:
    return ValueError(
        f"Expected arrays of numbers in {path}, but it is damaged, has another format or holds "
        "pickled objects, which are never loaded. Save it again from an array of numbers."
    )
