"""Read one array or table, or the splits of a data set, from files or by name."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from uncertainty_suite.core.files import PathLike, atomic_write
from uncertainty_suite.core.registry import plain_name, spelling
from uncertainty_suite.data.images import ImageShape, image_files, read_images

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
Arrays = dict[str, np.ndarray]

DOWNLOADS = {
    "mnist": "mnist",
    "fashionmnist": "fashion_mnist",
    "cifar10": "cifar10",
    "cifar100": "cifar100",
}
"""The sets that `keras.datasets` has, and its name for each."""

_SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}
_ARCHIVES = (".npz", ".h5", ".hdf5")
_IDX_NAME = re.compile(rf"(?:.*-)?({'|'.join(_SPLITS)})-(images|labels)[-.]idx\d-ubyte(?:\.gz)?")
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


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
    if suffix == ".npy":
        with _readable(path):
            content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            return content
        content.close()  # an .npz file under another name
    if suffix in (".npy", *_ARCHIVES):
        with _archive(path) as (names, read):
            return read(_choose(path, names, key and key.lstrip("/")))
    raise ValueError(
        f"Expected a .csv, .tsv, .npy, .npz or .h5 file, got {path.name}. "
        "Save a spreadsheet as CSV, and an array with numpy.save."
    )


@contextmanager
def _archive(path: Path) -> Iterator[tuple[list[str], Callable[[str], np.ndarray]]]:
    """Open an `.npz` or `.h5` file. Yield the names of its arrays, and a function to read one."""
    import h5py

    def read(name: str) -> np.ndarray:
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
                names, file = ["arr_0"], {"arr_0": file}  # an .npy file under another name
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
    if key is not None:
        return spelling(key, names, f"array in {path.name}:")
    if len(names) > 1:
        raise ValueError(f"{path} holds several arrays: {', '.join(names)}. Give one as the key.")
    return names[0]


def read_splits(
    source: PathLike, data_folder: PathLike | None = None, image_shape: ImageShape | None = None
) -> Arrays:
    """Return those of `x_train`, `y_train`, `x_val`, `y_val`, `x_test`, `y_test` that exist.

    `source` is an `.npz` or `.h5` file, a folder of IDX files, a folder of images (read in
    `image_shape`), or a name. A name is `digits`, or is looked for in `data_folder`, or else is
    downloaded by `keras.datasets`. Inputs that belong to no split count as `x_test`.

    >>> read_splits("digits")["x_train"].shape
    (900, 8, 8)
    """
    path, name = Path(source).expanduser(), plain_name(source)
    stored = stored_files(name, data_folder)
    named = str(source) == path.stem and (bool(stored) or name in DOWNLOADS)
    if _is_digits(source):
        return _digits()
    if named and stored:
        return _join([_read(file, image_shape) for file in stored])
    if path.exists():
        return _read(path, image_shape)
    if named:
        return _download(name)
    raise FileNotFoundError(
        f"Found no data set {str(source)!r}. Expected an .npz or .h5 file, a folder of IDX files "
        f"or images, the name of one in the data folder, or one of digits, {', '.join(DOWNLOADS)}."
    )


def white_level(source: object) -> int:
    """The stored value of white in whole-numbered images from `source`."""
    return 16 if _is_digits(source) else 255


def stored_files(name: str, data_folder: PathLike | None) -> list[Path]:
    """What `data_folder` has of a set: `NAME.npz`, parts like `NAME_train_1.npz`, or `NAME/`."""
    if data_folder is None or not (folder := Path(data_folder).expanduser()).is_dir():
        return []
    name = plain_name(name)
    part = re.compile(rf"{name}(?:{'|'.join(_SPLITS)})\d*")
    archives = sorted(path for path in folder.iterdir() if path.suffix.lower() in _ARCHIVES)
    folders = (path for path in (*sorted(folder.iterdir()), folder.resolve()) if path.is_dir())
    return (
        [path for path in archives if plain_name(path.stem) == name][:1]
        or [path for path in archives if part.fullmatch(plain_name(path.stem))]
        or [path for path in folders if plain_name(path.name) == name][:1]
    )


def store(name: str, data_folder: PathLike) -> list[Path]:
    """Download one of `DOWNLOADS` into `data_folder`, unless it is there, and return its files."""
    if not stored_files(name, data_folder):
        arrays: dict[str, Any] = _download(plain_name(name))
        with atomic_write(Path(data_folder).expanduser() / f"{plain_name(name)}.npz") as partial:
            np.savez_compressed(partial, **arrays)
    return stored_files(name, data_folder)


def _is_digits(source: object) -> bool:
    return isinstance(source, str) and source.casefold() == "digits"


def _digits() -> Arrays:
    """scikit-learn's digits, shuffled once, with grey levels from 0 to 16."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    x, y = digits.images[order].astype("uint8"), digits.target[order]
    return {"x_train": x[:900], "y_train": y[:900], "x_test": x[900:], "y_test": y[900:]}


def _download(name: str) -> Arrays:
    import keras

    try:
        train, test = getattr(keras.datasets, DOWNLOADS[name]).load_data()
    except Exception as error:  # Keras reports a failed download as a bare Exception
        raise OSError(
            f"Could not download {name} ({error}). Put {name}.npz into the data folder."
        ) from error
    return dict(zip(("x_train", "y_train", "x_test", "y_test"), (*train, *test), strict=True))


def _join(parts: list[Arrays]) -> Arrays:
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: np.concatenate([part[key] for part in parts if key in part]) for key in keys}


def _read(path: Path, image_shape: ImageShape | None) -> Arrays:
    if path.is_dir():
        return _idx_folder(path) or _image_folder(path, image_shape)
    if _IDX_NAME.fullmatch(path.name.lower()):
        return _idx_folder(path.parent)
    if path.suffix.lower() not in _ARCHIVES:
        return {"x_test": _single_array(path)}
    with _archive(path) as (keys, read):
        arrays = {split: read(key) for split, key in _split_keys(keys).items()}
    if not any(key.startswith("x") for key in arrays):
        raise ValueError(
            f"Expected arrays named x_train, y_train, x_test and y_test in {path}, found {keys}."
        )
    return arrays


def _single_array(path: Path) -> np.ndarray:
    content = read_data(path)
    if isinstance(content, np.ndarray):
        return content
    from uncertainty_suite.data.cells import as_numbers

    return np.asarray(as_numbers(content), "float32")


def _split_keys(keys: list[str]) -> dict[str, str]:
    """An archive's own key for each of `x_train`, `y_train` and so on that it has."""
    wanted = {"x": "x_test", "y": "y_test", "arr0": "x_test"} if len(keys) <= 2 else {}
    for word, split in _SPLITS.items():
        for axis in "xy":
            wanted[axis + word] = wanted[word + axis] = f"{axis}_{split}"
    return {wanted[plain_name(key)]: key for key in keys if plain_name(key) in wanted}


def _idx_folder(folder: Path) -> Arrays:
    files = {
        f"{'x' if match[2] == 'images' else 'y'}_{_SPLITS[match[1]]}": path
        for path in sorted([*folder.glob("*"), *folder.glob("raw/*")])
        if (match := _IDX_NAME.fullmatch(path.name.lower())) and path.is_file()
    }
    return {key: _idx(path) for key, path in files.items()}


def _idx(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        _, kind, axes = struct.unpack_from(">HBB", content)
        shape = struct.unpack_from(f">{axes}I", content, 4)
        values = np.frombuffer(content, _IDX_TYPES[kind], math.prod(shape), offset=4 + 4 * axes)
    except (OSError, EOFError, KeyError, ValueError, struct.error, zlib.error) as error:
        raise ValueError(f"{path} is not a whole IDX file ({error}). Fetch it again.") from error
    return values.reshape(shape).astype(values.dtype.newbyteorder("="))


def _image_folder(folder: Path, shape: ImageShape | None) -> Arrays:
    """Read `train/CLASS/*`, `val/CLASS/*` and `test/CLASS/*`, or else every image as test data."""
    roots = {
        _SPLITS[path.name.lower()]: path
        for path in sorted(folder.iterdir())
        if path.is_dir() and path.name.lower() in _SPLITS
    }
    arrays: Arrays = {}
    classes: list[str] = []
    for split in ("train", "val", "test") if roots else ("test",):
        if roots and split not in roots:
            continue
        root = roots.get(split, folder)
        files = image_files(root)
        if not files:
            raise ValueError(f"Expected images or IDX files in {root}, but found none.")
        arrays[f"x_{split}"] = images = read_images(files, shape)
        shape = images.shape[1:]
        names = [file.relative_to(root).parts[0] for file in files]
        if roots and all(file.parent != root for file in files):
            classes += sorted(set(names) - set(classes))  # as Keras numbers them
            numbers = {name: number for number, name in enumerate(classes)}
            arrays[f"y_{split}"] = np.array([numbers[name] for name in names])
    return arrays
