"""Read the splits of a data set, as stored, from files or by name."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from uncertainty_suite.core.files import PathLike, atomic_write
from uncertainty_suite.data.files import read_data
from uncertainty_suite.data.images import ImageShape, image_files, read_images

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


def plain_name(name: object) -> str:
    """A name without case or punctuation, so that `Fashion-MNIST` is `fashionmnist`."""
    return re.sub(r"[\W_]", "", str(name).casefold())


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
    try:
        with np.load(path) if path.suffix.lower() == ".npz" else h5py.File(path) as archive:
            keys, arrays = list(archive), _archive(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"Cannot read plain arrays from {path} ({error}). Save it again."
        ) from error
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


def _archive(archive: Mapping[str, Any]) -> Arrays:
    wanted = {"x": "x_test", "y": "y_test", "arr0": "x_test"} if len(archive) <= 2 else {}
    for spelling, split in _SPLITS.items():
        for axis in "xy":
            wanted[axis + spelling] = wanted[spelling + axis] = f"{axis}_{split}"
    found = (key for key in archive if plain_name(key) in wanted)
    return {wanted[plain_name(key)]: np.asarray(archive[key]) for key in found}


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
