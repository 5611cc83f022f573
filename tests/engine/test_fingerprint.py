"""A fingerprint follows all that changes an output, and nothing else."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import uncertainty_suite as us
from uncertainty_suite.engine.fingerprint import checksum_of, fingerprint

pytestmark = pytest.mark.core
on_tensorflow = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="text layers need TensorFlow"
)


@keras.saving.register_keras_serializable("fingerprint_tests")
class Scaled(layers.Layer):
    def __init__(self, factor, **kwargs):
        super().__init__(**kwargs)
        self.factor, self.calls = factor, 0

    def call(self, x):
        self.calls += 1
        return x * np.float32(self.factor)


def network(middle=lambda x: x, activation="relu"):
    x = keras.Input((3,))
    ones = keras.initializers.Ones()
    return keras.Model(x, layers.Dense(2, activation, kernel_initializer=ones)(middle(x)))


def change(then, now, sampled=False):
    return fingerprint(then).change_to(fingerprint(now), sampled)


SETTINGS = {
    "rescaling": lambda v: layers.Rescaling(v),
    "normalization": lambda v: layers.Normalization(mean=v, variance=1.0),
    "division": lambda v: lambda x: x / v,
    "array": lambda v: lambda x: x * np.array([1, 1, v], "float32"),
    "operation": lambda v: lambda x: ops.clip(x, 0, v),
    "slope": lambda v: layers.LeakyReLU(v),
    "custom": Scaled,
    "nested": lambda v: keras.Sequential([layers.Rescaling(1, v)]),
    "added": lambda v: layers.Identity() if v > 2 else lambda x: x,
    "wiring": lambda v: lambda x: [x, (y := layers.ReLU()(x))][v > 2] * layers.ELU()(y),
    "lambda": lambda v: layers.Lambda((lambda x: x * 2) if v > 2 else (lambda x: x * 3)),
}


@pytest.mark.parametrize("make", SETTINGS.values(), ids=SETTINGS)
def test_each_setting_counts_and_names_do_not(make):
    assert change(network(make(2.0)), network(make(2.0))) is None
    assert "settings have changed" in change(network(make(2.0)), network(make(255.0)))


def test_the_error_says_what_changed():
    found = change(network(), network(activation="tanh"))
    assert found == "settings have changed (Dense 1: activation was relu, and is tanh)"


def test_a_setting_that_only_one_version_of_keras_has_does_not_count():
    then, now = fingerprint(network()), fingerprint(network())
    del then.settings["Dense 1"]["use_bias"], now.settings["Dense 1"]["units"]
    assert then.change_to(now) is None


def test_noise_counts_only_for_what_samples():
    first, second = (network(layers.Dropout(rate, name="noise")) for rate in (0.3, 0.02))
    quiet = us.models.stochastic_from_keras(first, exclude=["noise"])
    assert change(first, second) is change(first, quiet) is None
    assert "Dropout 1: rate was 0.3, and is 0.02" in change(first, second, sampled=True)
    assert "sampled was True, and is False" in change(first, quiet, sampled=True)


def test_attributes_set_later_count_but_counters_do_not():
    model = network(layer := Scaled(2.0))
    before = fingerprint(model, quick=True)
    model(np.ones((1, 3)))
    assert layer.calls and before.change_to(fingerprint(model, quick=True)) is None
    layer.factor = 3.0
    assert "factor was 2, and is 3" in before.change_to(fingerprint(model, quick=True))


def test_a_preprocessor_outside_the_graph_counts():
    bare, first, second = network(), network(), network()
    vars(first)["preprocessor"], vars(second)["preprocessor"] = map(layers.Rescaling, (1, 0.5))
    assert "preprocessor: scale was 1, and is 0.5" in change(first, second)
    assert "preprocessor was" in change(bare, first)


def recurrent():
    return keras.Sequential(
        [
            keras.Input((5,), dtype="int32"),
            layers.Embedding(9, 4, mask_zero=True),
            layers.Bidirectional(layers.GRU(3, dropout=0.1, return_sequences=True)),
            layers.TimeDistributed(layers.Dense(2, layers.LeakyReLU(0.1))),
            layers.GlobalAveragePooling1D(),
        ]
    )


def attention():
    x = keras.Input((5, 4))
    y = layers.MultiHeadAttention(2, 2, dropout=0.1)(x, x, use_causal_mask=True)
    y = layers.Normalization(mean=[0.1] * 4, variance=np.full(4, 0.3))(y + x) / 255.0
    y = layers.Rescaling(np.arange(4.0) / 7)(Scaled((0.1,))(y[:, 0]))
    return keras.Model(x, layers.BatchNormalization()(ops.mean(y, axis=1, keepdims=True)))


def adapted(layer, data):
    layer.adapt(data)
    return keras.Sequential(
        [keras.Input((1,), dtype=data.dtype.name.replace("object", "string")), layer]
    )


def text(words="a b b"):
    return adapted(
        layers.TextVectorization(output_mode="tf_idf"), np.array([[words], ["b"]], object)
    )


def bins():
    return adapted(layers.Discretization(num_bins=3), np.arange(9.0, dtype="float32")[:, None] / 7)


@pytest.mark.parametrize(
    "make",
    [recurrent, attention, *(pytest.param(each, marks=on_tensorflow) for each in (text, bins))],
)
def test_saving_freezing_and_wrapping_change_nothing(make, tmp_path):
    model = make()
    before, quick = fingerprint(model), fingerprint(model, quick=True)
    wrapper = us.models.stochastic_from_keras(model)
    model.trainable = False
    assert quick.change_to(fingerprint(model, quick=True), sampled=True) is None
    for index, each in enumerate((model, wrapper)):
        each.save(tmp_path / f"{index}.keras")
        for same in (each, keras.saving.load_model(tmp_path / f"{index}.keras")):
            assert before.change_to(fingerprint(same), sampled=True) is None


@on_tensorflow
def test_a_vocabulary_counts():
    assert "vocabulary was" in change(text(), text("c b b"))


def test_the_checksum_sees_any_value_of_a_small_weight_and_any_unit_of_a_large_one():
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(600, 600), (3, 3, 64, 96), (100, 100)]]
    weights = [keras.Variable(array, dtype="float32") for array in arrays]
    before = checksum_of(weights)()
    places = [(0, np.s_[:, i]) for i in range(0, 600, 7)] + [
        (0, np.s_[i]) for i in range(0, 600, 7)
    ]
    places += [(1, np.s_[..., i]) for i in range(96)] + [(1, np.s_[:, :, i]) for i in range(64)]
    for index, place in [*places, (2, (17, 33))]:
        pruned = arrays[index].copy()
        pruned[place] = 0
        weights[index].assign(pruned)
        assert checksum_of(weights)() != before
        weights[index].assign(arrays[index])
    assert checksum_of(weights)() == before


def test_the_quick_fingerprint_stays_the_same_over_many_calls_and_still_notices():
    model = keras.Sequential([keras.Input((200,)), keras.layers.Dense(100), keras.layers.Dense(2)])
    first = fingerprint(model, quick=True)
    assert all(first.change_to(fingerprint(model, quick=True)) is None for _ in range(80))
    model.layers[0].kernel.assign(model.layers[0].kernel + 1)
    assert first.change_to(fingerprint(model, quick=True))
