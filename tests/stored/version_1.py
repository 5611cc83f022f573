"""The fitted things in `version-1/`: their models, their data, and how each was made.

Run as a script, this wrote that folder. It must run on the code of commit 9482b47, on TensorFlow:

    git worktree add ../release 9482b47
    PYTHONPATH=../release python tests/stored/version_1.py

The files stand for those that users hold, so never write them again with later code. The models
are not stored: they are built here, with weights from a generator whose stream NumPy has frozen.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import keras
import numpy as np
import pandas as pd
from keras import layers, ops
from sklearn.decomposition import PCA

import uncertainty_suite as us

FOLDER = Path(__file__).with_name("version-1")
TRAIN, HELD_OUT = slice(0, 80), slice(80, 160)
NEW = slice(160, 172)


class FromCentre(us.monitors.Monitor):
    reads = ("features",)
    power = us.monitors.tunable(2.0, us.monitors.FloatBounds(1, 4))

    def learn(self, features):
        self.centre_ = features.mean(axis=0)

    def score(self, features):
        return (abs(features - self.centre_) ** self.power).sum(axis=1)


class DropsInTraining(keras.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x, training=False):
        return keras.random.dropout(x, 0.5, seed=self.seeds) if training else x


class DroppingCell(keras.Layer):
    state_size = 6

    def __init__(self):
        super().__init__()
        self.dense, self.dropout = layers.Dense(6, "tanh"), layers.Dropout(0.4)

    def build(self, shape):
        self.dense.build((None, shape[-1] + 6))

    def call(self, x, states, training=False):
        state = self.dense(ops.concatenate([x, states[0]], axis=-1))
        state = self.dropout(state, training=training)
        return state, [state]


class ScalesInPredictStep(keras.Sequential):
    def predict_step(self, data):
        return super().predict_step(keras.utils.unpack_x_y_sample_weight(data)[0] / 255)


def quartic_loss(y, predicted):
    return ops.mean((y - predicted) ** 4, axis=-1)


def stack(last, kind=keras.Sequential, middle=(), loss=None):
    first = [keras.Input((5,)), layers.Dense(8, "relu", name="first"), layers.Dropout(0.2)]
    model = kind([*first, *middle, layers.Dense(8, "relu", name="second"), last])
    if loss:
        model.compile("sgd", loss)
    return model


def classifier(kind=keras.Sequential, middle=()):
    return stack(layers.Dense(3, "softmax"), kind, middle, "sparse_categorical_crossentropy")


def frozen_backbone():
    backbone = keras.Sequential([keras.Input((5,)), layers.Dense(8, "relu"), layers.Dropout(0.5)])
    backbone.trainable = False
    x = keras.Input((5,))
    hidden = layers.Dropout(0.1)(backbone(x, training=False))
    return keras.Model(x, layers.Dense(3, "softmax")(hidden))


def custom_cell():
    rnn = layers.RNN(DroppingCell())
    return keras.Sequential([keras.Input((4, 2)), rnn, layers.Dense(3, "softmax")])


def padded_tokens():
    ids = keras.Input((6,), dtype="int32", name="token_ids")
    mask = keras.Input((6,), dtype="int32", name="padding_mask")
    hidden = layers.Dense(6, "relu")(layers.Embedding(20, 6)(ids))
    hidden = layers.Dense(6, "tanh")(hidden)
    weights = ops.cast(mask, "float32")[..., None]
    pooled = ops.sum(hidden * weights, axis=1) / ops.sum(weights, axis=1)
    outputs = layers.Dense(3, "softmax")(layers.Dense(6, "relu")(pooled))
    return keras.Model({"token_ids": ids, "padding_mask": mask}, outputs)


def convolutional():
    return keras.Sequential(
        [
            keras.Input((6, 6, 1)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(4, 3, activation="relu", name="conv"),
            layers.Conv2D(5, 3, activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(3, "softmax"),
        ]
    )


BUILDERS = {
    "plain": classifier,
    "stochastic": lambda: classifier(us.models.StochasticSequential),
    "regressor": lambda: stack(layers.Dense(1), us.models.StochasticSequential, loss="mse"),
    "frozen-backbone": frozen_backbone,
    "custom-noise": lambda: classifier(middle=[DropsInTraining()]),
    "custom-cell": custom_cell,
    "padded-tokens": padded_tokens,
    "predict-step": lambda: classifier(ScalesInPredictStep),
    "uncompiled-logits": lambda: stack(layers.Dense(3)),
    "custom-loss": lambda: stack(layers.Dense(3), loss=quartic_loss),
    "images": convolutional,
}


def with_weights(model, seed=2):
    rng = np.random.RandomState(seed)
    for weight in model.weights:
        weight.assign(rng.normal(0, 0.6, weight.shape).astype("float32"))
    return model


@cache
def model_of(name):
    if name is None:
        return None
    if name == "ensemble":
        return us.models.load_model(FOLDER / "ensemble")
    if name.startswith("sampled-"):
        return us.models.stochastic_from_keras(model_of(name.removeprefix("sampled-")))
    return with_weights(BUILDERS[name]())


def rows_of(name, rows):
    """Inputs and labels for the model or the kind of array of that name."""
    rng = np.random.RandomState(0)
    x, y = rng.normal(size=(172, 5)).astype("float32"), np.arange(172) % 3
    x[np.arange(172), y] += 1.5
    x[166:] *= 3  # half of the new rows are unusual
    name = name.removeprefix("sampled-")
    if name == "padded-tokens":
        mask = np.arange(6) < rng.randint(1, 7, size=(172, 1))
        ids = rng.randint(1, 20, size=(172, 6)) * mask
        columns = {"token_ids": ids, "padding_mask": mask}
        return {key: value[rows].astype("int32") for key, value in columns.items()}, y[rows]
    if name == "table":
        plan = rng.choice(["free", "pro", "team"], 172, p=[0.5, 0.3, 0.2])
        return pd.DataFrame({"plan": plan, "income": x[:, 0], "paid": x[:, 1] > 0})[rows], None
    if name in ("probs", "logits"):  # only exact arithmetic, since the sets hash these rows
        counts = rng.randint(1, 60, size=(172, 3)) + 40 * np.eye(3)[y]
        x = counts / counts.sum(axis=1, keepdims=True) if name == "probs" else counts / 16 - 3
    elif name == "samples":
        x, y = x[:, :1] + rng.normal(size=(172, 8)), x[:, 0] + rng.normal(size=172)
    elif name == "custom-cell":
        x = rng.normal(size=(172, 4, 2)).astype("float32") + x[:, None, :2]
    elif name == "images":
        x = (rng.uniform(0, 200, size=(172, 6, 6, 1)) + 20 * x[:, :1, None, None]).astype("float32")
    elif name == "predict-step":
        x = 255 * x
    elif name == "regressor":
        y = x[:, :1]
    elif name == "custom-loss":
        return x[rows], None
    return x[rows], y[rows]


@dataclass
class StoredMonitor:
    make: Callable
    model: str = "plain"

    def fit(self):
        monitor = self.make(model_of(self.model)).fit(*rows_of(self.model, TRAIN))
        return monitor.calibrate(rows_of(self.model, HELD_OUT)[0], 0.2)

    def load(self, path):
        return us.monitors.load(path, model_of(self.model))

    def results(self, monitor):
        x, _ = rows_of(self.model, NEW)
        scores, alarms = monitor.get_scores(x), monitor.evaluate(x)
        return {"scores": scores, "threshold": monitor.threshold, "alarms": alarms}


@dataclass
class StoredCalibrator:
    make: Callable
    model: str | None = None
    data: str | None = None

    def fit(self):
        sampling = {"seed": 3, "num_samples": 8} if self.model not in (None, "plain") else {}
        calibrator = self.make(model=model_of(self.model), **sampling)
        x, y = rows_of(self.data or self.model, HELD_OUT)
        if self.model not in (None, "regressor"):  # as if the model were mostly right
            predicted = model_of(self.model).predict(x, verbose=0).argmax(axis=1)
            y = np.where(np.arange(len(y)) % 4, predicted, y)
        return calibrator.fit(x, y)

    def load(self, path):
        return us.calibration.load(path, model_of(self.model))

    def results(self, calibrator):
        found = calibrator.predict(rows_of(self.data or self.model, NEW)[0])
        if isinstance(calibrator, us.calibration.Abstainer):
            return {"predicted": found[0], "accepted": found[1], "threshold": calibrator.threshold_}
        if isinstance(calibrator, us.calibration.ConformalRegressor):
            return {"lower": found[0], "upper": found[1], "factor": calibrator.factor_}
        if isinstance(calibrator, us.calibration.ConformalClassifier):
            is_drawn = self.model is not None and calibrator.method != "thr"
            return {"drawn_sets" if is_drawn else "sets": found, "threshold": calibrator.threshold_}
        return {"probs": found}


@dataclass
class StoredDetector:
    make: Callable
    data: str = "plain"
    extractor: Callable = lambda: None

    def fit(self):
        detector = self.make(feature_extractor=self.extractor(), seed=4)
        detector.fit(rows_of(self.data, TRAIN)[0])
        if isinstance(detector, us.drift.OnlineMMDDriftDetector):
            self.feed(detector, slice(80, 83))  # it is saved in the middle of a stream
        return detector

    def load(self, path):
        return us.drift.load(path, self.extractor())

    def feed(self, detector, rows):
        x, _ = rows_of(self.data, rows)
        return [
            detector.update(row)
            for row in (x.to_dict("records") if isinstance(x, pd.DataFrame) else x)
        ]

    def results(self, detector):
        if isinstance(detector, us.drift.OnlineMMDDriftDetector):
            found, fields = self.feed(detector, NEW), ["statistic", "threshold", "is_drift", "time"]
        else:
            batches = [rows_of(self.data, rows)[0] for rows in (slice(80, 110), slice(164, 172))]
            found, fields = list(map(detector.test, batches)), ["statistic", "p_value", "is_drift"]
        return {field: [getattr(result, field) for result in found] for field in fields}


def given(function, *arguments, **settings):
    """`function`, with these arguments after or beside those that it is called with."""
    return lambda *first, **more: function(*first, *arguments, **settings, **more)


def named(name, **parameters):
    return lambda model: us.monitors.get(name, model, **parameters)


def monitors():
    names = """auto msp maxlogit entropy energy temperature gen klmatching odin gradnorm react ash_p
        ash_b ash_s ash_rand scale dice nnguide mds rmd mahalanobis++ she vim fdbd nci gauss
        gauss-one gram box feature_cluster"""
    found = {name: StoredMonitor(named(name)) for name in names.split()}
    found["knn"] = StoredMonitor(named("knn", k=5))
    found["mds-layers"] = StoredMonitor(
        named("mds", layer_indices=["first", 2], weights=[1, 0.5], perturbation=0.01)
    )
    found["own-class"] = StoredMonitor(given(FromCentre, power=1))
    quantified = given(us.monitors.QuantifierMonitor, "mi", num_samples=8, seed=1)
    for model in ["plain", "stochastic", "ensemble", *OTHER_NOISE]:
        found[f"quantifier-{model}"] = StoredMonitor(quantified, model)
    for name, model in [
        ("auto", "images"),
        ("gram", "images"),
        ("auto", "padded-tokens"),
        ("auto", "regressor"),
        ("auto", "predict-step"),
        ("energy", "predict-step"),
        ("auto", "uncompiled-logits"),
        ("msp", "uncompiled-logits"),
        ("auto", "custom-loss"),
        ("msp", "custom-loss"),
    ]:
        found[f"{name}-{model}"] = StoredMonitor(named(name), model)
    return found


def calibrators():
    ours = us.calibration
    kinds = {
        "temperature": ours.TemperatureScaler,
        "vector": ours.VectorScaler,
        "isotonic": ours.IsotonicScaler,
        "thr": given(ours.ConformalClassifier, 0.3, "thr"),
        "aps": given(ours.ConformalClassifier, 0.3, "aps"),
        "raps": given(ours.ConformalClassifier, 0.3, "raps"),
        "abstainer": given(ours.Abstainer, "max_softmax", coverage=0.3),
    }
    found = {}
    for name, make in kinds.items():
        found[f"{name}-arrays"] = StoredCalibrator(make, data="probs")
        found[f"{name}-plain"] = StoredCalibrator(make, "plain")
        found[f"{name}-stochastic"] = StoredCalibrator(make, "stochastic")
    for model in OTHER_NOISE:
        found[f"vector-{model}"] = StoredCalibrator(ours.VectorScaler, f"sampled-{model}")
    intervals = given(ours.ConformalRegressor, 0.2)
    by_mi = given(ours.Abstainer, "mi", coverage=0.6)
    by_error = given(ours.Abstainer, "pcs", max_error=0.1, confidence=0.8)
    return found | {
        "temperature-logits": StoredCalibrator(ours.TemperatureScaler, data="logits"),
        "temperature-ensemble": StoredCalibrator(ours.TemperatureScaler, "ensemble"),
        "intervals-arrays": StoredCalibrator(intervals, data="samples"),
        "intervals-stochastic": StoredCalibrator(intervals, "regressor"),
        "abstainer-mi": StoredCalibrator(by_mi, "stochastic"),
        "abstainer-max-error": StoredCalibrator(by_error, data="probs"),
    }


def detectors():
    drift = us.drift
    kinds = {
        "ks": drift.KSDriftDetector,
        "mmd": given(drift.KernelMMDDriftDetector, n_perm=100),
        "online": given(drift.OnlineMMDDriftDetector, ert=30, window_size=4),
    }
    found = {}
    for name, make in kinds.items():
        found[f"{name}-arrays"] = StoredDetector(make)
        found[f"{name}-table"] = StoredDetector(make, "table")
        found[f"{name}-reducer"] = StoredDetector(given(make, reducer=PCA(2)))
    for name, kind, data, extractor in [
        ("encoder", "mmd", "images", lambda: drift.UntrainedEncoder(4)),
        ("features", "ks", "plain", lambda: drift.ModelFeatures(model_of("plain"))),
        ("features", "online", "plain", lambda: drift.ModelFeatures(model_of("plain"))),
        ("maps", "mmd", "images", lambda: drift.ModelFeatures(model_of("images"), "conv", "max")),
        (
            "tokens",
            "mmd",
            "padded-tokens",
            lambda: drift.ModelFeatures(model_of("padded-tokens"), 2),
        ),
        ("entropy", "mmd", "plain", lambda: drift.UncertaintyFeatures(model_of("plain"))),
        (
            "mi",
            "mmd",
            "plain",
            lambda: drift.UncertaintyFeatures(model_of("stochastic"), ["mi", "pe"], num_samples=8),
        ),
        ("model", "mmd", "plain", lambda: model_of("plain")),
        ("function", "ks", "plain", lambda: np.tanh),
    ]:
        found[f"{kind}-{name}"] = StoredDetector(kinds[kind], data, extractor)
    return found


OTHER_NOISE = ["frozen-backbone", "custom-noise", "custom-cell"]
CASES = {
    f"{family.__name__}/{name}": case
    for family in (monitors, calibrators, detectors)
    for name, case in family().items()
}


def write():
    assert {f"monitors/{name}" for name in us.monitors.names()} <= set(CASES)
    shutil.rmtree(FOLDER, ignore_errors=True)
    ensemble = us.models.LazyEnsemble(2, FOLDER / "ensemble", seed=0)
    ensemble.create(lambda member: (with_weights(classifier(), member), None), num_processes=0)
    lines = []
    with TemporaryDirectory() as temporary:
        for name, case in CASES.items():
            path = Path(temporary, f"{name}.h5")
            path.parent.mkdir(exist_ok=True)
            case.fit().save(path)
            results = case.results(case.load(path))
            lines.append(f"{json.dumps(name)}: {json.dumps(results, default=lambda a: a.tolist())}")
        shutil.make_archive(FOLDER / "files", "zip", temporary)  # HDF5 files are mostly padding
    (FOLDER / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write()
