"""Predictions are those of the members' files, as Keras alone would give them."""

import keras
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

from uncertainty_suite import quantifiers, quantify
from uncertainty_suite.models import LazyEnsemble
from uncertainty_suite.models.ensemble import compiled, prediction
from uncertainty_suite.quantifiers import Head


@pytest.mark.core
def test_samples_and_mean_are_the_members(ensemble, by_keras, x):
    expected = by_keras(ensemble, x)
    for _ in ("from the files", "from memory"):
        np.testing.assert_allclose(ensemble.predict_samples(x), expected, atol=1e-6)
    np.testing.assert_allclose(ensemble.predict(x), expected.mean(axis=1), atol=1e-6)
    _, information = ensemble.predict_quantified(x, "mutual_information")
    total, noise = entropy(expected.mean(1), base=2, axis=1), entropy(expected, base=2, axis=2)
    np.testing.assert_allclose(information, total - noise.mean(axis=1), atol=1e-5)


def test_every_quantifier_on_a_subset(ensemble, by_keras, x):
    samples = by_keras(ensemble, x, [0, 2])
    names = [name for name in quantifiers.names() if quantifiers.get(name).min_samples <= 2]
    assert len(names) >= 9
    for name in names:
        found = ensemble.predict_quantified(x, name, models=[0, 2])
        np.testing.assert_allclose(found[1], quantify(samples, name, sampled=True)[1], atol=1e-5)


def test_quantify_predictions(ensemble, by_keras, x):
    def outputs(id_, model):
        return model(x[::2])

    [(labels, confidence)] = ensemble.quantify_predictions(["softmax"], outputs, models=[1, 2])
    mean = by_keras(ensemble, x[::2], [1, 2]).mean(axis=1)
    np.testing.assert_array_equal(labels, mean.argmax(axis=1))
    np.testing.assert_allclose(confidence, mean.max(axis=1), atol=1e-6)
    found = ensemble.quantify_predictions("sm", lambda i, _: [[i, -i]], head=Head.SIGMOID_LOGITS)
    assert found.scores.shape == (1, 2)


def test_a_change_is_seen_by_the_next_prediction(ensemble, by_keras, x):
    def negate(id_, model):
        model.set_weights([-each for each in model.get_weights()])
        return model, None

    ensemble.predict(x)
    LazyEnsemble.load(ensemble.model_save_path).modify(negate)
    np.testing.assert_allclose(ensemble.predict_samples(x), by_keras(ensemble, x), atol=1e-6)


@pytest.mark.core
def test_each_member_keeps_its_own_normalization(tmp_path, classifier, by_keras, x):
    def create(id_):
        model, _ = classifier(id_, [keras.layers.Normalization()])
        model.layers[0].adapt(np.random.default_rng(id_ // 2).normal(id_ // 2, size=(9, 64)))
        return model, None

    ensemble = LazyEnsemble(3, tmp_path)
    ensemble.create(create)
    expected = by_keras(ensemble, x)
    for _ in range(2):
        np.testing.assert_allclose(ensemble.predict_samples(x), expected, atol=1e-5)


def test_each_member_keeps_its_own_vocabulary(tmp_path):
    if keras.config.backend() != "tensorflow":
        pytest.skip("only TensorFlow models take text")

    def create(id_):
        lookup = keras.layers.TextVectorization(output_mode="count")
        lookup.adapt([["a a b"], ["a b b"]][id_])
        return keras.Sequential([keras.Input((), dtype="string"), lookup]), None

    ensemble = LazyEnsemble(2, tmp_path)
    with pytest.warns(UserWarning, match="identical weights"):
        ensemble.create(create)
    assert ensemble.predict_samples(np.array(["a a a"])).tolist() == [[[0, 3, 0], [0, 0, 3]]]


def test_members_of_different_designs(ensemble, classifier, by_keras, x):
    ensemble.create(lambda i: classifier(i, [keras.layers.Activation("tanh")]), models=[1])
    np.testing.assert_allclose(ensemble.predict_samples(x), by_keras(ensemble, x), atol=1e-6)
    ensemble.create(lambda i: classifier(i, activation=None), models=[1])
    with pytest.raises(ValueError, match=r"member 0 ends in \['softmax'\] and member 1"):
        ensemble.predict_quantified(x, "var_ratio")
    narrow = keras.Sequential([keras.Input((64,)), keras.layers.Dense(3, "softmax")])
    ensemble.create(lambda i: (narrow, None), models=[1])
    with pytest.raises(ValueError, match=r"member 1 gives \(40, 3\)"):
        ensemble.predict(x)


def test_logits_are_known_from_the_loss(tmp_path, classifier, by_keras, x):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    ensemble = LazyEnsemble(2, tmp_path)
    ensemble.create(lambda i: classifier(i, activation=None, loss=loss))
    expected = softmax(by_keras(ensemble, x), axis=-1).mean(axis=1).max(axis=-1)
    np.testing.assert_allclose(ensemble.predict_quantified(x, "softmax")[1], expected, atol=1e-6)


def test_several_inputs_and_outputs(tmp_path, x):
    def create(id_):
        inputs = {"a": keras.Input((64,), name="a"), "b": keras.Input((1,), name="b")}
        outputs = {
            "class": keras.layers.Dense(3, "softmax")(inputs["a"]),
            "value": inputs["b"] * id_,
        }
        return keras.Model(inputs, outputs), None

    ensemble = LazyEnsemble(3, tmp_path)
    ensemble.create(create)
    found = ensemble.predict_quantified(
        {"a": x, "b": np.full((40, 1), 2.0)}, {"class": "var_ratio", "value": "std"}
    )
    assert found["class"][0].shape == (40,)
    np.testing.assert_allclose(found["value"][1], np.std([0, 2, 4]), rtol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_blocks_batches_and_streams_change_nothing(ensemble, x, seed, monkeypatch):
    expected, rng = ensemble.predict_samples(x), np.random.default_rng(seed)
    monkeypatch.setattr(prediction, "_BLOCK_BYTES", (1, int(rng.integers(300, 3000))))
    monkeypatch.setattr(prediction, "CHUNK_ELEMENTS", int(rng.integers(1, 200)))
    monkeypatch.setattr(compiled, "_WEIGHT_BYTES", 12_000)
    compiled.clear()
    inputs = [x, iter(x), iter(np.array_split(x, 7)), x.tolist()][seed]
    found = ensemble.predict_samples(inputs, batch_size=int(rng.integers(3, 9)))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_odd_inputs(ensemble, x):
    assert ensemble.predict_samples(x[:0]).shape == (0, 3, 10)
    holed = x.copy()
    holed[1, 5] = np.nan
    labels, scores = ensemble.predict_quantified(holed[:3], "var_ratio")
    assert (labels[1], np.isnan(scores).tolist()) == (-1, [False, True, False])
    for predict in (ensemble.predict, lambda x: ensemble.predict_quantified(x, "var_ratio")):
        with pytest.raises(ValueError, match=r"Expected rows of shape \(64,\)"):
            predict(x[:, :8])
    with pytest.raises(ValueError, match="at least 2 samples"):
        ensemble.predict_quantified(x, "var_ratio", models=[1])


def test_identical_members_are_not_taken_for_certainty(tmp_path, classifier, x):
    def create(id_):
        keras.utils.set_random_seed(42)
        return classifier(id_)

    ensemble = LazyEnsemble(3, tmp_path)
    with pytest.warns(UserWarning, match=r"Members \[0, 1, 2\] have identical weights"):
        ensemble.create(create)
    with pytest.raises(ValueError, match="All 3 members are identical"):
        ensemble.predict_quantified(x, "var_ratio")
    with pytest.raises(ValueError, match="All 3 members are identical"):
        ensemble.quantify_predictions("std", lambda i, model: model(x))
    assert ensemble.predict_quantified(x, "pcs")[1].shape == (40,)
    with pytest.warns(UserWarning, match=r"Members \[0, 1\] have"):
        ensemble.create(classifier, models=[2])
    assert ensemble.predict_quantified(x, "std")[1].max() > 0
    with pytest.raises(ValueError, match="All 2 members are identical"):
        ensemble.predict_quantified(x, "std", models=[0, 1])
