"""Read logits, features and any layer from a Keras model, without changing it."""

from uncertainty_suite.engine.fingerprint import fingerprint
from uncertainty_suite.features.activations import Activations
from uncertainty_suite.features.block import Block
from uncertainty_suite.features.extractor import Extractor, extract
from uncertainty_suite.features.signals import Activation, Layers, NotApplicable, Reduced, Signal

__all__ = [
    "Activation",
    "Activations",
    "Block",
    "Extractor",
    "Layers",
    "NotApplicable",
    "Reduced",
    "Signal",
    "extract",
    "fingerprint",
]
