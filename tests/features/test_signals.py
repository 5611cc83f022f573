"""Logits, features and layers come out right, whatever the model's build."""

import random

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy.special import expit, softmax

from uncertainty_suite import models
from uncertainty_suite.features import Activation, NotApplicable, extract
from uncertainty_suite.features.extractor import Extractor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(9, 5)).astype("float32")
WEIGHTS = [RNG.normal(size=shape).astype("float32") for shape in [(5, 6), (6,), (6, 3), (3,)]]
HIDDEN = np.maximum(X @ WEIGHTS[0] + WEIGHTS[1], 0)
LOGITS = HIDDEN @ WEIGHTS[2] + WEIGHTS[3]
IMAGES = RNG.random((7, 6, 6, 2), dtype="float32")


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


def sequential(*tail):
    return keras.Sequential(
        [keras.Input((5,)), layers.Dense(6, "relu"), layers.Dropout(0.5), *tail]
    )


def functional(finish):
    inputs = keras.Input((5,))
    return keras.Model(inputs, finish(layers.Dense(3)(layers.Dense(6, "relu")(inputs))))


class Subclassed(keras.Model):
    def __init__(self, finish=ops.softmax):
        super().__init__()
        self.body, self.top = layers.Dense(6, "relu", name="body"), layers.Dense(3, name="top")
        self.dropout, self.finish = layers.Dropout(0.5), finish

    def call(self, x):
        return self.finish(self.top(self.dropout(self.body(x), training=True)))


def with_weights(model):
    model(X)
    model.set_weights(WEIGHTS)
    return model


BUILDS = {
    "activation": lambda: sequential(layers.Dense(3, "softmax")),
    "linear": lambda: sequential(layers.Dense(3)),
    "softmax layer": lambda: sequential(layers.Dense(3), layers.Softmax()),
    "activation layer": lambda: sequential(layers.Dense(3), layers.Activation("softmax")),
    "log softmax": lambda: sequential(layers.Dense(3, "log_softmax")),
    "nested head": lambda: sequential(keras.Sequential([layers.Dense(3, "softmax")])),
    "operation": lambda: functional(ops.softmax),
    "lambda": lambda: functional(layers.Lambda(lambda z: ops.softmax(z))),
    "subclassed": Subclassed,
    "stochastic": lambda: models.stochastic_from_keras(sequential(layers.Dense(3, "softmax"))),
    "stochastic subclassed": lambda: models.stochastic_from_keras(with_weights(Subclassed())),
}


@pytest.mark.core
@pytest.mark.parametrize("build", BUILDS)
def test_true_logits_features_and_head(build):
    extractor = Extractor.of(with_weights(BUILDS[build]()), from_logits=build == "linear" or None)
    close(extractor.extract(X, "logits"), LOGITS)
    close(extractor.extract(X, "features"), HIDDEN)
    close(extractor.extract(X, "probs"), softmax(LOGITS, axis=1))
    for found, wanted in zip(extractor.head_weights(), WEIGHTS[2:], strict=True):
        close(found, wanted)


def test_logits_are_found_when_the_first_row_is_nan_and_the_softmax_saturates():
    model = with_weights(BUILDS["subclassed"]())
    model.set_weights([*WEIGHTS[:2], 1e3 * WEIGHTS[2], 1e3 * WEIGHTS[3]])
    found = extract(model, np.vstack([np.full((1, 5), np.nan), X]), "logits")
    assert np.isnan(found[0]).all()
    close(found[1:] / 1e3, LOGITS)


def test_a_softmax_of_something_that_no_layer_holds_has_probabilities_but_no_logits():
    model = with_weights(Subclassed(lambda z: ops.softmax(z / 2)))
    close(extract(model, X, "probs"), softmax(LOGITS / 2, axis=1))
    with pytest.raises(NotApplicable, match="no logits"):
        extract(model, X, "logits")


def test_logits_that_are_scaled_after_the_dense_layer_have_no_linear_head():
    model = with_weights(sequential(layers.Dense(3), layers.Rescaling(0.5), layers.Softmax()))
    extractor = Extractor.of(model)
    close(extractor.extract(X, "logits"), LOGITS / 2)
    with pytest.raises(NotApplicable, match="no linear head"):
        extractor.head_weights()


@pytest.mark.core
def test_one_sigmoid_unit_is_two_classes():
    model = sequential(layers.Dense(1, "sigmoid"))
    model.set_weights([*WEIGHTS[:2], WEIGHTS[2][:, :1], WEIGHTS[3][:1]])
    extractor = Extractor.of(model)
    close(extractor.extract(X, "probs")[:, 1], expit(LOGITS[:, 0]))
    kernel, bias = extractor.head_weights()
    close(extractor.extract(X, "logits"), HIDDEN @ kernel + bias)


def test_a_regressor_has_features_and_no_logits():
    model = with_weights(BUILDS["linear"]())
    model.compile(loss=keras.losses.Huber())
    close(extract(model, X), HIDDEN)
    with pytest.raises(NotApplicable, match="regressor"):
        extract(model, X, "logits")


def test_half_precision():
    half = {"dtype": "mixed_float16"}
    model = keras.Sequential([layers.Dense(6, "relu", **half), layers.Dense(3, "softmax", **half)])
    extractor = Extractor.of(with_weights(model))
    np.testing.assert_allclose(extractor.extract(X, "logits"), LOGITS, atol=0.05)
    assert extractor.head_weights()[0].shape == (6, 3)


@pytest.fixture(scope="module")
def nested():
    def backbone(name):
        inner = [
            layers.Conv2D(3, 3, activation="relu", name="conv"),
            layers.ReLU(name=f"{name}_out"),
        ]
        return keras.Sequential(inner, name=name)

    inputs = keras.Input((6, 6, 2))
    left, right = backbone("left"), backbone("right")
    merged = layers.Add(name="sum")([left(inputs), right(inputs)])
    pooled = layers.GlobalAveragePooling2D()(layers.Conv2D(4, 1, name="classes")(merged))
    model = keras.Model(inputs, layers.Softmax()(pooled))
    model.maps = lambda: ops.convert_to_numpy(left(IMAGES))
    return model


@pytest.mark.core
@pytest.mark.parametrize("layer", ["left/conv", "left_out", "left", 1, "1", "1[:Tensor]", -6])
def test_a_layer_in_a_nested_backbone_by_path_name_or_position(nested, layer):
    close(extract(nested, IMAGES, layer=layer), nested.maps().mean(axis=(1, 2)))


@pytest.mark.parametrize(
    "layer, message",
    [
        ("lift/conv", "Did you mean 'left/conv'.*left/left_out.*right/conv"),
        ("conv", "Several layers.*left/conv, right/conv"),
        (17, r"no layer at position 17.*3 \(sum\)"),
    ],
)
def test_a_wrong_layer_lists_the_candidates(nested, layer, message):
    with pytest.raises(ValueError, match=message):
        extract(nested, IMAGES, layer=layer)


@pytest.mark.core
def test_pooling(nested):
    maps = nested.maps()
    close(extract(nested, IMAGES, layer="left", pool="max"), maps.max(axis=(1, 2)))
    close(extract(nested, IMAGES, layer="left", pool="flat"), maps.reshape(7, -1))
    close(extract(nested, IMAGES, layer="left", pool=lambda m: ops.sum(m, 1)), maps.sum((1, 2)))
    with pytest.raises(ValueError, match="a signal or a layer"):
        extract(nested, IMAGES, "logits", layer="left")


def test_a_convolutional_head_is_linear_in_the_pooled_features(nested):
    extractor = Extractor.of(nested)
    found = extractor.extract(IMAGES)
    kernel, bias = extractor.head_weights()
    close(softmax(found @ kernel + bias, axis=1), nested.predict(IMAGES, verbose=0))


@pytest.mark.channels_first
def test_channels_first_maps_keep_their_channels():
    conv = layers.Conv1D(3, 1, data_format="channels_first", name="conv")
    model = keras.Sequential([keras.Input((2, 6)), conv, layers.Flatten(), layers.Dense(2)])
    x = IMAGES[:, :2, :, 0]
    wanted = x.mean(axis=2) @ conv.get_weights()[0][0]
    close(extract(model, x, layer="conv"), wanted)


@pytest.mark.core
def test_padding_is_left_out_of_the_mean_and_recurrent_layers_can_be_read():
    embedding, gru = layers.Embedding(9, 4, mask_zero=True, name="words"), layers.GRU(3)
    model = keras.Sequential([keras.Input((4,), dtype="int32"), embedding, gru, layers.Dense(2)])
    tokens = np.array([[3, 5, 0, 0]])
    close(extract(model, tokens, layer="words")[0], embedding.get_weights()[0][[3, 5]].mean(axis=0))
    close(extract(model, tokens), ops.convert_to_numpy(gru(embedding(tokens))))


def test_several_inputs_and_outputs():
    a, b = keras.Input((5,), name="a"), keras.Input((5,), name="b")
    both = layers.Subtract(name="gap")([a, b])
    model = keras.Model({"a": a, "b": b}, [layers.Dense(2)(both), layers.Dense(3)(both)])
    x = {"b": X, "a": 3 * X}
    close(extract(model, x, layer="gap"), 2 * X)
    close(extract(model, x, "outputs"), np.hstack(model.predict(x, verbose=0)))
    with pytest.raises(NotApplicable, match="several outputs"):
        extract(model, x, "logits")


@pytest.mark.core
def test_input_gradient():
    extractor = Extractor.of(with_weights(BUILDS["activation"]()))
    weights = RNG.normal(size=(9, 3))
    wanted = (weights @ WEIGHTS[2].T * (HIDDEN > 0)) @ WEIGHTS[0].T
    close(extractor.gradient(X, "logits", weights), wanted)


@pytest.mark.core
def test_the_model_and_the_global_random_state_stay_as_they_were():
    model = sequential(layers.BatchNormalization(), layers.Dense(3, "softmax"))
    variables = [ops.convert_to_numpy(v).copy() for v in model.variables]
    config, state = model.get_config(), random.getstate()
    extract(model, X, "logits"), extract(model, X, Activation(1))
    assert random.getstate() == state and model.get_config() == config
    for variable, before in zip(model.variables, variables, strict=True):
        np.testing.assert_array_equal(ops.convert_to_numpy(variable), before)
    close(model.predict(X, verbose=0).sum(axis=1), 1)


def test_new_weights_and_new_layers_are_seen():
    model = sequential(layers.Dense(3))
    extractor = Extractor.of(model, from_logits=True)
    extractor.extract(X, "logits")
    close(extract(with_weights(model), X, "logits", from_logits=True), LOGITS)
    model.add(layers.Dense(2))
    close(extractor.extract(X), LOGITS)
