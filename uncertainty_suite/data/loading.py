"""A `Dataset` from arrays, from files or by name."""

import inspect
import os
from collections.abc import Collection, Mapping
from typing import Any, TypeVar, overload

import numpy as np

from uncertainty_suite.compat.names import FOREIGN_CLASSES
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.registry import plain_name
from uncertainty_suite.data.datasets import Adopted, Dataset, Split, have_same_inputs, seed_for
from uncertainty_suite.data.files import read_splits, stored_files, white_level
from uncertainty_suite.data.image_folders import Pixels
from uncertainty_suite.data.images import ImageShape, extremes, image_shape_of, resize
from uncertainty_suite.data.notes import note

HELD_OUT = "UnseenObject/HeldOut"
_FEWEST_PIXELS = 64  # shorter rows of whole numbers are never taken for flattened images

_Own = TypeVar("_Own", bound=Dataset)


@overload
def load_dataset(source: _Own) -> _Own: ...
@overload
def load_dataset(
    source: PathLike | Mapping[str, Any] | tuple[Any, Any],
    data_folder: PathLike | None = None,
    read_as: ImageShape | None = None,
    *,
    pixel_range: Any = None,
    ood: Mapping[str, Any] | None = None,
    held_out: Collection[Any] = (),
    image_shape: ImageShape | None = None,
    tabular: bool = False,
    validation_split: float = Dataset.validation_split,
    max_rows: int | None = None,
    seed: int = Dataset.seed,
    white: int | None = None,
    unscaled: bool = False,
    name: str | None = None,
) -> "ArrayDataset": ...
@overload
def load_dataset(source: object) -> Dataset: ...
def load_dataset(
    source: Any,
    data_folder: PathLike | None = None,
    read_as: ImageShape | None = None,
    *,
    pixel_range: Any = None,
    ood: Mapping[str, Any] | None = None,
    held_out: Collection[Any] = (),
    image_shape: ImageShape | None = None,
    tabular: bool = False,
    validation_split: float = Dataset.validation_split,
    max_rows: int | None = None,
    seed: int = Dataset.seed,
    white: int | None = None,
    unscaled: bool = False,
    name: str | None = None,
) -> Dataset:
    """Open a data set for tuning and benchmarks, with its splits and its OOD classes.

    >>> data = load_dataset("digits", held_out=[9])
    >>> len(data.get_ID_val()), data.ood_names()[-2:]
    (403, ['Perturbation/Light', 'UnseenObject/HeldOut'])

    Args:
        source: An `.npz` or `.h5` file, or a dict, with `x_train`, `y_train`, `x_test`, `y_test`
            and perhaps `x_val`, `y_val`; a folder of images or IDX files; the two pairs that
            `keras.datasets` gives; or a name. A name is `"digits"`, or is looked for in
            `data_folder`, or else is downloaded by `keras.datasets`. It may also be a `Dataset`, or
            any object with its methods, which takes no other argument.
        data_folder: The folder that holds sets by name.
        read_as: The `(height, width, channels)` that image files are resized to. By default it is
            that of the first file.
        pixel_range: `(black, white)`, the pixel values that the model was trained on. Each is a
            number, or one for each channel. Image files and whole-numbered images are scaled to
            it; with None to [0, 1], and tuning then checks that the model agrees.
        ood: Further OOD classes by name. Each is some inputs, a file, a folder, or the name of a
            set. Images are resized to fit. Each is divided into a validation and a test part.
        held_out: Labels that the model was not trained on. Their rows form one more OOD class.
        image_shape: `(height, width, channels)`, if images come as flat rows.
        tabular: Whether rows that have the shape of images are something else, such as series.
        validation_split: The share of the test data that becomes a missing validation set.
        max_rows: The most rows to keep in each split. Each class keeps its share.
        seed: Decides the splits, and the noise of the generated OOD classes.
        white: The stored value of white in whole-numbered images: by default 255, or 16 for digits.
        unscaled: Whether arrays of floats hold such values too, and are to be scaled.
        name: What messages and reports call the set. By default it is `source`.

    Returns:
        An `ArrayDataset`, which is held in memory; or the `Dataset` that was given.

    Raises:
        FileNotFoundError: If there is no such file, folder or name.
        ValueError: If the training or the test data are missing, or the pixels' scale is unclear.
        TypeError: If `source` is none of the above.
    """
    options: dict[str, Any] = {
        "pixel_range": pixel_range,
        "ood": ood,
        "held_out": held_out,
        "image_shape": image_shape,
        "tabular": tabular,
        "validation_split": validation_split,
        "max_rows": max_rows,
        "seed": seed,
        "white": white,
        "unscaled": unscaled,
        "name": name,
    }
    defaults = inspect.signature(load_dataset).parameters
    given = {key: value for key, value in options.items() if value is not defaults[key].default}
    if not hasattr(source, "get_ID_train"):
        return _in_memory(source, data_folder, read_as, given)
    if isinstance(source, type):
        raise TypeError(f"Expected a data set, got its class. Pass {source.__name__}().")
    if given:
        raise TypeError(f"A Dataset takes no further options, got {', '.join(given)}.")
    return source if isinstance(source, Dataset) else Adopted(source)


def _in_memory(
    source: Any, data_folder: PathLike | None, read_as: ImageShape | None, options: dict[str, Any]
) -> "ArrayDataset":
    """Read the splits, and add those of Monitizer's OOD classes that the data folder has."""
    if isinstance(source, tuple) and [type(part) for part in source] == [tuple, tuple]:
        return ArrayDataset(*source, data_folder=data_folder, **options)
    if isinstance(source, Mapping):
        arrays, name = dict(source), "arrays"
    elif isinstance(source, str | os.PathLike):
        arrays, name = read_splits(source, data_folder, read_as), str(source)
    else:
        raise TypeError(
            f"Expected a Dataset, a path, a name or a dict of arrays, got {type(source)}. "
            "For Keras inputs, pass ArrayDataset(train, test)."
        )
    train, *held_back = (_pair(arrays, split) for split in ("train", "test", "val"))
    held_back = [pair for pair in held_back if pair is not None]
    if train is None or not held_back:
        raise ValueError(
            f"Expected training and test data in {name} (x_train and x_test, or folders train and "
            f"test), found {', '.join(arrays)}. Thresholds need data that the model has not seen."
        )
    foreign = {label: label.split("/")[1] for label in FOREIGN_CLASSES.get(plain_name(name), ())}
    stored = {label: each for label, each in foreign.items() if stored_files(each, data_folder)}
    if (absent := [x for x in foreign if x not in stored]) and stored_files(name, data_folder):
        note(f"Skipped the OOD classes that {data_folder} does not have: {', '.join(absent)}.")
    options["ood"] = stored | _by_name(options.get("ood"))
    options = {"name": name, "white": white_level(source), **options}
    options.setdefault("unscaled", isinstance(arrays, Pixels))
    return ArrayDataset(train, *held_back, data_folder=data_folder, **options)


def _by_name(ood: Mapping[str, Any] | None) -> dict[str, Any]:
    if ood is not None and not (isinstance(ood, Mapping) and all(isinstance(n, str) for n in ood)):
        raise TypeError(f"Expected ood as a dict such as {{'Fog': x}}, got a {type(ood).__name__}.")
    return dict(ood or {})


def _is_eight_bit(x: np.ndarray) -> bool:
    return x.dtype.kind in "iu" and 0 <= x.min() <= x.max() <= 255


def _pair(arrays: Mapping[str, Any], split: str) -> tuple[Any, Any] | None:
    return (arrays[f"x_{split}"], arrays.get(f"y_{split}")) if f"x_{split}" in arrays else None


class ArrayDataset(Dataset):
    """A data set in memory. Each split is a pair `(x, y)` or any Keras input.

    Floats reach the model as they are. Whole-numbered images are scaled to `pixel_range`.

    >>> x, y = np.random.default_rng(0).normal(size=(100, 3)), np.arange(100) % 2
    >>> data = ArrayDataset((x[:60], y[:60]), (x[60:], y[60:]), ood={"Far": x + 9})
    >>> data.get_ID_val(), data.ood_names()
    (Split(20 labelled inputs), ['Noise/Gaussian', 'Perturbation/Shift', 'Far'])

    Args:
        train: The data that the model was trained on.
        test: Normal data that the model has not seen. Results are reported on it.
        validation: More such data, for parameters and thresholds. None splits it off `test`.
        pixel_range: `(black, white)`, the pixel values that the model was trained on. Each is a
            number, or one for each channel. Image files and whole-numbered images are scaled to
            it; with None to [0, 1], and tuning then checks that the model agrees.
        ood: Further OOD classes by name. Each is some inputs, a file, a folder, or the name of a
            set. Images are resized to fit. Each is divided into a validation and a test part.
        held_out: Labels that the model was not trained on. Their rows form one more OOD class.
        image_shape: `(height, width, channels)`, if images come as flat rows.
        tabular: Whether rows that have the shape of images are something else, such as series.
        validation_split: The share of the test data that becomes a missing validation set.
        max_rows: The most rows to keep in each split. Each class keeps its share.
        seed: Decides the splits, and the noise of the generated OOD classes.
        white: The stored value of white in whole-numbered images.
        unscaled: Whether images of floats are to be scaled too, as resized ones must be.
        data_folder: The folder in which the names in `ood` are looked for.
        name: What messages and reports call the set.

    Attributes:
        kept_labels: With `held_out`, the labels that remain; else None.
    """

    def __init__(
        self,
        train: Any,
        test: Any,
        validation: Any = None,
        *,
        ood: Mapping[str, Any] | None = None,
        held_out: Collection[Any] = (),
        pixel_range: Any = None,
        image_shape: ImageShape | None = None,
        tabular: bool = False,
        validation_split: float = Dataset.validation_split,
        max_rows: int | None = None,
        white: int = 255,
        unscaled: bool = False,
        data_folder: PathLike | None = None,
        seed: int = Dataset.seed,
        name: str = "arrays",
    ) -> None:
        self.name, self.validation_split = name, validation_split
        self.seed = check_count("seed", seed, minimum=0)
        self.pixel_range, self.image_shape, self.tabular = pixel_range, image_shape, tabular
        self.white, self.unscaled, self.data_folder = white, unscaled, data_folder
        self.max_rows = max_rows if max_rows is None else check_count("max_rows", max_rows)
        self._sources = _by_name(ood)
        self._ood_splits: dict[str, dict[str, Split]] = {}

        splits = {"train": Split.read(train), "test": Split.read(test)}
        splits["val"] = splits["test"] if validation is None else Split.read(validation)
        if validation is None or have_same_inputs(splits["val"], splits["test"]):
            splits["val"], splits["test"] = self._divide(splits["test"], "ID")
        self.image_dims = None if tabular else image_shape_of(splits["test"].x, image_shape)
        self._check_one_scale(splits)
        if not self.image_dims and not tabular:
            self._check_table(splits["test"].x)
        self.scaling_assumed = pixel_range is None and self._needs_scaling(splits["test"].x)
        if self.scaling_assumed:
            self.pixel_range = (0, 1)
        elif (
            self.image_dims and pixel_range is not None and not self._needs_scaling(splits["val"].x)
        ):
            self._check_floats(self.as_images(splits["val"].x), name)
        self.kept_labels = self._hold_out(splits, list(held_out)) if len(held_out) else None
        self._splits = {key: self._prepare(split, key) for key, split in splits.items()}
        for taken in self._sources.keys() & {*self.get_generated_ood_names(), *self._ood_splits}:
            raise ValueError(f"There is an OOD class named {taken!r} already. Choose another name.")

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(self._splits[key]):,} {key}" for key in ("train", "val", "test"))
        return f"<ArrayDataset {self.name!r}: {sizes} rows, {len(self.ood_names())} OOD classes>"

    def get_ID_train(self) -> Split:
        return self._splits["train"]

    def get_ID_val(self) -> Split:
        return self._splits["val"]

    def get_ID_test(self) -> Split:
        return self._splits["test"]

    def get_all_subset_names(self) -> list[str]:
        return list(dict.fromkeys([*self._sources, *self._ood_splits]))

    def get_OOD_data_specific(self, name: str, usecase: str) -> Split:
        if name not in self._ood_splits:
            rows, white = self._read_ood(name, self._sources[name])
            self._ood_splits[name] = {
                key: Split(self._conform(self._limit_rows(part, name, key).x, name, white))
                for key, part in zip(("val", "test"), self._divide(rows, name), strict=True)
            }
        return self._ood_splits[name][usecase]

    def _check_one_scale(self, splits: dict[str, Split]) -> None:
        if self.image_dims and len({self._needs_scaling(split.x) for split in splits.values()}) > 1:
            found = ", ".join(f"{key} is {split.x.dtype}" for key, split in splits.items())
            raise ValueError(f"Expected pixels of one scale in all splits, but {found}.")

    def _check_table(self, x: Any) -> None:
        """Refuse what may be flattened pixels, which would reach the model unscaled."""
        if not isinstance(x, np.ndarray) or x.dtype.kind not in "iu" or not x.size:
            return
        like_pixels = x[0].size >= _FEWEST_PIXELS and x.min() >= 0 and x.max() == 255
        if like_pixels or self.pixel_range is not None:
            raise ValueError(
                f"{self.name} seems to hold pixels, but rows of shape {x.shape[1:]} are not "
                "(height, width, channels), so they would not be scaled. Give image_shape= "
                "(--image-shape 28 28 1), or say tabular=True (--tabular)."
            )

    def _needs_scaling(self, x: Any) -> bool:
        """Whether these are pixels of this data set that have yet to be scaled."""
        return bool(self.image_dims) and (self.unscaled or _is_eight_bit(x))

    def _hold_out(self, splits: dict[str, Split], labels: list[Any]) -> np.ndarray:
        """Move these labels' rows out of `splits`, and return the labels that remain."""
        known = np.unique(splits["test"].y) if splits["test"].y is not None else np.array([])
        if not np.isin(labels, known).all() or np.isin(known, labels).all():
            raise ValueError(f"Expected to hold out some of the labels {known}, got {labels}.")
        self._ood_splits[HELD_OUT] = {}
        for key, split in splits.items():
            unseen = np.isin(split.y, labels)
            splits[key] = split.take(~unseen)
            if key != "train":
                self._ood_splits[HELD_OUT][key] = Split(self._prepare(split.take(unseen), key).x)
        return np.setdiff1d(known, labels)

    def _limit_rows(self, split: Split, *purpose: str) -> Split:
        if self.max_rows is None or len(split) <= self.max_rows:
            return split
        return split.divide(self.max_rows / len(split), seed_for(self.seed, *purpose))[0]

    def _prepare(self, split: Split, key: str) -> Split:
        """A normal split as the model gets it: cut to `max_rows`, and with its pixels scaled."""
        split = self._limit_rows(split, key)
        if not len(split):
            raise ValueError(f"Expected rows in the {key} split of {self.name}, but it is empty.")
        if not self._needs_scaling(split.x):
            return split
        unit = self.as_images(split.x) / np.float32(self.white)
        scaled = self.pixel_scale.from_unit(unit.astype("float32", copy=False))
        return Split(scaled.reshape(split.x.shape), split.y)

    def _read_ood(self, name: str, source: Any) -> tuple[Split, int | None]:
        """The rows, and their value of white if they are pixels that have yet to be scaled."""
        white, arrays = white_level(source), None
        if isinstance(source, str | os.PathLike):
            arrays = read_splits(source, self.data_folder, self.image_dims, test_only=True)
            source = next(arrays[key] for key in ("x_test", "x_val", "x_train") if key in arrays)
        split = Split(Split.read(source).x)
        if len(split) < 2:
            raise ValueError(f"{name} needs rows for validation and for test, got {len(split)}.")
        needs_scaling = self.image_dims and (isinstance(arrays, Pixels) or _is_eight_bit(split.x))
        return split, white if needs_scaling else None

    def _conform(self, x: Any, name: str, white: int | None) -> Any:
        """Give an OOD class's images this data set's size, channels and scale."""
        if not self.image_dims:
            return x
        row = self.held_back("val").x.shape[1:]
        shape = self.image_dims if x.shape[1:] in (row, (np.prod(row),)) else image_shape_of(x)
        if shape is None:
            raise ValueError(f"Expected images in {name}, got rows of shape {x.shape[1:]}.")
        images = x.reshape(len(x), *shape)
        if (shape, x.dtype) != (self.image_dims, "float32"):
            chunks = (images[rows].astype("float32") for rows in trees.slices_within(x, 2**20))
            images = trees.join_rows((resize(chunk, self.image_dims) for chunk in chunks), len(x))
        if white is not None:
            images = self.pixel_scale.from_unit(images / white)
        else:  # floats may stray from the range, but not be on another scale altogether
            black, span = self.pixel_scale.black, self.pixel_scale.white - self.pixel_scale.black
            far_out = np.max(np.abs(np.array(extremes(images)) - black) / span) > 4
            if far_out or (span.min() > 10 and 0 <= np.nanmin(x) < np.nanmax(x) <= 1):
                self._check_floats(images, name)
        return images.reshape(len(x), *row)

    def _check_floats(self, images: np.ndarray, name: str) -> None:
        """Refuse images of floats that are plainly on another scale than `pixel_range`."""
        black, white = self.pixel_scale
        low, high = np.nanmin(images), np.nanmax(images)
        slack = float(np.max(white - black)) / 10
        if low < black.min() - slack or high > white.max() + slack or high - low < slack:
            raise ValueError(
                f"{name} holds floats from {low:.4g} to {high:.4g}, but the pixel range is "
                f"{self.pixel_scale}. Floats reach the model as they are: scale them yourself, or "
                "store them as uint8 to have them scaled."
            )
