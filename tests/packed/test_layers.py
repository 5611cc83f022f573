import keras
import numpy as np
import pytest
from keras import layers, ops

from uncertainty_suite import layers as ours
from uncertainty_suite.layers.packed.products import Grouped

RNG = np.random.default_rng(0)
HIDDEN = pytest.param(False, False, marks=pytest.mark.core)
CONV = {"filters": 8, "kernel_size": 3}
CASES = {  # the plain layer, its options, and one member's input
    "dense": ("Dense", {"units": 8, "activation": "tanh"}, (5, 6)),
    "dense on sequences": ("Dense", {"units": 8, "use_bias": False}, (2, 3, 6)),
    "dense on rank 5": ("Dense", {"units": 8, "activation": "softmax"}, (2, 3, 2, 2, 6)),
    "causal": ("Conv1D", CONV | {"padding": "causal", "dilation_rate": 2}, (2, 7, 4)),
    "strided": ("Conv2D", CONV | {"strides": 2, "padding": "same"}, (2, 7, 6, 4)),
    "wide": ("Conv2D", CONV | {"filters": 40, "activation": "softmax"}, (2, 4, 4, 10)),
    "channels first": ("Conv2D", CONV | {"data_format": "channels_first"}, (2, 4, 5, 6)),
    "volumes": ("Conv3D", CONV | {"activation": "relu"}, (2, 4, 3, 5, 2)),
}
EACH_CASE = [
    pytest.param(name, marks=[pytest.mark.channels_first] if "data_format" in options else [])
    for name, (_, options, _) in CASES.items()
]


def noise(*shape):
    return RNG.normal(size=shape).astype("float32")


def run(layer, x):
    return ops.convert_to_numpy(layer(x))


def randomise(layer):
    layer.set_weights([noise(*weight.shape) / 3 for weight in layer.weights])
    return layer.get_weights()


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("case", EACH_CASE)
@pytest.mark.parametrize("last", [False, True])
def test_one_estimator_with_alpha_one_is_the_plain_layer(case, last):
    kind, options, shape = CASES[case]
    plain, x = getattr(layers, kind)(**options), noise(*shape)
    packed = getattr(ours, f"Packed{kind}")(alpha=1, num_estimators=1, last=last, **options)
    plain.build(shape), packed.build(shape)
    packed.set_weights(randomise(plain))
    close(run(packed, x), run(plain, x))


@pytest.mark.parametrize("case", EACH_CASE)
@pytest.mark.parametrize(("first", "last"), [HIDDEN, (True, False), (False, True)])
def test_each_member_is_a_plain_layer_on_its_own_channels(case, first, last):
    kind, options, shape = CASES[case]
    axis = 1 if "data_format" in options else -1
    parts = [noise(*shape)] * 3 if first else [noise(*shape) for _ in range(3)]
    x = parts[0] if first else np.concatenate(parts, axis)
    position = {"alpha": 3, "num_estimators": 3, "first": first, "last": last}
    packed = getattr(ours, f"Packed{kind}")(**position, **options)
    packed.build(x.shape)
    blocks = [np.split(weight, 3, -1) for weight in randomise(packed)]
    plain, expected = getattr(layers, kind)(**options), []
    plain.build(shape)
    for part, *weights in zip(parts, *blocks, strict=True):
        plain.set_weights(weights)
        expected.append(run(plain, part))
    expected = np.concatenate(expected, 0 if last else axis)
    close(run(packed, x), expected)
    assert packed(keras.Input(batch_shape=x.shape)).shape == expected.shape


@pytest.mark.channels_first
def test_a_bias_goes_to_the_channels_of_an_image_that_is_as_wide_as_they_are_many():
    x = np.zeros((1, 2, 3, 3), "float32")
    layer = ours.PackedConv2D(3, 1, 2, 2, data_format="channels_first")
    layer.build(x.shape)
    bias = randomise(layer)[1]
    close(run(layer, x)[0], np.broadcast_to(bias[:, None, None], (6, 3, 3)))


def test_gamma_and_groups_split_each_member_as_a_grouped_convolution_does():
    x, plain = noise(2, 5, 16), layers.Conv1D(24, 3, groups=8)
    packed = ours.PackedConv1D(12, 3, alpha=2, num_estimators=2, gamma=2, groups=2)
    plain.build(x.shape), packed.build(x.shape)
    packed.set_weights(randomise(plain))
    close(run(packed, x), run(plain, x))


@pytest.mark.core
@pytest.mark.parametrize("form", [Grouped.separate, Grouped.batched])
def test_every_form_gives_the_same_product(form):
    x, kernel, bias = noise(2, 3, 12), noise(4, 15), noise(15)
    expected = np.einsum("abgi,igo->abgo", x.reshape(2, 3, 3, 4), kernel.reshape(4, 3, 5))
    result = form(Grouped(ops.matmul, ops.add, 3), *map(ops.array, (x, kernel, bias)))
    close(ops.convert_to_numpy(result), expected.reshape(2, 3, 15) + bias)


@pytest.mark.core
@pytest.mark.parametrize("form", [Grouped.separate, Grouped.native])
def test_every_form_gives_the_same_convolution(form):
    x, kernel, bias = noise(2, 6, 12), noise(3, 4, 15), noise(15)
    windows = np.lib.stride_tricks.sliding_window_view(x.reshape(2, 6, 3, 4), 3, axis=1)
    expected = np.einsum("atgik,kigo->atgo", windows, kernel.reshape(3, 4, 3, 5))
    result = form(Grouped(ops.conv, ops.add, 3), *map(ops.array, (x, kernel, bias)))
    close(ops.convert_to_numpy(result), expected.reshape(2, 4, 15) + bias)


@pytest.mark.core
@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("kind", ["Dense", "Conv1D"])
def test_one_member_s_overflow_reaches_no_other(kind, bad):
    sizes = (8,) if kind == "Dense" else (8, 3)
    layer, x = getattr(ours, f"Packed{kind}")(*sizes, 2, 4, activation="relu"), noise(2, 5, 8)
    before = run(layer, x)
    x[..., 0] = bad
    np.testing.assert_array_equal(run(layer, x)[..., 4:], before[..., 4:])


@pytest.mark.parametrize("initializer", ["glorot_uniform", keras.initializers.GlorotUniform(1)])
@pytest.mark.parametrize(("first", "fan_in"), [(False, 100), (True, 400)])
def test_members_start_apart_at_the_scale_of_their_own_width(initializer, first, fan_in):
    layer = ours.PackedDense(100, 2, 4, first=first, kernel_initializer=initializer)
    layer.build((None, 400))
    blocks = np.array([block.ravel() for block in np.split(layer.get_weights()[0], 4, -1)])
    np.testing.assert_allclose(blocks.std(axis=1), np.sqrt(2 / (fan_in + 50)), rtol=0.05)
    assert np.abs(np.corrcoef(blocks) - np.eye(4)).max() < 0.08


@pytest.mark.core
@pytest.mark.parametrize(("axis", "data_format"), [(-1, "channels_last"), (1, "channels_first")])
def test_flatten_concatenate_and_normalisation_act_member_by_member(axis, data_format):
    a, b = ([noise(2, 3, 3, 3) * (1 + m) + m for m in range(4)] for _ in "ab")
    x = np.concatenate(a, axis)
    flat = [run(layers.Flatten(data_format), part) for part in a]
    close(run(ours.PackedFlatten(4, axis), x), np.concatenate(flat, -1))

    pairs = [np.concatenate(pair, axis) for pair in zip(a, b, strict=True)]
    joined = run(ours.PackedConcatenate(4, axis), [x, np.concatenate(b, axis)])
    close(joined, np.concatenate(pairs, axis))

    packed, plain = ours.PackedLayerNormalization(4, axis), layers.LayerNormalization(axis)
    packed.build(x.shape), plain.build(a[0].shape)
    blocks = [np.split(weight, 4) for weight in randomise(packed)]
    for result, part, *weights in zip(np.split(run(packed, x), 4, axis), a, *blocks, strict=True):
        plain.set_weights(weights)
        close(result, run(plain, part))


def test_width_is_the_floor_of_the_exact_product():
    assert ours.PackedDense(100, 0.29, 1).width == 29
    assert ours.PackedDense(7, 1.5, 5).width == 10


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((10, 2, 4, 2), ValueError, "20 outputs .* do not divide into 8 groups"),
        ((3, 2, 4, 2, False, True), ValueError, "12 outputs .* 8 groups"),
        ((1, 0.5, 1), ValueError, "0 outputs"),
        ((8, 0, 4), ValueError, "alpha must be a finite number, above 0"),
        ((8, float("nan"), 4), ValueError, "alpha must be a finite number, above 0"),
        ((8, "2", 4), TypeError, "alpha must be a finite number, above 0"),
        ((8, 2, 4.0), TypeError, "num_estimators"),
        ((8, 2, 0), ValueError, "num_estimators"),
        ((8, 2, 4, 1.0), TypeError, "gamma"),
        ((0, 2, 4), ValueError, "units"),
    ],
)
def test_bad_sizes_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ours.PackedDense(*arguments)


def test_inputs_and_options_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match=r"does not divide by 4.*first=True"):
        ours.PackedDense(8, 2, 4)(keras.Input((6,)))
    with pytest.raises(ValueError, match="groups must be 1"):
        ours.PackedConv2D(8, 3, 2, 4, first=True, groups=2)
    with pytest.raises(ValueError, match="would share the layer"):
        ours.PackedDense(8, 2, 4, activation=layers.PReLU())
    with pytest.raises(ValueError, match="list of 3 tensors"):
        ours.JoinMembers(3)([keras.Input((2,)), keras.Input((2,))])


def test_options_survive_the_configuration():
    layer = ours.PackedConv2D(
        8, (3, 1), 2, 4, 2, strides=2, kernel_regularizer="l2", bias_constraint="non_neg"
    )
    copy = keras.layers.deserialize(keras.layers.serialize(layer))
    assert copy.get_config() == layer.get_config()
    assert isinstance(copy.kernel_regularizer, keras.regularizers.L2)
    assert (copy.kernel_size, copy.strides, copy.gamma) == ((3, 1), (2, 2), 2)
