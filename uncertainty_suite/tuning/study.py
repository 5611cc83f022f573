"""A model with a data set, on each part of which it runs only once."""

import hashlib
import logging
import math
import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from uncertainty_suite import features
from uncertainty_suite.core.display import as_html, as_text, describe
from uncertainty_suite.core.progress import bars_labelled
from uncertainty_suite.core.registry import spelling
from uncertainty_suite.data.datasets import Split
from uncertainty_suite.data.loading import load_dataset
from uncertainty_suite.features import Extractor
from uncertainty_suite.monitors import Monitor, prefetch
from uncertainty_suite.tuning import inputs

FGSM = "WrongPrediction/FGSM"

Part = tuple[str, str | None]  # "train", "val" or "test", and an OOD class or None

_MOST_VALUES_OF_OWN_ARRAYS = 2**26  # a bound, since an objective may make new ones at every call
_PART_NAMES = {"train": "training", "val": "validation", "test": "test"}

_log = logging.getLogger(__name__)


class Study:
    """A model with a data set, which keeps what the model computes on each part of the data.

    Pass it in place of `data` to several calls of `tune`, `pareto` and `benchmark.run`, and they
    share those passes. You need none of its methods, which are for those three. Only
    `benchmark.run` frees any memory: it drops each OOD class once that is scored.

    Args:
        model: A trained Keras model.
        data: A `Dataset`, or whatever `load_dataset` opens.
        from_logits, handles_nan: As for a monitor. Monitors that were not told get these.

    Attributes:
        from_logits: The argument, or else what the loss or the labels say of linear outputs.
        classes: The model's number of classes, or None if it is no classifier.

    Raises:
        ValueError: If images have no stated pixel range, and 0 to 1 does not suit the model.
    """

    def __init__(
        self, model: Any, data: Any, *, from_logits: bool | None = None, handles_nan: bool = False
    ) -> None:
        self.model, self.data = model, load_dataset(data, read_as=inputs.image_shape(model))
        self._given: dict[Part, Any] = {}
        self._activations: dict[Part, features.Activations] = {}
        self._of_own_arrays: dict[Any, features.Activations] = {}
        self._watchers: list[Monitor] = []
        self._every_layer = False
        network = inputs.opened_on(Extractor.of(model, from_logits, handles_nan), self.data)
        self._network = network
        self.from_logits, self.handles_nan = network.from_logits, handles_nan
        self.classes = network.classes if network.is_keras and network.classes > 1 else None
        if self.data.scaling_assumed:
            inputs.check_scaling(network, self.data, self.split("val"))
            note = f"The model gets {self.data.describe_inputs()}. State it with pixel_range=."
            warnings.warn(note, inputs.AssumedScaling, stacklevel=2)

    @classmethod
    def of(
        cls, model: Any, data: Any, from_logits: bool | None = None, handles_nan: bool = False
    ) -> "Study":
        """Make a study, unless `data` is one already.

        Args:
            model, data, from_logits, handles_nan: As in the constructor.

        Returns:
            The study.

        Raises:
            ValueError: If `data` is a study that was made with other arguments.
        """
        if not isinstance(data, Study):
            return cls(model, data, from_logits=from_logits, handles_nan=handles_nan)
        if from_logits not in (None, data.from_logits) or handles_nan > data.handles_nan:
            raise ValueError(
                f"Expected a Study with from_logits={from_logits} and handles_nan={handles_nan}, "
                f"got {data.from_logits} and {data.handles_nan}. Pass them to the Study too."
            )
        return data

    @cached_property
    def ood_names(self) -> list[str]:
        """The data set's OOD classes and, for a classifier of labelled images, FGSM."""
        attack = self.classes and self.data.image_dims and self.split("val").y is not None
        return list(dict.fromkeys(self.data.ood_names() + [FGSM] * bool(attack)))

    def resolve(self, names: Iterable[str] | None) -> list[str]:
        """Look up OOD classes, whatever their letter case.

        Args:
            names: The classes, or None for all.

        Returns:
            Their names as the data set spells them, each once.
        """
        if names is None:
            return self.ood_names
        names = [names] if isinstance(names, str) else names
        return list(dict.fromkeys(map(self._proper_name, names)))

    def given(self, usecase: str, name: str | None = None) -> object:
        """One part, as the data set returns it. The data set is asked only once.

        Args:
            usecase: "train", "val" or "test".
            name: An OOD class, or None for the normal inputs.

        Returns:
            Arrays or a stream.
        """
        part = (usecase, name and self._proper_name(name))
        if part not in self._given:
            self._given[part] = self._fetch(*part)
        return self._given[part]

    def activations_of(self, x: Any) -> features.Activations | None:
        """Find the cache for inputs that an objective wants scored.

        Args:
            x: A part of the data set, or an array of the objective's own, which is found by hash.

        Returns:
            The cache; None for other inputs, which are not cached.
        """
        if x is self.data.held_back("val"):
            return self.activations("val")
        for part, given in self._given.items():
            inner = given[0] if isinstance(given, tuple) else getattr(given, "x", given)
            if x is given or x is inner:
                return self.activations(*part)
        if not isinstance(x, np.ndarray) or x.dtype.kind not in "biuf":
            return None
        key = x.shape, x.dtype, hashlib.sha256(np.ascontiguousarray(x).data).digest()
        if key not in self._of_own_arrays:
            if (
                sum(math.prod(shape) for shape, *_ in self._of_own_arrays)
                > _MOST_VALUES_OF_OWN_ARRAYS
            ):
                self._of_own_arrays.clear()
            self._of_own_arrays[key] = features.Activations(
                self._network, inputs.shaped_for(self.model, x.copy())
            )
        return self._of_own_arrays[key]

    def split(self, usecase: str, name: str | None = None) -> Split:
        """One part in memory, in the model's shape and with the model's class numbers.

        Args:
            usecase, name: As for `given`.

        Returns:
            The inputs and, for normal ones, their labels.

        Raises:
            ValueError: If the part is empty.
        """
        if name is None and usecase != "train":
            split = self.data.held_back(usecase)
        else:
            split = Split.read(self.given(usecase, name))
        if not len(split):
            raise ValueError(f"Expected inputs in the {usecase} part of {name or 'ID'}, got none.")
        labels = None if name else inputs.class_numbers(split.y, self.classes, self.data)
        return Split(inputs.shaped_for(self.model, split.x), labels)

    def activations(self, usecase: str, name: str | None = None) -> features.Activations:
        """The cache of one part. Its first pass computes all that the watched monitors read.

        Args:
            usecase, name: As for `given`.

        Returns:
            The same cache at every call.
        """
        part = (usecase, name and self._proper_name(name))
        if part not in self._activations:
            _log.debug("Reading the %s part of %s", usecase, name or "ID")
            if usecase == "train" and not inputs.in_memory(self.given("train")):
                cache = features.Activations(self._network, self.given("train"))
            else:
                split = self.split(*part)
                cache = features.Activations(self._network, split.x, split.y)
            self._activations[part] = cache
            self._prefetch(part)
        return self._activations[part]

    def release(self, usecase: str, name: str) -> None:
        """Free the memory of one part.

        Args:
            usecase, name: As for `given`.
        """
        self._given.pop((usecase, name), None)
        self._activations.pop((usecase, name), None)

    def watch(self, watchers: Iterable[Monitor], every_layer: bool = False) -> None:
        """Say which monitors will be used, so that one pass can compute what all of them read.

        Args:
            watchers: The monitors.
            every_layer: Also compute every hidden layer, for a search over layers.
        """
        self._watchers += [monitor for monitor in watchers if monitor not in self._watchers]
        for monitor in self._watchers:
            if not (monitor.needs_fit and monitor.is_fitted):
                self._inform(monitor)
        self._every_layer |= every_layer
        for part in self._activations:
            self._prefetch(part)

    def unwatch_all_but(self, watchers: Iterable[Monitor]) -> None:
        """End a search, so that later passes compute no more than is needed.

        Args:
            watchers: The monitors that will still be used.
        """
        self._watchers, self._every_layer = list(watchers), False

    def fit(self, monitor: Monitor) -> None:
        """Fit a monitor on the training part, or on the validation part if it asks for that.

        Args:
            monitor: Its `data` becomes the data set.
        """
        monitor.data = self.data
        self._inform(monitor)
        if monitor.needs_fit:
            monitor.fit(self.activations("val" if monitor.fits_on_validation else "train"))

    def check_threshold(self, monitor: Monitor, threshold: float) -> None:
        """Check a user's threshold, whose sign is easy to get wrong when coming from Monitizer.

        Args:
            monitor, threshold: A fitted monitor, and the threshold that is meant for it.

        Raises:
            ValueError: If it lies outside the scores of the normal validation inputs.
        """
        scores = monitor.get_scores(self.activations("val"))
        low, high = scores.min(), scores.max(where=np.isfinite(scores), initial=-np.inf)
        if not low <= threshold <= high:
            hint = f"try {-threshold:g}" if low <= -threshold <= high else "give no threshold"
            raise ValueError(
                f"The threshold {threshold:g} lies outside the validation scores of "
                f"{monitor.name}, which run from {low:.6g} to {high:.6g}. Here a higher score is "
                f"more suspicious, the other way round from Monitizer: {hint}."
            )

    def __repr__(self) -> str:
        return as_text(*self._summary())

    def _repr_html_(self) -> str:
        return as_html(*self._summary())

    def _summary(self) -> tuple[pd.DataFrame, list[str]]:
        """For each class and part, how often the model has run on it; and what is studied."""
        names = [None, *self.ood_names]
        passes = {part: cache.passes for part, cache in self._activations.items()}
        columns = {
            f"passes over {label} data": [passes.get((usecase, name), 0) for name in names]
            for usecase, label in _PART_NAMES.items()
        }
        subject = f"{describe(self.model)} on {self.data.name or type(self.data).__name__}"
        table = pd.DataFrame(columns, ["ID", *self.ood_names])
        return table, [f"Study of {subject}. Inputs: {self.data.describe_inputs()}"]

    def _inform(self, monitor: Monitor) -> None:
        if monitor.model is self.model:
            monitor.assume(self.from_logits, self.handles_nan)

    def _prefetch(self, part: Part) -> None:
        cache = self._activations[part]
        usecase, name = part
        training = usecase == "train"
        readers = [m for m in self._watchers if not (training and m.fits_on_validation)]
        with bars_labelled(f"Running the model on {name or 'normal'} {_PART_NAMES[usecase]} data"):
            if self._every_layer:
                cache.load(features.Layers("all"))
            prefetch(readers, cache, training=training)

    def _proper_name(self, name: str) -> str:
        if name in self.ood_names:
            return name
        tight = "/".join(word.strip() for word in str(name).split("/"))
        return spelling(tight, self.ood_names, "OOD class")

    def _fetch(self, usecase: str, name: str | None) -> Any:
        if name == FGSM and name not in self.data.ood_names():
            normal, cache = self.split(usecase), self.activations(usecase)
            return Split(inputs.fgsm(self._network, self.data, normal, cache))
        if name is not None:
            return (self.data.get_OOD_val if usecase == "val" else self.data.get_OOD_test)(name)
        if usecase == "train":
            return self.data.get_ID_train()
        own = usecase == "val" and self.data.has_validation
        return self.data.get_ID_val() if own else self.data.held_back(usecase)
