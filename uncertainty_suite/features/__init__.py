"""Read logits, features and any layer from a Keras model, without changing it."""

from uncertainty_suite.features.activations import Activations
from uncertainty_suite.features.extractor import extract
from uncertainty_suite.features.signals import Activation, Layers, NotApplicable, Reduced

__all__ = ["Activation", "Activations", "Layers", "NotApplicable", "Reduced", "extract"]
