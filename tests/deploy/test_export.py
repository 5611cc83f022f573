"""Each format runs in its own runtime, in a process that never imports our package."""

from pathlib import Path

import keras
import numpy as np
import pytest

import uncertainty_suite as us
from uncertainty_suite.deploy import export, runtimes, to_keras

STORED = Path(__file__).parent / "stored" / "served.keras"
SUFFIXES = {"saved_model": "", "onnx": ".onnx", "litert": ".tflite"}
WANTED = {
    "convnet": ["sm", "pcs", "se", "deep_gini", "vr", "pe", "mi", "ms"],
    "packed": ["pcs", "mi"],
    "regressor": ["std", "interval"],
}
SPREADS = {"convnet": "mutual_information", "packed": "mutual_information", "regressor": "std"}
RUN_ALL = f"""
import sys, numpy as np, onnxruntime, tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

def saved_model(path):
    model = tf.saved_model.load(path)
    return lambda x: model.signatures["serving_default"](image=x)

def onnx(path):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda x: dict(zip(names, session.run(None, dict(image=x))))

def litert(path):
    return lambda x: Interpreter(path).get_signature_runner()(image=x)

x = np.load("x.npy")
for format, suffix in {SUFFIXES}.items():
    for name in {list(WANTED)}:
        run = globals()[format](name + suffix)
        np.savez(f"{{name}}_{{format}}", **run(x))
        np.savez(f"{{name}}_{{format}}_alone", **run(x[:1]))
assert "uncertainty_suite" not in sys.modules

# Our loader returns a converted model as it is, also in a process that has converted none.
import uncertainty_suite as us
served = us.models.load_model({str(STORED)!r})
assert served.output_names == ["prediction", "score"]
assert not hasattr(served, "predict_quantified")
"""

pytestmark = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="only TensorFlow exports all three formats"
)


@pytest.fixture(scope="module")
def tiny():
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dropout(0.4), keras.layers.Dense(3, "softmax")]
    return us.models.StochasticSequential([keras.Input((4,), name="x"), *stack])


def test_each_runtime_gives_our_scores(images, request, run_python, tmp_path):
    x = images.copy()
    x[2, 0, 0] = np.nan
    np.save(tmp_path / "x.npy", x)
    for name, wanted in WANTED.items():
        served = to_keras(request.getfixturevalue(name), wanted, 20, seed=5)
        for suffix in SUFFIXES.values():
            export(served, tmp_path / f"{name}{suffix}", verify=name == "regressor")
    run_python(RUN_ALL)

    for name, wanted in WANTED.items():
        ours = request.getfixturevalue(name).predict_quantified(x, wanted, 20, seed=5)
        expected = {
            f"{us.quantifiers.get(quantifier).name}_{part}": values
            for quantifier, pair in zip(wanted, ours, strict=True)
            for part, values in zip(("prediction", "score"), pair, strict=True)
        }
        for format in SUFFIXES:
            found, alone = (
                np.load(tmp_path / f"{name}_{format}{end}.npz") for end in ("", "_alone")
            )
            for key, values in expected.items():
                where = f"{name}, {format}, {key}"
                np.testing.assert_allclose(found[key], values, atol=1e-4, err_msg=where)
                np.testing.assert_allclose(alone[key], values[:1], atol=1e-4, err_msg=where)
            assert np.nanmin(found[f"{SPREADS[name]}_score"]) > 1e-3  # the samples still differ


def test_onnx_keeps_the_digits_of_log1p(tiny, tmp_path):
    """The converter lacks that operation, and `msp` needs it exact for very confident rows."""
    x = np.outer([0, 1, 10, 30, 60], [1, -1, 2, -2]).astype("float32")
    monitor = us.monitors.get("msp", tiny)
    scores = runtimes.onnx(export(monitor, tmp_path / "msp.onnx"))({"x": x})
    np.testing.assert_allclose(scores["ood_score"], monitor.get_scores(x), rtol=1e-3)


def test_litert_holds_a_monitor_whose_weight_is_zero(tiny, tmp_path):
    x = np.random.default_rng(0).normal(size=(30, 4)).astype("float32")
    model = keras.Sequential([keras.Input((4,), name="x"), keras.layers.Dense(4), *tiny.layers])
    monitor = us.monitors.get("nci", model).fit(x)
    scores = runtimes.litert(export(monitor, tmp_path / "nci.tflite"))({"x": x})
    np.testing.assert_allclose(scores["ood_score"], monitor.get_scores(x), atol=1e-5)


def test_an_export_that_lost_its_dropout_is_not_written(tiny, tmp_path, monkeypatch):
    served, path = to_keras(tiny, "mi", 8), tmp_path / "model.onnx"
    before = export(served, path).read_bytes()
    real_export = keras.Model.export

    def dropping_export(*args, **kwargs):
        monkeypatch.setattr("uncertainty_suite.engine.noise.dropout", lambda x, *_: x)
        real_export(*args, **kwargs)

    monkeypatch.setattr(keras.Model, "export", dropping_export)
    with pytest.raises(RuntimeError, match="where Keras gives"):
        export(served, path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]


def test_only_a_saved_model_is_replaced(tiny, tmp_path):
    served = to_keras(tiny, "pcs")
    for _ in range(2):
        export(served, tmp_path / "model", example=np.eye(4))
    assert [each.name for each in tmp_path.iterdir()] == ["model"]
    with pytest.raises(FileExistsError, match="not a SavedModel"):
        export(served, tmp_path)
    (tmp_path / "model" / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        export(served, tmp_path / "model")
    assert (tmp_path / "model" / "notes.txt").read_text() == "mine"
    with pytest.raises(ValueError, match="own save"):
        export(served, tmp_path / "model.keras")
    with pytest.raises(TypeError, match="to_keras"):
        export(tiny, tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="Choose from: tf_saved_model, onnx, litert"):
        export(served, tmp_path / "model", format="coreml")
