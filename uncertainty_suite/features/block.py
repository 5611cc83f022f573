"""The signals of some consecutive rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from uncertainty_suite.core import trees
from uncertainty_suite.features.inspector import Inspector, two_sided
from uncertainty_suite.features.signals import Layers, Signal
from uncertainty_suite.metrics.inputs import as_labels


class Block:
    """Makes signals from what a pass stored: its taps, "valid", "y" and perhaps "inputs"."""

    def __init__(self, inspector: Inspector, stored: dict[Any, Any]) -> None:
        self._inspector, self._stored = inspector, stored
        self._finite: dict[Any, np.ndarray] = {}
        self.valid: np.ndarray = stored["valid"]

    def __len__(self) -> int:
        return len(self.valid)

    def __getitem__(self, signal: Signal) -> Any:
        if signal == "inputs":
            return self._stored["inputs"]
        arrays = [self._stored[tap] for tap in self._inspector.taps(signal)]
        if isinstance(signal, Layers):
            return arrays
        if signal not in ("logits", "probs", "predicted", "labels", "classes"):
            return arrays[0]
        if not arrays:
            return np.zeros(len(self), np.intp)
        if signal == "logits":
            return two_sided(arrays[0])
        if signal == "probs":
            return self._probs(arrays[0])
        scores = two_sided(arrays[0]) if self._inspector.layout.logits else self._probs(arrays[0])
        y = self._stored["y"]
        if signal == "predicted" or (signal == "classes" and y is None):
            return scores.argmax(axis=1)
        if signal == "classes" and np.shape(y) == scores.shape:  # one-hot, smoothed or several
            return np.where(y == y.max(axis=1, keepdims=True), scores, -np.inf).argmax(axis=1)
        if y is None:
            raise ValueError("Expected labels, got only inputs. Pass them, as in fit(x, y).")
        return as_labels(y, scores)

    def blanked(self, signal: Signal) -> Any:
        """The signal, with NaN or the class -1 in rows whose input holds NaN or infinity."""
        is_given = signal in ("inputs", "labels")
        return self[signal] if is_given else trees.blank_rows(self[signal], ~self.valid)

    def finite(self, signals: Sequence[Signal]) -> tuple[np.ndarray, list[Any]]:
        """Which rows are free of NaN and infinity from input to output, and their signals."""
        valid = self.valid
        for tap in self._inspector.taps(*signals):
            if tap not in self._finite:
                self._finite[tap] = trees.finite_rows(self._stored[tap])
            valid = valid & self._finite[tap]
        with np.errstate(invalid="ignore"):
            values = [self[signal] for signal in signals]
        return valid, values if valid.all() else trees.take_rows(values, valid)

    def _probs(self, outputs: np.ndarray) -> np.ndarray:
        layout, outputs = self._inspector.layout, outputs.astype(float)
        if layout.logits or layout.link == "log_softmax":
            return softmax(two_sided(outputs), axis=1)
        return np.hstack([1 - outputs, outputs]) if layout.units == 1 else outputs
