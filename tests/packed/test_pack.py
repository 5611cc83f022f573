import random

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import uncertainty_suite as us
from uncertainty_suite.layers import PackedConv2D, PackedDense, PackedFlatten
from uncertainty_suite.models import PackedEnsemble, pack

X = np.random.default_rng(0).normal(3, 2, size=(16, 6)).astype("float32")


def chain(*layers, shape=(6,)):
    return keras.Sequential([keras.Input(shape), *layers])


def members(model, x=X, training=False):
    return ops.convert_to_numpy(model.member_outputs(x, training))


def same_weights(a, b):
    return all(map(np.array_equal, a.get_weights(), b.get_weights()))


class Centre(keras.Layer):
    """Mixes the channels, with a weight of its own."""

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="random_normal")

    def call(self, x):
        return (x - ops.mean(x, -1, keepdims=True)) * self.gain


def test_the_tutorial_network():
    plain = chain(
        *(L.Conv2D(6, 5, activation="relu"), L.MaxPooling2D()),
        *(L.Conv2D(16, 5, activation="relu"), L.MaxPooling2D(), L.Flatten()),
        *(L.Dense(120, "relu"), L.Dense(84, "relu"), L.Dense(10)),
        shape=(32, 32, 3),
    )
    packed = pack(plain, num_estimators=4, alpha=2, gamma=1)
    assert (plain.count_params(), packed.count_params()) == (62_006, 63_552)
    assert packed.predict_samples(np.zeros((2, 32, 32, 3))).shape == (2, 4, 10)


def test_widths_round_up_to_whole_groups():
    packed = pack(chain(L.Dense(10), L.Dense(10), L.Dense(3)), num_estimators=4, gamma=2)
    kernels = [tuple(weight.shape) for weight in packed.weights[::2]]
    assert kernels == [(6, 24), (3, 24), (6, 12)]


def test_the_plain_model_and_the_global_random_state_are_left_alone():
    plain = chain(L.Dense(8), L.Dropout(0.5), L.Dense(2))
    weights, config, state = plain.get_weights(), plain.get_config(), random.getstate()
    first, second = pack(plain), pack(plain)
    assert random.getstate() == state
    assert not same_weights(first, second)
    assert same_weights(pack(plain, seed=3), pack(plain, seed=3))
    first.compile("sgd", "mse")
    first.train_on_batch(X, X[:, :2])
    assert plain.get_config() == config
    assert all(map(np.array_equal, plain.get_weights(), weights))


def test_keras_s_seed_makes_a_script_repeat():
    def script():
        keras.utils.set_random_seed(5)
        return pack(chain(L.Dense(8), L.Dense(2)))

    assert same_weights(script(), script())


def test_one_member_does_not_start_from_the_plain_model_s_weights():
    plain = chain(L.Dense(8))
    assert not same_weights(pack(plain, 1, 1), plain)


def test_fixed_seeds_still_give_different_members():
    seeded = {"kernel_initializer": keras.initializers.HeNormal(1)}
    recurrent = L.SimpleRNN(4, recurrent_initializer="identity", **seeded)
    packed = pack(chain(L.Reshape((2, 3)), recurrent))
    outputs = members(packed)
    assert len({outputs[:, member].tobytes() for member in range(4)}) == 4


def seeded_function(shape, dtype=None):
    return keras.random.normal(shape, seed=1)


@pytest.mark.parametrize("start", ["zeros", "identity", seeded_function])
def test_members_that_would_always_agree_are_refused(start):
    fixed = {"kernel_initializer": start}
    recurrent = L.SimpleRNN(4, recurrent_initializer=start, **fixed)
    for layers in (
        [L.Dense(8, **fixed), L.BatchNormalization(), L.Dense(2, **fixed)],
        [L.Reshape((2, 3)), recurrent, L.Dense(2, **fixed)],
    ):
        with pytest.raises(ValueError, match=r"all 4 are the same.*random initializer"):
            pack(chain(*layers))
    assert pack(chain(L.Dense(8), L.Dense(2, **fixed))).num_estimators == 4
    assert pack(chain(L.Reshape((2, 3)), L.GRU(4), L.Dense(2, **fixed))).num_estimators == 4


def test_a_trunk_or_a_layer_that_all_share_does_not_make_members_differ():
    inputs, join, tied = keras.Input((6,)), us.layers.JoinMembers(4, axis=0), L.Dense(2)
    trunk = L.Dense(8)(inputs)
    for outputs in (
        last(first=True, kernel_initializer="zeros")(trunk),
        join([trunk] * 4),
        join([tied(trunk) for _ in range(4)]),
    ):
        with pytest.raises(ValueError, match="look certain"):
            PackedEnsemble(inputs, outputs)
    assert PackedEnsemble(inputs, join([L.Dense(2)(trunk) for _ in range(4)])).num_estimators == 4


def test_preprocessing_and_a_frozen_backbone_keep_their_state_and_are_shared():
    scaling = L.Normalization()
    scaling.adapt(X)
    backbone = chain(L.Dense(5, "tanh"), L.BatchNormalization())
    backbone.trainable = False
    plain = chain(scaling, L.Lambda(lambda x: ops.tanh(x)), backbone, L.Dense(2))
    packed = pack(plain)
    assert [tuple(weight.shape) for weight in packed.trainable_weights] == [(5, 8), (8,)]
    assert not {*map(id, packed.weights)} & {*map(id, plain.weights)}
    for whole, own in zip(packed.trainable_weights, plain.trainable_weights, strict=True):
        whole.assign(np.tile(own.numpy(), 4))
    np.testing.assert_allclose(packed(X), plain(X), atol=1e-5)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="needs string tensors")
def test_a_vocabulary_is_kept():
    words = L.TextVectorization(output_sequence_length=3)
    words.adapt(["red green", "green blue"])
    inputs = keras.Input((1,), dtype="string")
    plain = keras.Model(inputs, L.Dense(2)(L.Flatten()(L.Embedding(6, 4)(words(inputs)))))
    packed = pack(plain)
    assert packed.get_layer(words.name).get_vocabulary() == words.get_vocabulary()
    assert packed.predict_samples(np.array([["red blue"]])).shape == (1, 4, 2)


def test_initial_values_given_as_arrays_keep_their_width():
    table = keras.initializers.Constant(np.arange(12.0).reshape(3, 4))
    embedding = L.Embedding(3, 4, embeddings_initializer=table, name="table")
    packed = pack(chain(embedding, L.Flatten(), L.Dense(1)))
    np.testing.assert_array_equal(packed.get_layer("table_member3").get_weights()[0], table.value)


def test_dropout_acts_in_training_alone_unless_a_nested_call_forbids_it():
    block = chain(L.Dense(8), L.Dropout(0.5))
    packed = pack(chain(block, L.Dense(2)))
    assert np.array_equal(members(packed), members(packed))
    assert not np.allclose(members(packed, training=True), members(packed))
    inputs = keras.Input((6,))
    plain = keras.Model(inputs, L.Dense(2)(block(inputs, training=False)))
    forbids = bool(ops.all(plain(X, training=True) == plain(X)))  # Keras 3.14 overrules the call
    packed = pack(plain)
    assert np.array_equal(members(packed, training=True), members(packed)) == forbids


def test_a_custom_activation_sees_one_member_at_a_time():
    def share_of_total(x):
        return ops.exp(x) / ops.sum(ops.exp(x), -1, keepdims=True)

    plain = chain(
        L.Dense(8, share_of_total, name="hidden"), L.Activation(share_of_total), L.Dense(1)
    )
    hidden = pack(plain).get_layer("hidden")(X)
    np.testing.assert_allclose(np.reshape(hidden, (16, 4, 4)).sum(-1), 1, rtol=1e-5)


@pytest.mark.parametrize(
    "layer", [lambda: Centre(name="odd"), lambda: L.Lambda(lambda x: x[:, ::-1], name="odd")]
)
def test_the_user_s_own_layer_is_refused_by_name_or_copied_for_each_member(layer):
    plain = chain(L.Dense(8, name="hidden"), layer(), L.Dense(2))
    with pytest.raises(ValueError, match=r"Cannot pack layer 'odd'.*separately=\['odd'\]"):
        pack(plain)
    packed = pack(plain, separately=["odd"])
    before = members(packed)
    kernel, bias = packed.get_layer("hidden").get_weights()
    assert kernel.shape == (6, 32)
    kernel[:, 0] += 1
    packed.get_layer("hidden").set_weights([kernel, bias])
    assert (members(packed) != before).any(axis=(0, 2)).tolist() == [True, False, False, False]


class Subclassed(keras.Model):
    def call(self, x):
        return x


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Subclassed, "Functional"),
        (lambda: keras.Sequential([L.Dense(2)]), "keras.Input"),
        (lambda: chain(L.Dense(2, trainable=False)), "no trainable weights"),
        (lambda: chain(L.Dense(4), L.Dense(2, trainable=False, name="ice")), "'ice'.*frozen"),
        (lambda: chain(L.Dense(4), L.Masking(name="holes"), shape=(2, 3)), "'holes'"),
        (lambda: chain(PackedDense(4, 2, 4, first=True)), "packed already"),
    ],
)
def test_what_pack_refuses(model, message):
    with pytest.raises(ValueError, match=message):
        pack(model())


def first(**options):
    return PackedConv2D(4, 1, 2, 4, first=True, **options)


def last(members=4, **options):
    return PackedDense(2, 2, members, last=True, **options)


def test_a_network_built_by_hand_keeps_its_layers():
    network = chain(first(), L.ReLU(), PackedFlatten(4), last(), L.Softmax(), shape=(2, 2, 3))
    x = np.random.default_rng(0).normal(size=(5, 2, 2, 3))
    expected = np.reshape(network(x), (4, 5, 2)).swapaxes(0, 1)
    np.testing.assert_allclose(PackedEnsemble(network).predict_samples(x), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (lambda: [first(), L.Flatten(name="bad"), last()], "'bad'.*us.layers.PackedFlatten"),
        (lambda: [first(), L.Dense(8, name="bad"), last()], "'bad'.*us.layers.PackedDense"),
        (lambda: [first(), L.LayerNormalization(name="bad"), last()], "'bad'.*PackedLayerNorm"),
        (lambda: [first(), L.Activation("softmax", name="bad"), last()], "'bad'.*SplitMembers"),
        (lambda: [first(), Centre(name="bad"), last()], "'bad'.*SplitMembers"),
        (lambda: [first(), L.Reshape((4, 2, 4), name="bad"), last()], "'bad'"),
        (lambda: [first(), L.MaxPooling2D(data_format="channels_first"), last()], "MaxPooling"),
        (lambda: [first(), first(name="bad"), last()], "'bad'.*must not have first=True"),
        (lambda: [last(name="bad")], "'bad'.*first=True"),
        (lambda: [first(), last(), L.BatchNormalization(name="bad")], "'bad'.*before"),
        (lambda: [first(), L.PReLU(alpha_constraint="max_norm", name="bad")], "'bad'.*constraint"),
        (lambda: [first(activity_regularizer=ops.max, name="bad"), last()], "'bad'.*regularizer"),
        (lambda: [first()], "last=True"),
        (lambda: [first(), last(2)], "one value of num_estimators"),
        (lambda: [L.Dense(2)], "us.models.pack"),
    ],
)
def test_a_network_built_by_hand_cannot_mix_its_members(layers, message):
    with pytest.raises(ValueError, match=message):
        PackedEnsemble(chain(*layers(), shape=(2, 2, 4)))


def test_a_stochastic_model_packs_like_any_other():
    layers = [keras.Input((6,)), L.Dense(8), us.layers.BernoulliDropout(0.1), L.Dense(2)]
    assert pack(us.models.StochasticSequential(layers)).count_params() == 7 * 16 + 5 * 8


@pytest.mark.parametrize("method", ["predict", "predict_step", "train_step", "compute_loss"])
@pytest.mark.parametrize("make", [pack, PackedEnsemble])
def test_a_model_that_does_more_than_run_its_layers_is_refused_with_a_remedy(make, method):
    def own(self, *args, **kwargs):
        raise NotImplementedError

    inputs = keras.Input((4,))
    last = L.Dense(3) if make is pack else PackedDense(3, 2, 4, first=True, last=True)
    model = type("Task", (keras.Model,), {method: own})(inputs, last(inputs))
    with pytest.raises(ValueError, match=rf"its own `{method}`.*keras.Model\(model.input"):
        make(model)
    assert make(keras.Model(model.input, model.output)).num_estimators == 4


class Scale(keras.Layer):
    """As in Keras's example of a vision transformer: no **kwargs, and an incomplete config."""

    def __init__(self, units, factor=1.0):
        super().__init__()
        self.dense, self.units, self.factor = L.Dense(units), units, factor

    def call(self, x):
        return self.factor * self.dense(x)

    def get_config(self):
        return super().get_config() | {"units": self.units}


class Double(keras.Layer):
    def __init__(self):
        super().__init__()

    def call(self, x):
        return 2 * x


def test_own_layers_that_take_no_kwargs_are_copied_with_their_arguments():
    packed = pack(chain(Double(), Scale(5, 3.0), Double(), L.Dense(2)), separately=[Scale, Double])
    assert [each.factor for each in packed.layers if isinstance(each, Scale)] == [3.0] * 4
    assert len(np.unique(members(packed)[0, :, 0])) == 4


def test_an_own_layer_that_cannot_be_copied_gets_a_remedy_that_works():
    class Shift(keras.Layer):
        def __init__(self, by):
            super().__init__()
            self.by = np.float32(by)

        def call(self, x):
            return x + self.by

        def get_config(self):
            return super().get_config()

    class Mended(Shift):
        def __init__(self, by, **kwargs):
            keras.Layer.__init__(self, **kwargs)
            self.by = np.float32(by)

        def get_config(self):
            return super().get_config() | {"by": self.by}

    with pytest.raises(ValueError, match=r"Shift.__init__ take \*\*kwargs.*get_config"):
        pack(chain(L.Dense(6), Shift(np.ones(6))), separately=Shift)
    packed = pack(chain(L.Dense(6), Mended(np.ones(6))), separately=Mended)
    assert members(packed).shape == (16, 4, 6)
