"""Small models, each built in one of the ways in which people build them."""

import importlib.util
from functools import partial

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.src.applications.convnext import StochasticDepth

from .contract import Specimen, as_tensors

ZOO = {}
CORE = pytest.mark.core
# For a specimen that differs only in its noise needs none of these checks, which turn noise off.
NOISELESS_CHECKS = ("auto_monitor", "drift_extractors", "calibrators", "extracted_logits")
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree"]


def only_on(*backends):
    reason = f"needs {' or '.join(backends)}"
    return pytest.mark.skipif(keras.backend.backend() not in backends, reason=reason)


def normal(*shape):
    return lambda rng, count: rng.normal(size=(count, *shape)).astype("float32")


def pixels(*shape):
    """Rows from 0 to 255 that differ in brightness, so that pooling leaves them apart."""

    def draw(rng, count):
        brightness = rng.uniform(30, 255, (count, *[1] * (len(shape) - 1), shape[-1]))
        return (brightness * rng.uniform(size=(count, *shape))).round().astype("float32")

    return draw


def tokens(rng, count, length=7):
    mask = np.arange(length) < rng.integers(2, 8, (count, 1))
    ids = rng.integers(1, 12, (count, length)) * mask
    return {"token_ids": ids.astype("int32"), "padding_mask": mask.astype("int32")}


def sentences(rng, count):
    return np.array([" ".join(rng.choice(WORDS, rng.integers(2, 7))) for _ in range(count)], object)


VECTORS = normal(6)


def specimen(inputs=VECTORS, *marks, **facts):
    def register(make):
        ZOO[make.__name__] = Specimen(make, inputs, marks=marks, **facts)
        return make

    return register


def stack(*middle, kind=keras.Sequential, first=(), last="softmax"):
    hidden = [layers.Dense(12, "tanh", name="first"), *middle, layers.Dense(8, "tanh")]
    return kind([keras.Input((6,)), *first, *hidden, layers.Dense(3, last, name="head")])


def called(model, inputs=VECTORS):
    model(as_tensors(inputs(np.random.default_rng(0), 2)))
    return model


def head(x):
    return layers.Dense(3, "softmax")(layers.Dense(8, "tanh")(x))


class Subclassed(keras.Model):
    """It has no `build`, as most subclassed models have none."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.norm = layers.Dense(12, "tanh"), layers.BatchNormalization()
        self.dropout, self.head = layers.Dropout(0.4), layers.Dense(3, "softmax")

    def call(self, x, training=False):
        x = self.norm(self.hidden(x), training=training)
        return self.head(self.dropout(x, training=training))


# Plain models


@specimen(VECTORS, CORE)
def sequential():
    return stack(layers.BatchNormalization(), layers.Dropout(0.3))


@specimen(noise=None, without=("auto_monitor",))
def no_noise():
    return stack(layers.BatchNormalization())


@specimen(outputs="logits")
def logits():
    model = stack(layers.GaussianNoise(0.4), last=None)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


@specimen(outputs="values")
def regressor():
    model = stack(layers.GaussianDropout(0.3), last=None)
    model.compile("sgd", "mse")
    return model


@specimen(VECTORS, CORE)
def subclassed():
    return called(Subclassed())


# Models whose predict does more than call them, or calls them in another way


class ScalesInStep(Subclassed):
    def predict_step(self, *arguments):  # JAX passes the state first
        *state, data = arguments
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        return super().predict_step(*state, x / 255)


class ScalesInPredict(Subclassed):
    def predict(self, x, *arguments, **options):
        return super().predict(np.asarray(x) / 255, *arguments, **options)


def scales_in_a_layer():
    return keras.Sequential([keras.Input((6,)), layers.Rescaling(1 / 255), subclassed()])


@specimen(pixels(6), CORE, twin=scales_in_a_layer)
def own_predict_step():
    return called(ScalesInStep())


@specimen(pixels(6), twin=scales_in_a_layer, without=("to_keras",))  # NumPy cannot be exported
def own_predict():
    return called(ScalesInPredict())


class UsesNumPy(keras.Layer):
    def call(self, x):
        return ops.convert_to_tensor(np.sin(ops.convert_to_numpy(x)))

    def compute_output_shape(self, shape):
        return shape


@specimen(without=("to_keras",))  # Python cannot be exported
def run_eagerly():
    model = stack(layers.Dropout(0.3), UsesNumPy())
    model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
    return model


@specimen(VECTORS, CORE, only_on("jax", "torch"))  # on TensorFlow, Keras's own predict fails
def rematerialised():
    with keras.RematScope(mode="full"):
        return stack(layers.Dropout(0.3))


@specimen(then=lambda model: model.get_layer("head").quantize("int8"))
def quantized_head():
    return stack(layers.Dropout(0.3))


def table(rng, count):
    return {
        "age": rng.normal(40, 10, (count, 1)).astype("float32"),
        "visits": rng.integers(0, 5, (count, 1)).astype("int32"),
    }


@specimen(table, only_on("tensorflow"))
def feature_space():
    import tensorflow as tf

    kinds = {"age": "float_normalized", "visits": "integer_categorical"}
    space = keras.utils.FeatureSpace(kinds)
    space.adapt(tf.data.Dataset.from_tensors(table(np.random.default_rng(0), 64)))
    hidden = layers.Dropout(0.3)(layers.Dense(12, "tanh")(space.get_encoded_features()))
    return keras.Model(space.get_inputs(), head(hidden))


@specimen(sentences, only_on("tensorflow"))
def raw_text():
    text = keras.Input((), dtype="string")
    ids = layers.TextVectorization(vocabulary=WORDS, output_sequence_length=7)(text)
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(12, 8, mask_zero=True)(ids))
    return keras.Model(text, head(layers.Dropout(0.3)(pooled)))


# Noise that is easy to miss, and noise that training never had


AUGMENTATION = keras.Sequential([layers.RandomFlip(), layers.RandomRotation(0.3)])


class Flattens(Subclassed):
    def call(self, x, training=False):
        return super().call(ops.reshape(x, (-1, 16)), training)


class AugmentsByGlobal(Flattens):
    def call(self, x, training=False):
        return super().call(AUGMENTATION(x), training)


@specimen(
    normal(4, 4, 1),
    CORE,
    twin=lambda: called(Flattens(), normal(4, 4, 1)),
    without=("auto_monitor",),
)
def module_level_augmentation():
    return called(AugmentsByGlobal(), normal(4, 4, 1))


@specimen(VECTORS, only_on("tensorflow"))
def tf_function():
    import tensorflow as tf

    class Traced(Subclassed):
        @tf.function
        def call(self, x, training=False):
            return super().call(x, training)

    return called(Traced())


class KerasDrop(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seeds = keras.random.SeedGenerator()

    def call(self, x, training=False):
        return keras.random.dropout(x, 0.5, seed=self.seeds) if training else x


class TensorFlowDrop(keras.Layer):
    def call(self, x, training=False):
        import tensorflow as tf

        return tf.nn.dropout(x, 0.5) if training else x


def torch_drop():
    import torch

    return layers.TorchModuleWrapper(torch.nn.Dropout(0.5), output_shape=(None, 12))


def flax_drop():
    import flax.linen

    class Drop(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x, training=False):
            return flax.linen.Dropout(0.5, deterministic=not training)(x)

    return layers.FlaxLayer(Drop())


NEEDS_FLAX = pytest.mark.skipif(not importlib.util.find_spec("flax"), reason="needs Flax")
OWN_DROPOUT = {
    "keras_random": (KerasDrop, (CORE,)),
    "tf_nn": (TensorFlowDrop, (only_on("tensorflow"),)),
    "torch_module": (torch_drop, (CORE, only_on("torch"))),
    "flax_module": (flax_drop, (CORE, only_on("jax"), NEEDS_FLAX)),
}
for name, (drop, marks) in OWN_DROPOUT.items():
    ZOO[f"{name}_dropout"] = Specimen(
        lambda drop=drop: stack(layers.Dropout(0.01), drop()),
        VECTORS,
        noise="own",
        # Keras's safe mode loads neither kind of module.
        without=(*NOISELESS_CHECKS, *["lazy_ensemble"] * ("module" in name)),
        marks=marks,
    )


@specimen(noise="own", without=NOISELESS_CHECKS)
def stochastic_depth():
    """ConvNeXt's layer, which draws from Keras's global generator."""
    x = keras.Input((6,))
    hidden = layers.Dense(12, "tanh")(x)
    return keras.Model(x, head(hidden + StochasticDepth(0.4)(layers.Dense(12)(hidden))))


class DroppingCell(keras.Layer):
    state_size = 6

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dropout = layers.Dropout(0.5)

    def call(self, x, states, training=False):
        dropped = self.dropout(x, training=training)
        return dropped, [dropped]


def constant_series(rng, count):
    return VECTORS(rng, count)[:, None].repeat(20, axis=1)


# JAX trains with one mask for all steps.
@specimen(constant_series, CORE, only_on("tensorflow", "torch"), without=("auto_monitor",))
def dropout_in_a_cell():
    x = keras.Input((20, 6))
    steps = layers.RNN(DroppingCell(), return_sequences=True)(x)
    return keras.Model(x, head(layers.GlobalAveragePooling1D()(steps)))


def on_a_backbone(frozen):
    inside = [layers.Dropout(0.5, name="never_on")] if frozen else []
    backbone = keras.Sequential([keras.Input((6,)), layers.Dense(12), *inside], name="backbone")
    backbone.trainable = False
    x = keras.Input((6,))
    hidden = backbone(x, training=False) if frozen else backbone(x)
    return keras.Model(x, head(layers.Dropout(0.1, name="on")(hidden)))


@specimen(VECTORS, CORE, twin=partial(on_a_backbone, False), without=NOISELESS_CHECKS)
def frozen_backbone():
    return on_a_backbone(True)


# The shapes of Keras's own examples


class Patches(keras.Layer):
    def call(self, images):
        return ops.reshape(ops.image.extract_patches(images, 4), (-1, 4, 48))


class PatchEncoder(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.projection, self.position = layers.Dense(8), layers.Embedding(4, 8)

    def call(self, patches):
        return self.projection(patches) + self.position(ops.arange(4)[None])


def vision_transformer(*augmentation):
    images = keras.Input((8, 8, 3))
    prepared = keras.Sequential([layers.Rescaling(1 / 64, -1), *augmentation])(images)
    x = PatchEncoder()(Patches()(prepared))
    normed = layers.LayerNormalization()(x)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 4, dropout=0.3)(normed, normed)])
    x = x + layers.Dropout(0.1)(layers.Dense(8, "gelu")(layers.LayerNormalization()(x)))
    model = keras.Model(images, layers.Dense(3)(layers.Flatten()(layers.LayerNormalization()(x))))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


@specimen(pixels(8, 8, 3), outputs="logits", twin=vision_transformer)
def vit():
    return vision_transformer(layers.RandomFlip(), layers.RandomZoom(0.3))


class TrainsItself(keras.Model):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tracker = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.tracker]

    def train_step(self, *arguments):
        raise AssertionError("Nothing here trains.")


@specimen(without=("auto_monitor", "drift_extractors"))
def own_train_step():
    x = keras.Input((6,))
    model = TrainsItself(x, head(layers.Dropout(0.3)(layers.Dense(12, "tanh")(x))))
    model.compile("adam")
    return model


@specimen(lambda rng, count: [VECTORS(rng, count), VECTORS(rng, count)], outputs="sigmoid")
def siamese():
    hidden = [layers.BatchNormalization(), layers.Dense(8, "tanh"), layers.Dropout(0.3)]
    tower, pair = keras.Sequential(hidden), [keras.Input((6,)), keras.Input((6,))]
    distance = ops.sqrt(ops.sum((tower(pair[0]) - tower(pair[1])) ** 2, 1, keepdims=True) + 1e-6)
    return keras.Model(pair, layers.Dense(1, "sigmoid")(layers.BatchNormalization()(distance - 2)))


def customers(rng, count):
    numbers = {name: rng.normal(size=count).astype("float32") for name in ("income", "age")}
    return numbers | {"city": rng.integers(0, 5, count).astype("int32")}


@specimen(customers, CORE)
def wide_and_deep():
    inputs = {name: keras.Input((), name=name) for name in ("income", "age")}
    numbers = [ops.expand_dims(each, -1) for each in inputs.values()]
    city = inputs["city"] = keras.Input((), dtype="int32", name="city")
    wide = layers.Concatenate()([*numbers, layers.CategoryEncoding(5, "one_hot")(city)])
    deep = layers.Dense(12)(layers.Concatenate()([*numbers, layers.Embedding(5, 3)(city)]))
    deep = layers.Dropout(0.3)(layers.ReLU()(layers.BatchNormalization()(deep)))
    both = layers.Concatenate()([layers.BatchNormalization()(wide), deep])
    return keras.Model(inputs, layers.Dense(3, "softmax")(both))


@specimen(normal(4, 4, 2), outputs="pixels")
def u_net():
    images = keras.Input((None, None, 2))
    skip = layers.Conv2D(4, 3, padding="same", activation="relu")(images)
    x = layers.SeparableConv2D(6, 3, padding="same")(layers.MaxPooling2D()(skip))
    x = layers.SpatialDropout2D(0.3)(layers.Activation("relu")(layers.BatchNormalization()(x)))
    x = layers.Concatenate()([layers.Conv2DTranspose(4, 2, strides=2)(x), skip])
    return keras.Model(images, layers.Conv2D(3, 1, activation="softmax")(x))


def transformer(for_each_token=False):
    """Its mask is an input, as in KerasHub, and does not travel as a Keras mask."""
    inputs = {
        key: keras.Input((None,), dtype="int32", name=key) for key in ("token_ids", "padding_mask")
    }
    x = layers.Embedding(12, 8)(inputs["token_ids"])
    allowed = ops.cast(ops.expand_dims(inputs["padding_mask"], 1), "bool")
    x = x + layers.MultiHeadAttention(2, 4, dropout=0.2)(x, x, attention_mask=allowed)
    x = layers.Dropout(0.2)(layers.Dense(8, "tanh", name="mixed")(x))
    return keras.Model(inputs, head(x if for_each_token else x[:, 0]))


specimen(tokens)(transformer)
