"""A `Dataset` from arrays, from files or by name."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from uncertainty_suite.compat.names import FOREIGN_CLASSES
from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.files import PathLike
from uncertainty_suite.core.registry import plain_name
from uncertainty_suite.data.datasets import Adopted, Dataset, Split, seed_for
from uncertainty_suite.data.files import read_splits, stored_files, white_level
from uncertainty_suite.data.image_folders import Pixels
from uncertainty_suite.data.images import ImageShape, extremes, image_shape_of, resize
from uncertainty_suite.data.notes import note

HELD_OUT = "UnseenObject/HeldOut"
_FEWEST_PIXELS = 64


def load_dataset(
    source: Any,
    data_folder: PathLike | None = None,
    read_as: ImageShape | None = None,
    **options: Any,
) -> Dataset:
    """Open a file, folder or name (see `read_splits`), a dict with `x_train` and so on, or the
    two pairs that `keras.datasets` gives.

    `read_as` is the `(height, width, channels)` that image files are resized to; by default the
    first one's. `options` are those of `ArrayDataset`. A `Dataset` is returned as it is, and
    any other object with its methods is made one.

    >>> data = load_dataset("digits", held_out=[9])
    >>> len(data.get_ID_val()), data.ood_names()[-2:]
    (403, ['Perturbation/Light', 'UnseenObject/HeldOut'])
    """
    if hasattr(source, "get_ID_train"):
        if isinstance(source, type):
            raise TypeError(f"Expected a data set, got its class. Pass {source.__name__}().")
        if options:
            raise TypeError(f"A Dataset takes no further options, got {', '.join(options)}.")
        return source if isinstance(source, Dataset) else Adopted(source)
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

    Floats reach the model as they are. Whole-numbered images are scaled to `pixel_range`. If that
    is None, they are scaled to [0, 1], and tuning first checks that the model agrees.

    Args:
        ood: Further OOD classes by name: inputs, or a file, folder or name as for `read_splits`.
            Images are resized to fit. Each is divided into a validation and a test part.
        held_out: Labels that the model was not trained on. Their rows form one more OOD class.
        max_rows: The most rows to keep in each split, drawn by class.
        white: The stored value of white in whole-numbered images.
        unscaled: Whether images of floats are to be scaled too, as resized ones must be.

    The other arguments are the attributes of `Dataset`.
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
        self._foreign: dict[str, dict[str, Split]] = {}

        splits = {"train": Split.read(train), "test": Split.read(test)}
        splits["val"] = splits["test"] if validation is None else Split.read(validation)
        if validation is None or splits["val"].has_inputs_of(splits["test"]):
            splits["val"], splits["test"] = self._divide(splits["test"], "ID")
        self.image_dims = None if tabular else image_shape_of(splits["test"].x, image_shape)
        self._kinds_agree(splits)
        if not self.image_dims and not tabular:
            self._check_table(splits["test"].x)
        self.scaling_assumed = pixel_range is None and self._is_stored(splits["test"].x)
        if self.scaling_assumed:
            self.pixel_range = (0, 1)
        elif self.image_dims and pixel_range is not None and not self._is_stored(splits["val"].x):
            self._check_floats(self.as_images(splits["val"].x), name)
        self.kept_labels = self._hold_out(splits, list(held_out)) if len(held_out) else None
        self._splits = {key: self._prepare(split, key) for key, split in splits.items()}
        for taken in self._sources.keys() & {*self.get_generated_ood_names(), *self._foreign}:
            raise ValueError(f"There is an OOD class named {taken!r} already. Choose another name.")

    def get_ID_train(self) -> Split:
        return self._splits["train"]

    def get_ID_val(self) -> Split:
        return self._splits["val"]

    def get_ID_test(self) -> Split:
        return self._splits["test"]

    def get_all_subset_names(self) -> list[str]:
        return list(dict.fromkeys([*self._sources, *self._foreign]))

    def get_OOD_data_specific(self, name: str, usecase: str) -> Split:
        if name not in self._foreign:
            rows, white = self._read_foreign(name, self._sources[name])
            self._foreign[name] = {
                key: Split(self._fit(self._thin(part, name, key).x, name, white))
                for key, part in zip(("val", "test"), self._divide(rows, name), strict=True)
            }
        return self._foreign[name][usecase]

    def _kinds_agree(self, splits: dict[str, Split]) -> None:
        if self.image_dims and len({self._is_stored(split.x) for split in splits.values()}) > 1:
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

    def _is_stored(self, x: Any) -> bool:
        """Whether these are pixels of this data set that have yet to be scaled."""
        return bool(self.image_dims) and (self.unscaled or _is_eight_bit(x))

    def _hold_out(self, splits: dict[str, Split], labels: list[Any]) -> np.ndarray:
        """Move these labels' rows out of `splits`, and return the labels that remain."""
        known = np.unique(splits["test"].y) if splits["test"].y is not None else np.array([])
        if not np.isin(labels, known).all() or np.isin(known, labels).all():
            raise ValueError(f"Expected to hold out some of the labels {known}, got {labels}.")
        self._foreign[HELD_OUT] = {}
        for key, split in splits.items():
            unseen = np.isin(split.y, labels)  # type: ignore[arg-type]
            splits[key] = split.take(~unseen)
            if key != "train":
                self._foreign[HELD_OUT][key] = Split(self._prepare(split.take(unseen), key).x)
        return np.setdiff1d(known, labels)

    def _thin(self, split: Split, *purpose: str) -> Split:
        if self.max_rows is None or len(split) <= self.max_rows:
            return split
        return split.divide(self.max_rows / len(split), seed_for(self.seed, *purpose))[0]

    def _prepare(self, split: Split, key: str) -> Split:
        split = self._thin(split, key)
        if not len(split):
            raise ValueError(f"Expected rows in the {key} split of {self.name}, but it is empty.")
        if not self._is_stored(split.x):
            return split
        unit = self.as_images(split.x) / np.float32(self.white)
        scaled = self.pixel_scale.from_unit(unit.astype("float32", copy=False))
        return Split(scaled.reshape(split.x.shape), split.y)

    def _read_foreign(self, name: str, source: Any) -> tuple[Split, int | None]:
        """The rows, and their value of white if they are pixels that have yet to be scaled."""
        white, arrays = white_level(source), None
        if isinstance(source, str | os.PathLike):
            arrays = read_splits(source, self.data_folder, self.image_dims, test_only=True)
            source = next(arrays[key] for key in ("x_test", "x_val", "x_train") if key in arrays)
        split = Split(Split.read(source).x)
        if len(split) < 2:
            raise ValueError(f"{name} needs rows for validation and for test, got {len(split)}.")
        is_stored = self.image_dims and (isinstance(arrays, Pixels) or _is_eight_bit(split.x))
        return split, white if is_stored else None

    def _fit(self, x: Any, name: str, white: int | None) -> Any:
        """Give foreign images this data set's size, channels and scale."""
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
        black, white = self.pixel_scale
        low, high = np.nanmin(images), np.nanmax(images)
        slack = float(np.max(white - black)) / 10
        if low < black.min() - slack or high > white.max() + slack or high - low < slack:
            raise ValueError(
                f"{name} holds floats from {low:.4g} to {high:.4g}, but the pixel range is "
                f"{self.pixel_scale}. Floats reach the model as they are: scale them yourself, or "
                "store them as uint8 to have them scaled."
            )
