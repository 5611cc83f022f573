from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import losses, ops
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

import uncertainty_suite as us
from uncertainty_suite.models import PackedEnsemble, pack

STORED = Path(__file__).parent / "stored"
RNG = np.random.default_rng(0)
X = RNG.normal(0, 3, size=(24, 6)).astype("float32")
LABELS = RNG.integers(3, size=24)
WEIGHTS = RNG.uniform(size=24).astype("float32")


def small(*end, **options):
    layers = [keras.Input((6,)), L.Dense(8, "tanh", **options), *end]
    return pack(keras.Sequential(layers), seed=0)


def on_all_back_ends(case):
    return pytest.param(case, marks=pytest.mark.core)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def evaluate(model, *data):
    return model.test_on_batch(*data, return_dict=True)


@pytest.mark.parametrize("activation", [on_all_back_ends(None), "softmax", "log_softmax"])
def test_the_loss_is_the_members_and_the_metrics_are_the_ensemble_s(activation):
    model, from_logits = small(L.Dense(3, activation)), activation != "softmax"
    model.compile(
        loss=losses.SparseCategoricalCrossentropy(from_logits),
        metrics=["accuracy"],
        weighted_metrics=[keras.metrics.SparseCategoricalCrossentropy("nll", None, from_logits)],
    )
    samples = model.predict_samples(X)
    members = softmax(samples, -1) if from_logits else samples
    mean = members.mean(axis=1)
    close(model.predict(X, verbose=0), mean)
    close(model.predict_quantified(X, "max_softmax")[1], mean.max(-1))

    results = evaluate(model, X, LABELS, WEIGHTS)
    close(results["loss"], (-np.log(members[range(24), :, LABELS]) * WEIGHTS[:, None]).mean())
    close(results["nll"], log_loss(LABELS, mean, sample_weight=WEIGHTS))
    close(results["accuracy"], (mean.argmax(-1) == LABELS).mean())


@pytest.mark.parametrize("units", [1, 3])
def test_binary_logits_are_averaged_as_sigmoids(units):
    model, y = small(L.Dense(units)), (X[:, :units] > 0).astype("float32")
    nll = keras.metrics.BinaryCrossentropy("nll", from_logits=True)
    model.compile(loss=losses.BinaryCrossentropy(from_logits=True), metrics=[nll])
    mean = expit(model.predict_samples(X)).mean(axis=1)
    close(model.predict(X, verbose=0), mean)
    close(evaluate(model, X, y)["nll"], log_loss(y.ravel(), mean.ravel()))


def test_logits_are_known_from_the_plain_model_s_loss_or_from_an_argument():
    plain = keras.Sequential([keras.Input((6,)), L.Dense(3)])
    assert not np.allclose(np.sum(pack(plain)(X), -1), 1)
    told = pack(plain, from_logits=True)
    told.compile(loss=lambda y, logits: ops.sum(logits, -1))
    close(np.sum(told(X), -1), 1)
    plain.compile(loss=losses.CategoricalCrossentropy(from_logits=True))
    close(np.sum(pack(plain)(X), -1), 1)
    with pytest.raises(ValueError, match="classes last"):
        told.compile(loss=losses.CategoricalCrossentropy(from_logits=True, axis=1))


def root_mean_square(y, prediction):
    return ops.sqrt(ops.mean(ops.square(y - prediction)))


@pytest.mark.parametrize(
    "loss", [*map(on_all_back_ends, ["mse", root_mean_square]), losses.Huber(reduction="sum")]
)
def test_any_loss_is_taken_for_each_member_and_penalties_count_once_a_member(loss):
    model, y = small(L.Dense(2), kernel_regularizer=keras.regularizers.L2(0.1)), X[:, :2]
    model.compile("sgd", loss, metrics=["mae"])
    samples = model.predict_samples(X)
    function = losses.MeanSquaredError() if loss == "mse" else loss
    each = [float(function(ops.array(y), ops.array(samples[:, m]))) for m in range(4)]
    penalty = 0.1 * np.square(model.get_weights()[0]).sum() / 4
    results = model.train_on_batch(X, y, return_dict=True)
    close(results["loss"], np.mean(each) + penalty)
    close(results["mae"], np.abs(samples.mean(axis=1) - y).mean())


@pytest.mark.core
def test_a_training_step_moves_each_member_as_it_would_move_alone_in_one_pass():
    def layers(width):
        return [keras.Input((6,)), L.Dense(width), L.BatchNormalization(), L.Dense(3, "softmax")]

    packed, alone = pack(keras.Sequential(layers(8))), keras.Sequential(layers(4))
    alone.set_weights([np.split(whole, 4, -1)[1] for whole in packed.get_weights()])
    for model, rate in ((packed, 0.4), (alone, 0.1)):
        model.compile(keras.optimizers.SGD(rate), "sparse_categorical_crossentropy")
        model.fit(X, LABELS, class_weight={0: 1, 1: 2, 2: 0.5}, shuffle=False, verbose=0)
    for whole, own in zip(packed.get_weights(), alone.get_weights(), strict=True):
        np.testing.assert_allclose(np.split(whole, 4, -1)[1], own, atol=1e-5)


@pytest.mark.core
def test_regularizers_and_constraints_see_one_member_at_a_time():
    def layers(width):
        orthogonal = keras.regularizers.OrthogonalRegularizer(1.0, "columns")
        unit = keras.constraints.UnitNorm(axis=1)
        return [
            keras.Input((6,)),
            L.Dense(width, kernel_regularizer=orthogonal, kernel_constraint=unit),
            L.Dense(3, "softmax", bias_constraint="unit_norm", activity_regularizer="l2"),
        ]

    packed, alone = pack(keras.Sequential(layers(8))), keras.Sequential(layers(4))
    alone.set_weights([np.split(whole, 4, -1)[1] for whole in packed.get_weights()])
    for model, rate in ((packed, 0.4), (alone, 0.1)):
        model.compile(keras.optimizers.SGD(rate), "sparse_categorical_crossentropy")
        model.train_on_batch(X, LABELS)
    for whole, own in zip(packed.get_weights(), alone.get_weights(), strict=True):
        np.testing.assert_allclose(np.split(whole, 4, -1)[1], own, atol=1e-5)


def test_a_plain_layer_whose_rule_would_tie_the_members_is_copied_for_each():
    normalise = L.BatchNormalization(gamma_constraint="unit_norm", name="norm")
    spread = L.Dense(8, activity_regularizer="orthogonal_regularizer", name="spread")
    model = small(normalise, spread, L.Dense(1))
    assert model.get_layer("norm_member3").gamma.shape == (4,)
    assert model.get_layer("spread_member3").kernel.shape == (4, 4)


@pytest.mark.core
def test_the_penalties_of_a_shared_trunk_count_in_full():
    def penalties():
        return {"kernel_regularizer": keras.regularizers.L2(0.1), "activity_regularizer": "l1"}

    trunk = L.Dense(5, **penalties())
    heads = us.layers.PackedDense(2, 2, 4, first=True, last=True, **penalties())
    model = PackedEnsemble(keras.Sequential([keras.Input((6,)), trunk, heads]))
    model.compile(keras.optimizers.SGD(1.0), lambda y, predicted: 0 * predicted)
    shared, _, own, _ = model.get_weights()
    of_trunk = 0.1 * np.square(shared).sum() + 0.01 * np.abs(X @ shared).sum() / 24
    of_heads = 0.1 * np.square(own).sum() + 0.01 * np.abs(X @ shared @ own).sum() / 24
    close(model.train_on_batch(X, X[:, :2]), of_trunk + of_heads / 4)
    signs = np.sign(X @ shared) + np.sign(X @ shared @ own) @ own.T / 4
    gradient = 0.2 * shared + 0.01 * X.T @ signs / 24
    close(model.get_weights()[0], shared - gradient)


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum"])
def test_padding_counts_in_neither_loss_nor_metrics(reduction):
    layers = [keras.Input((3,)), L.Embedding(5, 4, mask_zero=True), L.Dense(3, "softmax")]
    model, x = pack(keras.Sequential(layers), seed=0), np.array([[1, 2, 0], [3, 0, 0]])
    loss = losses.SparseCategoricalCrossentropy(reduction=reduction)
    model.compile(loss=loss, metrics=["sparse_categorical_crossentropy"])
    y = np.array([[0, 1, 0], [2, 0, 0]])
    first = evaluate(model, x, y)
    model.reset_metrics()
    assert evaluate(model, x, np.where(x, y, 1)) == first


@pytest.mark.parametrize("as_dict", [False, True])
def test_several_inputs_and_outputs_keep_their_names(as_dict):
    inputs = {"a": keras.Input((6,), name="a"), "b": keras.Input((2,), name="b")}
    hidden = L.Dense(8)(L.Concatenate()([L.Dense(4)(inputs["a"]), inputs["b"]]))
    outputs = {"kind": L.Dense(3, name="kind")(hidden), "size": L.Dense(1, name="size")(hidden)}
    model = pack(keras.Model(inputs, outputs if as_dict else list(outputs.values())))
    loss = {"kind": losses.SparseCategoricalCrossentropy(from_logits=True), "size": "mse"}
    model.compile("sgd", loss, loss_weights={"kind": 1, "size": 0.1}, metrics={"size": ["mae"]})
    x, y = {"a": X, "b": X[:, :2]}, {"kind": LABELS, "size": WEIGHTS}
    history = model.fit(x, y if as_dict else list(y.values()), verbose=0).history
    assert set(history) == {"loss", "kind_loss", "size_loss", "size_mae"}
    kinds, sizes = keras.tree.flatten(model.predict(x, verbose=0))
    close(kinds.sum(-1), 1)
    close(sizes, keras.tree.flatten(model.predict_samples(x))[1].mean(axis=1))


def test_half_precision_trains_and_averages_in_float32():
    half = {"dtype": "mixed_bfloat16"}
    model = small(L.LayerNormalization(**half), L.Dense(3, "softmax", **half), **half)
    model.compile("sgd", "sparse_categorical_crossentropy")
    assert np.isfinite(model.train_on_batch(X, LABELS))
    assert model.predict(X, verbose=0).dtype == np.float32


def test_it_learns_digits_and_doubts_noise(digits):
    layers = [keras.Input((64,)), L.Dense(64, "relu"), L.Dense(64, "relu"), L.Dense(10, "softmax")]
    model = pack(keras.Sequential(layers), seed=0)
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    ten_epochs = np.tile(digits.x_train, (10, 1)), np.tile(digits.y_train, 10)
    model.fit(*ten_epochs, 100, shuffle=False, verbose=0)
    predictions, familiar = model.predict_quantified(digits.x_test, "mutual_information")
    noise = np.random.default_rng(0).uniform(size=(200, 64))
    strange = model.predict_quantified(noise, "mutual_information", batch_size=64)[1]
    assert (predictions == digits.y_test).mean() > 0.93
    assert np.median(strange) > 10 * np.median(familiar)
    monitor = us.monitors.QuantifierMonitor(model, "mutual_information")
    monitor.fit(digits.x_train, digits.y_train).calibrate(digits.x_test, false_alarm_rate=0.1)
    assert monitor.evaluate(noise).mean() > 0.5


def test_the_benchmark_takes_it():
    layers = [keras.Input((8, 8)), L.Flatten(), L.Dense(32, "relu"), L.Dense(10, "softmax")]
    model, data = pack(keras.Sequential(layers), seed=0), us.data.load_dataset("digits")
    train = data.get_ID_train()
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    model.fit(train.x, train.y, 100, epochs=5, shuffle=False, verbose=0)
    monitors = {"members": us.monitors.QuantifierMonitor(model, "entropy"), "knn": "knn"}
    ranking = us.benchmark.run(model, data, monitors).ranking
    assert set(ranking.index) == set(monitors)
    assert (ranking["AUROC"] > 0.6).all()


def test_samples_follow_the_weights_and_mark_bad_rows():
    model, x = small(L.Dense(1)), X.copy()
    x[3, 0] = np.nan
    before = model.predict_samples(x, batch_size=5)
    assert np.isnan(before).any(axis=(1, 2)).tolist() == [row == 3 for row in range(24)]
    model.weights[-1].assign_add(np.ones(4))
    close(model.predict_samples(x), before + 1)
    with pytest.raises(TypeError, match="num_processes"):
        model.predict_samples(X, num_processes=2)


def test_one_member_cannot_pass_for_certainty():
    model = pack(keras.Sequential([keras.Input((6,)), L.Dense(3, "softmax")]), 1, 1)
    with pytest.raises(ValueError, match="sample"):
        model.predict_quantified(X, "var_ratio")


@pytest.mark.core
def test_saving_keeps_the_class_the_logits_and_the_optimizer(tmp_path):
    model = small(L.LayerNormalization(), L.Dense(3))
    model.compile("adam", losses.SparseCategoricalCrossentropy(from_logits=True))
    model.train_on_batch(X, LABELS)
    model.predict_samples(X)
    model.save(tmp_path / "model.keras")
    bare = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    close(bare.predict(X, verbose=0), model.predict(X, verbose=0))
    loaded = us.models.load_model(tmp_path / "model.keras")
    assert isinstance(loaded, PackedEnsemble)
    model.train_on_batch(X, LABELS), loaded.train_on_batch(X, LABELS)
    close(loaded.predict_samples(X), model.predict_samples(X))


@pytest.mark.core
def test_a_stored_file_opens_and_gives_the_same_results():
    model = us.models.load_model(STORED / "packed.keras")
    with np.load(STORED / "packed.npz") as stored:
        close(model.predict_samples(stored["x"]), stored["samples"])
        close(model.predict(stored["x"], verbose=0), softmax(stored["samples"], -1).mean(axis=1))


def test_export_serves_any_batch_size(tmp_path):
    tf = pytest.importorskip("tensorflow")
    model = us.models.load_model(STORED / "packed.keras")
    model.export(tmp_path / "served", verbose=False)
    x = RNG.normal(size=(7, 6, 6, 2)).astype("float32")
    served = tf.saved_model.load(tmp_path / "served")
    for rows in (x, x[:1]):
        close(served.serve(rows), model.predict(rows, verbose=0))
