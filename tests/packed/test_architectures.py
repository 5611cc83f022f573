"""Each network is a function of its width. A member of `pack(network(8))` must be `network(4)`."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import uncertainty_suite as us
from uncertainty_suite import engine

NETWORKS = {}


def reads(*shape, tokens=False, core=False, marks=()):
    """Register a function from the input and a width to the output."""

    def register(function):
        all_marks = [*marks, pytest.mark.core] if core else marks
        NETWORKS[function.__name__] = pytest.param(function, shape, tokens, marks=all_marks)

    return register


@reads(8, 8, 3, core=True)
def residual(x, w):
    def block(name):
        inputs = keras.Input((None, None, w))
        y = L.Conv2D(w, 3, padding="same", name="conv")(inputs)
        y = L.ReLU()(L.BatchNormalization(name="norm")(y))
        return keras.Model(inputs, L.Add()([inputs, y]), name=name)

    x = L.Conv2D(w, 3, name="stem")(L.Rescaling(2.0, -1)(x))
    x = keras.Sequential([block("one"), L.MaxPooling2D(), block("two")], name="stage")(x)
    x = L.Dropout(0.5)(L.Flatten()(x))
    return L.Softmax()(L.Dense(3, name="out")(x))


@reads(8, 8, 2)
def unet(x, w):
    top = L.Conv2D(w, 3, padding="same", activation="relu", name="top")(x)
    low = L.SeparableConv2D(2 * w, 3, padding="same", name="low")(L.AveragePooling2D(2)(top))
    up = L.Conv2DTranspose(w, 2, 2, name="up")(L.SpatialDropout2D(0.2)(low))
    x = L.Concatenate()([up, top, L.UpSampling2D()(low), x])
    return L.Conv2D(3, 1, activation="softmax", name="out")(x)


@reads(6, 6, 3)
def squeeze_and_excite(x, w):
    x = L.PReLU(shared_axes=[1, 2], name="prelu")(L.Conv2D(2 * w, 1, name="stem")(x))
    x = L.DepthwiseConv2D(3, name="depth")(L.ZeroPadding2D()(x))
    gate = L.Reshape((1, 1, 2 * w))(L.GlobalAveragePooling2D()(x))
    x = x * L.Dense(2 * w, "sigmoid", name="gate")(gate)
    x = L.Dropout(0.1, noise_shape=(None, 1, 1, 1))(x)
    x = L.Multiply()([x, L.Conv2D(1, 1, name="where")(x)])
    x = L.GroupNormalization(2, name="groups")(L.Conv2D(w, 1, groups=2, name="grouped")(x))
    return L.Dense(1, name="out")(L.GlobalMaxPooling2D()(x))


@reads(3, 7, 7, marks=[pytest.mark.channels_first])
def channels_first(x, w):
    first = {"data_format": "channels_first"}
    x = L.BatchNormalization(1, name="norm")(L.Conv2D(w, 3, name="conv", **first)(x))
    x = L.Concatenate(1)([x, L.Activation("tanh")(x)])
    return L.Dense(2, name="out")(L.Flatten(**first)(L.MaxPooling2D(**first)(x)))


@reads(5, tokens=True)
def recurrent(x, w):
    x = L.Dense(w, name="mix")(L.Embedding(9, w, mask_zero=True, name="words")(x))
    x = L.Bidirectional(L.GRU(w, return_sequences=True), name="both")(x)
    return L.Dense(2, name="out")(L.GlobalAveragePooling1D()(x))


@reads(4, 3)
def encoder_and_decoder(x, w):
    _, *state = L.LSTM(w, return_state=True, name="encoder")(x)
    x = L.LSTM(w, return_sequences=True, name="decoder")(x, initial_state=state)
    x = L.TimeDistributed(L.Dense(w), name="each")(x)
    return L.TimeDistributed(L.Dense(3, "softmax"), name="out")(x)


@reads(5, tokens=True, core=True)
def transformer(x, w):
    x = L.Embedding(9, w, mask_zero=True, name="words")(x)
    x = L.LayerNormalization(name="norm")(x + L.MultiHeadAttention(2, w, name="heads")(x, x))
    x = x + L.Dense(w, name="down")(ops.gelu(L.Dense(2 * w, name="up")(x)))
    return L.Dense(2, name="out")(ops.concatenate([x[:, 0], ops.mean(x, axis=1)], -1))


@reads(6)
def plain_widths_where_they_matter(x, w):
    x = x + L.Dense(6, name="like_the_input")(L.Dense(w, name="narrow")(x))
    x = L.Reshape((4, 3))(L.Dense(12, name="reshaped")(x))
    x = L.Permute((2, 1))(L.Dense(5, name="permuted")(x))
    x = L.Dense(7, name="sliced")(x)[..., :3]
    return L.Flatten()(L.Dense(2, name="out")(x))


@reads(6)
def shared_layers(x, w):
    x = L.BatchNormalization(name="input_norm")(x)
    twin, again = L.Dense(w, "relu", name="twin"), L.Dense(w, name="again")
    x = L.Dense(w, L.LeakyReLU(), name="leaky")(L.Dense(w, L.PReLU(), name="own")(x))
    x = L.Subtract()([again(twin(x)), again(again(twin(-x)))])
    return L.Dense(2, name="out")(L.UnitNormalization()(L.Activation("softmax")(x)))


@reads(6)
def a_layer_on_the_input_and_on_its_own_output(x, w):
    layer = L.Dense(6, "tanh", name="both")
    return L.Dense(2, name="out")(L.Dense(w, name="narrow")(layer(layer(x))))


def implant(plain, packed, member):
    """Give one member the weights of a plain network."""
    found = {layer.name: layer for layer in packed.layers}
    for path, layer in engine.walk(plain):
        name = path.replace("/", "_")
        if f"{name}_member{member}" in found:
            found[f"{name}_member{member}"].set_weights(layer.get_weights())
        elif name in found:
            wholes = found[name].get_weights()
            for whole, own in zip(wholes, layer.get_weights(), strict=True):
                axis = -2 if isinstance(layer, L.DepthwiseConv2D) and own.ndim > 1 else -1
                np.split(whole, packed.num_estimators, axis)[member][...] = own
            found[name].set_weights(wholes)


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")  # in plain ones too
@pytest.mark.parametrize(("function", "shape", "tokens"), NETWORKS.values(), ids=NETWORKS)
def test_a_member_is_the_narrow_network_and_changes_no_other(function, shape, tokens):
    def build(width):
        inputs = keras.Input(shape, dtype="int32" if tokens else "float32")
        return keras.Model(inputs, function(inputs, width))

    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, *shape)).astype("float32")
    if tokens:
        x = np.array([[3, 1, 4, 0, 0], [5, 8, 2, 6, 7], [2, 0, 0, 0, 0]], "int32")
    packed, narrow = us.models.pack(build(8), seed=0), build(4)
    narrow.set_weights([each + rng.uniform(0, 0.1, each.shape) for each in narrow.get_weights()])
    assert packed.count_params() == 4 * narrow.count_params()

    before = ops.convert_to_numpy(packed.member_outputs(x))
    assert not np.allclose(before[:, 0], before[:, 1])
    narrow(x)  # Keras builds a layer that serves as an activation only now
    implant(narrow, packed, member=2)
    after = ops.convert_to_numpy(packed.member_outputs(x))
    np.testing.assert_allclose(after[:, 2], ops.convert_to_numpy(narrow(x)), rtol=1e-3, atol=1e-5)
    np.testing.assert_array_equal(after[:, [0, 1, 3]], before[:, [0, 1, 3]])

    copy = type(packed).from_config(packed.get_config())
    copy.set_weights(packed.get_weights())
    np.testing.assert_allclose(ops.convert_to_numpy(copy(x)), after.mean(1), rtol=1e-4, atol=1e-5)
    by_hand = us.models.PackedEnsemble(packed.input, packed.layers[-1].input)
    assert by_hand.num_estimators == 4, "the check for networks built by hand must agree"
