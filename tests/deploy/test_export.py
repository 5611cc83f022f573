"""Each format runs in its own runtime, in a process that never imports our package."""

import keras
import numpy as np
import pytest

import uncertainty_suite as us
from uncertainty_suite.deploy import export, to_keras

RUNTIMES = {
    "": """
        import tensorflow as tf
        def run(path, x):
            model = tf.saved_model.load(path)
            return {k: v.numpy() for k, v in model.signatures["serving_default"](image=x).items()}
    """,
    ".onnx": """
        import onnxruntime
        def run(path, x):
            session = onnxruntime.InferenceSession(path)
            names = [output.name for output in session.get_outputs()]
            return dict(zip(names, session.run(None, {"image": x})))
    """,
    ".tflite": """
        from ai_edge_litert.interpreter import Interpreter
        def run(path, x):
            return Interpreter(path).get_signature_runner()(image=x)
    """,
}
RUN_ALL = """
        import sys, numpy as np
        x = np.load("x.npy")
        for name in ("convnet", "packed", "regressor"):
            np.savez(name, **run(f"{{name}}_export{suffix}", x))
            np.savez(f"{{name}}_alone", **run(f"{{name}}_export{suffix}", x[:1]))
        assert "uncertainty_suite" not in sys.modules
"""
OF_CLASSES = ["sm", "pcs", "se", "deep_gini", "vr", "pe", "mi", "ms"]
WANTED = {"convnet": OF_CLASSES, "packed": OF_CLASSES, "regressor": ["std", "interval"]}
SPREADS = {"convnet": "mutual_information", "packed": "mutual_information", "regressor": "std"}

pytestmark = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="only TensorFlow exports all three formats"
)


@pytest.mark.parametrize("suffix", RUNTIMES, ids=["saved_model", "onnx", "litert"])
def test_the_runtime_gives_our_scores(suffix, images, request, run_python, tmp_path):
    x = images.copy()
    x[2, 0, 0] = np.nan
    np.save(tmp_path / "x.npy", x)
    for name, wanted in WANTED.items():
        served = to_keras(request.getfixturevalue(name), wanted, 20, seed=5)
        export(served, tmp_path / f"{name}_export{suffix}")
    run_python(RUNTIMES[suffix] + RUN_ALL.format(suffix=suffix))

    for name, wanted in WANTED.items():
        found, alone = np.load(tmp_path / f"{name}.npz"), np.load(tmp_path / f"{name}_alone.npz")
        ours = request.getfixturevalue(name).predict_quantified(x, wanted, 20, seed=5)
        for quantifier, pair in zip(wanted, ours, strict=True):
            for part, expected in zip(("prediction", "score"), pair, strict=True):
                key = f"{us.quantifiers.get(quantifier).name}_{part}"
                np.testing.assert_allclose(found[key], expected, atol=1e-4, err_msg=key)
                np.testing.assert_allclose(alone[key], expected[:1], atol=1e-4, err_msg=key)
        assert np.nanmin(found[f"{SPREADS[name]}_score"]) > 1e-3  # the samples still differ


def test_an_export_that_lost_its_dropout_is_not_written(convnet, tmp_path, monkeypatch):
    served, path = to_keras(convnet, "mi", 8), tmp_path / "model.onnx"
    before = export(served, path).read_bytes()
    real_export = keras.Model.export

    def dropping_export(*args, **kwargs):
        monkeypatch.setattr("uncertainty_suite.engine.noise.dropout", lambda x, *_: x)
        real_export(*args, **kwargs)

    monkeypatch.setattr(keras.Model, "export", dropping_export)
    with pytest.raises(RuntimeError, match="where Keras gives"):
        export(served, path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]


def test_only_a_saved_model_is_replaced(convnet, images, tmp_path):
    served = to_keras(convnet, "pcs")
    for _ in range(2):
        export(served, tmp_path / "model", example=images)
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
        export(convnet, tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="Choose from: tf_saved_model, onnx, litert"):
        export(served, tmp_path / "model", format="coreml")
