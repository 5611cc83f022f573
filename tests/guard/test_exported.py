"""Exported files give the guard's verdicts; ONNX and LiteRT in a process without our package."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers

import uncertainty_suite as us
from uncertainty_suite.deploy import export, runtimes, to_keras

RUN_ALL = """
    import sys, numpy as np, onnxruntime
    from ai_edge_litert.interpreter import Interpreter
    x = np.load("x.npy")
    np.savez("classes.tflite", **Interpreter("classes.tflite").get_signature_runner()(x=x))
    for file in ("classes.onnx", "values.onnx"):
        session = onnxruntime.InferenceSession(file)
        names = [output.name for output in session.get_outputs()]
        np.savez(file, **dict(zip(names, session.run(None, {"x": x}))))
    assert "uncertainty_suite" not in sys.modules
"""


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        # LiteRT gives the largest float for infinity.
        pair = (np.asarray(x, float).clip(-1e38, 1e38) for x in (found[name], array))
        np.testing.assert_allclose(*pair, rtol=2e-3, atol=1e-4, err_msg=name)


def fields(verdict):
    return verdict.to_dict() | {"reason": [*map(us.guard.REASONS.index, verdict.reason)]}


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="it exports every format")
def test_each_runtime_gives_the_same_verdicts(guard, mixed, toy, run_python, tmp_path):
    scaling = layers.Normalization(mean=[1.0, 0, 0, 0], variance=[4.0, 1, 1, 1])
    stack = [keras.Input((4,), name="x"), scaling, *toy.linear(toy.kernel[:, :2]).layers]
    x = toy.draw(200, 0)[0]
    guards = {"classes": guard, "values": us.Guard(keras.Sequential(stack)).calibrate(x, x[:, :2])}
    np.save(tmp_path / "x.npy", mixed)
    files = [("classes", f"classes{suffix}") for suffix in ("", ".onnx", ".tflite")]
    files.append(("values", "values.onnx"))
    for name, file in files:
        export(guards[name], tmp_path / file, verify=False)
    run_python(RUN_ALL)
    np.savez(tmp_path / "classes", **runtimes.saved_model(tmp_path / "classes")({"x": mixed}))
    for name, file in files:
        assert_same(np.load(tmp_path / f"{file}.npz"), fields(guards[name].predict(mixed)))


@pytest.mark.core
@pytest.mark.filterwarnings("error:Skipping")
def test_a_converted_guard_survives_saving(guard, mixed, tmp_path):
    to_keras(guard).save(tmp_path / "served.keras")
    found = us.load(tmp_path / "served.keras").predict_on_batch(mixed)
    assert_same(found, fields(guard.predict(mixed)))


def test_each_part_is_converted_alone(guard, mixed, toy):
    x, y = toy.draw(200, 0)
    model, logits, parts = guard.model, toy.linear(toy.kernel), us.calibration
    sampled = {"model": us.models.stochastic_from_keras(model), "num_samples": 4}
    values = {"model": us.models.stochastic_from_keras(toy.linear(toy.kernel, dropout=0.3))}
    for names, fitted, inputs in [
        (["probabilities"], parts.VectorScaler(model=logits).fit(x, y), mixed),
        (["probabilities"], guard.scaler_, toy.truth(mixed).astype("float32")),
        (["sets"], parts.ConformalClassifier(method="thr", **sampled).fit(x, y), mixed),
        (["prediction", "accepted"], parts.Abstainer("mi", coverage=0.5, **sampled).fit(x), mixed),
        (["lower", "upper"], parts.ConformalRegressor(**values).fit(x, x[:, :3]), mixed),
    ]:
        results = fitted.predict(inputs)
        expected = dict(zip(names, results if len(names) > 1 else [results], strict=True))
        assert_same(to_keras(fitted)(inputs), expected)
    monitor = guard.monitor_
    expected = {"ood_score": monitor.get_scores(mixed), "is_ood": monitor.evaluate(mixed)}
    assert_same(to_keras(monitor)(mixed), expected)
    with pytest.raises(TypeError, match="as it was fitted"):
        to_keras(guard, "mi")
    with pytest.raises(ValueError, match="not fitted"):
        to_keras(us.Guard(model))


def assert_survives_files(guard, mixed, tmp_path):
    """The guard's model is converted and saved, and the guard is saved and converted."""
    to_keras(guard.model, "mi", 8, seed=0).save(tmp_path / "served.keras")
    _, scores = us.load(tmp_path / "served.keras")(mixed)
    expected = guard.model.predict_quantified(mixed, "mi", 8, seed=0)[1]
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    guard.save(tmp_path / "guard.h5")
    loaded = us.load(tmp_path / "guard.h5", guard.model)
    assert_same(to_keras(loaded)(mixed), fields(loaded.predict(mixed)))


def test_a_laplace_model_is_guarded_and_converted(guard, mixed, toy, tmp_path):
    x, y = toy.draw(200, 0)
    laplace = us.models.LastLayerLaplace(guard.model).fit(x)
    assert_survives_files(us.Guard(laplace).calibrate(x, y), mixed, tmp_path)


def test_an_ensemble_s_guard_watches_features_wherever_it_goes(mixed, toy, tmp_path):
    x, y = toy.draw(200, 0)
    ensemble = us.models.LazyEnsemble(2, tmp_path / "ensemble", default_num_processes=0)
    ensemble.create(lambda member: toy.linear(toy.kernel, [member, 0, 0], "softmax"))
    guard = us.Guard(ensemble).fit(x[:100]).calibrate(x[100:], y[100:])
    assert_survives_files(guard, mixed, tmp_path)
    verdict = guard.predict(255 * x[:64])
    assert np.median(verdict.uncertainty) < 1e-3 and verdict.is_ood.all()
    twin = pickle.loads(pickle.dumps(guard))
    assert twin.is_fitted and twin.monitor_.evaluate(255 * x[:64]).all()
    assert us.Guard(ensemble, monitor="knn").fit(x).monitor_.is_fitted
    ensemble.create(lambda member: toy.linear(-toy.kernel, activation="softmax"), models=[0])
    with pytest.raises(ValueError, match="Call fit again"):
        guard.calibrate(x, y)


@pytest.mark.parametrize(
    ("lookup", "words"), [(layers.StringLookup, ["a", "b"]), (layers.IntegerLookup, [3, 7])]
)
def test_onnx_names_a_lookup_layer(lookup, words, tmp_path):
    word = keras.Input((1,), dtype="int64" if lookup is layers.IntegerLookup else "string")
    codes = lookup(vocabulary=words, output_mode="one_hot", name="city")(word)
    model = keras.Model(word, layers.Dense(2, "softmax")(codes))
    with pytest.raises(ValueError, match=f"{lookup.__name__} layer 'city'. Export a SavedModel"):
        export(model, tmp_path / "model.onnx", quantifier="max_softmax")
