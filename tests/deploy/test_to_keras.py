from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import uncertainty_suite as us
from uncertainty_suite.deploy import to_keras

STORED = Path(__file__).parent / "stored"


def assert_same(found, expected):
    def plain(results):  # a Keras model gives a tuple where we give a named one
        return keras.tree.traverse(lambda x: (*x,) if isinstance(x, tuple) else None, results)

    keras.tree.assert_same_structure(plain(found), plain(expected))
    for ours, theirs in zip(*map(keras.tree.flatten, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.core
@pytest.mark.parametrize("kind", ["convnet", "packed"])
def test_it_answers_as_predict_quantified_does(kind, images, request):
    model, wanted = request.getfixturevalue(kind), ["pcs", "var_ratio", "mi", "mean_softmax"]
    holed = images.copy()
    holed[3, 0, 0], holed[5, 1, 1] = np.nan, np.inf
    options = {"seed": 1, "as_confidence": False}
    served = to_keras(model, wanted, 8, **options)
    found = served.predict(holed, verbose=0)
    assert_same(found, model.predict_quantified(holed, wanted, 8, **options))
    assert found[1][0][[3, 5]].tolist() == [-1, -1]
    assert type(served).__module__.startswith("keras.")
    assert served.output_names[2:4] == ["var_ratio_prediction", "var_ratio_score"]


def test_without_a_seed_inputs_served_alone_get_masks_of_their_own():
    model = us.models.StochasticSequential([keras.Input((1,)), layers.Dropout(0.5)])
    served = to_keras(model, "std", 16)
    x = np.linspace(1, 2, 100, dtype="float32")
    kept = [served.predict_on_batch(np.array([[each]]))[0].item() / each / 2 for each in x]
    assert np.mean(kept) == pytest.approx(0.5, abs=0.05)
    assert np.std(kept) == pytest.approx(0.125, abs=0.04)


def test_several_inputs_and_outputs_and_logits():
    words, extra = (
        keras.Input((None,), dtype="int32", name="words"),
        keras.Input((2,), name="extra"),
    )
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(9, 4)(words))
    hidden = layers.Dropout(0.3)(layers.Concatenate()([pooled, extra]))
    outputs = {"kind": layers.Dense(3)(hidden), "size": layers.Dense(1)(hidden)}
    model = keras.Model({"words": words, "extra": extra}, outputs)
    model.compile(loss={"kind": keras.losses.CategoricalCrossentropy(True), "size": "mse"})
    x = {"words": np.arange(9).reshape(3, 3), "extra": np.ones((3, 2))}
    wanted = {"size": "std", "kind": "mi"}
    served = to_keras(model, wanted, seed=0)
    expected = us.models.stochastic_from_keras(model).predict_quantified(x, wanted, seed=0)
    assert_same(served.predict(x, verbose=0), expected)


def test_a_subclassed_model_needs_an_example(convnet, images):
    class Wrapper(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = convnet

        def call(self, x):
            return self.body(x)

    model = Wrapper()
    model(images)
    with pytest.raises(ValueError, match="example="):
        to_keras(model, "mi")
    found = to_keras(model, "mi", seed=0, example=images).predict(images, verbose=0)
    assert_same(found, convnet.predict_quantified(images, "mi", seed=0))


@pytest.mark.core
def test_it_survives_saving(tmp_path):
    x = np.random.default_rng(0).normal(5, 3, (20, 4)).astype("float32")
    scaling = layers.Normalization()
    scaling.adapt(x)
    model = keras.Sequential([keras.Input((4,)), scaling, layers.Dropout(0.3), layers.Dense(3)])
    served = to_keras(model, ["mi", "pcs"], 8, seed=0, from_logits=True)
    served.save(tmp_path / "served.keras")
    loaded = keras.saving.load_model(tmp_path / "served.keras")
    assert_same(*([*map(tuple, each.predict(x, verbose=0))] for each in (loaded, served)))


@pytest.mark.core
def test_a_stored_file_gives_the_same_scores():
    served = keras.saving.load_model(STORED / "served.keras")
    classes, scores = served.predict(np.eye(4, dtype="float32"), verbose=0)
    assert classes.tolist() == [1, 1, 1, 0]
    np.testing.assert_allclose(scores, [0.04424, 0.02914, 0.01737, 0.02851], atol=1e-4)


def test_an_output_without_noise_takes_only_a_point_quantifier(tmp_path):
    x, row = np.eye(4, dtype="float32"), keras.Input((4,))
    noisy = layers.Dense(3, "softmax", name="noisy")(layers.Dropout(0.3)(row))
    model = us.models.StochasticFunctional(row, [noisy, layers.Dense(3, "softmax", name="b")(row)])
    for wanted in ("mi", {"b": "mi"}):
        with pytest.raises(ValueError, match="No dropout or noise reaches"):
            to_keras(model, wanted)
    wanted = {"noisy": "mi", "b": "pcs"}
    to_keras(model, wanted, seed=0).save(tmp_path / "served.keras")
    served = us.models.load_model(tmp_path / "served.keras")
    found = {name: tuple(pair) for name, pair in served.predict(x, verbose=0).items()}
    assert_same(found, model.predict_quantified(x, wanted, seed=0))
    with pytest.raises(TypeError, match="converted already"):
        to_keras(served, "std")


def test_what_would_look_certain_is_refused(convnet, regressor, tmp_path):
    plain = keras.Sequential([keras.Input((2,)), layers.Dense(2, "softmax")])
    with pytest.raises(ValueError, match="Nothing in this model is random"):
        to_keras(plain, "var_ratio")
    with pytest.raises(ValueError, match="at least 2 samples"):
        to_keras(convnet, "var_ratio", 1)
    with pytest.raises(ValueError, match="from_logits=True"):
        to_keras(regressor, "pcs")
    with pytest.raises(ValueError, match="holds quantifiers by name"):
        to_keras(regressor, us.quantifiers.PredictionInterval(0.5)).save(tmp_path / "a.keras")


@pytest.mark.core
@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="it exports every format")
def test_other_back_ends_say_how_to_export(convnet, tmp_path):
    with pytest.raises(ValueError, match="KERAS_BACKEND=tensorflow"):
        us.deploy.export(to_keras(convnet, "mi"), tmp_path / "model.onnx")


@pytest.mark.parametrize("name", ["folder", "model.onnx"])
def test_an_export_to_a_url_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, "softmax")])
    with pytest.raises(ValueError, match="URL"):
        us.deploy.export(us.deploy.to_keras(model, "pcs"), f"ram://bucket/{name}")
    assert not any(tmp_path.iterdir())
