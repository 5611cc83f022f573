"""Arrays in `.npy`, `.npz` and `.h5` files."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from uncertainty_suite.core.checks import check_fits_in_memory
from uncertainty_suite.core.registry import spelling

ARCHIVES = (".npz", ".h5", ".hdf5")
"""The suffixes of files that hold named arrays."""

_UNNAMED = "arr_0"  # as NumPy calls an array that was given no name
_MOST_UNWRITTEN = 2**30  # bytes that an HDF5 array may claim with none of them in the file


def read_array(path: Path, key: str | None) -> np.ndarray:
    """The one array of a file, or that which `key` names. An `.npy` file is memory-mapped."""
    with archive(path) as (names, read):
        return read(_choose(path, names, key))


@contextmanager
def archive(path: Path) -> Iterator[tuple[list[str], Callable[[str], np.ndarray]]]:
    """Open a file of arrays. Yield their names, and a function to read one."""
    import h5py

    def read(name: str) -> np.ndarray:
        if isinstance(file, dict):
            return file[name]
        with _readable(path):
            size = _size_in_npz(file, name) if hasattr(file, "zip") else file[name].nbytes
        check_fits_in_memory(size, f"The array {name!r} in {path}")
        if (
            isinstance(file, h5py.File)
            and size > _MOST_UNWRITTEN
            and not file[name].id.get_storage_size()
        ):
            raise ValueError(
                f"The array {name!r} in {path} claims {size / 2**30:,.0f} GiB and holds no values. "
                "The limit for that is 1 GiB. Save it again."
            )
        with _readable(path):
            return np.asarray(file[name])

    with ExitStack() as stack:
        with _readable(path):
            if path.suffix.lower() in (".h5", ".hdf5"):
                file = stack.enter_context(h5py.File(path, "r"))
                names = [*file]
                file.visit(names.append)
                names = [n for n in dict.fromkeys(names) if isinstance(file.get(n), h5py.Dataset)]
            elif isinstance(file := np.load(path, mmap_mode="r"), np.ndarray):
                names, file = [_UNNAMED], {_UNNAMED: file}
            else:
                names = stack.enter_context(file).files
        yield names, read


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"Cannot read plain arrays from {path}. It is damaged, has another format or "
            "holds pickled objects, which are never loaded. Save it again from arrays of numbers."
        ) from error


def _choose(path: Path, names: Sequence[str], key: str | None) -> str:
    if not names:
        raise ValueError(f"Expected an array in {path}, but it holds none.")
    if key is not None and names != [_UNNAMED]:
        return spelling(key.lstrip("/"), names, f"array in {path.name}:")
    if len(names) > 1:
        raise ValueError(f"{path} holds several arrays: {', '.join(names)}. Give one as the key.")
    return names[0]


def _size_in_npz(file: Any, name: str) -> int:
    """The bytes that an array's header claims, which NumPy would allocate before it reads any."""
    with file.zip.open(name if name in file.zip.namelist() else f"{name}.npy") as member:
        formats = np.lib.format
        is_first = formats.read_magic(member) == (1, 0)
        read_header = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, _, dtype = read_header(member)
    return math.prod(shape) * dtype.itemsize
