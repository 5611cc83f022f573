"""Read logits, features and any layer from a Keras model, without changing it."""

from uncertainty_suite.features.activations import Activations
from uncertainty_suite.features.block import Block as Block
from uncertainty_suite.features.extractor import Extractor as Extractor
from uncertainty_suite.features.extractor import extract
from uncertainty_suite.features.signals import Activation, Layers, NotApplicable, Reduced
from uncertainty_suite.features.signals import Signal as Signal

__all__ = ["Activation", "Activations", "Layers", "NotApplicable", "Reduced", "extract"]
