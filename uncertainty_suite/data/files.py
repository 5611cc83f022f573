"""Read one array or table, or the splits of a data set, from files or by name."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from uncertainty_suite.core.files import PathLike, atomic_write
from uncertainty_suite.core.registry import plain_name
from uncertainty_suite.data.arrays import ARCHIVES, archive, read_array
from uncertainty_suite.data.image_folders import list_classes, read_listed, required_images
from uncertainty_suite.data.images import ImageShape
from uncertainty_suite.data.published import (
    IDX_NAME,
    PUBLISHED,
    SPLITS,
    Arrays,
    published_at,
    read_idx_set,
)

DOWNLOADS = {
    "mnist": "mnist",
    "fashionmnist": "fashion_mnist",
    "cifar10": "cifar10",
    "cifar100": "cifar100",
}
"""The sets that `keras.datasets` has, and its name for each."""


def read_data(
    path: PathLike, key: str | None = None, decimal: str | None = None, **options: Any
) -> Any:
    """Read an array from `.npy` (memory-mapped), `.npz` or `.h5`, or a table as a DataFrame.

    Args:
        key: Names the array or the sheet in a file that holds several.
        decimal, options: As in `tables.read_table`.
    """
    path = Path(path)
    if not (path.is_file() or (path.is_dir() and path.suffix == ".parquet")):
        raise FileNotFoundError(f"Expected a data file at {path}, but there is no such file.")
    if path.suffix.lower() in (".npy", *ARCHIVES):
        return read_array(path, key)
    from uncertainty_suite.data import tables

    if tables.suffix_of(path) not in tables.FORMATS:
        raise ValueError(
            f"Expected a .csv, .tsv, .csv.gz, .xlsx, .parquet, .npy, .npz or .h5 file, got "
            f"{path.name}. Save a spreadsheet as CSV, and an array with numpy.save."
        )
    return tables.read_table(path, decimal, sheet=key, **options)


def read_splits(
    source: PathLike,
    data_folder: PathLike | None = None,
    image_shape: ImageShape | None = None,
    test_only: bool = False,
) -> Arrays:
    """Return those of `x_train`, `y_train`, `x_val`, `y_val`, `x_test`, `y_test` that exist.

    `source` is an `.npz` or `.h5` file, a set as it is published, a folder of images (read in
    `image_shape`), or a name. A name is `digits`, or is looked for in `data_folder`, or else is
    downloaded by `keras.datasets`. Inputs that belong to no split count as `x_test`. With
    `test_only`, no other images are read if there are any for testing.

    >>> read_splits("digits")["x_train"].shape
    (900, 8, 8)
    """
    path, name = Path(source).expanduser(), plain_name(source)
    stored = stored_files(name, data_folder)
    named = str(source) == path.stem and (bool(stored) or name in DOWNLOADS)
    if _is_digits(source):
        return _digits()
    if named and stored:
        return _join([_read(file, image_shape, test_only) for file in stored])
    if path.exists():
        return _read(path, image_shape, test_only)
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
    """What `data_folder` has of a set: `NAME.npz`, parts like `NAME_train_1.npz`, or a folder."""
    if data_folder is None or not (folder := Path(data_folder).expanduser()).is_dir():
        return []
    name = plain_name(name)
    part = re.compile(rf"{name}(?:{'|'.join(SPLITS)})\d*")
    archives = sorted(path for path in folder.iterdir() if path.suffix.lower() in ARCHIVES)
    folders = (path for path in (*sorted(folder.iterdir()), folder.resolve()) if path.is_dir())
    named = [path for path in folders if plain_name(path.name) == name][:1]
    landmarks = [x / PUBLISHED[name].landmark for x in (*named, folder) if name in PUBLISHED]
    return (
        [path for path in archives if plain_name(path.stem) == name][:1]
        or [path for path in archives if part.fullmatch(plain_name(path.stem))]
        or [*filter(Path.exists, landmarks)][:1]
        or named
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
    if len(parts) == 1:
        return parts[0]
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: np.concatenate([part[key] for part in parts if key in part]) for key in keys}


def _read(path: Path, image_shape: ImageShape | None, test_only: bool) -> Arrays:
    """The splits in one file or folder: of IDX files, a published set, images, or arrays."""
    if (path.is_dir() or IDX_NAME.fullmatch(path.name.lower())) and (arrays := read_idx_set(path)):
        return arrays
    if (published := published_at(path)) or path.is_dir():
        found = published[0].read(published[1]) if published else _list_images(path)
        if not found:
            raise ValueError(f"Expected the files of a data set in {path}, but found none.")
        if "x_test" in found or "x_train" in found:
            return found
        return read_listed(
            {"test": found["test"]} if test_only and "test" in found else found, image_shape
        )
    if path.suffix.lower() not in ARCHIVES:
        return {"x_test": _single_array(path)}
    with archive(path) as (keys, read):
        arrays = {split: read(key) for split, key in _split_keys(keys).items()}
    if not any(key.startswith("x") for key in arrays):
        raise ValueError(
            f"Expected arrays named x_train, y_train, x_test and y_test in {path}, found {keys}."
        )
    return arrays


def _list_images(folder: Path) -> dict[str, Any]:
    """Those in `train/CLASS`, `val/CLASS` and `test/CLASS`, or else every image as test data."""
    found = {
        SPLITS.get(path.name.lower()): path for path in sorted(folder.iterdir()) if path.is_dir()
    }
    roots: dict[str, Path] = {
        split: found[split] for split in ("train", "val", "test") if split in found
    }
    return list_classes(roots) or {"test": (required_images(folder), None)}


def _single_array(path: Path) -> np.ndarray:
    content = read_data(path)
    if isinstance(content, np.ndarray):
        return content
    from uncertainty_suite.data.cells import as_numbers

    return np.asarray(as_numbers(content), "float32")


def _split_keys(keys: list[str]) -> dict[str, str]:
    """An archive's own key for each of `x_train`, `y_train` and so on that it has."""
    wanted = {"x": "x_test", "y": "y_test", "arr0": "x_test"} if len(keys) <= 2 else {}
    for word, split in SPLITS.items():
        for axis in "xy":
            wanted[axis + word] = wanted[word + axis] = f"{axis}_{split}"
    return {wanted[plain_name(key)]: key for key in keys if plain_name(key) in wanted}
