"""The signals of some consecutive rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from uncertainty_suite.core import trees
from uncertainty_suite.features.inspector import Inspector
from uncertainty_suite.features.logits import log_of, log_softmax, two_sided
from uncertainty_suite.features.signals import Layers, Reduced, Signal
from uncertainty_suite.metrics.inputs import as_labels
from uncertainty_suite.quantifiers.arrays import Array, argmax, namespace

_OF_CLASS_SCORES = ("logits", "probs", "log_probs", "predicted", "labels", "classes")


class Block:
    """Makes the signals of some rows from what a pass stored for them.

    `stored` holds the array of each tap, "valid" (which inputs were finite), "y" (the labels, or
    None) and perhaps "inputs". Inside a program these are tensors, and so are the signals.
    """

    def __init__(self, inspector: Inspector, stored: dict[Any, Any]) -> None:
        self._inspector, self._stored = inspector, stored
        self._finite: dict[Any, np.ndarray] = {}
        self.valid: Array = stored["valid"]

    def __len__(self) -> int:
        return len(self.valid)

    def __getitem__(self, signal: Signal) -> Any:
        if signal == "inputs":
            return self._stored["inputs"]
        if isinstance(signal, Reduced):
            return signal.function(self[signal.signal])
        arrays = [self._stored[tap] for tap in self._inspector.taps(signal)]
        if isinstance(signal, Layers):
            return arrays
        if signal not in _OF_CLASS_SCORES:
            return arrays[0]
        if not arrays:
            return namespace(self.valid).zeros_like(self.valid, dtype="int32")
        if signal == "logits":
            return two_sided(arrays[0])
        if signal in ("probs", "log_probs"):
            return self._probs(arrays[0], logs=signal == "log_probs")
        scores = two_sided(arrays[0]) if self._inspector.layout.logits else self._probs(arrays[0])
        y = self._stored["y"]
        if signal == "predicted" or (signal == "classes" and y is None):
            return argmax(scores)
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
        """Which rows are free of NaN and infinity from input to output, and all rows' signals."""
        valid = self.valid
        for tap in self._inspector.taps(*signals):
            if tap not in self._finite:
                self._finite[tap] = trees.finite_rows(self._stored[tap])
            valid = valid & self._finite[tap]
        with np.errstate(invalid="ignore", divide="ignore"):
            return valid, [self[signal] for signal in signals]

    def _probs(self, outputs: Array, logs: bool = False) -> Array:
        layout, xp = self._inspector.layout, namespace(outputs)
        if layout.logits or layout.link == "log_softmax":
            found = log_softmax(two_sided(outputs))
            return found if logs else xp.exp(found)
        probs = outputs.astype(float) if xp is np else outputs
        probs = xp.concatenate([1 - probs, probs], axis=1) if layout.units == 1 else probs
        return log_of(probs) if logs else probs
