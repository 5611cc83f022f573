"""One member of each family of `keras.applications`. They are large, so each gets few checks."""

from functools import partial

import keras
import numpy as np
import pytest
from keras.src.applications.convnext import ConvNeXt

import uncertainty_suite as us

from . import contract
from .zoo import pixels

DEPTH = 50  # later layers only repeat the blocks before them
FAMILIES = {  # the smallest side of an image, and whether the model has dropout
    "ConvNeXtTiny": (32, False),
    "DenseNet121": (32, False),
    "EfficientNetB0": (32, True),
    "EfficientNetV2B0": (32, True),
    "InceptionResNetV2": (75, False),
    "InceptionV3": (75, False),
    "MobileNet": (32, True),
    "MobileNetV2": (32, False),
    "MobileNetV3Small": (32, True),
    "NASNetMobile": (32, False),
    "ResNet50": (32, False),
    "ResNet50V2": (32, False),
    "VGG16": (32, False),
    "Xception": (71, False),
}


def adapt_normalisation(model, x):
    """With fresh statistics, the signal in a deep network dies out or explodes."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(x, training=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gives_what_predict_gives(name):
    side, has_dropout = FAMILIES[name]
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, input_shape=(side, side, 3), classes=3)
    if not has_dropout and len(model.layers) > DEPTH:
        pooled = keras.layers.GlobalAveragePooling2D()(model.layers[DEPTH].output)
        model = keras.Model(model.input, keras.layers.Dense(3, "softmax")(pooled))
    x = pixels(side, side, 3)(np.random.default_rng(0), 8)
    if name == "VGG16":  # it has no normalisation to keep the signal alive
        x *= 50
    adapt_normalisation(model, x)
    probs = model.predict(x, verbose=0)
    assert probs.std(axis=0).max() > 0.002

    stochastic = us.models.stochastic_from_keras(model)
    contract.close(stochastic.predict_quantified(x, "max_softmax")[1], probs.max(axis=1), 1e-3)
    assert bool(stochastic.sampled_layers()) == has_dropout


def convnext_with_stochastic_depth():
    """The public constructors fix the rate at 0."""
    small = partial(ConvNeXt, [1, 1, 1, 1], [4, 4, 4, 4], weights=None, classes=3)
    return small(drop_path_rate=0.5, input_shape=(32, 32, 3))


CONVNEXT = contract.Specimen(convnext_with_stochastic_depth, pixels(32, 32, 3), noise="own")


@pytest.mark.parametrize(
    ("specimen", "check"), contract.cases({"convnext": CONVNEXT}, only=["samples", "msp_monitor"])
)
def test_stochastic_depth_keeps_the_laws(specimen, check, tmp_path):
    contract.run(specimen, check, tmp_path)
