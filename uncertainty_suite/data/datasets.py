"""A data set for tuning and benchmarks: in-distribution splits, and OOD classes by name."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.core.checks import check_fraction
from uncertainty_suite.core.registry import lookup, spelling
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data.corruptions import IMAGE_CLASSES, TABLE_CLASSES
from uncertainty_suite.data.images import ImageShape, PixelRange, image_shape_of
from uncertainty_suite.data.source import Source
from uncertainty_suite.metrics.inputs import class_numbers

_BATCH_ROWS = 256
_CHUNK_ELEMENTS = 2**18  # corrupting this many at a time keeps the temporaries in the cache


class Split:
    """Inputs `x` with their labels `y`, which may be None. Its length is the number of inputs.

    It yields batches `(x, y)`, as a data loader does, so monitors take it in place of `x`.

    Args:
        x: An array with one row for each input; or a list or dict of them, for several inputs.
        y: Class numbers, one-hot rows (which become numbers), or targets.
    """

    def __init__(self, x: Tree, y: Any = None) -> None:
        self.x = x
        self.y: np.ndarray | Any = None if y is None else class_numbers(y)
        if self.y is not None and len(self.y) != len(self):
            raise ValueError(f"Expected a label for each of {len(self)} inputs, got {len(self.y)}.")

    @classmethod
    def read(cls, data: Any) -> "Split":
        """Read data into memory.

        Args:
            data: A pair `(x, y)`, or any Keras input, together with the labels that it yields.

        Returns:
            Its inputs and labels. A `Split` is returned as it is.

        Raises:
            ValueError: If a stream is empty, or the labels are not as many as the inputs.
        """
        if isinstance(data, Split):
            return data
        x, y = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
        source = Source(x)
        batches = list(source.labelled(source.rows or _BATCH_ROWS))
        if not batches:
            raise ValueError("Expected inputs, got an empty stream. A generator is read only once.")
        x, labels = batches[0] if len(batches) == 1 else trees.join_rows(batches)
        return cls(x, labels if y is None else y)

    def __len__(self) -> int:
        return trees.count_rows(self.x)

    def __repr__(self) -> str:
        return f"Split({len(self)} {'unlabelled' if self.y is None else 'labelled'} inputs)"

    def __iter__(self) -> Iterator[tuple[Tree, Any]]:
        for rows in trees.row_slices(len(self), _BATCH_ROWS):
            yield trees.take_rows((self.x, self.y), rows)

    def take(self, rows: np.ndarray) -> "Split":
        """Select some rows.

        Args:
            rows: Their indices, or a mask that is True for them.

        Returns:
            A split of those rows.
        """
        return Split(trees.take_rows(self.x, rows), None if self.y is None else self.y[rows])

    def divide(self, share: float, seed: Any) -> tuple["Split", "Split"]:
        """Divide the rows at random, so that each class is divided in the same proportion.

        Args:
            share: The share of the rows that goes to the first part.
            seed: Anything that `numpy.random.default_rng` takes.

        Returns:
            The two parts, each in the order of this split.
        """
        order = np.random.default_rng(seed).permutation(len(self))
        if self.y is not None and self.y.ndim == 1:
            order = order[np.argsort(self.y[order], kind="stable")]
        drawn = np.zeros(len(self), bool)
        drawn[order] = np.diff(np.floor(np.arange(len(self) + 1) * share + 0.5)) > 0
        return self.take(drawn), self.take(~drawn)


SplitLike = Split | Any
"""What a data set's methods return. Ours give a `Split`; yours may give a pair or a Keras input."""


def have_same_inputs(first: Split, second: Split) -> bool:
    """Whether the two hold the same inputs, in the same order."""
    return all(
        np.array_equal(own[rows], theirs[rows], own.dtype.kind == theirs.dtype.kind == "f")
        for rows in (slice(1), slice(None))  # the first row usually settles it
        for own, theirs in zip(trees.leaves(first.x), trees.leaves(second.x), strict=False)
    )


def seed_for(seed: int, *names: str) -> list[int]:
    """A seed of its own for each purpose, so that no result depends on the order of calls."""
    return [seed, *(zlib.crc32(name.encode()) for name in names)]


class Dataset(ABC):
    """The base of a data set of your own. Only `get_ID_train` and `get_ID_test` are required.

    A data set has normal (in-distribution, ID) rows for training, validation and test, and classes
    of out-of-distribution (OOD) rows by name. The methods' names are Monitizer's.

    Each method returns inputs as the model takes them: a pair `(x, y)`, a `Split`, or any Keras
    input. The base adds the generated OOD classes, and a validation set if there is none.

    Attributes:
        validation_split: The share of the test data that becomes a missing validation set.
        pixel_range: What black and white are to the model. None reads them off the data.
        image_shape: `(height, width, channels)`, if images come as flat rows.
        tabular: Whether rows that have the shape of images are something else, such as series.
        seed: Decides the validation split and the noise.
        name: What messages and reports call the set.
    """

    validation_split: float = 0.5
    pixel_range: Any = None
    image_shape: ImageShape | None = None
    tabular: bool = False
    seed: int = 42
    name: str = ""
    scaling_assumed = False  # True if pixels were scaled to [0, 1] for want of a `pixel_range`

    @abstractmethod
    def get_ID_train(self) -> SplitLike:
        """The data that the model was trained on, with labels. Monitors are fitted to it."""

    @abstractmethod
    def get_ID_test(self) -> SplitLike:
        """Normal data that the model has not seen. Results are reported on it."""

    def get_ID_val(self) -> SplitLike:
        """Normal data that the model has not seen, for parameters and thresholds."""
        return self._halves[0]

    def get_all_subset_names(self) -> list[str]:
        """The names that `get_OOD_data_specific` knows. Generated classes may be among them."""
        return []

    def get_OOD_data_specific(self, name: str, usecase: str) -> SplitLike:
        """A part of one of this data set's own OOD classes. A subclass that has some writes it.

        Args:
            name: One of `get_all_subset_names()`.
            usecase: `"val"` for the part to tune on, or `"test"` for the part to report on.

        Returns:
            The inputs, which need no labels.

        Raises:
            ValueError: If the subclass lists classes but lacks this method.
        """
        raise ValueError(
            f"{type(self).__name__} lists {name!r} but has no get_OOD_data_specific(name, usecase)."
        )

    def get_generated_ood_names(self) -> list[str]:
        """The classes made from this data: seven for images, two for other numbers."""
        x = self.held_back("val").x
        if not isinstance(x, np.ndarray) or x.dtype.kind not in "iuf":
            return []
        return list(IMAGE_CLASSES if self.image_dims else TABLE_CLASSES)

    def get_OOD_val(self, name: str) -> SplitLike:
        """The part of an OOD class to tune on.

        Args:
            name: One of `ood_names()`, in any letter case.

        Returns:
            Its inputs. A generated class is made from the validation rows, and has their labels.
        """
        return self._ood(name, "val")

    def get_OOD_test(self, name: str) -> SplitLike:
        """The part of an OOD class to report on.

        Args:
            name: One of `ood_names()`, in any letter case.

        Returns:
            Its inputs. A generated class is made from the test rows, and has their labels.
        """
        return self._ood(name, "test")

    def ood_names(self) -> list[str]:
        """Every OOD class, the generated ones first."""
        return list(dict.fromkeys([*self.get_generated_ood_names(), *self.get_all_subset_names()]))

    def held_back(self, usecase: str) -> Split:
        """The normal rows that the model has not seen, in memory.

        Args:
            usecase: `"val"` or `"test"`.

        Returns:
            Those rows. Unlike with `get_ID_test`, the test rows never include the validation rows.
        """
        return self._held_back[lookup(usecase, {"val": 0, "test": 1}, "use case")]

    @cached_property
    def image_dims(self) -> ImageShape | None:
        """The `(height, width, channels)` of the inputs, if they are images."""
        return None if self.tabular else image_shape_of(self.held_back("val").x, self.image_shape)

    @cached_property
    def pixel_scale(self) -> PixelRange:
        """What black and white are to the model."""
        if self.pixel_range is not None:
            return PixelRange.of(self.pixel_range)
        return PixelRange.measure(self.as_images(self.held_back("val").x))

    def as_images(self, x: np.ndarray) -> np.ndarray:
        """Give rows the shape of images, even if this data set holds them flat.

        Args:
            x: Some inputs of this data set.

        Returns:
            The same values, as `(count, height, width, channels)`.
        """
        return x.reshape(len(x), *(self.image_dims or ()))

    def describe_inputs(self) -> str:
        """What reaches the model, in words."""
        if not self.image_dims:
            return "not images, and passed on as the data holds them"
        origin = "as the data holds them" if self.pixel_range is None else "as stated"
        if self.scaling_assumed:
            origin = "since no range was stated and no other usual one fits it clearly better"
        return f"pixels from {self.pixel_scale}, {origin}"

    @property
    def has_validation(self) -> bool:
        """Whether `get_ID_val` gives rows of its own, so that the test data stays whole."""
        return self._held_back is not vars(self).get("_halves")

    @cached_property
    def _halves(self) -> tuple[Split, Split]:
        """The test data, divided into validation and test rows."""
        return self._divide(Split.read(self.get_ID_test()), "ID")

    @cached_property
    def _held_back(self) -> tuple[Split, Split]:
        """The validation and test rows. They are `_halves`, unless the subclass has both."""
        given = self.get_ID_val()
        if given is None or given is vars(self).get("_halves", [None])[0]:
            return self._halves
        validation, test = Split.read(given), Split.read(self.get_ID_test())
        if have_same_inputs(validation, test):
            self._halves = self._divide(test, "ID")
            return self._halves
        return validation, test

    def _divide(self, split: Split, name: str) -> tuple[Split, Split]:
        share = check_fraction("validation_split", self.validation_split)
        return split.divide(share, seed_for(self.seed, name))

    def _ood(self, name: str, usecase: str) -> SplitLike:
        name = spelling(name, self.ood_names(), "OOD class")
        if name not in self.get_generated_ood_names():
            return self.get_OOD_data_specific(name, usecase)
        normal = self.held_back(usecase)
        rng = np.random.default_rng(seed_for(self.seed, name, usecase))
        if not self.image_dims:
            return Split(self._disturb(name, normal.x, rng), normal.y)
        result = np.empty(normal.x.shape, "float32")
        for rows in trees.slices_within(normal.x, _CHUNK_ELEMENTS):
            unit = self.pixel_scale.to_unit(self.as_images(normal.x[rows]))
            corrupted = self.pixel_scale.from_unit(IMAGE_CLASSES[name](unit, seed=rng))
            result[rows] = corrupted.reshape(result[rows].shape)
        return Split(result, normal.y)

    def _disturb(self, name: str, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        reference = np.ma.masked_invalid(self.held_back("val").x)
        spread = reference.std(axis=0, dtype="float64").filled(0)
        result = TABLE_CLASSES[name](x, spread, seed=rng)
        if x.dtype.kind != "f":  # these may be categories or tokens, which have to stay valid
            result = result.round().clip(reference.min(axis=0), reference.max(axis=0))
        return np.asarray(result, x.dtype)


class Adopted(Dataset):
    """Wraps an object that has a data set's methods, but does not inherit from `Dataset`."""

    def __init__(self, own: Any) -> None:
        self.name = type(own).__name__
        vars(self).update({key: getattr(own, key) for key in dir(own) if not key.startswith("_")})

    def get_ID_train(self) -> SplitLike:
        raise TypeError(f"Expected {self.name} to have get_ID_train() and get_ID_test().")

    get_ID_test = get_ID_train
