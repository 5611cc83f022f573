"""Each formula gives on tensors, and in exported files, what `predict` gives."""

from functools import partial

import keras
import numpy as np
import pytest
from scipy.special import expit, softmax

from uncertainty_suite import calibration
from uncertainty_suite.deploy import runtimes

RNG = np.random.default_rng(0)
LOGITS = 2 * RNG.normal(size=(600, 4)).astype("float32")
LABELS = (LOGITS + RNG.gumbel(size=LOGITS.shape)).argmax(axis=1)
FLAGS = RNG.random(LOGITS.shape) < expit(LOGITS - 1)
CASES = {
    "probabilities": (softmax(LOGITS, axis=1), LABELS),
    "ties": (np.eye(4, dtype="float32")[LOGITS.argmax(axis=1)], LABELS),
    "missing_class": (softmax(LOGITS, axis=1), LABELS.clip(1)),
    "one_unit": (expit(LOGITS[:, :1]), FLAGS[:, 0]),
    "units": (expit(LOGITS), FLAGS),
    "sequences": (softmax(LOGITS, axis=1).reshape(-1, 6, 4), LABELS.reshape(-1, 6)),
}
SCALERS = [calibration.TemperatureScaler, calibration.PlattScaler, calibration.IsotonicScaler]
SETS = [
    partial(calibration.ConformalClassifier, 0.2, "thr", by_class=True, allow_empty=False),
    partial(calibration.ConformalClassifier, 0.2, "aps", by_class=True, randomized=False),
    partial(calibration.ConformalClassifier, 0.2, "raps"),
]

pytestmark = pytest.mark.filterwarnings("ignore:The classes")


def assert_alike(found, expected):
    """But for the few that set a threshold, or lie on a step, which rounding may tip."""
    assert found.shape == expected.shape
    assert np.isclose(found, expected, atol=1e-3).mean() > 0.997


@pytest.mark.core
@pytest.mark.parametrize("case", CASES)
def test_arrays_and_tensors_give_what_predict_gives(case):
    outputs, labels = CASES[case]
    for make in SCALERS + SETS:
        fitted = make().fit(outputs, labels)
        np.testing.assert_allclose(fitted.formula(outputs), fitted.predict(outputs), atol=1e-6)
        found = fitted.formula(keras.ops.convert_to_tensor(outputs))
        assert_alike(keras.ops.convert_to_numpy(found), fitted.predict(outputs))


@pytest.mark.core
def test_logits_groups_and_scores_are_tensors_too():
    tensor, probs, groups = keras.ops.convert_to_tensor, CASES["probabilities"][0], LABELS[::-1] % 2
    scaler, logits = calibration.VectorScaler().fit(LOGITS, LABELS), LOGITS.copy()
    logits[0] = 3e38, -3e38, 0, 0
    sets = calibration.ConformalClassifier(method="thr").fit(probs, LABELS, groups)
    abstainer = calibration.Abstainer(coverage=0.5).fit_scores(LOGITS[:, 0])
    scores = np.append(LOGITS[:, 0], np.float32(np.nan))
    for found, expected in [
        (scaler.formula(tensor(logits)), scaler.predict(logits)),
        (sets.formula(tensor(probs), tensor(groups, "int32")), sets.predict(probs, groups)),
        (abstainer.formula(tensor(scores)), abstainer.accept_scores(scores)),
    ]:
        np.testing.assert_allclose(keras.ops.convert_to_numpy(found), expected, atol=1e-5)


@pytest.mark.parametrize(("format", "runtime"), [("onnx", "onnxruntime"), ("litert", "tensorflow")])
def test_every_formula_can_be_exported(format, runtime, tmp_path):
    pytest.importorskip(runtime)
    fitted = [make().fit(*CASES["missing_class"]) for make in SCALERS]
    fitted += [make().fit(*CASES["ties"]) for make in SETS]

    def all_formulas(x):
        return keras.ops.hstack([keras.ops.cast(each.formula(x), "float32") for each in fitted])

    probs = keras.Input((4,), name="probs")
    model = keras.Model(probs, keras.layers.Lambda(all_formulas, (4 * len(fitted),))(probs))
    x = np.vstack([CASES["ties"][0][:50], CASES["probabilities"][0][:50]])
    path = tmp_path / ("formulas.onnx" if format == "onnx" else "formulas.tflite")
    model(x)
    model.export(str(path), format, verbose=False)
    (found,) = getattr(runtimes, format)(path)({"probs": x}).values()
    assert_alike(found, np.hstack([each.predict(x) for each in fitted]))
