import keras
import numpy as np
import pytest

from uncertainty_suite import drift, models


@pytest.fixture
def model():
    layers = keras.layers
    seeded = {"kernel_initializer": keras.initializers.HeNormal(0)}
    hidden = layers.Dense(8, activation="relu", name="hidden", **seeded)
    head = layers.Dense(3, activation="softmax", **seeded)
    return keras.Sequential([keras.Input((64,)), hidden, layers.Dropout(0.3), head])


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
def test_only_the_same_model_is_accepted_later(model, digits, tmp_path):
    detector = drift.KernelMMDDriftDetector(feature_extractor=model).fit(digits.x_train[:100])
    detector.save(tmp_path / "mmd.h5")
    batch = digits.x_test[:50]
    assert drift.load(tmp_path / "mmd.h5", model).test(batch) == detector.test(batch)
    with pytest.raises(ValueError, match="fitted with a Keras model or layer, got ModelFeatures"):
        drift.load(tmp_path / "mmd.h5", drift.ModelFeatures(model))
    model.set_weights([2 * weight for weight in model.get_weights()])
    with pytest.raises(ValueError, match="other weights"):
        drift.load(tmp_path / "mmd.h5", model)
    with pytest.raises(ValueError, match="changed since fit"):
        detector.test(batch)


@pytest.mark.core
def test_drift_in_uncertainty(model, digits):
    extractor = drift.UncertaintyFeatures(model, ["softmax_entropy", "mutual_information"])
    probs = model.predict(digits.x_test, verbose=0)
    entropy = extractor(digits.x_test)[:, 0]
    assert np.corrcoef(entropy, -(probs * np.log(probs)).sum(axis=1))[0, 1] > 0.9999
    detector = drift.KSDriftDetector(extractor).fit(digits.x_train[:300])
    assert not detector.test(digits.x_test[:100]).is_drift
    assert detector.test(5 * digits.x_test[:100]).is_drift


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
    with pytest.raises(ValueError, match="changed since fit"):
        detector.test(batch)
    with pytest.raises(ValueError, match="other weights"):
        drift.load(tmp_path / "ks.h5", extractor)


def test_inputs_in_a_tuple_seed_their_samples_as_those_in_a_list(model, digits):
    inputs = [keras.Input((64,)), keras.Input((64,))]
    extractor = drift.UncertaintyFeatures(keras.Model(inputs, model(sum(inputs))), "mi")
    pair = digits.x_test[:5], digits.x_test[5:10]
    np.testing.assert_array_equal(extractor(pair), extractor(list(pair)))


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
