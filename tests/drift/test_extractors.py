import keras
import numpy as np
import pandas as pd
import pytest

from uncertainty_suite import drift, load, models


def classifier():
    layers = keras.layers
    seeded = {"kernel_initializer": keras.initializers.HeNormal(0)}
    hidden = layers.Dense(8, activation="relu", name="hidden", **seeded)
    head = layers.Dense(3, activation="softmax", **seeded)
    return keras.Sequential([keras.Input((64,)), hidden, layers.Dropout(0.3), head])


@pytest.fixture(scope="module")
def model():
    """Shared, so that it is compiled once. A test that changes weights makes its own."""
    return classifier()


@pytest.mark.core
def test_models_and_layers_give_their_outputs(model, digits):
    x, hidden = digits.x_test[:40], model.get_layer("hidden")
    for extractor, expected in (
        (model, model(x)),
        (hidden, hidden(x)),
        (drift.ModelFeatures(model), hidden(x)),
        (drift.ModelFeatures(model, "hidden"), hidden(x)),
    ):
        found = drift.KSDriftDetector(extractor).fit(x).reference_.numbers
        np.testing.assert_allclose(found, keras.ops.convert_to_numpy(expected), atol=1e-5)


@pytest.mark.core
def test_only_the_same_model_is_accepted_later(digits, tmp_path):
    model = classifier()
    detector = drift.KernelMMDDriftDetector(feature_extractor=model).fit(digits.x_train[:100])
    detector.save(tmp_path / "mmd.h5")
    batch = digits.x_test[:50]
    assert drift.load(tmp_path / "mmd.h5", model).test(batch) == detector.test(batch)
    with pytest.raises(ValueError, match="fitted with a Keras model or layer, got ModelFeatures"):
        drift.load(tmp_path / "mmd.h5", drift.ModelFeatures(model))
    model.set_weights([2 * weight for weight in model.get_weights()])
    with pytest.raises(ValueError, match="other weights"):
        drift.load(tmp_path / "mmd.h5", model)
    with pytest.raises(ValueError, match=r"changed since .*fit"):
        detector.test(batch)


@pytest.mark.core
def test_drift_in_uncertainty(model, digits):
    extractor = drift.UncertaintyFeatures(model, ["softmax_entropy", "mutual_information"])
    x = digits.x_test[:100]
    probs, entropy = keras.ops.convert_to_numpy(model(x)), extractor(x)[:, 0]
    assert np.corrcoef(entropy, -(probs * np.log(probs)).sum(axis=1))[0, 1] > 0.9999
    detector = drift.KSDriftDetector(extractor).fit(digits.x_train[:100])
    assert not detector.test(x).is_drift
    assert detector.test(5 * x).is_drift


def test_an_ensemble_that_has_changed_is_refused(digits, tmp_path):
    def create(member):
        return keras.Sequential([keras.Input((64,)), keras.layers.Dense(3, "softmax")]), None

    def double(member, model):
        model.set_weights([2 * weight for weight in model.get_weights()])
        return model, None

    ensemble = models.LazyEnsemble(2, tmp_path / "members", default_num_processes=0, seed=0)
    ensemble.create(create)
    extractor, batch = drift.UncertaintyFeatures(ensemble), digits.x_test[:50]
    detector = drift.KSDriftDetector(extractor).fit(digits.x_train[:100])
    detector.save(tmp_path / "ks.h5")
    assert drift.load(tmp_path / "ks.h5", extractor).test(batch) == detector.test(batch)
    ensemble.modify(double, models=[1])
    with pytest.raises(ValueError, match=r"changed since .*fit"):
        detector.test(batch)
    with pytest.raises(ValueError, match="other weights"):
        drift.load(tmp_path / "ks.h5", extractor)


def test_inputs_in_a_tuple_are_read_as_those_in_a_list(model, digits):
    inputs = [keras.Input((64,)), keras.Input((64,))]
    extractor = drift.UncertaintyFeatures(keras.Model(inputs, model(sum(inputs))), "mi")
    pair = digits.x_test[:5], digits.x_test[5:10]
    np.testing.assert_array_equal(extractor(pair), extractor(list(pair)))


def test_uncertainty_is_a_rows_own_and_keeps_the_masks_of_the_fit(model, digits, tmp_path):
    x, path = digits.x_test[:40], tmp_path / "ks.h5"
    extractor = drift.UncertaintyFeatures(model, "mi", num_samples=4, seed=3)
    np.testing.assert_allclose(extractor(x[::-1])[::-1], extractor(x), atol=1e-5)
    drift.KSDriftDetector(extractor).fit(x).save(path)
    other_seed = drift.UncertaintyFeatures(model, "mi", num_samples=4, seed=4)
    assert drift.load(path, other_seed).score(x) == load(path, model).score(x) == 0
    assert abs(other_seed(x) - extractor(x)).max() > 1e-3


def test_padding_is_left_out_of_uncertainty(rng):
    parts = [keras.layers.Embedding(9, 4, mask_zero=True), keras.layers.Dense(3, "softmax")]
    tagger = keras.Sequential([keras.Input((None,), dtype="int32"), *parts])
    x = rng.integers(1, 9, (6, 4))
    wanted = tagger.predict(x, verbose=0).max(axis=-1).mean(axis=1, keepdims=True)
    found = drift.UncertaintyFeatures(tagger, "max_softmax")(np.pad(x, [(0, 0), (0, 3)]))
    np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_model_reads_streams_and_single_rows(model, digits):
    batches = ((part, np.zeros(50)) for part in np.split(digits.x_train[:200], 4))
    detector = drift.OnlineMMDDriftDetector(100, 10, drift.ModelFeatures(model), seed=0).fit(
        batches
    )
    assert any(detector.update(1 - row).is_drift for row in digits.x_test[:10])


def test_a_gap_in_the_input_is_named_before_the_model_runs(model, digits):
    x = digits.x_test[:9].copy()
    x[4, 60] = np.nan
    with pytest.raises(ValueError, match="row 4, column 60"):
        drift.KSDriftDetector(model).fit(x)


@pytest.mark.parametrize("shape", [(), (5,), (50, 2), (28, 28), (33, 20, 3), (6, 7, 8, 1)])
def test_the_encoder_fits_any_shape(shape, rng):
    x, encoder = rng.random((120, *shape)), drift.UntrainedEncoder(features=6)
    assert encoder(x).shape == (120, 6)
    np.testing.assert_allclose(encoder(x[3:4]), encoder(x)[3:4], atol=1e-4)
    assert drift.KSDriftDetector(encoder).fit(x[:60]).test(x[60:] + 0.5).is_drift


@pytest.mark.parametrize(
    "kind",
    [*(pytest.param(k, marks=pytest.mark.core) for k in ("features", "uncertainty")), "encoder"],
)
def test_repeated_inputs_are_no_drift_in_batches_of_any_size(kind, model, digits, rng):
    extractor = {
        "features": drift.ModelFeatures(model),
        "uncertainty": drift.UncertaintyFeatures(model),
        "encoder": drift.UntrainedEncoder(),
    }[kind]
    rows = digits.x_test[[0, 0, 0, 1, 2]]
    detector = drift.KSDriftDetector(extractor).fit(np.tile(rows, (400, 1)))
    assert [detector.score(np.tile(rows, (times, 1))) for times in (1, 3, 20)] == [0, 0, 0]


def test_rounding_is_no_drift_but_a_small_shift_is(rng):
    def rounds_by_batch_size(x):
        return x * np.float32(1 + 5e-7 * (len(x) < 100))

    rows = np.float32([[1e5, 2e5, 1]] * 4 + [[3e5, 2e5, 0]])
    x, ks = np.tile(rows, (40, 1)), drift.KSDriftDetector(rounds_by_batch_size)
    assert ks.fit(x).score(x[:50]) == 0
    assert ks.test(x[:50] * np.float32([1, 1, 1.01])).moved == [2]
    online = drift.OnlineMMDDriftDetector(500, 10, rounds_by_batch_size, seed=0).fit(x)
    assert not any(online.update(row).is_drift for row in x[:50])


def test_the_encoder_takes_only_the_shape_that_it_was_built_for(rng):
    x, encoder = rng.random((100, 8, 8)), drift.UntrainedEncoder()
    for reference in (x, list(x), iter(np.split(x, 4))):
        detector = drift.KSDriftDetector(encoder).fit(reference)
        assert detector.score(x[:, None]) == detector.score(x)
        with pytest.raises(ValueError, match=r"shape \(8, 8\).*\(100, 64\)"):
            detector.test(x.reshape(100, 64))
    with pytest.raises(ValueError, match=r"one row of shape \(8, 8\).*\(2, 8, 8\)"):
        drift.OnlineMMDDriftDetector(20, 5, encoder).fit(x).update(x[:2])


def test_a_function_gets_the_batches_of_a_stream(rng):
    x = rng.random((3000, 4))
    batches = ((part, np.zeros(100)) for part in np.split(x, 30))
    found = drift.KSDriftDetector(lambda batch: batch[:, :2]).fit(batches).reference_.numbers
    np.testing.assert_array_equal(found, x[:, :2])
    with pytest.raises(ValueError, match="one array from feature_extractor, got 2"):
        drift.KSDriftDetector(lambda batch: [batch, batch]).fit(x)


def test_the_entries_of_a_row_are_never_taken_for_rows(rng):
    data_set = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices
    x, y, detector = rng.random((60, 3)), np.arange(60) % 2, drift.KSDriftDetector()
    for rows in (data_set(x), data_set((x, np.eye(2)[y])), iter(x), iter(x.tolist())):
        with pytest.raises(ValueError, match=r"shape \(3,\), which could be rows or batches"):
            detector.fit(rows)
    for rows in (data_set(x).batch(7), data_set((x, y)), data_set((x, y)).batch(6, True)):
        np.testing.assert_array_equal(detector.fit(rows).reference_.numbers, x)
    assert detector.score(data_set(x)) == detector.score(iter(x)) == 0


@pytest.mark.core
def test_a_row_of_several_inputs_may_hold_plain_lists(rng):
    inputs = {name: keras.Input((2,), name=name) for name in "ab"}
    x = {name: rng.random((50, 2)) for name in inputs}
    model = keras.Model(inputs, inputs["a"] - inputs["b"])
    found = []
    for convert in (np.array, list):
        detector = drift.OnlineMMDDriftDetector(20, 5, model, seed=0).fit(x)
        found.append([detector.update({k: convert(x[k][i]) for k in x}) for i in range(5)])
    assert found[0] == found[1]


def test_an_experiment_holds_its_extractor_to_the_reference(digits):
    model, table = classifier(), pd.DataFrame(digits.x_test)
    experiment = drift.DriftDetectionExperiment(drift.KSDriftDetector(), model).post_training(table)
    expected = experiment.evaluate(table, table, 10)[0]
    assert experiment.evaluate(table, table.iloc[:, ::-1], 10)[0] == expected
    model.set_weights([2 * weight for weight in model.get_weights()])
    with pytest.raises(ValueError, match=r"changed since .*fit.*post_training"):
        experiment.evaluate(table, table)
