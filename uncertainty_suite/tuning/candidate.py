"""What an objective is given: a monitor with cached scores, and data without its test parts."""

from collections.abc import MutableMapping
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from uncertainty_suite.features import Activations
from uncertainty_suite.monitors import Monitor
from uncertainty_suite.tuning.study import Study


class ValidationData:
    """Stands in for the data set, and refuses its test parts.

    Each getter returns the same object at every call, by which the study recognises a part whose
    activations it has cached.
    """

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
    """Stands in for the monitor while an objective judges its present parameters.

    It has a threshold of its own, and keeps each part's scores. So trying another threshold costs
    only a comparison.
    """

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
