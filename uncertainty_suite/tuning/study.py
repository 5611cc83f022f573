"""A model with a data set, its activations computed once, and what an objective sees of them."""

import hashlib
import logging
import math
import warnings
from collections.abc import Iterable, MutableMapping
from functools import cached_property
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from uncertainty_suite import features
from uncertainty_suite.core.registry import spelling
from uncertainty_suite.data.datasets import Split
from uncertainty_suite.data.loading import load_dataset
from uncertainty_suite.features import Activations
from uncertainty_suite.features.extractor import Extractor
from uncertainty_suite.monitors import Monitor
from uncertainty_suite.monitors.scoring import prefetch
from uncertainty_suite.tuning import inputs

FGSM = "WrongPrediction/FGSM"

Part = tuple[str, str | None]  # "train", "val" or "test", and an OOD class or None

_MADE_VALUES = 2**26  # an objective may make new arrays at every call

_log = logging.getLogger(__name__)


class Study:
    """Pass one in place of the data set to several calls, and the network runs once for them all.

    Only `benchmark.run` frees anything: each OOD class, once it is scored.

    Args:
        data: A `Dataset`, or whatever `load_dataset` opens.
        from_logits, handles_nan: As for a monitor, and handed to those that do not say themselves.

    Attributes:
        from_logits: The argument, or else what the loss or the labels say of linear outputs.
    """

    def __init__(
        self, model: Any, data: Any, *, from_logits: bool | None = None, handles_nan: bool = False
    ) -> None:
        self.model, self.data = model, load_dataset(data, read_as=inputs.image_shape(model))
        self._given: dict[Part, Any] = {}
        self._activations: dict[Part, features.Activations] = {}
        self._made: dict[Any, features.Activations] = {}
        self._watchers: list[Monitor] = []
        self._every_layer = False
        network = inputs.shown(Extractor.of(model, from_logits, handles_nan), self.data)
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
        """`data` itself if it is a study, which must then have been told the same."""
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
        """These OOD classes as the data set spells them, or all of them."""
        if names is None:
            return self.ood_names
        names = [names] if isinstance(names, str) else names
        return list(dict.fromkeys(map(self._spelt, names)))

    def given(self, usecase: str, name: str | None = None) -> Any:
        """What the data set returns for a part, asked only once."""
        part = (usecase, name and self._spelt(name))
        if part not in self._given:
            self._given[part] = self._fetch(*part)
        return self._given[part]

    def activations_of(self, x: Any) -> features.Activations | None:
        """The cache of what an objective scores: a part, or an array that it made, by content."""
        if x is self.data.held_back("val"):
            return self.activations("val")
        for part, given in self._given.items():
            inner = given[0] if isinstance(given, tuple) else getattr(given, "x", given)
            if x is given or x is inner:
                return self.activations(*part)
        if not isinstance(x, np.ndarray) or x.dtype.kind not in "biuf":
            return None
        key = x.shape, x.dtype, hashlib.sha256(np.ascontiguousarray(x).data).digest()
        if key not in self._made:
            if sum(math.prod(shape) for shape, *_ in self._made) > _MADE_VALUES:
                self._made.clear()
            self._made[key] = features.Activations(
                self._network, inputs.shaped_for(self.model, x.copy())
            )
        return self._made[key]

    def split(self, usecase: str, name: str | None = None) -> Split:
        """A part in memory, in the model's shape and with the model's class numbers."""
        if name is None and usecase != "train":
            split = self.data.held_back(usecase)
        else:
            split = Split.read(self.given(usecase, name))
        if not len(split):
            raise ValueError(f"Expected inputs in the {usecase} part of {name or 'ID'}, got none.")
        labels = None if name else inputs.class_numbers(split.y, self.classes, self.data)
        return Split(inputs.shaped_for(self.model, split.x), labels)

    def activations(self, usecase: str, name: str | None = None) -> features.Activations:
        """The cache of a part. Its first pass holds all that the watched monitors read."""
        part = (usecase, name and self._spelt(name))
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
        """Free the memory of an OOD class."""
        self._given.pop((usecase, name), None)
        self._activations.pop((usecase, name), None)

    def watch(self, watchers: Iterable[Monitor], every_layer: bool = False) -> None:
        """Announce monitors, or a search over layers, before the first pass."""
        self._watchers += [monitor for monitor in watchers if monitor not in self._watchers]
        for monitor in self._watchers:
            if not (monitor.needs_fit and monitor.is_fitted):
                self._inform(monitor)
        self._every_layer |= every_layer
        for part in self._activations:
            self._prefetch(part)

    def unwatch_all_but(self, watchers: Iterable[Monitor]) -> None:
        """End the search: later passes hold only what these monitors read now."""
        self._watchers, self._every_layer = list(watchers), False

    def fit(self, monitor: Monitor) -> None:
        """Fit a monitor to the split that it asks for, and give it the data set."""
        monitor.data = self.data
        self._inform(monitor)
        if monitor.needs_fit:
            monitor.fit(self.activations("val" if monitor.fits_on_validation else "train"))

    def check_threshold(self, monitor: Monitor, threshold: float) -> None:
        """Refuse a user's threshold at which all normal inputs alarm, or that none comes near."""
        scores = monitor.get_scores(self.activations("val"))
        low, high = scores.min(), scores.max(where=np.isfinite(scores), initial=-np.inf)
        if not low <= threshold <= high:
            hint = f"try {-threshold:g}" if low <= -threshold <= high else "give no threshold"
            raise ValueError(
                f"The threshold {threshold:g} lies outside the validation scores of "
                f"{monitor.name}, which run from {low:.6g} to {high:.6g}. Here a higher score is "
                f"more suspicious, the other way round from Monitizer: {hint}."
            )

    def _inform(self, monitor: Monitor) -> None:
        if monitor.model is self.model:
            monitor.assume(self.from_logits, self.handles_nan)

    def _prefetch(self, part: Part) -> None:
        cache = self._activations[part]
        if self._every_layer:
            cache.load(features.Layers("all"))
        training = part[0] == "train"
        readers = [m for m in self._watchers if not (training and m.fits_on_validation)]
        prefetch(readers, cache, training=training)

    def _spelt(self, name: str) -> str:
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


class ValidationData:
    """The data set, less its test parts. Each getter returns the same object at every call."""

    def __init__(self, study: Study) -> None:
        self._study = study

    def __getattr__(self, name: str) -> Any:
        return getattr(self._study.data, name)

    def ood_names(self) -> list[str]:
        return self._study.ood_names

    def get_ID_train(self) -> Any:
        return self._study.given("train")

    def get_ID_val(self) -> Any:
        return self._study.given("val")

    def get_OOD_val(self, name: str) -> Any:
        return self._study.given("val", name)

    def held_back(self, usecase: str) -> Any:
        return self._study.data.held_back(usecase) if usecase == "val" else self._refuse()

    def get_OOD_data_specific(self, name: str, usecase: str) -> Any:
        return self.get_OOD_val(name) if usecase == "val" else self._refuse()

    def _refuse(self, *names: str) -> NoReturn:
        raise ValueError(
            "An objective may not read test data, or the reported results would flatter. "
            "Use get_ID_val() and get_OOD_val(name)."
        )

    get_ID_test = get_OOD_test = _refuse


class Candidate:
    """A monitor at its present parameters, with a threshold of its own to try."""

    def __init__(self, monitor: Monitor, study: Study) -> None:
        self._monitor, self._study = monitor, study
        self._scores: MutableMapping[Activations, np.ndarray] = WeakKeyDictionary()
        self.data = ValidationData(study)
        self.threshold = monitor.threshold

    def __getattr__(self, name: str) -> Any:
        return getattr(self._monitor, name)

    def get_parameters(self) -> dict[str, Any]:
        return self._monitor.get_parameters() | {"threshold": self.threshold}

    def get_scores(self, x: Any, **options: Any) -> np.ndarray:
        cache = self._study.activations_of(x)
        if cache is None:
            return self._monitor.get_scores(x, **options)
        if cache not in self._scores:
            self._scores[cache] = self._monitor.get_scores(cache)
        return self._scores[cache].copy()

    def evaluate(self, x: Any, **options: Any) -> np.ndarray:
        return self.get_scores(x, **options) > self.threshold

    def normal_scores(self) -> np.ndarray:
        """The scores of the normal validation inputs."""
        return self.get_scores(self.data.get_ID_val())
